"""Maps an adapter's projections onto one rank's fused layers."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tokenmill.models.pieces import Piece
from tokenmill.weights.lora import Adapter, LoraWeights

Layer = TypeVar("Layer")


def lora_shapes(targets: Mapping[Layer, Sequence[Piece]]) -> dict[str, tuple[int, int]]:
    """The projections that an adapter may target. Every rank gives the same."""
    return {part.module: part.shape for parts in targets.values() for part in parts}


def shard_adapter(
    adapter: Adapter, targets: Mapping[Layer, Sequence[Piece]]
) -> dict[Layer, list[LoraWeights | None]]:
    """Leaves out layers that the adapter does not touch.

    A rank with some of the columns gives a partial sum, which is added up with the base layer's.
    """
    return {
        layer: [_shard(adapter.modules.get(part.module), part) for part in parts]
        for layer, parts in targets.items()
        if any(part.module in adapter.modules for part in parts)
    }


def _shard(weights: LoraWeights | None, part: Piece) -> LoraWeights | None:
    if weights is None:
        return None
    return LoraWeights(
        weights.a[:, _index(part.columns)], weights.b[_index(part.rows)], weights.scale
    )


def _index(indices: Sequence[int]) -> slice | list[int]:
    """A slice copies nothing."""
    if isinstance(indices, range):
        return slice(indices.start, indices.stop, indices.step)
    return list(indices)
