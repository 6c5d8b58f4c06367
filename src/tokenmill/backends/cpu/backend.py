"""Layers that record ops for the C kernels. What they take and give are `tape.Value`s."""

import ctypes
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.attention import AttentionLayers, PagedAttention
from tokenmill.backends.cpu.eager import CpuEager
from tokenmill.backends.cpu.encoder import EncoderLauncher, PackedAttentions
from tokenmill.backends.cpu.experts import RoutedExperts, pack_experts
from tokenmill.backends.cpu.hidden_states import add_hidden_states
from tokenmill.backends.cpu.launcher import Launcher
from tokenmill.backends.cpu.linear import (
    PackedLinear,
    TokenEmbedding,
    activation_fields,
    can_gate,
    layout,
    pack_linear,
)
from tokenmill.backends.cpu.lora import LoraProjection, LoraRoutedExperts, LoraTokenEmbedding
from tokenmill.backends.cpu.paths import KernelPath, runnable_paths
from tokenmill.backends.cpu.pools import Pool
from tokenmill.backends.cpu.program import assemble
from tokenmill.backends.cpu.projection import Projection
from tokenmill.backends.cpu.recurrent import pack_recurrent
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.machine import available_threads, free_host_bytes, host_cache_bytes
from tokenmill.backends.protocol import (
    Attention,
    BackendOptions,
    Embedding,
    Encode,
    Experts,
    Forward,
    HiddenStates,
    Launch,
    Layout,
    Linear,
    LoraEmbedding,
    LoraExperts,
    LoraLinear,
    Norm,
    PerHeadLinear,
)
from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    Expert,
    ExpertsSpec,
    LoraSpec,
    NormWeights,
    QkNormSpec,
    RecurrentSpec,
)
from tokenmill.backends.step import CacheBudget, StepLimits
from tokenmill.errors import SetupError
from tokenmill.weights.weight import AnyWeight, WeightFormat

logger = logging.getLogger(__name__)

_MAX_TOKENS_WITH_IMAGES = 1152
"""An image whose tokens see each other must fit one step, and Gemma 4's take up to 1120."""


def open_cpu(options: BackendOptions) -> "CpuBackend":
    """On the best path that the compiler can build."""
    failures: list[tuple[str, SetupError]] = []
    for path in runnable_paths():
        try:
            backend = CpuBackend(options, path)
        except SetupError as error:
            failures.append((path.name, error))
            continue
        for name, cause in failures:
            logger.warning("The quicker %s kernels are not used. %s", name, cause)
        return backend
    raise failures[-1][1]


