"""Checks and times every candidate for each operation, on layers of real sizes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from triton.testing import do_bench

from benchmarks.gpu.contenders import open_backend
from benchmarks.gpu.figures import Record
from benchmarks.gpu.plan import Job, Plan, Shape
from tests.support.quantized import random_quantized
from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.card import Card, Sizes
from tokenmill.backends.cuda.choices import Candidate, Choices, read_table
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.layer_checks import LayerChecks, batch_of, noise, own_cache
from tokenmill.backends.cuda.precompile import DryDevice, building
from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.specs import (
    AttentionSpec,
    Expert,
    ExpertsSpec,
    GatedDeltaSpec,
    NormWeights,
    Rotary,
)
from tokenmill.backends.step import pages_for
from tokenmill.errors import DeviceLostError
from tokenmill.weights.weight import AnyWeight, Weight

_KINDS = {"W4A16": ("W4A16", "AWQ"), "FP8": ("FP8-channel", "FP8-block")}
"""Where the formats that share an operation differ in the candidates that fit."""


def seconds_of(work: Callable[[], object], device: Device) -> float:
    if device.where.type == "cuda":
        return do_bench(work, warmup=5, rep=25, return_mode="median") / 1e3
    start = time.perf_counter()
    work()
    device.record_event()()
    return time.perf_counter() - start


class _Forced(Choices):
    """Gives one operation a given candidate where that fits, and notes what it is asked."""

    def __init__(self, operation: str = "", candidate: Candidate | None = None) -> None:
        super().__init__()
        self._forced = {operation: candidate}
        self.asked: dict[str, int] = {}
        self.has_fitted = True

    def choose(
        self, card: Card, operation: str, num_rows: int, fits: Callable[[Candidate], bool]
    ) -> Candidate:
        self.asked[operation] = num_rows
        if candidate := self._forced.get(operation):
            if fits(candidate):
                return candidate
            self.has_fitted = False
        return super().choose(card, operation, num_rows, fits)


def _rivals(operation: str, num_rows: int) -> list[Candidate]:
    """What the table has for any card, and each tile with a stage more."""
    listed = [Candidate.parse(each.candidate) for each in read_table() if each.names(operation)]
    deeper = [replace(each, num_stages=each.num_stages + 1) for each in listed if each.rows]
    is_product = operation.startswith(("linear", "experts"))
    return [
        each
        for each in dict.fromkeys(listed + deeper)
        if not (is_product and each.rows) or min(num_rows, 256) <= 4 * each.rows <= 32 * num_rows
    ]


def _weight(kind: str, width: int, depth: int) -> AnyWeight:
    if kind in ("float", "int8"):
        return Weight(noise(width, depth) / depth**0.5, kind)
    weight = random_quantized(kind, width, depth)
    return replace(weight, format=replace(weight.format, has_fp8_activations="FP8" in kind))


def _products(backend: CudaBackend, shape: Shape, kind: str) -> Iterator[tuple[str, trials.Trial]]:
    hidden, mlp = shape.hidden_size, shape.mlp_size
    for size in ((hidden, hidden), (mlp, hidden), (hidden, mlp)):
        yield "linear", trials.of_dense(backend.linear(_weight(kind, *size)))
    count, inner = max(4, hidden // 128), max(16, mlp // 8)
    wide, spec = _weight(kind, inner, hidden), ExpertsSpec(noise(count, hidden) / 64, 4, "silu")
    experts = [Expert(wide, wide, _weight(kind, hidden, inner))] * count
    yield "experts", trials.of_experts(backend.experts(spec, experts))


def _mixers(
    backend: CudaBackend, shape: Shape, context_length: int
) -> Iterator[tuple[str, trials.Trial]]:
    size, heads = shape.head_dim, shape.num_heads
    convolution, ones = noise(2 * heads * size, 4), torch.ones(heads)
    rest = convolution, -ones / 9, ones, NormWeights(torch.ones(size), 1e-6)
    recurrent = backend.recurrent(GatedDeltaSpec(heads // 2, heads, size, size, *rest))
    yield "scan", trials.of_recurrent(recurrent)
    rotary = Rotary(*torch.ones(2, context_length, 32) / 2)
    norm = NormWeights(torch.ones(512), 1e-6)
    latent = AttentionSpec(heads, 1, 576, 0.04, rotary, value_norm=norm, latent_dim=512)
    yield from ((e, trials.of_attention(backend.attention(latent))) for e in ("decode", "prefill"))
    for factor in (1, 2, 4):
        counts = (max(1, each // factor) for each in (heads, shape.num_kv_heads))
        layer = backend.attention(AttentionSpec(*counts, factor * size, size**-0.5))
        yield from ((each, trials.of_attention(layer)) for each in ("decode", "prefill"))


def tune(job: Job, plan: Plan, where: torch.device) -> Iterator[Record]:
    backend = open_backend(BackendOptions("cuda"), None, where, is_checked=False)
    device, sizes, on_card = backend._device, backend._sizes, where.type == "cuda"
    most = sizes.limits.max_tokens
    length = max(most, plan.context_length)
    steps = {"decode": [1], "prefill": [most], "scan": [most]}
    for kind in _KINDS.get(job.contender, (job.contender,)):
        is_mixer = kind == "mixers"
        layers = (
            _mixers(backend, job.shape, length) if is_mixer else _products(backend, job.shape, kind)
        )
        # The interpreter gets one layer for each operation.
        for prefix, trial in layers if on_card else dict(layers).items():
            for num_rows in steps.get(prefix, plan.tuned_rows):
                about = {"layer": f"{trial.name}, {kind}", "capability": device.card.capability}
                bench = _Bench(device, sizes, trial, num_rows, length)
                for record in bench.race(prefix):
                    yield about | record


class _Bench:
    """One layer at one size of step. Attention's rows are the last of `context_length`."""

    def __init__(
        self, device: Device, sizes: Sizes, trial: trials.Trial, num_rows: int, context_length: int
    ) -> None:
        self._device, self._checks, self._trial = device, LayerChecks(device, sizes, False), trial
        self._size, self._max_partials = (num_rows, 1), sizes.max_partials
        self._batch = batch_of(context_length - num_rows, context_length, 1)
        self._x = device.upload(noise(num_rows, trial.width), device.card.dtype)
        if isinstance(trial, trials.AttentionTrial):
            with device.active():
                cache, self._memory = own_cache(
                    device, trial.layer.cache, pages_for(context_length)
                )
                self._memory.view(device.card.dtype).normal_()
            self._trial = trials.of_attention(replace(trial.layer, cache=cache))

    def race(self, prefix: str) -> Iterator[Record]:
        on_card, asked = self._device.where.type == "cuda", self._dry_run(_Forced()).asked
        operation, rows = next(each for each in asked.items() if each[0].startswith(prefix))
        forced = {
            each: self._dry_run(_Forced(operation, each)) for each in _rivals(operation, rows)
        }
        rivals = [each for each in forced if forced[each].has_fitted][: None if on_card else 2]
        with building(available_threads(), ignore_errors=True):
            for candidate in rivals if on_card else ():
                self._dry_run(forced[candidate], builds=True)
        for candidate in rivals:
            try:
                result = {"seconds": self._check_and_time(forced[candidate])}
            except DeviceLostError:
                raise
            except Exception as error:
                result = {"unfit": f"{type(error).__name__}: {error}".splitlines()[0]}
            yield {"operation": operation, "rows": rows, "candidate": str(candidate)} | result

    def _dry_run(self, forced: _Forced, builds: bool = False) -> _Forced:
        dry = DryDevice(self._device.card, forced)
        if not builds:
            dry.launch = lambda *arguments, **settings: None
        self._work(forced, dry)()
        return forced

    def _check_and_time(self, forced: _Forced) -> float:
        device = self._device
        with device.active():
            work = self._work(forced, device)
            self._checks.run(self._trial, [self._size])
            work()
            try:
                return seconds_of(device.capture(work), device)
            finally:
                device.synchronize()
                device.drop_graphs()

    def _work(self, choices: Choices, on: Device) -> Callable[[], object]:
        self._device.choices, trial = choices, self._trial
        if isinstance(trial, trials.AttentionTrial):
            trial = trials.of_attention(trial.layer)
        step = self._checks.step_for(trial, self._batch, self._size, self._max_partials)
        return partial(trial.launch, on, self._x, step)
