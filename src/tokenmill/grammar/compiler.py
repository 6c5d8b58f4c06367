"""Has new grammars compiled, a few at a time, and remembers what came of the recent ones."""

import hashlib
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial

from cachetools import LRUCache

from tokenmill.children import POLL_SECONDS, Cancelled, ChildEndedError, ForkServer, wait_until
from tokenmill.engine.request import Matcher
from tokenmill.grammar.masks import COMPILE_SECONDS, NOT_TEXT, Mask, index_vocabulary
from tokenmill.grammar.matcher import GrammarMatcher, Workers, bad_constraint, reason_in
from tokenmill.tokenizer.tokenizer import Tokenizer

_MAX_CACHED = 256
_LARGE_CHARACTERS = 20_000


class Turns:
    """Lets few threads at a time do a kind of work. With two, one costly input holds up nobody."""

    def __init__(self, count: int = 2) -> None:
        self._count = count
        self._free: dict[Hashable, threading.Semaphore] = {}

    @contextmanager
    def take(self, cancelled: Cancelled, queue: Hashable = None) -> Iterator[bool]:
        """Says whether it had to wait. Each of a few queues, as of callers, has its own turns."""
        free = self._free.setdefault(queue, threading.Semaphore(self._count))
        if is_crowded := not free.acquire(blocking=False):
            wait_until(lambda: free.acquire(timeout=5 * POLL_SECONDS), cancelled)
        try:
            if is_crowded and cancelled():
                raise CancelledError
            yield is_crowded
        finally:
            free.release()


class Compiler:
    """Safe on any thread. The first grammar starts the processes, unless `warm_up` has."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_ids: tuple[int, ...],
        call_ids: Callable[[], frozenset[int]],
    ) -> None:
        """Special tokens are not text, but for `call_ids`, with which a model writes a call."""
        self.writing = Turns()
        """For turning schemas into grammars: each thread that does competes for the GIL."""
        self._compiling = Turns()
        self._tokenizer, self._vocab_size, self._call_ids = tokenizer, vocab_size, call_ids
        # llguidance needs an end token. One past the model's last can never be drawn.
        self._end_ids = list(end_ids) or [vocab_size]
        self._workers: Workers | None = None
        self._verdicts: LRUCache[bytes, Mask] = LRUCache(_MAX_CACHED)
        self._lock = threading.Lock()

    def compile(
        self,
        input_name: str,
        source: str,
        cancelled: Cancelled,
        caller: str | None = None,
        scope: bytes = b"",
    ) -> Callable[[], Matcher]:
        """Each cache `scope` compiles for itself, or the time would tell what another had sent."""
        workers, key = self._started(), hashlib.sha256(scope + source.encode()).digest()
        source = sys.intern(source)  # Workers are then found without comparing texts.
        if not (first := self._recall(key)):
            queue = caller, len(source) > _LARGE_CHARACTERS
            with self._compiling.take(cancelled, queue) as is_crowded:
                # Another request may have compiled it in the meantime.
                first = self._recall(key) or _try_out(workers, source, cancelled, is_crowded)
                with self._lock:
                    self._verdicts[key] = first
        if first.objection:
            raise bad_constraint(input_name, first.objection)
        # Through `self`, so that the workers last as long as a request that needs them.
        return lambda: GrammarMatcher(self._started(), source, first, input_name)

    def warm_up(self) -> None:
        """Indexes the tokens now, so that the first constraint does not wait for that."""
        self._started().forks.fork().close()

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _recall(self, key: bytes) -> Mask | None:
        with self._lock:
            return self._verdicts.get(key)

    def _started(self) -> Workers:
        with self._lock:
            if self._workers is None:
                tokenizer, ends = self._tokenizer, self._end_ids
                not_text = (tokenizer.special_ids - self._call_ids()) | set(ends)
                tokens = [
                    (i not in not_text and tokenizer.token_bytes[i]) or NOT_TEXT + b"<[%d]>" % i
                    for i in range(max(self._vocab_size, ends[0] + 1))
                ]
                forks = ForkServer(partial(index_vocabulary, tokens, ends))
                self._workers = Workers(forks, tokenizer.encode)
                weakref.finalize(self, self._workers.close)
            return self._workers


def _try_out(
    workers: Workers, source: str, cancelled: Cancelled, is_crowded: bool, may_retry: bool = True
) -> Mask:
    """Gives a verdict on the grammar, which a process that was killed from outside is not."""
    try:
        first = workers.try_out(source, cancelled, is_crowded)
    except ChildEndedError as error:
        if error.is_over_limit:
            reason = f"compiling it takes more than {COMPILE_SECONDS} s, or too much memory"
            return Mask(objection=reason)
        if may_retry:
            return _try_out(workers, source, cancelled, is_crowded, may_retry=False)
        raise
    return Mask(objection=reason_in(first.objection)) if first.objection else first
