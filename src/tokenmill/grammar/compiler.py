"""Compiles grammars on the caller's thread, within limits, and remembers the recent ones."""

from __future__ import annotations

import contextlib
import hashlib
import os
import select
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache

from tokenmill.engine.request import Matcher
from tokenmill.errors import Code, RequestError
from tokenmill.grammar.grammar import Grammar
from tokenmill.grammar.matcher import GrammarMatcher, bad_constraint, reason_in
from tokenmill.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_WAIT_SECONDS = 60
_MAX_AT_ONCE = 2
_MAX_CACHED = 64
_MAX_OBJECTIONS = 1024
_MAX_CACHED_BYTES = 64 << 20
POLL_SECONDS = 0.05


class Compiler:
    """Safe on any thread. llguidance is loaded by the first request that needs it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_ids: tuple[int, ...],
        call_ids: Callable[[], frozenset[int]],
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._call_ids = call_ids
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()
        self._cache: OrderedDict[bytes, tuple[LLMatcher, int]] = OrderedDict()
        self._objections: LRUCache[bytes, str] = LRUCache(_MAX_OBJECTIONS)
        self._cache_lock = threading.Lock()
        self._turns = threading.Semaphore(_MAX_AT_ONCE)

    def compile(self, grammar: Grammar, cancelled: Callable[[], bool]) -> Callable[[], Matcher]:
        key = hashlib.sha256(grammar.source.encode()).digest()
        compiled = self._recall(key, grammar)
        if compiled is None:
            wait_until(lambda: self._turns.acquire(timeout=POLL_SECONDS), cancelled)
            try:
                # Another request may have compiled it in the meantime.
                if (compiled := self._recall(key, grammar)) is None:
                    size, objection = _run_trial(grammar, cancelled)
                    if objection:
                        with self._cache_lock:
                            self._objections[key] = objection
                        raise bad_constraint(grammar.input_name, objection)
                    compiled = self._build(grammar)
                    self._remember(key, compiled, max(size, len(grammar.source)))
            finally:
                self._turns.release()
        return partial(self._start, compiled, grammar.input_name)

    def _start(self, compiled: LLMatcher, input_name: str) -> Matcher:
        return GrammarMatcher(compiled, input_name, len(self._end_ids))

    def _recall(self, key: bytes, grammar: Grammar) -> LLMatcher | None:
        with self._cache_lock:
            # A schema that has to be loosened fails in the same way with each request.
            if key in self._objections:
                raise bad_constraint(grammar.input_name, self._objections[key])
            if key not in self._cache:
                return None
            self._cache.move_to_end(key)
            return self._cache[key][0]

    def _remember(self, key: bytes, compiled: LLMatcher, size: int) -> None:
        with self._cache_lock:
            self._cache[key] = compiled, size
            while len(self._cache) > _MAX_CACHED or (
                sum(size for _, size in self._cache.values()) > _MAX_CACHED_BYTES
            ):
                self._cache.popitem(last=False)

    def vocabulary(self) -> LLTokenizer:
        """llguidance holds the GIL while it indexes the tokens, so a server asks at start-up."""
        from tokenmill.grammar.vocabulary import build_vocabulary

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = build_vocabulary(
                    self._tokenizer, self._vocab_size, self._end_ids, self._call_ids()
                )
            return self._vocabulary

    def _build(self, grammar: Grammar) -> LLMatcher:
        from llguidance import LLMatcher

        from tokenmill.grammar.trial import parser_limits

        compiled = LLMatcher(self.vocabulary(), grammar.source, log_level=0, limits=parser_limits())
        if compiled.is_error():
            raise bad_constraint(grammar.input_name, reason_in(compiled.get_error()))
        self._start(compiled, grammar.input_name)  # Raises if no output can even begin.
        return compiled


def _run_trial(grammar: Grammar, cancelled: Callable[[], bool]) -> tuple[int, str]:
    """Returns the bytes that the compiled grammar takes, and any objection to it."""
    import llguidance

    from tokenmill.grammar import trial

    # The interpreter may not find llguidance by itself, if this process was given its path.
    environment = os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parents[1])}
    command = [sys.executable, "-P", trial.__file__]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=nowhere, env=environment
    ) as process:
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(grammar.source.encode())
            answer = select.poll()
            answer.register(process.stdout)
            wait_until(lambda: bool(answer.poll(POLL_SECONDS * 1000)), cancelled)
            size, _, objection = process.stdout.read().decode(errors="replace").partition("\n")
            status = process.wait()
        finally:
            process.kill()
    if status > 0:
        raise RuntimeError(f"The grammar's trial ended with status {status}.")
    if status < 0:
        return 0, f"compiling it takes more than {trial.MAX_SECONDS} s, or too much memory"
    return int(size), objection and reason_in(objection)


def wait_until(is_ready: Callable[[], bool], cancelled: Callable[[], bool]) -> None:
    """`is_ready` does the waiting, a little at a time."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while not is_ready():
        if cancelled():
            raise CancelledError
        if time.monotonic() > deadline:
            raise RequestError(
                Code.OVERLOADED, "The server is too busy to apply a constraint. A retry can help."
            )
