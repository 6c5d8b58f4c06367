"""Gives blocks one rank's part of the stored weights, as a back end's layers."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from itertools import accumulate
from typing import Any, Self, cast

import torch
from torch import Tensor

from tokenmill.backends.protocol import Backend, BackendOptions, Linear, LoraSlots, Step
from tokenmill.backends.specs import Activation, LoraSpec
from tokenmill.models.config import FamilyConfig
from tokenmill.models.loading.shard import Peers, Shard
from tokenmill.models.loading.sizes import Sizes, Slice
from tokenmill.models.loading.source import WeightSource, read_floats
from tokenmill.weights.weight import AnyWeight, Weight, WeightFormat, join_runs

Projection = Callable[[Tensor, Step], Tensor]


class Ops:
    """The operations of a forward pass that have no weights."""

    def __init__(self, backend: Backend, peers: Peers | None, hidden_size: int) -> None:
        self._backend, self._peers, self._hidden_size = backend, peers, hidden_size
        self.add, self.gate = backend.add, backend.gate

    def scaled(self, x: Tensor, scale: float) -> Tensor:
        return x if scale == 1 else self.add(x, None, scale)

    def logit_rows(
        self, x: Tensor, residual: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor | None]:
        """Drops the rows whose hidden states no head wants."""
        keep = self._backend.logit_rows
        return keep(x, step), None if residual is None else keep(residual, step)

    def sum_over_ranks(self, x: Tensor, width: int = 0) -> Tensor:
        if self._peers is None:
            return x
        return self._backend.collective(self._peers.add_up, x, width or self._hidden_size)

    def join_over_ranks(self, x: Tensor, width: int) -> Tensor:
        if self._peers is None:
            return x
        return self._backend.collective(partial(self._peers.join, width=width), x, width)


class _NoBackend:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **options: self


class Builder:
    """Without `read` and `backend` it only fills `sizes`.

    It holds no more than one linear layer's stored tensors at a time.
    """

    def __init__(
        self,
        config: FamilyConfig,
        shard: Shard,
        read: WeightSource | None = None,
        backend: Backend | None = None,
        *,
        peers: Peers | None = None,
        context_length: int = 1,
        options: BackendOptions | None = None,
        kv_cache_dtype: torch.dtype = torch.float16,
    ) -> None:
        self.config, self.shard, self.kv_cache_dtype = config, shard, kv_cache_dtype
        self.backend = backend or cast(Backend, _NoBackend())
        self.hidden_size, self.prefix = config.size("hidden_size"), ""
        self.ops = Ops(self.backend, peers, self.hidden_size)
        self.tied_table: Linear | None = None
        self.is_draft_head = False
        self.keeps_cache = True
        """A model that is given each sequence whole, in one step, needs none."""
        self.sizes = Sizes(config.size("max_position_embeddings"))
        self.formats: set[WeightFormat] = set()
        self.lora_targets: dict[LoraSlots, Sequence[Slice]] = {}
        self.spare: list[str] = []
        """The starts of the names of tensors that may be stored, and have no use."""
        self.by_position = cache(lambda make, key: make(key, context_length))
        """Makes a table for the served context once, for all layers with an equal key."""
        self._read, self._options = read, options or BackendOptions()
        self._held: dict[str, AnyWeight] = {}

    def at(self, module: str) -> Self:
        """The same builder, for the names inside `module`."""
        inner = copy(self)
        inner.prefix = f"{self.prefix}{module}."
        return inner

    def for_draft_head(self, read: WeightSource, config: FamilyConfig) -> Self:
        """For more layers on the same back end, which take no adapter and count towards no size."""
        own = copy(self)
        own.config, own._read, own._options, own._held = config, read, BackendOptions(), {}
        own.sizes, own.formats, own.tied_table = Sizes(self.sizes.stated_positions), set(), None
        own.is_draft_head = True
        return own

    def split(self, total: int, what: str, block: int = 1) -> range:
        """This rank's share of `total`, which no more ranks than that can then split."""
        self.sizes.narrowest = min(self.sizes.narrowest, (total, what))
        return self.shard.span(total, block)

    def split_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        self.split(num_heads, "attention heads")
        return self.shard.heads(num_heads, num_kv_heads)

    def rows(self, modules: Sequence[str], *parts: tuple[int, range]) -> list[Slice]:
        """Each (size, own rows) part of projections from the hidden size, apart or stacked."""
        sizes, starts, width = [size for size, _ in parts], [0] * len(parts), self.hidden_size
        if len(modules) < len(parts):
            starts = [0, *accumulate(sizes[:-1])]
            sizes, modules = [sum(sizes)] * len(parts), [modules[0]] * len(parts)
        return [
            Slice(self.prefix + name, (size, width), range(at + e.start, at + e.stop), range(width))
            for name, size, at, (_, e) in zip(modules, sizes, starts, parts, strict=True)
        ]

    def columns(self, module: str, size: int, own: range) -> list[Slice]:
        """A projection back to the hidden size, whose result is a term of a sum over ranks."""
        return [Slice(self.prefix + module, (self.hidden_size, size), range(self.hidden_size), own)]

    def floats(self, name: str, *shape: int) -> Tensor:
        if self._read is None:
            return torch.zeros(()).expand(shape)
        return read_floats(self._read, self.prefix + name, shape)

    def float_matrix(self, module: str, num_rows: int, is_looked_up: bool = False) -> Tensor:
        """All of a `[num_rows, hidden_size]` matrix that must not be quantized."""
        shape = num_rows, self.hidden_size
        whole = self.prefix + module, shape, range(num_rows), range(self.hidden_size)
        self.sizes.count(Slice(*whole, "floats", active_copies=int(not is_looked_up)))
        return self.floats(f"{module}.weight", *shape)

    def table(self, module: str, width: int = 0, columns: range | None = None) -> AnyWeight:
        """This rank's part of a table with a row for each token."""
        shape = self.config.size("vocab_size"), width or self.hidden_size
        own = self.split(shape[0], "tokens"), columns or range(shape[1])
        self.sizes.count(part := Slice(self.prefix + module, shape, *own, "table", active_copies=0))
        return self.weights([part])[0]

    def linear(
        self, slices: Sequence[Slice], has_bias: bool = False, activation: Activation | None = None
    ) -> Projection:
        """One matmul that gives the slices' results side by side."""
        parts = join_runs(self.weights(slices))
        bias = self.bias(slices) if has_bias else None
        layer = self.backend.linear(parts[0] if len(parts) == 1 else parts, bias, activation)
        return self._adaptable(layer, slices)

    def gated_linear(self, slices: Sequence[Slice], activation: Activation) -> Projection:
        gate, up = self.weights(slices)
        return self._adaptable(self.backend.gated_linear(gate, up, activation), slices)

    def weights(self, slices: Sequence[Slice]) -> list[AnyWeight]:
        """Slices of one matrix, here or in the call before, have it read once."""
        if (read := self._read) is None:
            return [Weight(torch.empty(0, 0))] * len(slices)
        for module in self._held.keys() - {each.module for each in slices}:
            del self._held[module]
        for each in slices:
            if each.module not in self._held:
                self._held[each.module] = whole = read(f"{each.module}.weight", each.shape)
                self.formats.add(whole.format)
        return [_cut(self._held[each.module], each) for each in slices]

    @property
    def lora_slots(self) -> tuple[int, int]:
        """How many there are, and their largest rank."""
        return self._options.max_loras, self._options.max_lora_rank

    @property
    def expert_lora_rank(self) -> int:
        return self._options.expert_lora_rank

    def adapt(self, layer: LoraSlots | None, slices: Sequence[Slice]) -> None:
        """Adapters may target the slices, which are the layer's parts if there are slots."""
        self.sizes.adapter_shapes |= {each.module: each.shape for each in slices}
        if layer is not None:
            self.lora_targets[layer] = slices

    def with_slots(self, layer: Linear, slices: Sequence[Slice]) -> Projection:
        spec = LoraSpec(tuple(len(each.rows) for each in slices), *self.lora_slots)
        adapted = self.backend.lora(layer, spec) if spec.num_slots else None
        self.adapt(adapted, slices)
        return adapted or (lambda x, step: layer(x))

    def bias(self, slices: Sequence[Slice]) -> Tensor | None:
        if self._read is None:
            return None
        shapes = {each.module: each.shape[:1] for each in slices}
        stored = {m: read_floats(self._read, f"{m}.bias", shape) for m, shape in shapes.items()}
        return torch.cat([stored[each.module][list(each.rows)] for each in slices])

    def _adaptable(self, layer: Linear, slices: Sequence[Slice]) -> Projection:
        self.sizes.count(*slices)
        return self.with_slots(layer, slices)


def _cut(weight: AnyWeight, part: Slice) -> AnyWeight:
    own = weight.rows(part.rows if isinstance(part.rows, range) else torch.tensor(part.rows))
    return own if len(part.columns) == part.shape[1] else own.columns(part.columns)
