"""Takes measurements in a process of its own, and appends each to a file as a line of JSON.

So a contender that hangs or crashes costs only the figures that it had not yet given.
"""

import gc
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.plan import (
    CHECKED,
    FULL,
    TOKENMILL_VARIANTS,
    TOY,
    TRANSFORMERS,
    Generate,
    Plan,
    Shape,
    Workload,
    bytes_per_weight,
)
from benchmarks.gpu.weights import number_format, transformers_model

Record = dict[str, Any]

_ENOUGH_SECONDS = 4.0
"""No further run of a workload starts after this much of it has been timed."""
_CHECKED_REQUESTS = 4
"""Of each workload, spread over its batch."""
_WEIGHTS_SHARE = 0.7
"""Of the card's memory. A larger model is skipped."""


def measure_machine(device: torch.device) -> Record:
    import transformers
    import triton

    on_gpu = device.type == "cuda"
    dtype = number_format(device)

    def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
        def once() -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / repeats

        return min(once() for _ in range(4))

    source = torch.randn(1 << (29 if on_gpu else 16), device=device)
    target = torch.empty_like(source)
    side = 8192 if on_gpu else 64
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return {
        "machine": torch.cuda.get_device_name(device) if on_gpu else "Triton's interpreter",
        "versions": f"Python {sys.version.split()[0]}, torch {torch.__version__}, "
        f"triton {triton.__version__}, transformers {transformers.__version__}, {dtype}",
        # The better of reading and of copying, which moves each byte twice.
        "bytes_per_second": max(
            source.nbytes / best_seconds(source.sum),
            2 * source.nbytes / best_seconds(lambda: target.copy_(source)),
        ),
        "flops_per_second": 2 * side**3 / best_seconds(lambda: left @ right.T),
    }


def _time(generate: Generate, plan: Plan, shape: Shape, load: Workload) -> Record:
    """Gives the seconds of each run after the first, and some outputs of the last."""
    prompts = load.prompts(shape)
    seconds: list[float] = []
    while len(seconds) <= plan.num_runs and sum(seconds[1:]) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        outputs = generate(prompts, load)
        seconds.append(time.perf_counter() - start)
        if (counts := list(map(len, outputs))) != [load.tokens_out] * load.num_requests:
            raise RuntimeError(f"It made {sum(counts)} tokens for {len(counts)} requests.")
    kept = {n * (len(prompts) - 1) // (_CHECKED_REQUESTS - 1) for n in range(_CHECKED_REQUESTS)}
    return {"seconds": seconds[1:], "outputs": [(index, outputs[index]) for index in sorted(kept)]}


def measure(name: str, plan: Plan, shape: Shape, device: torch.device) -> Iterator[Record]:
    in_layers, in_tables = bytes_per_weight(name)
    weight_bytes = shape.num_weights * in_tables - shape.layer_weights * (in_tables - in_layers)
    if device.type == "cuda" and weight_bytes > _WEIGHTS_SHARE * torch.cuda.mem_get_info()[1]:
        yield {"error": "too large for this card", "is_too_large": True}
        return
    opening = peers.vllm if name == "vLLM" else peers.transformers
    if name in TOKENMILL_VARIANTS:
        # vLLM's environment need not have what Tokenmill's engine imports.
        from benchmarks.gpu.contenders import tokenmill as opening
    start = time.perf_counter()
    with opening(name, plan, shape, device) as generate:
        yield {"set_up_seconds": time.perf_counter() - start}
        for load in plan.workloads:
            yield {"workload": load.name} | _time(generate, plan, shape, load)


def measure_attention(plan: Plan, shape: Shape, device: torch.device) -> Iterator[Record]:
    from benchmarks.gpu.attention import time_attention

    for length, seconds in time_attention(plan, shape, device):
        yield {"workload": length, "seconds": seconds}


def judge(timed: list[Record], plan: Plan, shape: Shape, device: torch.device) -> Iterator[Record]:
    from benchmarks.gpu.oracle import find_fault

    runs = [
        each
        for each in timed
        if "outputs" in each and each["shape"] == shape.name and each["contender"] in CHECKED
    ]
    model = transformers_model(plan, shape, device) if runs else None
    for run in runs:
        load = next(each for each in plan.workloads if each.name == run["workload"])
        indices, outputs = zip(*run["outputs"], strict=True)
        prompts = [prompt for index, prompt in enumerate(load.prompts(shape)) if index in indices]
        variant = TOKENMILL_VARIANTS.get(run["contender"], {})
        is_int8, stored = "quantize" in variant, variant.get("stored")
        fault = find_fault(model, prompts, list(outputs), load.is_sampled, is_int8, stored)
        yield {"contender": run["contender"], "workload": load.name, "tokens": fault or "right"}


def main(path: str, size: str, parts: str, only_shape: str | None = None) -> None:
    plan, device = (TOY, torch.device("cpu")) if size == "toy" else (FULL, torch.device("cuda", 0))

    def write(record: Record) -> None:
        with Path(path).open("a") as file:
            print(json.dumps(record), file=file)

    def write_all(name: str, shape: Shape, records: Iterator[Record]) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        about = {"contender": name, "shape": shape.name}
        try:
            for record in records:
                write(about | record)
        except Exception as error:
            traceback.print_exc()
            write(about | {"error": f"{type(error).__name__}: {error}".splitlines()[0]})

    if parts == "tokenmill":
        write(measure_machine(device))
    names = {"tokenmill": TOKENMILL_VARIANTS, "vllm": ["vLLM"], "transformers": TRANSFORMERS}
    shapes = [each for each in plan.shapes if only_shape in (None, each.name)]
    for part, shape in product(parts.split(","), shapes):
        for name in names.get(part, ()):
            write_all(name, shape, measure(name, plan, shape, device))
        if part == "tokenmill":
            write_all("attention", shape, measure_attention(plan, shape, device))
        if part == "oracle":
            timed = list(map(json.loads, Path(path).read_text().splitlines()))
            write_all("oracle", shape, judge(timed, plan, shape, device))


if __name__ == "__main__":
    main(*sys.argv[1:])
