"""The tokenizer as llguidance sees it: the very bytes that the detokenizer will send."""

from collections.abc import Collection, Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from tokenmill.tokenizer.tokenizer import Tokenizer

_NOT_TEXT = b"\xff"
"""Begins the name of a token that no text can match."""
_LOOKAHEAD = 512
"""Characters. Each mask asks for all the remaining forced text, and uses only its first token."""


class _Vocabulary:
    """Has the attributes that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_id: int, not_text: Collection[int]
    ) -> None:
        self.eos_token_id = end_id
        self.tokens = [
            (i not in not_text and tokenizer.token_bytes[i]) or _NOT_TEXT + b"<[%d]>" % i
            for i in range(size)
        ]
        self._tokenizer = tokenizer
        self._single_bytes = {token[0]: i for i, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that the grammar forces, so that it is spelled as the model expects."""
        if not isinstance(text, str):
            raise TypeError("The wrapper tries bytes first, to learn what to pass.")
        text = text[:_LOOKAHEAD]
        wanted = text.encode()
        # SentencePiece puts a space before a text, but not after a line break.
        for prefix in ("", "\n"):
            ids = self._tokenizer.encode(prefix + text)
            pieces = [self.tokens[i] if i < len(self.tokens) else _NOT_TEXT for i in ids]
            first, size = len(ids), 0
            while first and size < len(wanted):
                first -= 1
                size += len(pieces[first])
            if b"".join(pieces[first:]) == wanted:
                return ids[first:]
        return [self._single_bytes[byte] for byte in wanted if byte in self._single_bytes]


def build_vocabulary(
    tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int], call_ids: frozenset[int]
) -> LLTokenizer:
    """Special tokens are not text, but for `call_ids`, with which the model writes a tool call."""
    # llguidance needs an end token. One past the model's last can never be drawn.
    ends = list(end_ids) or [vocab_size]
    not_text = (tokenizer.special_ids - call_ids) | set(ends)
    vocabulary = _Vocabulary(tokenizer, max(vocab_size, ends[0] + 1), ends[0], not_text)
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
