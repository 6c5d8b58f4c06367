"""Time and memory at ten times the prompt, the output and the queue."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from benchmarks.inputs import model_folder, passages, tokenizer
from benchmarks.timing import Figures
from benchmarks.worker import peak_resident_bytes
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

_SHAPES = [(1, 512, 1), (1, 5120, 1), (1, 16, 256), (1, 16, 2560), (64, 16, 8), (640, 16, 8)]
_COULD_GROW = {"frequency_penalty": 0.3, "stop_sequences": ["never said", "nor this"]}


def growth(model: str, rounds: int) -> Figures:
    """One run of each shape. Time outside the kernels is what attention cannot account for."""
    for count, prompt, output in _SHAPES:
        texts = tokenizer(model).decode_batch(passages(model, count, prompt))
        inputs = {"min_tokens": output, "max_tokens": output, "seed": 0, **_COULD_GROW}
        with closing(Service(model_folder(model), Settings())) as service:
            Path("/proc/self/clear_refs").write_text("5")
            before = peak_resident_bytes()
            seconds, in_kernels = _run(service, [{"prompt": text, **inputs} for text in texts])
            grown = peak_resident_bytes() - before
        tokens = count * (prompt + output)
        yield (
            f"{count} × {prompt} in, {output} out",
            f"{1e3 * seconds / tokens:.2f} ms a token, {1e6 * (seconds - in_kernels) / tokens:.0f} "
            f"µs of it outside the kernels; {grown / 1e6:.0f} MB more memory",
        )


def _run(service: Service, requests: list[dict[str, object]]) -> tuple[float, float]:
    in_kernels, run = 0.0, Runtime.run

    def timed_run(*arguments: object) -> None:
        nonlocal in_kernels
        start = time.perf_counter()
        run(*arguments)
        in_kernels += time.perf_counter() - start

    def predict(inputs: dict[str, object]) -> None:
        prediction = Prediction(service)
        list(prediction.stream(prediction.validate(inputs)))

    with patch.object(Runtime, "run", timed_run), ThreadPoolExecutor(len(requests)) as callers:
        start = time.perf_counter()
        list(callers.map(predict, requests))
        return time.perf_counter() - start, in_kernels
