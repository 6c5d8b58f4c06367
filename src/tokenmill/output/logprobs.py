"""Log probabilities as values that survive JSON: of every token, and of the content's alone."""

import codecs
import sys
from collections import deque
from typing import Any

from tokenmill.backends.step import Token
from tokenmill.tokenizer.token_bytes import TokenBytes

LOWEST_LOGPROB = -9999.0
"""JSON has no minus infinity. OpenAI's API uses the same floor."""

Entry = dict[str, Any]


def json_safe(logprob: float | None) -> float:
    return float(logprob) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def spelled(data: bytes) -> str:
    # Interned, since a long reply names the same few thousand tokens again and again.
    return sys.intern(data.decode(errors="backslashreplace"))


def logprobs_entry(token: Token, token_bytes: TokenBytes) -> Entry:
    def describe(token_id: int, logprob: float | None) -> Entry:
        text = spelled(token_bytes[token_id])
        return {"token": text, "id": int(token_id), "logprob": json_safe(logprob)}

    return describe(token.id, token.logprob) | {"top": [describe(*other) for other in token.top]}


class ContentTokens:
    """Finds the tokens that an answer's content is made of, and each one's bytes in it.

    Give it each token as it is decoded, and then each part of the text, in order, as it is found to
    be content or not. Places count the bytes of `_text`, which drops what has been settled.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._tokens: deque[tuple[Entry, int]] = deque()
        """The unsettled tokens, each with the place at which it ends."""
        self._start = self._end = 0
        """The start of `_text`, and the end of the last token."""
        self._taken = b""
        """The first token's bytes in the content so far."""
        self._ready: list[tuple[Entry, bytes]] = []

    def add_token(self, entry: Entry, data: bytes, piece: str) -> None:
        """`piece` is the text that came out with it, which may lag behind its bytes."""
        self._text += piece.encode()
        decoded = self._start + len(self._text)
        if piece and data.decode(errors="ignore").encode() == data:
            self._end = decoded
        else:
            begins_character = codecs.utf_8_decode(data, "ignore", False)[1] < len(data)
            self._end = max(self._end + len(data), decoded + begins_character)
        self._tokens.append((entry, self._end))

    def add_rest(self, piece: str) -> None:
        """Text that the decoder held back, which belongs to the last token."""
        if piece and self._tokens:
            self.add_token(self._tokens.pop()[0], b"", piece)

    def settle(self, text: str, is_content: bool) -> None:
        data = text.encode()
        if (at := self._text.find(data)) >= 0:
            self._advance(at, False)
            self._advance(len(data), is_content)

    def take(self, is_last: bool) -> list[tuple[Entry, bytes]]:
        if is_last and self._tokens:
            self._release()
        ready, self._ready = self._ready, []
        return ready

    def _advance(self, num_bytes: int, is_content: bool) -> None:
        goal = self._start + num_bytes
        while self._tokens and self._start < goal:
            end = self._tokens[0][1]
            size = max(0, min(end, goal) - self._start)
            if is_content:
                self._taken += self._text[:size]
            del self._text[:size]
            self._start += size
            if end <= self._start:
                self._release()

    def _release(self) -> None:
        entry, _ = self._tokens.popleft()
        if self._taken:
            self._ready.append((entry, self._taken))
        self._taken = b""
