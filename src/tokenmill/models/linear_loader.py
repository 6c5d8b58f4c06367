"""Fuses pieces of stored projections into a back end's linear layers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenmill.backends.protocol import (
    Activation,
    Backend,
    BackendOptions,
    Linear,
    LoraLinear,
    LoraSpec,
    Step,
)
from tokenmill.models.naming import WeightSource, read_floats
from tokenmill.models.pieces import Piece
from tokenmill.weights.weight import AnyWeight, Weight, WeightFormat, join_runs

Projection = Callable[[Tensor, Step], Tensor]


class LinearLoader:
    """Holds no more than one layer's stored tensors at a time."""

    def __init__(
        self, read: WeightSource, backend: Backend, options: BackendOptions, is_transposed: bool
    ) -> None:
        self._read, self._backend, self._is_transposed = read, backend, is_transposed
        self._max_loras, self._max_lora_rank = options.max_loras, options.max_lora_rank
        self._held: dict[str, AnyWeight] = {}
        self.formats: set[WeightFormat] = set()
        self.lora_targets: dict[LoraLinear, Sequence[Piece]] = {}

    def weight(self, name: str, shape: tuple[int, int]) -> AnyWeight:
        weight = self._read(name, shape)
        self.formats.add(weight.format)
        return weight

    def linear(
        self, pieces: Sequence[Piece], has_bias: bool = False, activation: Activation | None = None
    ) -> Projection:
        parts = join_runs(self._weights(pieces))
        bias = self._bias(pieces) if has_bias else None
        layer = self._backend.linear(parts[0] if len(parts) == 1 else parts, bias, activation)
        return self._adaptable(layer, pieces)

    def gated_linear(self, pieces: Sequence[Piece], activation: Activation) -> Projection:
        gate, up = self._weights(pieces)
        return self._adaptable(self._backend.gated_linear(gate, up, activation), pieces)

    def _weights(self, pieces: Sequence[Piece]) -> list[AnyWeight]:
        """Pieces of one projection, here or in the layer made last, have it read once."""
        shapes = {piece.module: piece.shape for piece in pieces}
        self._held = {module: each for module, each in self._held.items() if module in shapes}
        for module, shape in shapes.items():
            if module not in self._held:
                self._held[module] = self._matrix(f"{module}.weight", shape)
        return [_cut(self._held[piece.module], piece) for piece in pieces]

    def _matrix(self, name: str, shape: tuple[int, int]) -> AnyWeight:
        if not self._is_transposed:
            return self.weight(name, shape)
        weight = self.weight(name, shape[::-1])
        return weight.transposed() if isinstance(weight, Weight) else weight

    def _bias(self, pieces: Sequence[Piece]) -> Tensor:
        shapes = {piece.module: piece.shape[:1] for piece in pieces}
        stored = {m: read_floats(self._read, f"{m}.bias", shape) for m, shape in shapes.items()}
        return torch.cat([stored[piece.module][list(piece.rows)] for piece in pieces])

    def _adaptable(self, layer: Linear, pieces: Sequence[Piece]) -> Projection:
        if not self._max_loras:
            return lambda x, step: layer(x)
        widths = tuple(len(piece.rows) for piece in pieces)
        adapted = self._backend.lora(layer, LoraSpec(widths, self._max_loras, self._max_lora_rank))
        self.lora_targets[adapted] = pieces
        return adapted


def _cut(weight: AnyWeight, piece: Piece) -> AnyWeight:
    rows = piece.rows if isinstance(piece.rows, range) else torch.tensor(piece.rows)
    own = weight.rows(rows)
    return own if len(piece.columns) == piece.shape[1] else own.columns(piece.columns)
