"""Turns the measurements into a table, and holds them against the targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.gpu.plan import (
    CHECKED,
    TOKENMILL_VARIANTS,
    TRANSFORMERS,
    Plan,
    Shape,
    Workload,
)

_TARGET_CARD, _TARGET_SHAPE = "H100", "8B"
_BANDWIDTH_SHARE_OF_ONE_STREAM = 0.85
_TIMES_VLLM_IN_A_CROWD = 1.1
_ATTENTION_TFLOPS = 500
_BATCH_INVARIANT_SHARE_OF_CUBLAS = 0.95


@dataclass(frozen=True)
class _Figure:
    name: str
    spelling: str
    value: float | None
    target: float | None

    def line(self, has_targets: bool) -> str:
        if self.value is None:
            return f"{self.name}: no figure."
        text = f"{self.name}: {self.spelling.format(self.value)}"
        if not has_targets or self.target is None:
            return f"{text}."
        verdict = "met" if self.value >= self.target else "MISSED"
        return f"{text}. The target of {self.spelling.format(self.target)} is {verdict}."


class Report:
    def __init__(self, plan: Plan, records: list[dict[str, Any]]) -> None:
        self._plan = plan
        self._records = records
        self._machine = next((each for each in records if "machine" in each), None)

    @property
    def is_sound(self) -> bool:
        """Whether Tokenmill gave right tokens for all that fits the card.

        A peer's failure and a missed target are only shown.
        """
        plan = self._plan
        return all(
            self._pace(name, shape, load) or self._find(name, shape, "is_too_large")
            for name in TOKENMILL_VARIANTS
            for shape in plan.shapes
            for load in plan.workloads
        ) and all(
            self._find("attention", shape, "seconds", length)
            for shape in plan.shapes
            for length in plan.attention_lengths
        )

    def __str__(self) -> str:
        if not (machine := self._machine):
            return "Nothing was measured."
        lines = [
            f"{machine['machine']}; {machine['versions']}",
            f"Measured limits: {machine['bytes_per_second'] / 1e9:,.0f} GB/s, "
            f"{machine['flops_per_second'] / 1e12:,.1f} TFLOP/s",
            "",
            "| Model | Workload | Engine | Output tokens/s | Runs | Of bandwidth | Of matmul "
            "| Tokens |",
            "|---" * 8 + "|",
        ]
        ran = {record.get("contender") for record in self._records}
        names = [*TOKENMILL_VARIANTS, *(name for name in ("vLLM", *TRANSFORMERS) if name in ran)]
        for shape in self._plan.shapes:
            for load in self._plan.workloads:
                title = f"{shape.name} | {load.name}, {load.tokens_in} in, {load.tokens_out} out"
                lines += [f"| {title} | {n} | {self._cells(n, shape, load)} |" for n in names]
        lines.append("")
        for shape in self._plan.shapes:
            if seconds := self._find("Tokenmill", shape, "set_up_seconds"):
                lines.append(f"Tokenmill's set-up for {shape.name} took {seconds:.1f} s.")
            has_targets = _TARGET_CARD in machine["machine"] and shape.name == _TARGET_SHAPE
            lines += [f"{shape.name}, {each.line(has_targets)}" for each in self._figures(shape)]
        return "\n".join(lines)

    def _find(self, name: str, shape: Shape, key: str, workload: str | int | None = None) -> Any:
        for record in self._records:
            found = record.get("contender"), record.get("shape"), record.get("workload")
            if found == (name, shape.name, workload) and key in record:
                return record[key]
        return None

    def _seconds(self, name: str, shape: Shape, load: Workload) -> list[float]:
        return self._find(name, shape, "seconds", load.name) or []

    def _shares(self, name: str, shape: Shape, load: Workload) -> tuple[float, float]:
        assert self._machine
        seconds = median(self._seconds(name, shape, load))
        least_bytes = load.least_bytes(shape, name)
        return (
            least_bytes / seconds / self._machine["bytes_per_second"],
            load.least_flops(shape) / seconds / self._machine["flops_per_second"],
        )

    def _cells(self, name: str, shape: Shape, load: Workload) -> str:
        if not (seconds := self._seconds(name, shape, load)):
            reason = self._find(name, shape, "error") or "its process ended or ran out of time"
            return f"not measured: {reason[:100]} | | | |"
        rates = [load.num_requests * load.tokens_out / each for each in seconds]
        spread = f"{len(rates)}: {min(rates):,.1f} to {max(rates):,.1f}"
        bandwidth, arithmetic = self._shares(name, shape, load)
        tokens = self._tokens(name, shape, load) if name in CHECKED else ""
        return f"{median(rates):,.1f} | {spread} | {bandwidth:.0%} | {arithmetic:.0%} | {tokens}"

    def _tokens(self, name: str, shape: Shape, load: Workload) -> str:
        verdict = self._find(name, shape, "tokens", load.name)
        if verdict is None:
            reason = self._find("oracle", shape, "error") or "the oracle ran out of time"
            return f"NOT CHECKED: {reason[:100]}"
        return "right" if verdict == "right" else f"WRONG: {verdict}"

    def _pace(self, name: str, shape: Shape, load: Workload) -> float | None:
        """Runs a second. Only right tokens count towards a target."""
        is_right = self._tokens(name, shape, load) == "right"
        return 1 / median(self._seconds(name, shape, load)) if is_right else None

    def _figures(self, shape: Shape) -> Iterator[_Figure]:
        def ratio(name: str, other: str, load: Workload) -> float | None:
            first, second = self._pace(name, shape, load), self._pace(other, shape, load)
            return first and second and first / second

        for load in self._plan.workloads:
            if load.num_requests == 1:
                pace = self._pace("Tokenmill", shape, load)
                share = pace and self._shares("Tokenmill", shape, load)[0]
                yield _Figure(
                    load.name, "{:.1%} of bandwidth", share, _BANDWIDTH_SHARE_OF_ONE_STREAM
                )
            elif load.tokens_out > 1:
                times = ratio("Tokenmill", "vLLM", load)
                yield _Figure(load.name, "{:.2f} times vLLM", times, _TIMES_VLLM_IN_A_CROWD)
            share = ratio("Tokenmill, batch-invariant", "Tokenmill", load)
            name, target = f"{load.name}, batch-invariant", _BATCH_INVARIANT_SHARE_OF_CUBLAS
            yield _Figure(name, "{:.1%} of the pace with cuBLAS", share, target)
        for length in self._plan.attention_lengths:
            seconds = self._find("attention", shape, "seconds", length)
            rate = seconds and shape.attention_flops(length) / median(seconds) / 1e12
            # In a shorter prompt, writing the cache takes much of the time.
            is_longest = length == max(self._plan.attention_lengths)
            name = f"attention for a prompt of {length}"
            yield _Figure(name, "{:.0f} TFLOP/s", rate, _ATTENTION_TFLOPS if is_longest else None)
