"""Turns the figures so far into tables, and holds them against the targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.gpu.figures import Record, find
from benchmarks.gpu.plan import CHECKED, Job, Plan, Workload
from benchmarks.gpu.table import ranked

_KERNELS_SHOWN = 8
_TARGET_CARD = "H100"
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
        text = f"{self.name}: {self.spelling.format(self.value)}"
        if not has_targets or self.target is None:
            return f"{text}."
        verdict = "met" if self.value >= self.target else "MISSED"
        return f"{text}. The target of {self.spelling.format(self.target)} is {verdict}."


class Report:
    def __init__(self, plan: Plan, by_job: dict[str, list[Record]]) -> None:
        self._plan, self._by_job = plan, by_job
        self._jobs = [job for job in plan.jobs.values() if job.name in by_job]
        self._timings = [job for job in self._jobs if job.kind == "time"]

    def __str__(self) -> str:
        """The verdicts come last, where a log that is cut short still has them."""
        if not self._jobs:
            return "Nothing was measured."
        parts = self._candidates, self._kernels, self._rates, self._targets, self._verdicts
        return "\n\n".join(filter(None, ("\n".join(part()) for part in parts)))

    def _find(self, job: str, key: str, **about: Any) -> Any:
        return find(self._by_job.get(job, []), key, **about)

    @property
    def _card(self) -> str:
        return self._find(self._jobs[0].name, "started_on")

    def _verdicts(self) -> Iterator[str]:
        yield f"On {self._card}."
        if versions := self._find("machine", "versions"):
            rates = self._find("machine", "bytes_per_second") / 1e9
            flops = self._find("machine", "flops_per_second") / 1e12
            yield f"{versions}. Measured limits: {rates:,.0f} GB/s, {flops:,.1f} TFLOP/s."
        for job in self._jobs:
            records, status = self._by_job[job.name], self._find(job.name, "status")
            notes = [each["error"][:300] for each in records if "error" in each][:3]
            if seconds := self._find(job.name, "set_up_seconds"):
                notes.append(f"set-up took {seconds:.0f} s")
            if job.kind == "tests":
                notes.append(f"{sum(each.get('outcome') == 'passed' for each in records)} passed")
            if job.kind == "time" and (reason := self._find(job.name, "unfit")):
                notes.append(reason)
            if notes or status != "passed":
                yield "; ".join([f"{job.name} {status or 'was cut short'}", *notes])

    def _rates(self) -> Iterator[str]:
        if self._timings:
            yield "| Model | Engine | Workload | Output tokens/s | Runs | Of limits | Tokens |"
            yield "|---" * 7 + "|"
        for job in self._timings:
            for load in job.workloads:
                if not (seconds := self._find(job.name, "seconds", workload=load.name)):
                    continue
                rates = [load.num_requests * load.tokens_out / each for each in seconds]
                spread = f"{len(rates)}: {min(rates):,.1f} to {max(rates):,.1f}"
                shares = self._shares(job, load)
                limits = "{:.0%} of bandwidth, {:.0%} of matmul".format(*shares) if shares else ""
                cells = (job.shape.name, job.contender, load.name, f"{median(rates):,.1f}", spread)
                yield f"| {' | '.join(cells)} | {limits} | {self._tokens(job, load)} |"

    def _kernels(self) -> Iterator[str]:
        """Those of the first timing. The file has every timing's."""
        for job in self._timings[:1]:
            for load in job.workloads:
                if kernels := self._find(job.name, "kernels", workload=load.name):
                    total = sum(seconds for *_, seconds in kernels)
                    yield f"{job.name}, {load.name}: {1e3 * total:,.1f} ms in kernels"
                    for name, count, seconds in kernels[:_KERNELS_SHOWN]:
                        each = f"{count:6} x {1e6 * seconds / count:7.1f} us"
                        yield f"  {seconds / total:4.0%} {each}  {name[:60]}"

    def _candidates(self) -> Iterator[str]:
        for job in (each for each in self._jobs if each.kind == "tune"):
            records = self._by_job[job.name]
            yield f"{job.name}, the quickest candidates and their time over the best:"
            for operation, span, best in ranked(records):
                yield f"  {operation}, rows {span}: {', '.join(f'{c} ({r:.2f})' for c, r in best)}"
            failures = {
                (e["operation"], e["candidate"]): e["unfit"] for e in records if "unfit" in e
            }
            for (operation, candidate), reason in failures.items():
                yield f"  {operation}: {candidate} failed with {reason[:100]}"

    def _shares(self, job: Job, load: Workload) -> tuple[float, float] | None:
        bandwidth = self._find("machine", "bytes_per_second")
        if not (bandwidth and job.shape.is_llama):
            return None
        seconds = median(self._find(job.name, "seconds", workload=load.name))
        return (
            load.least_bytes(job.shape, job.contender) / seconds / bandwidth,
            load.least_flops(job.shape) / seconds / self._find("machine", "flops_per_second"),
        )

    def _tokens(self, job: Job, load: Workload) -> str:
        verdict = self._find(job.name.replace("time/", "judge/"), "tokens", workload=load.name)
        if verdict is None:
            return "not judged" if job.contender in CHECKED else ""
        return "right" if verdict == "right" else f"WRONG: {verdict}"

    def _right_run(self, contender: str, load: Workload) -> Job | None:
        """Only right tokens count towards a target."""
        for job in self._timings:
            is_wanted = (job.shape, job.contender) == (self._plan.llama, contender)
            is_timed = is_wanted and self._find(job.name, "seconds", workload=load.name)
            if is_timed and self._tokens(job, load) == "right":
                return job
        return None

    def _targets(self) -> Iterator[str]:
        for figure in self._figures():
            if figure.value is not None:
                yield f"{self._plan.llama.name}, {figure.line(_TARGET_CARD in self._card)}"

    def _figures(self) -> Iterator[_Figure]:
        def ratio(name: str, other: str, load: Workload) -> float | None:
            jobs = self._right_run(name, load), self._right_run(other, load)
            seconds = [job and self._find(job.name, "seconds", workload=load.name) for job in jobs]
            return median(seconds[1]) / median(seconds[0]) if all(seconds) else None

        for load in self._plan.workloads:
            if load.num_requests == 1:
                job = self._right_run("bf16", load)
                shares, target = job and self._shares(job, load), _BANDWIDTH_SHARE_OF_ONE_STREAM
                yield _Figure(load.name, "{:.1%} of bandwidth", shares and shares[0], target)
            else:
                target = _TIMES_VLLM_IN_A_CROWD if load.num_requests == 256 else None
                yield _Figure(load.name, "{:.2f} times vLLM", ratio("bf16", "vLLM", load), target)
            share = ratio("batch-invariant", "bf16", load)
            name, target = f"{load.name}, batch-invariant", _BATCH_INVARIANT_SHARE_OF_CUBLAS
            yield _Figure(name, "{:.1%} of the pace with cuBLAS", share, target)
        for length in self._plan.attention_lengths:
            # In a shorter prompt, writing the cache takes much of the time.
            is_longest = length == max(self._plan.attention_lengths)
            for name, key, target in (
                ("attention", "seconds", _ATTENTION_TFLOPS if is_longest else None),
                ("torch's attention", "sdpa_seconds", None),
            ):
                seconds = self._find("attention", key, length=length)
                rate = seconds and self._plan.llama.attention_flops(length) / median(seconds) / 1e12
                yield _Figure(f"{name} for a prompt of {length}", "{:.0f} TFLOP/s", rate, target)
