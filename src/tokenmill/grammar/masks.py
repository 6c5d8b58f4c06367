"""Runs llguidance in a child process: one grammar, and the masks of the outputs that follow it.

llguidance counts its fuel only after each derivative of a regex, and one derivative can take
gigabytes. A long chain of `$ref`s overflows its stack. Either would end the server's process.

The parent sends the grammar, and whether it is new, and then lists of `Step`s. It gets a list of
`Mask`s for the start, and for each list. Before one it may get a text, which it has to tokenize.
"""

import os
import random
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.children import Main, limit_memory, limit_time, lower_priority, memory_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILE_SECONDS = 5
TOKEN_SECONDS = 1
MAX_BYTES = 128 << 20
NOT_TEXT = b"\xff"
"""Begins the name of a token that no text can match."""

_LOOKAHEAD = 512
"""Characters. Each mask asks for all the remaining forced text, and uses only its first token."""
_WALKED_BYTES = 64
_USUAL_SECONDS = 0.005
_MAX_OVERDRAFT_SECONDS = 0.25
"""A process whose masks take so much longer than usual, in all, has its priority lowered."""

Step = tuple[int, list[int] | None, int | None]
"""An output's number, its new tokens, and any output of which it starts as a copy.

With None for tokens the output has ended, and gets no answer.
"""


class Mask(NamedTuple):
    bits: bytes = b""
    is_complete: bool = False
    objection: str = ""
    """llguidance's report of an error."""
    process_bytes: int = 0


class _Vocabulary:
    """The very bytes that the detokenizer will send, as `TokenizerWrapper` reads them."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int) -> None:
        self.eos_token_id, self.tokens = end_id, tokens
        self.encode: Callable[[str], list[int]] = lambda _: []
        self.single_bytes = {token[0]: i for i, token in enumerate(tokens) if len(token) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that the grammar forces, so that it is spelled as the model expects."""
        if not isinstance(text, str):
            raise TypeError("The wrapper tries bytes first, to learn what to pass.")
        text = text[:_LOOKAHEAD]
        wanted = text.encode()
        # SentencePiece puts a space before a text, but not after a line break.
        for prefix in ("", "\n"):
            ids = self.encode(prefix + text)
            pieces = [self.tokens[i] if i < len(self.tokens) else NOT_TEXT for i in ids]
            first, size = len(ids), 0
            while first and size < len(wanted):
                first -= 1
                size += len(pieces[first])
            if b"".join(pieces[first:]) == wanted:
                return ids[first:]
        return [self.single_bytes[byte] for byte in wanted if byte in self.single_bytes]


def index_vocabulary(tokens: list[bytes], end_ids: list[int]) -> Main:
    """Runs once, in the process of which the others are copies."""
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary = _Vocabulary(tokens, end_ids[0])
    index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_ids)
    return partial(_serve, vocabulary, index, len(end_ids))


def _serve(
    vocabulary: _Vocabulary,
    index: "LLTokenizer",
    num_end_ids: int,
    parent: Connection,
) -> None:
    @lru_cache(1024)
    def encode(text: str) -> list[int]:
        parent.send(text)
        return list(parent.recv())

    def mask_of(matcher: "LLMatcher") -> Mask:
        bits = matcher.compute_bitmask()  # Only the mask shows that no token can follow.
        return Mask(bits, matcher.is_stopped(), matcher.get_error(), memory_bytes() - inherited)

    vocabulary.encode, inherited = encode, memory_bytes()
    limit_memory(MAX_BYTES)
    source, is_new = parent.recv()
    limit_time(COMPILE_SECONDS)
    start = _compile(index, source)
    if is_new and (objection := _walk(start.deep_copy(), list(vocabulary.single_bytes.values()))):
        return parent.send([Mask(objection=objection)])
    limit_time(COMPILE_SECONDS)
    first = mask_of(start)
    # llguidance stops only after a token, even where the one match is the empty text.
    is_only_empty = start.is_accepting() and int.from_bytes(first.bits).bit_count() <= num_end_ids
    parent.send([first._replace(is_complete=is_only_empty)])

    outputs: dict[int, LLMatcher] = {}
    overdraft, give_way = 0.0, cache(partial(lower_priority, os.getpid()))
    while True:
        steps, masks = parent.recv(), []
        started = time.process_time()
        for number, token_ids, original in steps:
            if token_ids is None:
                del outputs[number]
                continue
            if number not in outputs:
                outputs[number] = (start if original is None else outputs[original]).deep_copy()
            for token_id in token_ids:
                limit_time(TOKEN_SECONDS)
                outputs[number].consume_token(token_id)
            masks.append(mask_of(outputs[number]))
        if masks:  # One message for all, since a message costs more than a usual mask.
            parent.send(masks)
        spent = time.process_time() - started
        overdraft = max(0.0, overdraft + spent - len(masks) * _USUAL_SECONDS)
        if overdraft > _MAX_OVERDRAFT_SECONDS:
            give_way()


def _compile(index: "LLTokenizer", source: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # Verbose errors would quote the output. Each lexer state takes up to 2 kB.
    limits = LLParserLimits(max_items_in_row=8000, max_lexer_states=50_000, verbose_errors=False)
    return LLMatcher(index, source, log_level=0, limits=limits)


def _walk(matcher: "LLMatcher", byte_ids: list[int]) -> str:
    """Goes a little way, byte by byte, for an objection while the grammar can still be loosened."""
    if matcher.is_error() or matcher.get_grammar_warnings():
        return matcher.get_error() or matcher.get_grammar_warnings()[0]
    draw = random.Random(0)
    draw.shuffle(byte_ids)
    for _ in range(_WALKED_BYTES):
        cut = draw.randint(0, len(byte_ids))
        allowed = (i for i in byte_ids[cut:] + byte_ids[:cut] if matcher.validate_tokens([i]))
        if (token_id := next(allowed, None)) is None or not matcher.consume_token(token_id):
            break
    if not matcher.is_stopped():
        matcher.compute_bitmask()  # Only a mask shows a dead end, or that masks cost too much.
    return matcher.get_error()
