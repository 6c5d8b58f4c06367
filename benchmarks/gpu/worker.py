"""Does one job, in a process of its own, so that a hang or a ruined context costs no other."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import figures, peers
from benchmarks.gpu.figures import Record
from benchmarks.gpu.plan import (
    FULL,
    TESTS,
    TOY,
    VARIANTS,
    Generate,
    Job,
    Plan,
    Shape,
    Workload,
    bytes_per_weight,
)
from benchmarks.gpu.weights import number_format, transformers_model

_ENOUGH_SECONDS = 4.0
"""No further run of a workload starts after this much of it has been timed."""
_CHECKED_REQUESTS = 4
"""Of each workload, spread over its batch."""
_WEIGHTS_SHARE = 0.7
"""Of the card's memory. A larger model is skipped."""


def measure_machine(job: Job, plan: Plan, device: torch.device) -> Iterator[Record]:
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
    yield {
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


def _profile(generate: Generate, shape: Shape, load: Workload, on_gpu: bool) -> Record:
    """Each kernel's launches and seconds in one run. Without a card, those of torch's operators."""
    prompts = load.prompts(shape)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        generate(prompts, load)
        if not on_gpu:
            torch.ones(1)  # The profiler sees no operator of the engine's thread.
    clock = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    # The host's calls would count their kernels' time again.
    events = [e for e in trace.key_averages() if (e.device_type == DeviceType.CUDA) == on_gpu]
    totals = [(each.key, each.count, getattr(each, clock) / 1e6) for each in events]
    if not (kernels := [each for each in totals if each[2]]):
        raise RuntimeError("The profiler saw no kernel.")
    return {"kernels": sorted(kernels, key=lambda each: -each[2])}


def check(job: Job, plan: Plan, device: torch.device) -> Iterator[Record]:
    """Sets up as a server would, which fails unless the start-up check passes, and serves once."""
    from benchmarks.gpu.contenders import tokenmill

    start = time.perf_counter()
    with tokenmill(job, plan, device) as generate:
        yield {"set_up_seconds": time.perf_counter() - start}
        _time(generate, replace(plan, num_runs=0), job.shape, plan.first_workloads[0])


def measure(job: Job, plan: Plan, device: torch.device) -> Iterator[Record]:
    shape, on_gpu = job.shape, device.type == "cuda"
    in_layers, in_tables = bytes_per_weight(job.contender)
    weight_bytes = shape.num_weights * in_tables - shape.layer_weights * (in_tables - in_layers)
    if on_gpu and weight_bytes > _WEIGHTS_SHARE * torch.cuda.mem_get_info()[1]:
        yield {"unfit": "too large for this card"}
        return
    opening = peers.vllm if job.contender == "vLLM" else peers.transformers
    if job.contender in VARIANTS:
        # vLLM's environment need not have what Tokenmill's engine imports.
        from benchmarks.gpu.contenders import tokenmill as opening
    start = time.perf_counter()
    with opening(job, plan, device) as generate:
        yield {"set_up_seconds": time.perf_counter() - start}
        for load in job.workloads:
            yield {"workload": load.name} | _time(generate, plan, shape, load)
        # Last, since the profiler may slow what follows it.
        for load in job.workloads if job.contender in VARIANTS else ():
            if not load.is_sampled:
                yield {"workload": load.name} | _profile(generate, shape, load, on_gpu)


def measure_attention(job: Job, plan: Plan, device: torch.device) -> Iterator[Record]:
    from benchmarks.gpu.attention import time_attention, time_sdpa

    for length, seconds in time_attention(plan, job.shape, device):
        yield {"length": length, "seconds": seconds}
    for length in plan.attention_lengths:
        yield {"length": length, "sdpa_seconds": [time_sdpa(job.shape, length, device)]}


def race_candidates(job: Job, plan: Plan, device: torch.device) -> Iterator[Record]:
    from benchmarks.gpu.tuning import tune

    return tune(job, plan, device)


def judge(job: Job, plan: Plan, device: torch.device, timed: list[Record]) -> Iterator[Record]:
    from benchmarks.gpu.oracle import find_fault

    if figures.find(timed, "unfit"):
        return
    model, variant = None, VARIANTS.get(job.contender, {})
    is_int8, stored = "quantize" in variant, variant.get("stored")
    for load in job.workloads:
        if not (kept := figures.find(timed, "outputs", workload=load.name)):
            yield {"workload": load.name, "error": f"{load.name} has not been timed"}
            continue
        model = model or transformers_model(plan, job.shape, device)
        all_prompts = load.prompts(job.shape)
        prompts, outputs = [all_prompts[index] for index, _ in kept], [each for _, each in kept]
        fault = find_fault(model, prompts, outputs, load.is_sampled, is_int8, stored)
        wrong = {"error": f"{load.name}: {fault}"} if fault else {}
        yield {"workload": load.name, "tokens": fault or "right"} | wrong


def run_tests(job: Job, write: Callable[[Record], None]) -> int:
    import pytest

    class Outcomes:
        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid.partition("::")[2]
            if report.failed:
                write({"test": name, "error": f"{name} failed"})
            elif report.when == "call":
                write({"test": name, "outcome": report.outcome})

    options = ["-q", "-p", "no:cacheprovider", "--tb=short"]
    return pytest.main([*options, str(TESTS / job.name.removeprefix("tests/"))], [Outcomes()])


def main(path: Path, name: str, is_toy: bool) -> int:
    plan, device = (TOY, torch.device("cpu")) if is_toy else (FULL, torch.device("cuda", 0))
    job = plan.jobs[name]

    def write(record: Record) -> None:
        figures.append(path, {"job": name} | record)

    if job.kind == "tests":
        return run_tests(job, write)
    timed = figures.read(path).get(name.replace("judge/", "time/"), [])
    work = {
        "machine": measure_machine,
        "check": check,
        "time": measure,
        "judge": lambda *usual: judge(*usual, timed),
        "tune": race_candidates,
        "attention": measure_attention,
    }[job.kind]
    has_failed = False
    try:
        for record in work(job, plan, device):
            write(record)
            has_failed |= "error" in record
    except Exception as error:
        write({"error": f"{type(error).__name__}: {error}".splitlines()[0]})
        raise
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "1"))
