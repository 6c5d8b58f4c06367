"""The prompt with which a code model fills in the middle, between `prompt` and `suffix`."""

from collections.abc import Sequence
from functools import cached_property

from tokenmill.inputs.fields import invalid
from tokenmill.inputs.messages import Message
from tokenmill.tokenizer.control_tokens import ControlTokens
from tokenmill.tokenizer.tokenizer import Tokenizer

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)
"""What goes before the prompt, before the suffix, and before the answer."""
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
)
"""Tokens that followed a middle in training, which a chat model's config does not list as ends."""


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        ids = {spelling: token_id for token_id, spelling in tokenizer.added_tokens.items()}
        self._markers = next((each for each in _MARKERS if ids.keys() >= set(each)), ())
        self._spellings = [each for each in (*self._markers, *_ENDS) if each in ids]
        self.end_ids = [ids[each] for each in self._spellings]

    def render(self, suffix: str, messages: Sequence[Message]) -> str:
        if not self._markers:
            raise invalid(
                "suffix needs a model with fill-in-the-middle tokens, and this one has none. "
                "Leave it out."
            )
        start, gap, end = self._markers
        quote = self._controls.quote
        return start + quote(messages[-1].text) + gap + quote(suffix) + end

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.with_start(self._controls.encode(text))

    @cached_property
    def _controls(self) -> ControlTokens:
        """A file that spells a marker must not move the gap."""
        return self._tokenizer.control_tokens("".join(self._spellings))
