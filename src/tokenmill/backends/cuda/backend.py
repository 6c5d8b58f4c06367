"""The `cuda` implementation of `Backend`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from tokenmill.backends.cuda import packed, trials
from tokenmill.backends.cuda.card import Sizes, sizes_for
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.eager import CudaEager
from tokenmill.backends.cuda.encoder import PackedAttention, encode
from tokenmill.backends.cuda.experts import RoutedExperts
from tokenmill.backends.cuda.graph_runner import GraphRunner
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.per_head import multiply_heads
from tokenmill.backends.cuda.kernels.qk_norm import qk_norm
from tokenmill.backends.cuda.kernels.rotary import rotate_and_cache
from tokenmill.backends.cuda.layers import (
    Cache,
    Dense,
    Head,
    PagedAttention,
    PagedHiddenStates,
    Pool,
    Recurrent,
    TokenEmbedding,
)
from tokenmill.backends.cuda.lora import LoraDense, LoraRoutedExperts, LoraTokenEmbedding
from tokenmill.backends.cuda.matrix import Matrix
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.records import Step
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
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    Expert,
    ExpertsSpec,
    LoraSpec,
    Mamba2Spec,
    NormWeights,
    QkNormSpec,
    RecurrentSpec,
    Rotary,
    ShortConvSpec,
)
from tokenmill.backends.step import PAGE_SIZE, Batch, CacheBudget, PendingTokens, Samples
from tokenmill.errors import SetupError
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.weight import AnyWeight, WeightFormat

_ALLOCATION_SLACK = 2 << 20
"""The allocator rounds each layer's cache up by at most this."""


