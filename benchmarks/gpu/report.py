"""Turns the measurements into a table, and holds them against the targets."""

from statistics import median
from typing import Any

from benchmarks.gpu.plan import PEERS, TOKENMILL_VARIANTS, Plan, Shape, Workload, bytes_per_weight

_TARGET_CARD, _TARGET_SHAPE = "H100", "8B"
_BANDWIDTH_SHARE_OF_ONE_STREAM = 0.75
_TIMES_GENERATE_IN_A_CROWD = 3.0


class Report:
    def __init__(self, plan: Plan, records: list[dict[str, Any]]) -> None:
        self._plan = plan
        self._records = records
        self._machine = next((each for each in records if "machine" in each), None)

    @property
    def is_complete(self) -> bool:
        """Whether Tokenmill ran everything that fits the card. A peer's failure is only shown."""
        return all(
            self._seconds(name, shape, load) or self._find(name, shape, "is_too_large")
            for name in TOKENMILL_VARIANTS
            for shape in self._plan.shapes
            for load in self._plan.workloads
        )

    def __str__(self) -> str:
        if not (machine := self._machine):
            return "Nothing was measured."
        lines = [
            f"{machine['machine']}; {machine['versions']}",
            f"Measured limits: {machine['bytes_per_second'] / 1e9:,.0f} GB/s, "
            f"{machine['flops_per_second'] / 1e12:,.1f} TFLOP/s",
            "",
            "| Model | Workload | Engine | Output tokens/s | Runs | Of bandwidth | Of matmul |",
            "|---|---|---|---|---|---|---|",
        ]
        names = (*TOKENMILL_VARIANTS, *PEERS)
        for shape in self._plan.shapes:
            for load in self._plan.workloads:
                title = f"{shape.name} | {load.name}, {load.tokens_in} in, {load.tokens_out} out"
                lines += [f"| {title} | {n} | {self._cells(n, shape, load)} |" for n in names]
        lines.append("")
        for shape in self._plan.shapes:
            if seconds := self._find("Tokenmill", shape, "set_up_seconds"):
                lines.append(f"Tokenmill's set-up for {shape.name} took {seconds:.1f} s.")
            lines += self._verdicts(shape, _TARGET_CARD in machine["machine"])
        return "\n".join(lines)

    def _find(self, name: str, shape: Shape, key: str, workload: str | None = None) -> Any:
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
        least_bytes = load.least_bytes(shape, bytes_per_weight(name))
        return (
            least_bytes / seconds / self._machine["bytes_per_second"],
            load.least_flops(shape) / seconds / self._machine["flops_per_second"],
        )

    def _cells(self, name: str, shape: Shape, load: Workload) -> str:
        if not (seconds := self._seconds(name, shape, load)):
            reason = self._find(name, shape, "error") or "its process ended or ran out of time"
            return f"not measured: {reason[:100]} | | |"
        rates = [load.num_requests * load.tokens_out / each for each in seconds]
        spread = f"{len(rates)}: {min(rates):,.1f} to {max(rates):,.1f}"
        bandwidth, arithmetic = self._shares(name, shape, load)
        return f"{median(rates):,.1f} | {spread} | {bandwidth:.0%} | {arithmetic:.0%}"

    def _verdicts(self, shape: Shape, is_target_card: bool) -> list[str]:
        def against(value: float, target: float, spelled: str) -> str:
            if not is_target_card or shape.name != _TARGET_SHAPE:
                return "."
            return f": the target of {spelled} is {'met' if value >= target else 'MISSED'}."

        lines = []
        single, crowd = self._plan.workloads[:2]
        if self._seconds("Tokenmill", shape, single):
            share, target = (
                self._shares("Tokenmill", shape, single)[0],
                _BANDWIDTH_SHARE_OF_ONE_STREAM,
            )
            verdict = against(share, target, f"{target:.0%}")
            lines.append(f"{shape.name}, {single.name}, reaches {share:.1%} of bandwidth{verdict}")
        ours, theirs = (self._seconds(name, shape, crowd) for name in ("Tokenmill", "generate"))
        if ours and theirs:
            ratio, target = median(theirs) / median(ours), _TIMES_GENERATE_IN_A_CROWD
            verdict = against(ratio, target, f"{target:.0f} times")
            lines.append(f"{shape.name}, {crowd.name}, is {ratio:.2f} times generate{verdict}")
        return lines
