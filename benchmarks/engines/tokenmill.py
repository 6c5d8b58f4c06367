"""Tokenmill in process, with the prefix cache and speculation off."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from benchmarks.worker import Stream
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.generation import Generation
from tokenmill.engine.request import Request
from tokenmill.models.loader import load_model
from tokenmill.models.options import ModelOptions
from tokenmill.weights.weight import Quantization

_READERS = ThreadPoolExecutor(64)


def start_engine(
    folder: Path,
    threads: int | None = None,
    quantize: Quantization | None = None,
    kv_cache_dtype: Literal["auto", "int8"] = "auto",
    **options: Any,
) -> Engine:
    backend = BackendOptions("cpu", threads=threads)
    model = load_model(
        folder, ModelOptions(backend, quantize=quantize, kv_cache_dtype=kv_cache_dtype)
    )
    options = {"prefix_cache": False, "speculation": False} | options
    return Engine(model, EngineOptions(**options))


def read(generation: Generation) -> Stream:
    return [(token.id, time.perf_counter()) for update in generation for token in update.tokens]


def run(engine: Engine, requests: Iterable[Request]) -> list[Stream]:
    """Each stream has a reader thread, as it has in the server."""
    return list(_READERS.map(read, [engine.submit(request) for request in requests]))


class Adapter:
    def __init__(self, folder: str, threads: int, quantize: Quantization | None = None) -> None:
        self._engine = start_engine(Path(folder), threads, quantize)

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        return run(self._engine, [Request(tuple(prompt), num_tokens) for prompt in prompts])
