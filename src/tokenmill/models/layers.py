"""A back end's layers, in the places that the decoder takes them from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.backends.protocol import Attention, Embedding, Experts, Linear, LoraLinear, Norm
from tokenmill.models.linear_loader import Projection
from tokenmill.models.pieces import Piece
from tokenmill.weights.weight import WeightFormat


@dataclass(frozen=True, slots=True)
class Mlp:
    into: Projection
    out: Projection
    gate: Projection | None
    """One number for each row, on the result of a shared expert."""


@dataclass(frozen=True, slots=True)
class BranchNorms:
    """For experts that run beside the MLP, from the residual stream."""

    mlp_out: Norm
    router: Norm
    experts: Norm
    experts_out: Norm


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """Gemma 4's embedding of the token for this layer alone."""

    table: Embedding
    from_embedding: Projection
    norm: Norm
    gate: Projection
    out: Projection
    out_norm: Norm


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention_in: Projection
    output_gate: Projection | None
    attention: Attention
    attention_out: Projection
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | None
    experts: Experts | None
    branch_norms: BranchNorms | None
    mlp_out_norm: Norm | None
    per_layer_input: PerLayerInput | None
    deepstack: Embedding | None
    scale: float
    """Multiplies the residual stream, last."""


@dataclass(frozen=True, slots=True)
class Layers:
    embedding: Embedding
    blocks: Sequence[Block]
    final_norm: Norm
    head: Linear
    formats: set[WeightFormat]
    lora_targets: Mapping[LoraLinear, Sequence[Piece]]
