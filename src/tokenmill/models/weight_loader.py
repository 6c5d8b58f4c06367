"""Turns stored weights into a back end's layers: one rank's shard, with projections fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tokenmill.backends.protocol import (
    Attention,
    AttentionSpec,
    Backend,
    Embedding,
    Linear,
    Norm,
    NormWeights,
)
from tokenmill.models.architecture import Architecture
from tokenmill.models.naming import HEAD, WeightSource
from tokenmill.models.shard import Shard
from tokenmill.weights.weight import Weight, WeightFormat, join


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    attention_out: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None


@dataclass(frozen=True, slots=True)
class Layers:
    embedding: Embedding
    blocks: Sequence[Block]
    final_norm: Norm
    head: Linear
    formats: set[WeightFormat]


class WeightLoader:
    """Holds no more than one projection's stored tensors at a time."""

    def __init__(
        self,
        architecture: Architecture,
        read: WeightSource,
        backend: Backend,
        shard: Shard,
        context_length: int,
    ) -> None:
        self._model = architecture
        self._family = architecture.family
        self._names = architecture.family.tensors
        self._read = read
        self._backend = backend
        self._shard = shard
        self._formats: set[WeightFormat] = set()
        ropes = {layer.rope for layer in architecture.layers if layer.rope}
        self._rotaries = {rope: rope.tables(context_length) for rope in ropes}

    def load(self) -> Layers:
        # The largest tensor goes first, while there is most room for it to be held twice.
        head = self._backend.head(self._table(HEAD), self._model.logit_cap)
        return Layers(
            embedding=self._embedding(head),
            blocks=[self._block(index) for index in range(len(self._model.layers))],
            final_norm=self._norm(self._names.final_norm),
            head=head,
            formats=self._formats,
        )

    def _table(self, name: str) -> Weight:
        whole = self._weight(name, self._model.vocab_size, self._model.hidden_size)
        return whole.rows(self._shard.vocabulary)

    def _embedding(self, head: Linear) -> Embedding:
        model, names = self._model, self._names
        positions = None
        if names.positions and self._shard.is_first:
            shape = (model.max_positions, model.hidden_size)
            positions = self._read(f"{names.positions}.weight", shape).values
        return self._backend.embedding(
            head if model.tied else self._table(f"{names.embedding}.weight"),
            scale=model.hidden_size**0.5 if self._family.scales_embedding else 1.0,
            positions=positions,
        )

    def _block(self, index: int) -> Block:
        model, names, shard = self._model, self._names, self._shard
        at = f"{names.layers}.{index}."
        queries = (model.num_heads * model.head_dim, shard.queries)
        return Block(
            attention_norm=self._norm(at + names.attention_norm),
            qkv=self._qkv(at),
            attention=self._attention(at, index),
            attention_out=self._out(at + names.attention_out, *queries, model.attention_out_bias),
            attention_out_norm=self._optional_norm(at, names.attention_out_norm),
            mlp_norm=self._norm(at + names.mlp_norm),
            mlp_in=self._mlp_in(at),
            mlp_out=self._out(at + names.mlp_out, model.mlp_size, shard.mlp, model.mlp_bias),
            mlp_out_norm=self._optional_norm(at, names.mlp_out_norm),
        )

    def _qkv(self, at: str) -> Linear:
        model, modules = self._model, [at + name for name in self._names.qkv]
        queries = (model.num_heads * model.head_dim, self._shard.queries)
        keys = (model.num_kv_heads * model.head_dim, self._shard.keys)
        parts = [queries, keys, keys]
        bias = join(self._rows(modules, parts, "bias")).values if model.qkv_bias else None
        return self._backend.linear(join(self._rows(modules, parts, "weight")), bias)

    def _attention(self, at: str, index: int) -> Attention:
        model, layer = self._model, self._model.layers[index]
        query_norm = key_norm = None
        if names := self._names.query_key_norms:
            query_norm, key_norm = (self._norm_weights(at + n, model.head_dim) for n in names)
        spec = AttentionSpec(
            num_heads=len(self._shard.queries) // model.head_dim,
            num_kv_heads=len(self._shard.keys) // model.head_dim,
            head_dim=model.head_dim,
            scale=layer.scale,
            rotary=self._rotaries[layer.rope] if layer.rope else None,
            window=layer.window,
            soft_cap=model.attention_cap,
            query_norm=query_norm,
            key_norm=key_norm,
            kv_cache_dtype=model.kv_cache_dtype,
        )
        return self._backend.attention(spec)

    def _mlp_in(self, at: str) -> Linear:
        model, modules = self._model, [at + name for name in self._names.mlp_in]
        part = (model.mlp_size, self._shard.mlp)
        if self._family.gated_mlp:
            gate, up = self._rows(modules, [part, part], "weight")
            return self._backend.gated_linear(gate, up, model.activation)
        (weight,) = self._rows(modules, [part], "weight")
        bias = self._rows(modules, [part], "bias")[0].values if model.mlp_bias else None
        return self._backend.linear(weight, bias, model.activation)

    def _out(self, module: str, width: int, own: range, has_bias: bool) -> Linear:
        """A projection back to the hidden size, from this rank's columns."""
        hidden_size = self._model.hidden_size
        weight = self._matrix(module, hidden_size, width).columns(own)
        adds_bias = has_bias and self._shard.is_first
        bias = self._read(f"{module}.bias", (hidden_size,)).values if adds_bias else None
        return self._backend.linear(weight, bias)

    def _rows(
        self, modules: Sequence[str], parts: Sequence[tuple[int, range]], kind: str
    ) -> list[Weight]:
        """This rank's rows of each (size, own rows) part, be they stored apart or stacked."""

        def whole(module: str, size: int) -> Weight:
            if kind == "bias":
                return self._read(f"{module}.bias", (size,))
            return self._matrix(module, size, self._model.hidden_size)

        sizes = [size for size, _ in parts]
        if len(modules) == len(parts):
            weights = list(map(whole, modules, sizes))
        else:
            stacked = whole(modules[0], sum(sizes))
            weights = [stacked.rows(range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
        return [each.rows(own) for each, (_, own) in zip(weights, parts, strict=True)]

    def _matrix(self, module: str, num_out: int, num_in: int) -> Weight:
        if self._family.transposed:
            return self._weight(f"{module}.weight", num_in, num_out).transposed()
        return self._weight(f"{module}.weight", num_out, num_in)

    def _weight(self, name: str, *shape: int) -> Weight:
        weight = self._read(name, shape)
        self._formats.add(weight.format)
        return weight

    def _optional_norm(self, at: str, name: str | None) -> Norm | None:
        return self._norm(at + name) if name else None

    def _norm(self, module: str) -> Norm:
        return self._backend.norm(self._norm_weights(module, self._model.hidden_size))

    def _norm_weights(self, module: str, size: int) -> NormWeights:
        family = self._family
        weight = self._read(f"{module}.weight", (size,)).values
        return NormWeights(
            # In 16 bits, adding the offset would round most of a small weight away.
            weight=weight.float() + family.norm_offset if family.norm_offset else weight,
            eps=self._model.norm_eps,
            bias=self._read(f"{module}.bias", (size,)).values if family.layer_norm else None,
            centered=family.layer_norm,
        )
