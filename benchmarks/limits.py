"""What the machine can read and multiply, and the least time that this leaves for a workload."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.inputs import RESULTS, model_folder
from tokenmill.backends.cpu import build
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.models.architecture import Architecture, read_architecture
from tokenmill.models.checkpoint import read_config


@dataclass(frozen=True)
class Limits:
    flops_16: float
    flops_8: float
    bytes_per_second: float

    def describe(self, threads: int) -> str:
        processor = Path("/proc/cpuinfo").read_text().partition("model name\t: ")[2].split("\n")[0]
        return (
            f"{threads} threads of {processor or 'this processor'}: "
            f"{self.bytes_per_second / 1e9:.0f} GB/s, {self.flops_16 / 1e9:.0f} GFLOP/s in 16 bits "
            f"and {self.flops_8 / 1e9:.0f} in 8."
        )


def measure_limits(threads: int, repeats: int = 3) -> Limits:
    """The best of a few tries, with all threads at work at once."""
    probe, source = RESULTS / "limits", Path(__file__).with_suffix(".c")
    RESULTS.mkdir(parents=True, exist_ok=True)
    flags = [*build.FLAGS, *runnable_paths()[0].compiler_flags, f"-I{build.SOURCES}"]
    subprocess.run(["cc", *flags, source, "-o", probe], check=True)
    tries = [_run_side_by_side(probe, threads) for _ in range(repeats)]
    flops_16, flops_8, *bandwidths = map(max, zip(*tries, strict=True))
    return Limits(flops_16, flops_8, max(bandwidths))


def least_seconds(
    limits: Limits, model: str, bits: int, count: int, prompt: int, output: int
) -> float:
    """Prompts at the multiply limit; each later step at that or the bandwidth, whichever binds."""
    shape = _shape(model)
    head = shape.vocab_size * shape.hidden_size
    body = shape.sizes.num_active_weights
    flops = limits.flops_8 if bits == 8 else limits.flops_16
    flops_per_key = 2 * shape.sizes.attention_cost
    bytes_per_key = cache_bytes_per_token(model)

    seconds = count * prompt * (2 * body / flops + prompt / 2 * flops_per_key / limits.flops_16)
    for length in range(prompt + 1, prompt + output):
        reading = (body + head) * bits / 8 / limits.bytes_per_second
        seconds += max(reading, count * 2 * (body + head) / flops)
        seconds += count * length * bytes_per_key / limits.bytes_per_second
    return seconds


def cache_bytes_per_token(model: str) -> int:
    shape = _shape(model)
    return 2 * shape.sizes.cached_per_token


def _shape(model: str) -> Architecture:
    return read_architecture(read_config(model_folder(model)))


def _run_side_by_side(probe: Path, threads: int) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    copies = [subprocess.Popen([probe], **pipes) for _ in range(threads)]
    for copy in copies:
        copy.stdout.readline()
    for copy in copies:
        print(file=copy.stdin, flush=True)
    rates = [map(float, copy.communicate()[0].split()) for copy in copies]
    return [sum(each) for each in zip(*rates, strict=True)]
