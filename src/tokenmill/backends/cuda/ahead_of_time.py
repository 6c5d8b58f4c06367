"""Compiles for a card that is not there, so that a start on that card compiles nothing."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import triton
from triton.backends.nvidia import driver as nvidia

from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.card import Card, sizes_for
from tokenmill.backends.cuda.kernel_cache import use_portable_cache
from tokenmill.backends.cuda.precompile import DryDevice, building, start_builds
from tokenmill.backends.cuda.startup_check import made_up_model
from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.weights.weight import Quantization


@contextmanager
def compiling_backend(
    card: Card, folder: Path, options: BackendOptions, quantize: Quantization | None
) -> Iterator[Backend]:
    """A back end that keeps no weight and runs nothing. Load a model into it, and ask for its
    `cache_budget`. Once this is left, `folder` has every kernel that those would have launched.

    The process can use no real card afterwards.
    """
    use_portable_cache(only=folder)
    triton.knobs.compilation.store_binary_only = True
    triton.knobs.nvidia.libcuda_path = _stub_libcuda().name
    driver, number = nvidia.CudaDriver(), object()
    # Triton remembers its builds by device, and one that it remembers would not reach the folder.
    driver.get_current_device = lambda: number
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: divmod(card.capability, 10)
    triton.runtime.driver.set_active(driver)
    with building(options.threads or available_threads()):
        yield _CompilingBackend(card, options, quantize)


class _CompilingBackend(CudaBackend):
    def __init__(self, card: Card, options: BackendOptions, quantize: Quantization | None) -> None:
        self._seen: set[Hashable] = set()
        super().__init__(DryDevice(card), options, sizes_for(card), self._build)
        made_up_model(self._device, options, self._sizes, quantize, self._build)

    def free_bytes(self) -> int:
        """The same kernels serve the card's larger siblings, so no model is too large."""
        return sys.maxsize

    def check(self, vocab_size: int) -> None:
        self._build(trials.of_sampler(vocab_size, vocab_size))

    def _build(self, trial: trials.Trial) -> None:
        if trial.key not in self._seen:
            self._seen.add(trial.key)
            start_builds(self._device, self._sizes, trial)


@cache
def _stub_libcuda() -> TemporaryDirectory[str]:
    """Triton links its launchers to the driver's library, and loads each one that it builds.

    A linker may drop a library that defines nothing of use, so this one has all of the names.
    """
    folder, name = TemporaryDirectory(), "libcuda.so.1"
    header = Path(nvidia.include_dirs[0], "cuda.h").read_text()
    functions = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    source = "".join(f"int {each}(void) {{ return 100; /* No device. */ }}\n" for each in functions)
    library = str(Path(folder.name, name))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", library, "-x", "c", "-"]
    subprocess.run([os.environ.get("CC", "gcc"), *flags], input=source, text=True, check=True)
    ctypes.CDLL(library)
    return folder
