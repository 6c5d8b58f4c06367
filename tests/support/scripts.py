"""A model that is made to write a given text."""

from dataclasses import replace

import numpy as np

THOUGHT = "<think>\nLet me see.\n</think>\n\nIt is Paris."
CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
CALLS = f"<think>\nBoth.\n</think>\n\n{CALL.format('Zürich')}\n{CALL.format('Oslo')}"
CITIES = [{"city": "Zürich"}, {"city": "Oslo"}]


class Script:
    """A constraint that allows one text, and fails if the request's own would not."""

    def __init__(self, token_ids, vocab_size, own):
        self._left, self._vocab_size, self._own = list(token_ids), vocab_size, own

    def allowed(self):
        mask = np.zeros(-(-self._vocab_size // 32), np.uint32)
        mask[self._left[0] // 32] = 1 << self._left[0] % 32
        own = self._own.allowed() if self._own else None
        assert own is None or own.view(np.uint32)[self._left[0] // 32] & mask.max()
        return mask.view(np.int32)

    def accept(self, token_id):
        del self._left[0]
        if self._own:
            self._own.accept(token_id)

    def is_complete(self):
        return not self._left

    def copy(self):
        return None


def follow_script(service, monkeypatch, text):
    token_ids, vocab_size = service.tokenizer.encode(text), service.limits.vocab_size
    engine = service.generator.engine

    def scripted(request):
        own = request.new_matcher or (lambda: None)
        return replace(request, new_matcher=lambda: Script(token_ids, vocab_size, own()))

    monkeypatch.setattr(
        engine, "submit_all", lambda r: type(engine).submit_all(engine, map(scripted, r))
    )
