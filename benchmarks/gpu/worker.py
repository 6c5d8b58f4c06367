"""Takes measurements in a process of its own, and appends each to a file as a line of JSON.

So a contender that hangs or crashes costs only the figures that it had not yet given.
"""

import gc
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import contenders
from benchmarks.gpu.plan import (
    FULL,
    PEERS,
    TOKENMILL_VARIANTS,
    TOY,
    Plan,
    Shape,
    Workload,
    bytes_per_weight,
)

Record = dict[str, Any]

_ENOUGH_SECONDS = 4.0
"""No further run of a workload starts after this much of it has been timed."""
_WEIGHTS_SHARE = 0.7
"""Of the card's memory. A larger model is skipped."""


def measure_machine(device: torch.device) -> Record:
    import transformers
    import triton

    on_gpu = device.type == "cuda"
    dtype = contenders.number_format(device)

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


def _time(generate: contenders.Generate, plan: Plan, shape: Shape, load: Workload) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    size = (load.num_requests, load.tokens_in)
    prompts = torch.randint(3, shape.vocab_size, size, generator=generator).tolist()
    seconds: list[float] = []
    while len(seconds) <= plan.num_runs and sum(seconds[1:]) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        counts = generate(prompts, load.tokens_out)
        seconds.append(time.perf_counter() - start)
        if counts != [load.tokens_out] * load.num_requests:
            raise RuntimeError(f"It made {sum(counts)} tokens for {len(counts)} requests.")
    return seconds[1:]


def measure(name: str, plan: Plan, shape: Shape, device: torch.device) -> Iterator[Record]:
    record: Callable[..., Record] = partial(dict, contender=name, shape=shape.name)
    weight_bytes = shape.num_weights * bytes_per_weight(name)
    if device.type == "cuda" and weight_bytes > _WEIGHTS_SHARE * torch.cuda.mem_get_info()[1]:
        yield record(error="too large for this card", is_too_large=True)
        return
    opening = contenders.peer if name in PEERS else contenders.tokenmill
    start = time.perf_counter()
    try:
        with opening(name, plan, shape, device) as generate:
            yield record(set_up_seconds=time.perf_counter() - start)
            for load in plan.workloads:
                yield record(workload=load.name, seconds=_time(generate, plan, shape, load))
    except Exception as error:
        traceback.print_exc()
        yield record(error=f"{type(error).__name__}: {error}".splitlines()[0])


def main(path: str, size: str, part: str) -> None:
    plan, device = (TOY, torch.device("cpu")) if size == "toy" else (FULL, torch.device("cuda", 0))

    def write(record: Record) -> None:
        with Path(path).open("a") as file:
            print(json.dumps(record), file=file)

    if part == "tokenmill":
        write(measure_machine(device))
    for name in TOKENMILL_VARIANTS if part == "tokenmill" else PEERS:
        for shape in plan.shapes:
            gc.collect()
            torch.cuda.empty_cache()
            for record in measure(name, plan, shape, device):
                write(record)


if __name__ == "__main__":
    main(*sys.argv[1:])
