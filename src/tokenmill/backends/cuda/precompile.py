"""Compiles a model's kernels on all cores while its weights load."""

import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.jit import JITCallable

from tokenmill.backends.cuda.card import Card, Sizes
from tokenmill.backends.cuda.choices import Choices
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.packing import Bucket, bucket_sizes
from tokenmill.backends.cuda.trials import Trial

Size = tuple[int, int]
"""A bucket's rows and logit rows."""

_SEVERAL_ROWS = 4

if sys.version_info < (3, 12):
    # Its `ast.parse` can raise SystemError while another thread is in it (cpython#106905).
    _parse, _parsing = JITCallable.parse, Lock()

    def _parse_in_turn(function: JITCallable) -> Any:
        with _parsing:
            return _parse(function)

    JITCallable.parse = _parse_in_turn


class DryDevice(Device):
    """Has no memory and runs nothing. It notes each launch, and starts its build."""

    def __init__(self, card: Card, choices: Choices | None = None) -> None:
        self.card, self.choices = card, choices or Choices()
        self.where = torch.device("meta")
        self.builds: list[Any] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        yield

    def pinned(self, num_words: int) -> Tensor:
        return torch.empty(num_words, dtype=torch.int32)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def drop_graphs(self) -> None:
        """A dry device captures no graph."""

    def synchronize(self) -> None:
        """No work is ever queued."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        types = tuple(getattr(each, "dtype", type(each)) for each in arguments)
        self.builds.append((kernel, types, frozenset(settings.items())))
        kernel.run(*arguments, grid=grid, warmup=True, **settings)

    def matmul(self, *arguments: Any) -> None:
        self.builds.append("matmul")

    def scaled_matmul(self, *arguments: Any) -> None:
        self.builds.append("scaled_matmul")


def start_builds(like: Device, sizes: Sizes, trial: Trial) -> list[Size]:
    """Gives a small step for each set of builds that any step would launch."""
    smallest: dict[Hashable, Size] = {}
    for size in sorted(dict(bucket_sizes(sizes.limits)).items(), key=_several_rows_first):
        device = DryDevice(like.card, like.choices)
        bucket = Bucket(size, sizes.limits.max_sequences, 1, trial.needs)
        words = device.empty(len(bucket.padding), dtype=torch.int32)
        step = bucket.step(words, words, trial.needs.has_adapters)
        trial.launch(device, device.empty(size[0], trial.width), step)
        smallest.setdefault(tuple(device.builds), size)
    return list(smallest.values())


def _several_rows_first(size: Size) -> tuple[bool, Size]:
    return size[0] < _SEVERAL_ROWS, size


class _Builders(ThreadPoolExecutor):
    """Triton's passes let go of the GIL, and its assembler is a process of its own."""

    def submit(self, build: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        def build_with_launcher() -> Any:
            kernel = build(*arguments, **named)
            # Triton 3.6 compiles C for each kernel's first launch, unless that is in its cache.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build_with_launcher)


@contextmanager
def building(num_threads: int, ignore_errors: bool = False) -> Iterator[None]:
    """This thread's dry launches only start their builds. Leaving waits for all of them.

    With `ignore_errors`, a build that fails does so again at its launch, where the start-up check
    can drop its candidate.
    """
    with _Builders(num_threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=ignore_errors):
        yield


class Precompiler:
    def __init__(self, device: Device, sizes: Sizes, num_threads: int) -> None:
        self._device, self._sizes = device, sizes
        self._waiting: SimpleQueue[Trial | None] = SimpleQueue()
        self._steps: dict[Hashable, list[Size]] = {}
        self._error: Exception | None = None
        self._thread = Thread(target=self._run, args=[num_threads], name="compile", daemon=True)
        self._thread.start()

    def add(self, trial: Trial) -> None:
        """Returns at once. Only the first layer of each kind counts, and none after `finish`."""
        if self._thread.is_alive():
            self._waiting.put(trial)

    def finish(self) -> dict[Hashable, list[Size]]:
        """Waits for all builds. Gives, for each trial's key, the steps that reach its builds."""
        self._waiting.put(None)
        self._thread.join()
        # Trials hold weights, and so does an error's traceback.
        self._waiting = SimpleQueue()
        error, self._error = self._error, None
        if error:
            raise error
        return self._steps

    def _run(self, num_threads: int) -> None:
        device = self._device
        try:
            # Triton builds for the calling thread's current device.
            with device.active(), building(num_threads, ignore_errors=True):
                for trial in iter(self._waiting.get, None):
                    if trial.key not in self._steps:
                        self._steps[trial.key] = start_builds(device, self._sizes, trial)
        except Exception as error:
            self._error = error