class CudaBackend:
    name = "cuda"

    def __init__(
        self,
        device: Device,
        options: BackendOptions,
        sizes: Sizes | None = None,
        on_layer: Callable[[trials.Trial], None] = lambda trial: None,
    ) -> None:
        self._on_layer = on_layer
        self._device = device
        self._options = options
        self._sizes = sizes or sizes_for(device.card)
        self.device = device.where
        self.limits = self._sizes.limits
        self._layer_needs = Needs()
        self._attentions: list[PagedAttention] = []
        self._shares: list[Cache] = []
        self._upload_once = cache(device.upload_if_given)
        """Uploads a table only once, however many layers share it."""
        self._runner: GraphRunner | None = None
        self._draft_forward: Forward | None = None
        self._draft_runner: GraphRunner | None = None
        self._caches: list[Tensor] = []

    @property
    def description(self) -> str:
        card = self._device.card
        kernels = "batch-invariant Triton" if self._options.batch_invariant else "Triton"
        return f"{card.name} (sm_{card.capability}), {kernels} kernels in CUDA graphs"

    def layout(self, weight_format: WeightFormat) -> Layout:
        if isinstance(weight_format, QuantizedFormat):
            return Layout(weight_format.name, packed.bits_per_weight(weight_format))
        return Layout.of(torch.int8 if weight_format == "int8" else self._device.card.dtype)

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def linear(
        self,
        weight: AnyWeight | Sequence[AnyWeight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        parts = weight if isinstance(weight, Sequence) else [weight]
        layer = Dense(self._device, Matrix(self._device, self._options, parts, bias), activation)
        self._add(trials.of_dense(layer))
        return layer

    def gated_linear(self, gate: AnyWeight, up: AnyWeight, activation: Activation) -> Linear:
        matrix = Matrix(self._device, self._options, [gate, up])
        layer = Dense(self._device, matrix, activation, gated=True)
        self._add(trials.of_dense(layer))
        return layer

    def per_head_linear(
        self, weights: Sequence[AnyWeight], num_passed: int = 0, num_after: int = 0
    ) -> PerHeadLinear:
        """Keeps any format in 16 bits."""
        device = self._device
        stack = device.upload(
            torch.stack([each.dequantize() for each in weights]), device.card.dtype
        )
        self._add(trials.of_per_head(stack, num_passed, num_after))
        self._add(trials.of_logit_rows(len(stack) * (num_passed + stack.shape[1]) + num_after))
        return partial(multiply_heads, device, stack, num_passed)

    def lora(self, layer: Linear, spec: LoraSpec) -> LoraLinear:
        assert isinstance(layer, Dense | Head)
        adapted = LoraDense.around(layer, spec, layer.matrix.depth)
        self._add(trials.of_lora(adapted))
        return adapted

    def lora_embedding(self, layer: Embedding, spec: LoraSpec) -> LoraEmbedding:
        assert isinstance(layer, TokenEmbedding)
        adapted = LoraTokenEmbedding.around(layer, spec, layer.matrix.num_outputs)
        self._add(trials.of_lora_embedding(adapted))
        return adapted

    def experts(self, spec: ExpertsSpec, experts: Iterable[Expert]) -> Experts:
        layer = RoutedExperts.load(self._device, self._options, spec, experts)
        self._add(trials.of_experts(layer))
        return layer

    def lora_experts(self, layer: Experts, router: LoraSpec, spec: LoraSpec) -> LoraExperts:
        assert isinstance(layer, RoutedExperts)
        adapted = LoraRoutedExperts.around(layer, router, spec)
        self._add(trials.of_lora(adapted.router))
        if spec.max_rank:
            self._add(trials.of_lora_experts(adapted))
        return adapted

    def head(self, weight: AnyWeight, soft_cap: float | None = None) -> Linear:
        layer = Head(self._device, self._table(weight), soft_cap)
        self._add(trials.of_head(layer))
        self._add(trials.of_sampler(layer.matrix.num_outputs, layer.matrix.width))
        return layer

    def embedding(
        self,
        table: AnyWeight | Linear,
        scale: float = 1.0,
        positions: Tensor | None = None,
        given_part: int | None = 0,
    ) -> Embedding:
        assert isinstance(table, AnyWeight | Head)
        matrix = table.matrix if isinstance(table, Head) else self._table(table)
        learned = self._device.upload_if_given(positions)
        layer = TokenEmbedding(self._device, matrix, scale, learned, given_part)
        self._add(trials.of_embedding(layer))
        self._add(trials.of_logit_rows(matrix.depth))
        return layer

    def norm(self, weights: NormWeights) -> Norm:
        weights = self._upload_norm(weights)
        self._add(trials.of_norm(weights))

        def add_and_normalize(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            if x.dtype == torch.float32:
                self._on_layer(trials.of_wide_norm(weights, residual is not None))
            return rowwise.add_and_normalize(self._device, weights, x, residual)

        return add_and_normalize

    def qk_norm(self, spec: QkNormSpec, add_up: Linear) -> Linear:
        spec = replace(spec, weight=self._device.upload(spec.weight))
        self._add(trials.of_qk_norm(spec))
        return partial(qk_norm, self._device, spec, add_up)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        device, sizes, spec = self._device, self._sizes, self._upload_spec(spec)
        assert shared is None or isinstance(shared, PagedAttention)
        share = shared.cache if shared else self._new_share(spec)
        batch_invariant, is_writer = self._options.batch_invariant, shared is None
        layer = PagedAttention(device, spec, sizes, batch_invariant, share, is_writer)
        self._attentions.append(layer)
        self._add(trials.of_attention(layer))
        self._add(trials.of_logit_rows(spec.num_heads * spec.value_dim))
        return layer

    def fill_cache(self, layer: Attention, qkv: Tensor, step: Step) -> None:
        assert isinstance(layer, PagedAttention)
        rotate_and_cache(self._device, layer.spec, layer.cache.cell, qkv, step, is_writer=True)

    def hidden_states(self, width: int) -> HiddenStates:
        device = self._device
        cell = device.empty(1, dtype=torch.int64).zero_()
        self._shares.append(Cache("pages", PAGE_SIZE * width, device.card.dtype, cell))
        layer = PagedHiddenStates(device, self._shares[-1])
        self._add(trials.of_hidden_states(layer))
        return layer

    def packed_attention(self, spec: AttentionSpec) -> Attention:
        layer = PackedAttention(self._device, self._upload_spec(spec))
        self._add(trials.of_packed_attention(layer))
        return layer

    def recurrent(self, spec: RecurrentSpec) -> Attention:
        device = self._device
        spec = replace(
            spec,
            convolution=device.upload(spec.convolution.T).T,
            convolution_bias=device.upload_if_given(spec.convolution_bias),
        )
        if not isinstance(spec, ShortConvSpec):
            rates, time_bias = map(device.upload, (spec.decay_rates, spec.time_bias))
            norm = self._upload_norm(spec.norm)
            spec = replace(spec, decay_rates=rates, time_bias=time_bias, norm=norm)
        if isinstance(spec, Mamba2Spec):
            spec = replace(spec, skips=device.upload(spec.skips))
        sizes = self._sizes
        longest = sizes.limits.max_tokens if self._options.batch_invariant else sizes.longest_decode
        layer = Recurrent(device, spec, longest, self._new_share(spec))
        self._add(trials.of_recurrent(layer))
        self._add(trials.of_logit_rows(shape_of(spec).values))
        return layer

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        self._on_layer(trials.of_add(x, y))
        return rowwise.add(self._device, x, y, scale)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]) -> Tensor:
        self._on_layer(trials.of_gate(x, gates, activation))
        return rowwise.gate(self._device, x, gates, activation)

    def logit_rows(self, x: Tensor, step: Step) -> Tensor:
        step.keep_logit_rows()
        return rowwise.gather(self._device, x, step.logit_rows)

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return self._device.exchange(exchange, x, width)

    def check(self, vocab_size: int) -> str | None:
        """Checks nothing. `open_cuda` gives a `CheckedBackend`, which does."""
        return None

    def cache_budget(self, forward: Forward, context_length: int) -> CacheBudget:
        """Measured with every graph captured. Uploading the larger ones takes from the headroom."""
        self._prepare(forward, context_length)
        reserved = self._device.card.headroom_bytes + len(self._shares) * _ALLOCATION_SLACK
        pools: tuple[Pool, ...] = ("pages", "window_pages", "states")
        costs = (sum(s.num_bytes for s in self._shares if s.pool == pool) for pool in pools)
        return CacheBudget(max(0, self.free_bytes() - reserved), *costs)

    def compile(
        self,
        forward: Forward,
        num_pages: int,
        context_length: int,
        num_window_pages: int | None = None,
        num_states: int = 0,
    ) -> Launch:
        runner, device = self._prepare(forward, context_length), self._device
        window_pages = num_pages if num_window_pages is None else num_window_pages
        counts = {"pages": num_pages, "window_pages": window_pages, "states": num_states}
        with _explaining(f"a KV cache of {num_pages} pages"), device.active():
            self._caches = [each.allocate(device, counts[each.pool]) for each in self._shares]
            device.synchronize()
        return runner.launch

    def compile_draft(self, forward: Forward) -> Launch:
        self._draft_forward = forward  # Its graphs are captured with the model's.

        def launch(batch: Batch, samples: Samples) -> PendingTokens:
            assert self._draft_runner, "compile comes first"
            return self._draft_runner.launch(batch, samples)

        return launch

    def compile_encoder(self, forward: Forward, max_rows: int) -> Encode:
        self._upload_once.cache_clear()
        self._device.synchronize()
        return partial(encode, self._device, forward)

    def eager(self) -> CudaEager:
        return CudaEager(self._device, self._options.batch_invariant, self._add)

    def close(self) -> None:
        # A step in flight must end before its memory is reused. On a lost context none does.
        with suppress(RuntimeError):
            self._device.synchronize()
        self._device.drop_graphs()
        self._runner = self._draft_runner = None
        self._caches = []

    @property
    def _needs(self) -> Needs:
        planners = dict.fromkeys(layer.planner for layer in self._attentions)
        return replace(self._layer_needs, planners=tuple(planners))

    def _prepare(self, forward: Forward, context_length: int) -> GraphRunner:
        runner = self._runner
        if runner and runner.forward == forward and runner.context_length >= context_length:
            return runner
        self.close()
        self._upload_once.cache_clear()
        with _explaining(f"a step of {self.limits.max_tokens} tokens"):
            self._runner = GraphRunner(
                self._device, self._sizes, self._needs, forward, context_length
            )
            if draft := self._draft_forward:
                sizes = replace(self._sizes, limits=self.limits.for_drafts())
                needs = replace(self._needs, has_adapters=False, has_states=False)
                self._draft_runner = GraphRunner(self._device, sizes, needs, draft, context_length)
        return self._runner

    def _add(self, trial: trials.Trial) -> None:
        self._layer_needs |= trial.needs
        self._on_layer(trial)

    def _new_share(self, spec: AttentionSpec | RecurrentSpec) -> Cache:
        self._shares.append(Cache.for_spec(self._device, spec))
        return self._shares[-1]

    def _table(self, weight: AnyWeight) -> Matrix:
        return Matrix(self._device, self._options, [weight], table=True)

    def _upload_spec(self, spec: AttentionSpec) -> AttentionSpec:
        device, once = self._device, self._upload_once
        if rotary := spec.rotary:
            cos, sin = once(rotary.cos), once(rotary.sin)
            assert cos is not None and sin is not None
            rotary = Rotary(cos, sin, once(rotary.axes, torch.int32))
        return replace(
            spec,
            rotary=rotary,
            query_norm=spec.query_norm and self._upload_norm(spec.query_norm),
            key_norm=spec.key_norm and self._upload_norm(spec.key_norm),
            value_norm=spec.value_norm and self._upload_norm(spec.value_norm),
            sinks=device.upload_if_given(spec.sinks),
            query_scales=once(spec.query_scales),
            distance_bias=once(spec.distance_bias),
        )

    def _upload_norm(self, weights: NormWeights) -> NormWeights:
        bias = self._device.upload_if_given(weights.bias)
        return replace(weights, weight=self._device.upload(weights.weight), bias=bias)


def no_room_for(what: str) -> SetupError:
    return SetupError(
        f"The GPU has no room for {what} beside the weights. Lower TOKENMILL_KV_CACHE_TOKENS or "
        "TOKENMILL_MAX_LORAS if they are set, or set TOKENMILL_QUANTIZE or "
        "TOKENMILL_TENSOR_PARALLEL."
    )


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise no_room_for(what) from error
    except Exception as error:
        raise SetupError(
            f"The cuda back end could not prepare {what} for this model: {error} "
            "TOKENMILL_BACKEND=reference serves without its kernels."
        ) from error
