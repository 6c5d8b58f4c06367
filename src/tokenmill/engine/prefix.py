"""Names each full page of a sequence by everything up to the page's end."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from tokenmill.backends.step import PAGE_SIZE
from tokenmill.engine.request import Request


class PageKeys:
    """A chain of cryptographic hashes: no caller can make a prompt that gets another's pages."""

    def __init__(self, tokens: Sequence[int], request: Request, salt: int = 0) -> None:
        """`tokens` may grow. Keys with different salts or cache scopes never match."""
        self._root = blake2b(salt.to_bytes(20) + request.cache_scope, digest_size=20).digest()
        if adapter := request.adapter:
            named = self._root + float(adapter.scale).hex().encode() + b":" + adapter.digest
            self._root = blake2b(named, digest_size=20, person=b"adapter").digest()
        self._tokens = tokens
        self._keys: list[bytes] = []
        self._span_marks: dict[int, bytes] = {}
        for span in request.spans:
            page = span.start // PAGE_SIZE
            mark = b"%d-%d:%s;" % (span.start, span.end, span.digest.hex().encode())
            self._span_marks[page] = self._span_marks.get(page, b"") + mark

    def __getitem__(self, page: int) -> bytes:
        keys = self._keys
        for index in range(len(keys), page + 1):
            tokens = array("i", self._tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            before = keys[-1] if keys else self._root
            content = before + tokens.tobytes() + self._span_marks.get(index, b"")
            keys.append(blake2b(content, digest_size=20).digest())
        return keys[page]
