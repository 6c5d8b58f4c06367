"""Layers that record ops for the C kernels. What they take and give are `tape.Value`s."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.launcher import Launcher
from tokenmill.backends.cpu.linear import PackedLinear, layout, pack_linear
from tokenmill.backends.cpu.paths import KernelPath, runnable_paths
from tokenmill.backends.cpu.program import assemble
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.machine import affordable_host_pages, available_threads, free_host_bytes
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
)
from tokenmill.backends.step import PAGE_SIZE, StepLimits
from tokenmill.errors import SetupError
from tokenmill.weights.weight import Weight, WeightFormat

logger = logging.getLogger(__name__)

_MIN_VALUE_WIDTH = 4 * abi.MAX_LANES
_MEMORY_PAGE = 4096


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
        self._path = path
        num_threads = options.threads or available_threads()
        self.description = (
            f"C kernels for {path.name} on {num_threads} thread{'s' * (num_threads > 1)}"
        )
        self._runtime = Runtime(path, num_threads)
        self._keep_shared_floats = cache(self._runtime.keep_floats)
        self._attentions: list[abi.Attention] = []
        self.limits = StepLimits(
            max_tokens=512,
            max_sequences=64,
            max_logit_rows=96,
            free_rows=path.free_rows,
            has_lazy_pages=True,
        )

    def layout(self, weight_format: WeightFormat) -> Layout:
        return layout(self._path, weight_format)

    def free_bytes(self) -> int:
        return free_host_bytes()

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        return pack_linear(self._runtime, self._path, weight, bias=bias, activation=activation)

    def gated_linear(self, gate: Weight, up: Weight, activation: Activation) -> Linear:
        return pack_linear(self._runtime, self._path, gate, up=up, activation=activation)

    def head(self, weight: Weight, soft_cap: float | None = None) -> Linear:
        return pack_linear(self._runtime, self._path, weight, soft_cap=soft_cap, is_table=True)

    def embedding(
        self, table: Weight | Linear, scale: float = 1.0, positions: Tensor | None = None
    ) -> Embedding:
        matrix = self.head(table) if isinstance(table, Weight) else table
        assert isinstance(matrix, PackedLinear)
        runtime = self._runtime
        layer = runtime.keep(abi.Embedding(matrix.address, runtime.keep_floats(positions), scale))
        return lambda tape: tape.record(Kind.EMBED, layer, None, Value(tape, matrix.num_inputs))

    def norm(self, weights: NormWeights) -> Norm:
        layer, width = self._keep_norm(weights), len(weights.weight)

        def add_and_normalize(x: Any, residual: Any) -> tuple[Any, Any]:
            x.check_width(width)
            result = Value(x.tape, width, x.is_on_logit_rows)
            return x.tape.record(Kind.NORM, layer, x, result, residual), residual or x

        return add_and_normalize

    def attention(self, spec: AttentionSpec) -> Attention:
        key_width = abi.round_up(spec.head_dim, 2)
        layer = self._runtime.keep(
            abi.Attention(
                num_heads=spec.num_heads,
                num_kv_heads=spec.num_kv_heads,
                head_dim=spec.head_dim,
                window=spec.window or 0,
                num_rotary_pairs=spec.rotary.cos.shape[1] if spec.rotary else 0,
                is_bf16=self._path.has_bf16 and spec.kv_cache_dtype == torch.bfloat16,
                key_width=key_width,
                value_width=max(abi.round_up(spec.head_dim, abi.MAX_LANES), _MIN_VALUE_WIDTH),
                scale=spec.scale,
                soft_cap=spec.soft_cap or 0.0,
                cos=spec.rotary and self._keep_shared_floats(spec.rotary.cos),
                sin=spec.rotary and self._keep_shared_floats(spec.rotary.sin),
                query_norm=spec.query_norm and self._keep_norm(spec.query_norm),
                key_norm=spec.key_norm and self._keep_norm(spec.key_norm),
            )
        )
        self._attentions.append(abi.Attention.from_address(layer))
        num_heads, head_dim = spec.num_heads, spec.head_dim
        width = (num_heads + 2 * spec.num_kv_heads) * head_dim

        def attend(qkv: Any, tape: Tape) -> Any:
            qkv.check_width(width)
            queries = tape.record(Kind.CACHE, layer, qkv, Value(tape, num_heads * key_width))
            return tape.record(Kind.ATTEND, layer, queries, Value(tape, num_heads * head_dim))

        return attend

    def logit_rows(self, x: Any, step: Tape) -> Any:
        return step.record(Kind.SELECT, None, x, Value(step, x.width, is_on_logit_rows=True))

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Any, width: int) -> Any:
        result = Value(x.tape, width, x.is_on_logit_rows)
        return x.tape.record(exchange, None, x, result)

    def check(self, vocab_size: int) -> str | None:
        """Its kernels are the same for every model, and the tests have run them."""
        return None

    def affordable_pages(self, forward: Forward, context_length: int) -> int:
        return affordable_host_pages(self._page_stride() // PAGE_SIZE)

    def compile(self, forward: Forward, num_pages: int, context_length: int) -> Launch:
        self._keep_shared_floats.cache_clear()
        logits: Any = forward(Tape())
        segments = assemble(logits, self._runtime, self.limits)

        # All layers of a page lie together, so only the pages in use are ever resident.
        stride = self._page_stride()
        pool = self._runtime.allocate(num_pages * stride + _MEMORY_PAGE)
        address = abi.round_up(pool, _MEMORY_PAGE)
        for layer in self._attentions:
            layer.cache, layer.page_stride = address, stride
            address += _page_bytes(layer)
        return Launcher(self._runtime, segments, self.limits)

    def close(self) -> None:
        self._attentions.clear()
        self._runtime.close()

    def _keep_norm(self, norm: NormWeights) -> int:
        weight, bias = map(self._runtime.keep_floats, (norm.weight, norm.bias))
        return self._runtime.keep(abi.Norm(weight, bias, norm.eps, norm.centered))

    def _page_stride(self) -> int:
        """An odd number of memory pages, which spreads a layer's keys over the whole L2 cache."""
        size = abi.round_up(sum(map(_page_bytes, self._attentions)), _MEMORY_PAGE)
        return size | _MEMORY_PAGE


def _page_bytes(layer: abi.Attention) -> int:
    return int(PAGE_SIZE * layer.num_kv_heads * (layer.key_width + layer.value_width) * 2)
