"""Which rows and columns of the stored projections make each of a rank's linear layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tokenmill.models.architecture import Architecture
from tokenmill.models.expert_names import expert_name
from tokenmill.models.layer_shapes import AttentionShape, GatedDeltaShape
from tokenmill.models.naming import HEAD
from tokenmill.models.shard import Shard

PER_LAYER_TABLE = "embed_tokens_per_layer.weight"


@dataclass(frozen=True, slots=True)
class Piece:
    """One part of a fused layer, which has an adapter's factors of its own."""

    module: str
    shape: tuple[int, int]
    """`(out, in)` of the whole projection."""
    rows: Sequence[int]
    columns: range


class LayerPieces:
    """Each list is one linear layer, and is empty if the layer has no such one."""

    def __init__(self, architecture: Architecture, index: int, shard: Shard) -> None:
        self._hidden_size, self._shard = architecture.hidden_size, shard
        self._names = names = architecture.family.tensors
        self.prefix = f"{names.layers}.{index}."
        layer = architecture.layers[index]
        if isinstance(layer.attention, AttentionShape):
            attention = self._attention(layer.attention)
        else:
            attention = self._gated_delta(layer.attention)
        self.attention_in, self.output_gate, self.attention_out = attention

        self.mlp_in, self.mlp_out, self.shared_expert_gate = [], [], []
        if size := layer.mlp_size:
            parts = [(size, shard.span(size))] * (2 if architecture.family.gated_mlp else 1)
            self.mlp_in = self._rows(names.mlp_in, parts)
            self.mlp_out = self._columns(names.mlp_out, *parts[0])
            if layer.experts and not layer.experts.has_own_norms:
                self.shared_expert_gate = self._rows(["mlp.shared_expert_gate"], [(1, range(1))])

        # These are small, so every rank has the whole of them.
        self.per_layer_in, self.per_layer_gate, self.per_layer_out = [], [], []
        if size := architecture.per_layer_size:
            shape = (len(architecture.layers) * size, self._hidden_size)
            own = range(index * size, (index + 1) * size)
            self.per_layer_in = [Piece("per_layer_model_projection", shape, own, range(shape[1]))]
            self.per_layer_gate = self._rows(["per_layer_input_gate"], [(size, range(size))])
            self.per_layer_out = self._columns("per_layer_projection", size, range(size))

    def __iter__(self) -> Iterator[Piece]:
        yield from self.attention_in + self.output_gate + self.attention_out
        yield from self.mlp_in + self.mlp_out + self.shared_expert_gate
        yield from self.per_layer_in + self.per_layer_gate + self.per_layer_out

    def _attention(self, shape: AttentionShape) -> tuple[list[Piece], list[Piece], list[Piece]]:
        heads, kv_heads = self._shard.heads(shape.num_heads, shape.num_kv_heads)
        width, modules = shape.head_dim, self._names.qkv
        queries = (shape.num_heads * width, _widen(heads, width))
        keys = (shape.num_kv_heads * width, _widen(kv_heads, width))
        qkv, gate = self._rows(modules, [queries, keys, keys]), []
        if shape.has_gate:
            rows = [2 * head * width + each for head in heads for each in range(width)]
            qkv[0] = replace(qkv[0], shape=(2 * queries[0], self._hidden_size), rows=rows)
            gate = [replace(qkv[0], rows=[row + width for row in rows])]
        if shape.keys_are_values:
            qkv[2] = qkv[1]
        if not isinstance(order := shape.head_order, range):
            qkv[:2] = (_reordered(piece, order) for piece in qkv[:2])
        own = qkv if shape.shared_layer is None else qkv[:1]
        return own, gate, self._columns(self._names.attention_out, *queries)

    def _gated_delta(self, shape: GatedDeltaShape) -> tuple[list[Piece], list[Piece], list[Piece]]:
        heads, key_heads = self._shard.heads(shape.num_heads, shape.num_kv_heads)
        keys = (shape.num_kv_heads * shape.key_dim, _widen(key_heads, shape.key_dim))
        values = (shape.num_heads * shape.value_dim, _widen(heads, shape.value_dim))
        scalars = (shape.num_heads, heads)
        qkv = self._rows(["linear_attn.in_proj_qkv"], [keys, keys, values])
        others = [f"linear_attn.in_proj_{letter}" for letter in "zba"]
        zba = self._rows(others, [values, scalars, scalars])
        return qkv + zba, [], self._columns("linear_attn.out_proj", *values)

    def _rows(self, modules: Sequence[str], parts: Sequence[tuple[int, range]]) -> list[Piece]:
        """Each (size, own rows) part of a projection from the hidden size, apart or stacked."""
        sizes, starts = [size for size, _ in parts], [0] * len(parts)
        if len(modules) < len(parts):
            starts = [0, *accumulate(sizes[:-1])]
            sizes, modules = [sum(sizes)] * len(parts), [modules[0]] * len(parts)
        return [
            Piece(
                self.prefix + module,
                (size, self._hidden_size),
                range(start + own.start, start + own.stop),
                range(self._hidden_size),
            )
            for module, size, start, (_, own) in zip(modules, sizes, starts, parts, strict=True)
        ]

    def _columns(self, module: str, size: int, own: range) -> list[Piece]:
        """A projection back to the hidden size."""
        shape = (self._hidden_size, size)
        return [Piece(self.prefix + module, shape, range(self._hidden_size), own)]


def matrices(architecture: Architecture) -> dict[str, tuple[tuple[int, int], int]]:
    """The `(out, in)` of each stored matrix, and how many it stands for: one expert for all."""
    names, hidden_size = architecture.family.tensors, architecture.hidden_size
    vocab_size = architecture.vocab_size
    found = {f"{names.embedding}.weight": ((vocab_size, hidden_size), 1)}
    if not architecture.tied:
        found[HEAD] = (vocab_size, hidden_size), 1
    if names.positions:
        found[f"{names.positions}.weight"] = (architecture.max_positions, hidden_size), 1
    if size := architecture.per_layer_size:
        found[PER_LAYER_TABLE] = (vocab_size, len(architecture.layers) * size), 1
    for index, layer in enumerate(architecture.layers):
        pieces = LayerPieces(architecture, index, Shard(vocab_size))
        found |= {f"{piece.module}.weight": (piece.shape, 1) for piece in pieces}
        if experts := layer.experts:
            found[f"{pieces.prefix}{names.router}.weight"] = (experts.count, hidden_size), 1
            shape = (experts.size, hidden_size)
            found[expert_name(pieces.prefix, 0, "gate_proj")] = shape, experts.count
            found[expert_name(pieces.prefix, 0, "up_proj")] = shape, experts.count
            found[expert_name(pieces.prefix, 0, "down_proj")] = shape[::-1], experts.count
    return found


def _reordered(piece: Piece, order: Sequence[int]) -> Piece:
    starts = range(0, len(piece.rows), len(order))
    return replace(piece, rows=[piece.rows[start + each] for start in starts for each in order])


def _widen(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
