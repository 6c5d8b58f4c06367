"""Tokens to whole characters, one token at a time and at a constant cost for each.

The pieces join to what the tokenizer's decoding of the whole output adds to the prompt's.
"""

import codecs

from tokenmill.tokenizer.token_bytes import Decoding, TokenBytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Asks the tokenizer what each token adds to the one before it, which suits any decoder."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._previous_id: int | None = None

    def add(self, token_id: int) -> str:
        text = self._token_bytes.text_after(self._previous_id, token_id)
        if text:
            self._previous_id = token_id
        return text

    def flush(self) -> str:
        """What was held back, given that no token follows."""
        return ""

    def held_text(self, num_characters: int) -> str:
        """The end of what `flush` would give, if that is sound text."""
        return ""


class _ByteLevel(Detokenizer):
    def __init__(self, token_bytes: TokenBytes) -> None:
        super().__init__(token_bytes)
        self._decoder = _Utf8Decoder("replace")

    def add(self, token_id: int) -> str:
        return self._decoder.decode(self._token_bytes[token_id])

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class _ByteFallback(Detokenizer):
    """One bad byte turns its whole run of byte tokens into U+FFFD, so a run waits for its end."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        super().__init__(token_bytes)
        self._start_run()

    def add(self, token_id: int) -> str:
        data = self._token_bytes[token_id]
        if token_id in self._token_bytes.fallback_ids:
            self._extend_run(data)
            return ""
        return self.flush() + data.decode() if self._num_bytes and data else data.decode()

    def flush(self) -> str:
        text = "".join(self._characters) if self._is_sound() else "\ufffd" * self._num_bytes
        self._start_run()
        return text

    def held_text(self, num_characters: int) -> str:
        return "".join(self._characters[-num_characters:]) if self._is_sound() else ""

    def _start_run(self) -> None:
        self._num_bytes = 0
        self._characters: list[str] = []
        self._decoder = _Utf8Decoder()
        self._is_broken = False

    def _extend_run(self, byte: bytes) -> None:
        self._num_bytes += 1
        try:
            self._characters += self._decoder.decode(byte)
        except UnicodeDecodeError:
            self._is_broken = True

    def _is_sound(self) -> bool:
        return not self._is_broken and not self._decoder.getstate()[0]


def new_detokenizer(token_bytes: TokenBytes) -> Detokenizer:
    kinds = {Decoding.BYTE_LEVEL: _ByteLevel, Decoding.PIECES: _ByteFallback}
    return kinds.get(token_bytes.decoding, Detokenizer)(token_bytes)
