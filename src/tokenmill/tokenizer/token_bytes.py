"""The bytes that each token adds to a text."""

import json
from enum import Enum, auto

import tokenizers


class Decoding(Enum):
    BYTE_LEVEL = auto()
    """Any token may hold part of a character."""
    PIECES = auto()
    """SentencePiece: whole characters, and perhaps a token for each byte that they leave out."""
    CONTEXTUAL = auto()
    """A token's text depends on the token before it."""


def _byte_level_alphabet() -> dict[str, int]:
    """Visible Latin-1 characters stand for themselves; the other bytes follow from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}


ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Token id to bytes, filled as it is used. An id outside the vocabulary has none."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._pipeline = pipeline
        self._added = pipeline.get_added_tokens_decoder()
        decoder = json.loads(pipeline.decoder.__getstate__()) if pipeline.decoder else {"type": ""}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        if steps == {"ByteLevel"}:
            self.decoding = Decoding.BYTE_LEVEL
        elif steps <= {"ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}:
            self.decoding = Decoding.PIECES
        else:
            self.decoding = Decoding.CONTEXTUAL
        spellings = [f"<0x{byte:02X}>" for byte in range(256)] if "ByteFallback" in steps else []
        self.fallback_ids = frozenset(map(pipeline.token_to_id, spellings)) - {None}
        """SentencePiece's byte tokens."""
        # Decoders strip a text's first space, so a token is decoded behind another.
        self._anchor: int = pipeline.encode("a", add_special_tokens=False).ids[-1]

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = found = self._look_up(token_id)
        return found

    def text_after(self, previous_id: int | None, token_id: int) -> str:
        before = [self._anchor if previous_id is None else previous_id]
        both: str = self._pipeline.decode([*before, token_id], skip_special_tokens=False)
        return both[len(self._pipeline.decode(before, skip_special_tokens=False)) :]

    def _look_up(self, token_id: int) -> bytes:
        spelling: str | None = self._pipeline.id_to_token(token_id)
        if spelling is None:
            return b""
        if self.decoding is Decoding.BYTE_LEVEL:
            if self._is_plain_text(token_id, spelling):
                return spelling.encode()
            try:
                return bytes(map(ALPHABET.__getitem__, spelling))
            except KeyError:
                return spelling.encode()
        if token_id in self.fallback_ids:
            return bytes.fromhex(spelling[3:5])
        return self.text_after(None, token_id).encode()

    def _is_plain_text(self, token_id: int, spelling: str) -> bool:
        """In an added token `ü` is that letter, though the library decodes it as the byte 0xFC."""
        if (added := self._added.get(token_id)) is None:
            return False
        # An ordinary token that is added again keeps its id, and merges still give it for bytes.
        if not added.special and self._pipeline.model.id_to_token(token_id) is not None:
            return False
        # Some are added in the alphabet's own spelling of a space and a newline.
        return not spelling.replace("Ġ", "").replace("Ċ", "").isascii()
