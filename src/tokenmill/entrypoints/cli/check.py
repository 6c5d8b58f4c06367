"""`tokenmill check`: does this machine serve the model rightly, and how fast?"""

import platform
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch

from tokenmill.backends import machine
from tokenmill.backends.selection import open_backend
from tokenmill.backends.selfcheck import SelfCheck
from tokenmill.errors import SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.options import backend_options
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings, read_settings

_OUTPUT_TOKENS = 32
_CROWD = 16


def run(model: str | None) -> None:
    for line in _report(read_settings(model=model)):
        print(line, flush=True)


def _report(settings: Settings) -> Iterator[str]:
    """Raises `SetupError` at the first check that fails."""
    has_gpu = torch.cuda.is_available()
    yield (
        f"Machine   {platform.machine()}, {machine.available_threads()} threads, "
        f"{machine.free_host_bytes() / 2**30:.1f} GiB free, "
        f"{torch.cuda.get_device_name() if has_gpu else 'no CUDA device'}, "
        f"torch {torch.__version__}"
    )
    backend = open_backend(backend_options(settings), settings.quantize)
    automatic = f"chosen because there is {'a' if has_gpu else 'no'} CUDA device"
    reason = automatic if settings.backend == "auto" else "set by TOKENMILL_BACKEND"
    is_fallback = settings.backend == "auto" and backend.name == "reference"
    yield f"Back end  {backend.description} ({'the fallback' if is_fallback else reason})"

    agreement = SelfCheck(backend, settings.quantize).run()
    if not agreement.holds:
        raise SetupError(f"Kernels   FAILED: {agreement} Set TOKENMILL_BACKEND=reference.")
    yield f"Kernels   ok: {agreement}"

    folder = find_model(settings.model)
    yield f"Model     {folder}"
    with closing(Service(folder, settings)) as service:
        yield from (f"          {line}" for line in service.describe())
        if not service.generator:
            return
        _measure(service, 1)
        speed, first_token = _measure(service, 1)
        yield f"Speed     {speed:.0f} tokens/s alone, the first after {first_token * 1000:.0f} ms"
        yield f"          {_measure(service, _CROWD)[0]:.0f} tokens/s for {_CROWD} at once"


def _measure(service: Service, num_requests: int) -> tuple[float, float]:
    """Output tokens a second, and the first request's seconds to its first token."""
    num_tokens = max(1, min(_OUTPUT_TOKENS, service.limits.context_length // 2))

    def predict(seed: int) -> dict[str, Any]:
        prediction = Prediction(service)
        inputs = {"prompt": "Once", "prompt_template": "{prompt}", "seed": seed}
        validated = prediction.validate(
            inputs | {"min_tokens": num_tokens, "max_tokens": num_tokens}
        )
        list(prediction.stream(validated))
        return prediction.metrics

    started = time.perf_counter()
    with ThreadPoolExecutor(num_requests) as pool:
        results = list(pool.map(predict, range(num_requests)))
    seconds = time.perf_counter() - started
    total = sum(metrics["output_token_count"] for metrics in results)
    return total / seconds, results[0]["time_to_first_token"]
