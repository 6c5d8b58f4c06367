"""The `cuda` implementation of `Backend`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.card import Sizes, sizes_for
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.graph_runner import GraphRunner
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.layers import Dense, Head, Matrix, PagedAttention, TokenEmbedding
from tokenmill.backends.cuda.planning import planner_for, tiles_for
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import (
    Activation,
    Attention,
    AttentionSpec,
    BackendOptions,
    Embedding,
    Forward,
    Launch,
    Layout,
    Linear,
    Norm,
    NormWeights,
    Rotary,
)
from tokenmill.errors import SetupError
from tokenmill.weights.weight import Weight, WeightFormat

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
        self._attentions: list[PagedAttention] = []
        self._rotaries: dict[Rotary, Rotary] = {}
        self._hidden_size = 0
        self._runner: GraphRunner | None = None
        self._caches: list[Tensor] = []

    @property
    def description(self) -> str:
        card = self._device.card
        kernels = "batch-invariant Triton" if self._options.batch_invariant else "Triton"
        return f"{card.name} (sm_{card.capability}), {kernels} kernels in CUDA graphs"

    def layout(self, weight_format: WeightFormat) -> Layout:
        return Layout.of(torch.int8 if weight_format == "int8" else self._device.card.dtype)

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        layer = Dense(self._device, Matrix(self._device, self._options, [weight], bias), activation)
        self._on_layer(trials.of_dense(layer))
        return layer

    def gated_linear(self, gate: Weight, up: Weight, activation: Activation) -> Linear:
        matrix = Matrix(self._device, self._options, [gate, up])
        layer = Dense(self._device, matrix, activation, gated=True)
        self._on_layer(trials.of_dense(layer))
        return layer

    def head(self, weight: Weight, soft_cap: float | None = None) -> Linear:
        layer = Head(self._device, self._table(weight), soft_cap)
        self._on_layer(trials.of_head(layer))
        self._on_layer(trials.of_sampler(layer.matrix.num_outputs, len(layer.matrix.values)))
        return layer

    def embedding(
        self, table: Weight | Linear, scale: float = 1.0, positions: Tensor | None = None
    ) -> Embedding:
        assert isinstance(table, Weight | Head)
        matrix = self._table(table) if isinstance(table, Weight) else table.matrix
        self._hidden_size = matrix.values.shape[1]
        learned = None if positions is None else self._device.upload(positions)
        layer = TokenEmbedding(self._device, matrix, scale, learned)
        self._on_layer(trials.of_embedding(layer))
        self._on_layer(trials.of_logit_rows(self._hidden_size))
        return layer

    def norm(self, weights: NormWeights) -> Norm:
        weights = self._upload_norm(weights)
        self._on_layer(trials.of_norm(weights))
        return partial(rowwise.add_and_normalize, self._device, weights)

    def attention(self, spec: AttentionSpec) -> Attention:
        device, sizes, rotary = self._device, self._sizes, spec.rotary
        if rotary and rotary not in self._rotaries:
            self._rotaries[rotary] = Rotary(device.upload(rotary.cos), device.upload(rotary.sin))
        spec = replace(
            spec,
            rotary=rotary and self._rotaries[rotary],
            query_norm=spec.query_norm and self._upload_norm(spec.query_norm),
            key_norm=spec.key_norm and self._upload_norm(spec.key_norm),
        )
        layer = PagedAttention(
            device,
            spec,
            tiles_for(device.card, sizes, spec),
            planner_for(device.card, sizes, [spec]),
            cache_cell=device.empty(1, dtype=torch.int64).zero_(),
        )
        self._attentions.append(layer)
        self._on_layer(trials.of_attention(layer))
        self._on_layer(trials.of_logit_rows(spec.num_heads * spec.head_dim))
        return layer

    def logit_rows(self, x: Tensor, step: Step) -> Tensor:
        return rowwise.gather(self._device, x, step.logit_rows)

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return self._device.exchange(exchange, x, width)

    def check(self, vocab_size: int) -> str | None:
        """Checks nothing. `open_cuda` gives a `CheckedBackend`, which does."""
        return None

    def affordable_pages(self, forward: Forward, context_length: int) -> int:
        """Measured with every graph in place, after which a step needs no further memory."""
        self._prepare(forward, context_length)
        card = self._device.card
        spare = self.free_bytes() - card.headroom_bytes - len(self._attentions) * _ALLOCATION_SLACK
        page_bytes = sum(each.numbers_per_page for each in self._attentions) * card.dtype.itemsize
        return max(0, spare) // max(1, page_bytes)

    def compile(self, forward: Forward, num_pages: int, context_length: int) -> Launch:
        runner, device = self._prepare(forward, context_length), self._device
        with _explaining(f"a KV cache of {num_pages} pages"), device.active():
            self._caches = [
                device.empty(num_pages * each.numbers_per_page) for each in self._attentions
            ]
            for attention, cache in zip(self._attentions, self._caches, strict=True):
                attention.use_cache(cache)
            device.settle()
        return runner.launch

    def close(self) -> None:
        # A step in flight must end before its memory is reused. On a lost context none does.
        with suppress(RuntimeError):
            self._device.settle()
        self._device.drop_graphs()
        self._runner = None
        self._caches = []

    def _prepare(self, forward: Forward, context_length: int) -> GraphRunner:
        runner = self._runner
        if runner and runner.forward == forward and runner.context_length >= context_length:
            return runner
        self.close()
        self._rotaries.clear()
        specs = [each.spec for each in self._attentions]
        planner = planner_for(self._device.card, self._sizes, specs)
        for each in self._attentions:
            each.planner = planner
        with _explaining(f"a step of {self.limits.max_tokens} tokens"):
            self._runner = GraphRunner(
                self._device, self._sizes, planner, forward, context_length, self._hidden_size
            )
        return self._runner

    def _table(self, weight: Weight) -> Matrix:
        return Matrix(self._device, self._options, [weight], table=True)

    def _upload_norm(self, weights: NormWeights) -> NormWeights:
        upload = self._device.upload
        bias = None if weights.bias is None else upload(weights.bias)
        return replace(weights, weight=upload(weights.weight), bias=bias)


def no_room_for(what: str) -> SetupError:
    return SetupError(
        f"The GPU has no room for {what} beside the weights. Lower TOKENMILL_KV_CACHE_TOKENS if it "
        "is set, or set TOKENMILL_QUANTIZE=int8 or TOKENMILL_TENSOR_PARALLEL."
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
