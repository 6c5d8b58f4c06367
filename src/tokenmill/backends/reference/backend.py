"""The `reference` implementation of `Backend`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from tokenmill.backends.machine import (
    compute_dtype,
    device_errors,
    free_device_bytes,
    host_cache_bytes,
)
from tokenmill.backends.protocol import (
    Attention,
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
from tokenmill.backends.reference.eager import ReferenceEager
from tokenmill.backends.reference.mixers import (
    KVCache,
    PagedAttention,
    PagedHiddenStates,
)
from tokenmill.backends.reference.packed import PackedAttention, encode
from tokenmill.backends.reference.recurrent import Recurrent
from tokenmill.backends.reference.rows import (
    ACTIVATIONS,
    Dense,
    Head,
    LoraDense,
    LoraRoutedExperts,
    LoraTokenEmbedding,
    Matrix,
    RoutedExperts,
    TokenEmbedding,
    multiply_heads,
    normalize,
    qk_norm,
)
from tokenmill.backends.reference.step import Step
from tokenmill.backends.sampler import sample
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
from tokenmill.backends.step import (
    PAGE_SIZE,
    Batch,
    CacheBudget,
    PendingTokens,
    Samples,
    StepLimits,
    resolve_samples,
)
from tokenmill.weights.weight import AnyWeight, WeightFormat

_GPU_CACHE_SHARE = 0.7


class ReferenceBackend:
    """Activations are float32. So are weights and cache on a CPU; a GPU keeps those in 16 bits."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", remark: str = "") -> None:
        self.device = torch.device(device)
        self._dtype = compute_dtype(torch.bfloat16, self.device)
        self.description = f"plain torch on {self.device}{remark}"
        self.limits = StepLimits(
            max_tokens=512,
            max_sequences=64,
            max_logit_rows=64,
            free_rows=8,
            has_lazy_pages=self.device.type == "cpu",
        )
        self._caches: list[KVCache | PagedHiddenStates] = []
        self._recurrent: list[Recurrent] = []
        self._place_once = cache(self._place)

    def layout(self, weight_format: WeightFormat) -> Layout:
        return Layout.of(torch.int8 if weight_format == "int8" else self._dtype)

    def free_bytes(self) -> int:
        return free_device_bytes(self.device)

    def linear(
        self,
        weight: AnyWeight | Sequence[AnyWeight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        parts = weight if isinstance(weight, Sequence) else [weight]
        shift = 0.0 if bias is None else self._place(bias)
        return Dense([Matrix(part, self.device) for part in parts], shift, activation)

    def gated_linear(self, gate: AnyWeight, up: AnyWeight, activation: Activation) -> Linear:
        parts = [Matrix(gate, self.device), Matrix(up, self.device)]
        return Dense(parts, activation=activation, is_gated=True)

    def per_head_linear(
        self, weights: Sequence[AnyWeight], num_passed: int = 0, num_after: int = 0
    ) -> PerHeadLinear:
        stack = torch.stack([Matrix(each, self.device)[:] for each in weights])
        return partial(multiply_heads, stack, num_passed)

    def lora(self, layer: Linear, spec: LoraSpec) -> LoraLinear:
        assert isinstance(layer, Dense | Head)
        return LoraDense(layer, spec, self._place)

    def lora_embedding(self, layer: Embedding, spec: LoraSpec) -> LoraEmbedding:
        assert isinstance(layer, TokenEmbedding)
        return LoraTokenEmbedding(layer, spec, self._place)

    def experts(self, spec: ExpertsSpec, experts: Iterable[Expert]) -> Experts:
        return RoutedExperts(spec, experts, self._place)

    def lora_experts(self, layer: Experts, router: LoraSpec, spec: LoraSpec) -> LoraExperts:
        assert isinstance(layer, RoutedExperts)
        return LoraRoutedExperts(layer, spec, self._place)

    def head(self, weight: AnyWeight, soft_cap: float | None = None) -> Linear:
        return Head(Matrix(weight, self.device, is_table=True), soft_cap)

    def embedding(
        self,
        table: AnyWeight | Linear,
        scale: float = 1.0,
        positions: Tensor | None = None,
        given_part: int | None = 0,
    ) -> Embedding:
        head = table if callable(table) else self.head(table)
        assert isinstance(head, Head)
        learned = None if positions is None else self._place(positions)
        return TokenEmbedding(head.matrix, scale, learned, given_part)

    def norm(self, weights: NormWeights) -> Norm:
        weight, eps, centered = self._place(weights.weight), weights.eps, weights.centered
        shift = 0.0 if weights.bias is None else self._place(weights.bias)

        def add_and_normalize(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = x if residual is None else x + residual
            spread = total - total.mean(dim=-1, keepdim=True) if centered else total
            return normalize(spread, weight, eps) + shift, total

        return add_and_normalize

    def qk_norm(self, spec: QkNormSpec, add_up: Linear) -> Linear:
        return partial(qk_norm, replace(spec, weight=self._place(spec.weight)), add_up)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        if isinstance(shared, PagedAttention):
            return PagedAttention(spec, shared.cache, False, self._place_once)
        self._caches.append(own := KVCache(spec, self._dtype, self.device))
        return PagedAttention(spec, own, True, self._place_once)

    def fill_cache(self, layer: Attention, qkv: Tensor, step: Step) -> None:
        assert isinstance(layer, PagedAttention)
        layer.fill_cache(qkv, step)

    def hidden_states(self, width: int) -> HiddenStates:
        self._caches.append(layer := PagedHiddenStates(width, self._dtype, self.device))
        return layer

    def packed_attention(self, spec: AttentionSpec) -> Attention:
        return PackedAttention(spec, self._place_once)

    def recurrent(self, spec: RecurrentSpec) -> Attention:
        self._recurrent.append(Recurrent(spec, self._place))
        return self._recurrent[-1]

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return (x if y is None else x + y) * scale

    def gate(self, x: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]) -> Tensor:
        return x * ACTIVATIONS[activation](gates)

    def logit_rows(self, x: Tensor, step: Step) -> Tensor:
        step.keep_logit_rows()
        return x[step.batch.logit_rows.tolist()]

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return exchange(x)

    def check(self, vocab_size: int) -> str | None:
        """This back end is the definition."""
        return None

    def cache_budget(self, forward: Forward, context_length: int) -> CacheBudget:
        on_gpu = self.device.type == "cuda"
        on_host = host_cache_bytes()
        return CacheBudget(
            int(self.free_bytes() * _GPU_CACHE_SHARE) if on_gpu else on_host,
            PAGE_SIZE * sum(each.token_bytes for each in self._caches if not each.has_window),
            PAGE_SIZE * sum(each.token_bytes for each in self._caches if each.has_window),
            sum(each.state_bytes for each in self._recurrent),
        )

    def compile(
        self,
        forward: Forward,
        num_pages: int,
        context_length: int,
        num_window_pages: int | None = None,
        num_states: int = 0,
    ) -> Launch:
        window_pages = num_pages if num_window_pages is None else num_window_pages
        for each in self._caches:
            each.allocate(PAGE_SIZE * (window_pages if each.has_window else num_pages))
        for layer in self._recurrent:
            layer.allocate(num_states)
        return self.compile_draft(forward)

    def compile_draft(self, forward: Forward) -> Launch:
        @torch.no_grad()
        def launch(batch: Batch, samples: Samples) -> PendingTokens:
            with device_errors():
                tokens = sample(forward(Step(batch, self.device)), resolve_samples(batch, samples))
            return lambda: tokens

        return launch

    def compile_encoder(self, forward: Forward, max_rows: int) -> Encode:
        return partial(encode, forward, self.device)

    def eager(self) -> ReferenceEager:
        return ReferenceEager(self.device)

    def close(self) -> None:
        """There are no threads of ours to end."""

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32, copy=True)
