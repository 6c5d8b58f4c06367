"""ik_llama.cpp's C interface, from a folder where it was built with shared libraries."""

import ctypes
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.engines.lockstep import Lockstep


class Adapter(Lockstep):
    def __init__(self, folder: str, path: str, repacks: bool, threads: int) -> None:
        root, source = Path(folder).absolute(), Path(__file__).with_suffix(".c")
        with TemporaryDirectory() as scratch:
            flags = [f"-I{root}/include", f"-I{root}/ggml/include", "-shared", "-fPIC"]
            library = next(root.rglob("libllama.so"))
            flags += [library, f"-Wl,-rpath,{library.parent}", "-o", f"{scratch}/adapter.so"]
            subprocess.run(["cc", source, *flags], check=True)
            self._library = ik = ctypes.CDLL(f"{scratch}/adapter.so")
        # Unlike a plain integer, a pointer is passed back whole.
        ik.open_model.restype = ik.open_context.restype = ctypes.POINTER(ctypes.c_byte)
        ik.llama_get_logits_ith.restype = ctypes.POINTER(ctypes.c_float)
        ik.llama_backend_init()
        self._model, self._threads = ik.open_model(path.encode(), repacks), threads
        self._shape: tuple[int, int] | None = None

    def prepare(self, num_sequences: int, length: int) -> None:
        if self._shape == (num_sequences, length):
            self._library.llama_kv_cache_clear(self._context)
            return
        if self._shape:
            self._library.llama_free(self._context)
        self._shape = (num_sequences, length)
        self._context = self._library.open_context(self._model, *self._shape, self._threads)

    def _decode(self, feeds: list[list[int]], position: int, every_row: bool) -> int:
        tokens = np.array(feeds, np.int32)
        return self._library.decode(
            self._context, tokens.ctypes, *tokens.shape, position, every_row
        )

    def _logits(self, row: int) -> np.ndarray:
        logits = self._library.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(logits, (self._library.llama_n_vocab(self._model),))
