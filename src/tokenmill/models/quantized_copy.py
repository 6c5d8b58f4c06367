"""A 4-bit copy of a 16-bit model, which drafts for it on the CPU and shares its cache."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path

from torch import Tensor

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.machine import free_host_bytes, return_freed_memory
from tokenmill.backends.step import Batch, PendingTokens, Samples
from tokenmill.models.checkpoint import Overlay, open_checkpoint
from tokenmill.models.loading.source import LanguageModel
from tokenmill.models.memory import size_text
from tokenmill.models.protocol import Model
from tokenmill.models.tuned import TunedModel
from tokenmill.weights.int4 import quantize_int4
from tokenmill.weights.weight import AnyWeight

logger = logging.getLogger(__name__)

_MIN_WEIGHTS = 300_000_000
"""A smaller model's copy is wrong too often, and not enough quicker."""
_MIN_FREE_ROWS = 6
"""With fewer, arithmetic bounds a step, and fewer bits do not shorten it."""
_BYTES_PER_WEIGHT = 0.65
_SHARE_OF_FREE = 0.25
"""The cache may take half of the free memory, and the copy half of the rest."""
_MIN_FREE_BYTES = 512 << 20
_WATCH_SECONDS = 1.0
_QUIET_SECONDS = 0.5
"""For so long after a request, another is likely, or the end of the program."""
_REST_PER_WORK = 40
_POLL_SECONDS = 0.05


def would_pay(model: Model) -> bool:
    """With experts it would not: each drafted token has the model read more of them."""
    if not isinstance(model, TunedModel) or not isinstance(model.backend, CpuBackend):
        return False
    sizes = model.architecture.sizes
    return (
        model.formats <= {"bf16", "float"}
        and all(each.role != "expert" for each in sizes.slices.values())
        and sizes.num_weights >= _MIN_WEIGHTS
        and model.info.limits.free_rows >= _MIN_FREE_ROWS
    )


class QuantizedCopy:
    """Implements `Drafter`. A thread makes the copy, and drops it if memory gets short."""

    description = "a 4-bit copy of the model, made in the background if memory allows"

    def __init__(
        self, model: Model, path: Path, memory_share: float = 1.0, overlay: Overlay | None = None
    ) -> None:
        """`model` is one for which it `would_pay`, loaded from `path`."""
        assert isinstance(model, TunedModel)
        self._model, self._path, self._memory_share = model, path.absolute(), memory_share
        self._overlay, sizes = overlay, model.architecture.sizes
        # A matrix is read, rounded to a byte for each weight, and maybe joined to others.
        largest = max(each.size for each in sizes.slices.values())
        self._num_bytes = int(sizes.num_weights * _BYTES_PER_WEIGHT) + 4 * largest
        self._copy: TunedModel | None = None
        self._in_use = threading.Lock()
        self._stopping = threading.Event()
        self.is_settled = threading.Event()
        """Set once the copy is ready, or will never be."""
        self._thread: threading.Thread | None = None
        self._busy_at = self._resumed_at = self._checked_at = 0.0

    @property
    def is_ready(self) -> bool:
        return self._copy is not None

    def start(self, is_idle: Callable[[], bool]) -> None:
        """Once the model's cache is open. `is_idle` says that no request would be slowed."""
        self._thread = threading.Thread(
            target=self._run, args=(is_idle,), name="tokenmill-draft", daemon=True
        )
        self._thread.start()
        # A daemon thread that is inside torch when Python exits can abort the process.
        atexit.register(self._stop)

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        with self._in_use:
            if self._copy is None:
                raise MemoryError("The 4-bit copy has been dropped.")
            return self._copy.launch(batch, samples)

    def close(self) -> None:
        atexit.unregister(self._stop)
        self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        # The collector can close an `LLM` on any thread.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, is_idle: Callable[[], bool]) -> None:
        try:
            self._wait(_QUIET_SECONDS)
            self._check_memory(self._num_bytes / _SHARE_OF_FREE / self._memory_share)
            self._make_and_keep(lambda: self._pause(is_idle))
        except CancelledError:
            pass
        except MemoryError:
            logger.info(
                "Serving without a 4-bit copy to draft with, since its %s cannot be spared.",
                size_text(self._num_bytes),
            )
        except Exception as error:
            logger.warning("Serving without a 4-bit copy to draft with. %s", error)
        finally:
            self.is_settled.set()

    def _make_and_keep(self, pause: Callable[[], None]) -> None:
        model, architecture = self._model, self._model.architecture
        assert isinstance(model.backend, CpuBackend)
        self._resumed_at = time.monotonic()

        class Rounded(LanguageModel):
            def to_int4(self, values: Tensor, is_table: bool) -> AnyWeight:
                return quantize_int4(values, is_table, pause)

        checkpoint = open_checkpoint(self._path, self._overlay)
        checkpoint.maps_floats = False
        read = Rounded(checkpoint, architecture.family.naming, architecture.tied, "int4")
        backend = model.backend.twin()
        try:
            copy = TunedModel(architecture, read, backend, model.info.context_length)
            copy.open_cache(0)
            return_freed_memory()
            self._copy = copy
            self.is_settled.set()
            logger.info("A 4-bit copy of the model now drafts for it.")
            while True:
                self._wait(_WATCH_SECONDS)
                self._check_memory()
        finally:
            with self._in_use:
                self._copy = None
                backend.close()

    def _pause(self, is_idle: Callable[[], bool]) -> None:
        """Between short pieces of work. Beside requests, it rests far longer than it has worked."""
        now = time.monotonic()
        rest_until = now + (now - self._resumed_at) * _REST_PER_WORK
        while True:
            if now - self._checked_at >= _POLL_SECONDS * 4:
                self._check_memory()
            if not is_idle():
                self._busy_at = now
            if now >= min(rest_until, self._busy_at + _QUIET_SECONDS):
                break
            self._wait(min(_POLL_SECONDS, rest_until - now))
            now = time.monotonic()
        self._wait(0)
        self._resumed_at = now

    def _check_memory(self, needed: float = 0) -> None:
        self._checked_at = time.monotonic()
        if free_host_bytes() < max(needed, self._num_bytes / 2, _MIN_FREE_BYTES):
            raise MemoryError

    def _wait(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise CancelledError