class CpuBackend:
    """bf16 weights stay bf16 where the processor multiplies it. All else becomes integers."""

    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, options: BackendOptions, path: KernelPath) -> None:
        self._options, self._path = options, path
        self._num_threads = num_threads = options.threads or available_threads()
        self.description = (
            f"C kernels for {path.name} on {num_threads} thread{'s' * (num_threads > 1)}"
        )
        self._runtime = Runtime(path, num_threads)
        self._pack = partial(pack_linear, self._runtime, path)
        self._attentions = AttentionLayers(self._runtime, path)
        self._packed = PackedAttentions(self._runtime)
        self._states = Pool()
        self.limits = StepLimits(
            max_tokens=512,
            max_sequences=64,
            max_logit_rows=96,
            free_rows=path.free_rows,
            has_lazy_pages=True,
        )

    def twin(self) -> "CpuBackend":
        """For the same layers with other weights. It has its own threads, and this one's cache."""
        twin, own = CpuBackend(self._options, self._path), self._attentions
        twin._attentions.pages = Pool(own.pages)
        twin._attentions.window_pages = Pool(own.window_pages)
        twin._states = Pool(self._states)
        return twin

    def layout(self, weight_format: WeightFormat) -> Layout:
        return layout(self._path, weight_format)

    def free_bytes(self) -> int:
        return free_host_bytes()

    def linear(
        self,
        weight: AnyWeight | Sequence[AnyWeight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        matrices, start = {}, 0
        for part in weight if isinstance(weight, Sequence) else [weight]:
            end = start + part.shape[0]
            own_bias = None if bias is None else bias[start:end]
            matrices[start], start = self._pack(part, bias=own_bias, activation=activation), end
        return Projection(matrices)

    def gated_linear(self, gate: AnyWeight, up: AnyWeight, activation: Activation) -> Linear:
        up_start = abi.round_up(gate.shape[0], abi.ROW_ALIGN)
        if can_gate(gate, up):
            return Projection({0: self._pack(gate, up, activation=activation)}, up_start)
        matrices = {0: self._pack(gate), up_start: self._pack(up)}
        return Projection(matrices, up_start, lambda gates, x: self.gate(x, gates, activation))

    def per_head_linear(
        self, weights: Sequence[AnyWeight], num_passed: int = 0, num_after: int = 0
    ) -> PerHeadLinear:
        count, (num_outputs, num_inputs) = len(weights), weights[0].shape
        matrices = (ctypes.c_void_p * count)(*(self._pack(each).address for each in weights))
        layer = self._runtime.keep(abi.PerHead(self._runtime.keep(matrices), count, num_passed))

        def multiply(x: Any, after: Any) -> Any:
            x.check_width(count * (num_passed + num_inputs))
            result = x.like(count * (num_passed + num_outputs) + num_after)
            return x.tape.record(Kind.HEADS, layer, x, result, second=after)

        return multiply

    def lora(self, layer: Linear, spec: LoraSpec) -> LoraLinear:
        base = Projection({0: layer}) if isinstance(layer, PackedLinear) else layer
        assert isinstance(base, Projection)
        return LoraProjection(self._runtime, base, spec)

    def lora_embedding(self, layer: Embedding, spec: LoraSpec) -> LoraEmbedding:
        assert isinstance(layer, TokenEmbedding)
        return LoraTokenEmbedding(self._runtime, layer, spec)

    def experts(self, spec: ExpertsSpec, experts: Iterable[Expert]) -> Experts:
        return pack_experts(self._runtime, self._path, spec, experts)

    def lora_experts(self, layer: Experts, router: LoraSpec, spec: LoraSpec) -> LoraExperts:
        assert isinstance(layer, RoutedExperts)
        return LoraRoutedExperts(self._runtime, layer, router, spec)

    def head(self, weight: AnyWeight, soft_cap: float | None = None) -> Linear:
        return self._pack(weight, soft_cap=soft_cap, is_table=True)

    def embedding(
        self,
        table: AnyWeight | Linear,
        scale: float = 1.0,
        positions: Tensor | None = None,
        given_part: int | None = 0,
    ) -> Embedding:
        matrix = self.head(table) if isinstance(table, AnyWeight) else table
        assert isinstance(matrix, PackedLinear)
        runtime, width = self._runtime, matrix.num_inputs
        given_start = -width if given_part is None else given_part * width
        learned = runtime.keep_floats(positions)
        layer = runtime.keep(abi.Embedding(matrix.address, learned, None, scale, given_start))
        return TokenEmbedding(layer, width, given_start)

    def norm(self, weights: NormWeights) -> Norm:
        layer, width = self._runtime.keep_norm(weights), len(weights.weight)

        def add_and_normalize(x: Any, residual: Any) -> tuple[Any, Any]:
            x.check_width(width)
            return x.tape.record(Kind.NORM, layer, x, x.like(width), residual), residual or x

        return add_and_normalize

    def qk_norm(self, spec: QkNormSpec, add_up: Linear) -> Linear:
        weight = self._runtime.keep_floats(spec.weight)
        starts = 0, spec.num_queries, len(spec.weight)
        layer = self._runtime.keep(abi.QkNorm(weight, starts, spec.shares, spec.eps))

        def normalize(x: Any) -> Any:
            means = add_up(x.tape.record(Kind.SQUARES, layer, x, x.like(2)))
            return x.tape.record(Kind.RESCALE, layer, x, x.like(x.width), second=means)

        return normalize

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        assert shared is None or isinstance(shared, PagedAttention)
        if spec.is_bidirectional:
            self.limits = replace(self.limits, max_tokens=_MAX_TOKENS_WITH_IMAGES)
        return self._attentions.add(spec, shared)

    def fill_cache(self, layer: Attention, qkv: Any, step: Tape) -> None:
        assert isinstance(layer, PagedAttention)
        layer.fill_cache(qkv, step)

    def hidden_states(self, width: int) -> HiddenStates:
        return add_hidden_states(self._runtime, self._attentions.pages, width)

    def packed_attention(self, spec: AttentionSpec) -> Any:
        return self._packed.add(spec)

    def recurrent(self, spec: RecurrentSpec) -> Attention:
        return pack_recurrent(self._runtime, spec, self._states)

    def add(self, x: Any, y: Any, scale: float = 1.0) -> Any:
        if y:
            y.check_width(x.width)
        layer = self._runtime.keep(abi.Elementwise(scale))
        return x.tape.record(Kind.ADD, layer, x, x.like(x.width), second=y)

    def gate(self, x: Any, gates: Any, activation: Activation | Literal["sigmoid"]) -> Any:
        if gates.width != 1:
            gates.check_width(x.width)
        if activation == "sigmoid":
            layer = abi.Elementwise(is_sigmoid=True)
        else:
            layer = abi.Elementwise(activation=activation_fields(activation)[0])
        return x.tape.record(Kind.GATE, self._runtime.keep(layer), x, x.like(x.width), second=gates)

    def logit_rows(self, x: Any, step: Tape) -> Any:
        return step.record(Kind.SELECT, None, x, Value(step, x.width, is_on_logit_rows=True))

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Any, width: int) -> Any:
        return x.tape.record(exchange, None, x, x.like(width))

    def check(self, vocab_size: int) -> str | None:
        """Its kernels are the same for every model, and the tests have run them."""
        return None

    def cache_budget(self, forward: Forward, context_length: int) -> CacheBudget:
        pools = (self._attentions.pages, self._attentions.window_pages, self._states)
        return CacheBudget(host_cache_bytes(), *(pool.stride for pool in pools))

    def compile(
        self,
        forward: Forward,
        num_pages: int,
        context_length: int,
        num_window_pages: int | None = None,
        num_states: int = 0,
    ) -> Launch:
        logits: Any = forward(Tape())
        program = assemble(logits, self._runtime, self.limits)
        self._attentions.open(
            num_pages, num_pages if num_window_pages is None else num_window_pages
        )
        self._states.open(self._runtime, num_states)
        return Launcher(self._runtime, program, self.limits)

    def compile_draft(self, forward: Forward) -> Launch:
        logits: Any = forward(Tape())
        limits = self.limits.for_drafts()
        return Launcher(self._runtime, assemble(logits, self._runtime, limits), limits)

    def compile_encoder(self, forward: Forward, max_rows: int) -> Encode:
        hidden: Any = forward(Tape())
        self._packed.keep_table.cache_clear()
        return EncoderLauncher(self._runtime, hidden, max_rows, self._num_threads)

    def eager(self) -> CpuEager:
        return CpuEager(self._runtime, self._path, self.limits)

    def close(self) -> None:
        self._runtime.close()
