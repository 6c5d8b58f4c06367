"""How to run each kind of layer on its own, and what it should give.

Set-up runs a trial twice: without memory, to compile its kernels while the weights load, and then
on the card, to check those very builds.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.rowwise import add_and_normalize, gather
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.layers import Dense, Head, Matrix, PagedAttention, TokenEmbedding
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import Norm, NormWeights
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import Batch


@dataclass(frozen=True, slots=True)
class Trial:
    name: str
    variant: Hashable
    """Layers with the same name and variant have the same builds."""
    width: int
    launch: Callable[[Device, Tensor, Step], Sequence[Tensor]]
    """Takes a row of `width` numbers for each row of the step."""

    @property
    def key(self) -> Hashable:
        return self.name, self.variant


@dataclass(frozen=True, slots=True)
class RowwiseTrial(Trial):
    expect: Callable[[Tensor, Batch], Sequence[Tensor]]
    """What `launch` gives, in plain torch and float32."""
    max_positions: int | None = None


@dataclass(frozen=True, slots=True)
class AttentionTrial(Trial):
    layer: PagedAttention


@dataclass(frozen=True, slots=True)
class SamplerTrial(Trial):
    vocab_size: int


def of_dense(layer: Dense) -> Trial:
    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        x = layer.matrix.multiply_in_float32(x)
        if layer.activation is None:
            return [x]
        gate, up = x.chunk(2, dim=1) if layer.gated else (x, 1.0)
        if layer.activation == "silu":
            return [functional.silu(gate) * up]
        return [functional.gelu(gate, approximate="tanh") * up]

    height, depth = layer.matrix.values.shape
    return RowwiseTrial(
        f"the linear layer from {depth} to {height}",
        (_variant_of(layer.matrix), layer.activation, layer.gated),
        depth,
        lambda device, x, step: [replace(layer, device=device)(x)],
        expect,
    )


def of_head(layer: Head) -> Trial:
    matrix, cap = layer.matrix, layer.soft_cap

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        logits = matrix.multiply_in_float32(x[: len(batch.logit_rows)])[:, : matrix.num_outputs]
        return [logits if cap is None else (logits / cap).tanh() * cap]

    return RowwiseTrial(
        f"the output layer for {matrix.num_outputs} tokens",
        (_variant_of(matrix), cap),
        matrix.values.shape[1],
        lambda device, x, step: [replace(layer, device=device)(x[: len(step.logit_rows)])],
        expect,
    )


def of_embedding(layer: TokenEmbedding) -> Trial:
    matrix, positions = layer.matrix, layer.positions

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        token_ids = torch.tensor(batch.token_ids, dtype=torch.long, device=x.device)
        rows = matrix.in_float32(token_ids.clamp(max=matrix.num_outputs - 1)) * layer.scale
        rows *= (token_ids < matrix.num_outputs)[:, None]
        return [rows if positions is None else rows + positions[: len(rows)]]

    return RowwiseTrial(
        f"the embedding of {matrix.num_outputs} tokens",
        (_variant_of(matrix), layer.scale, positions is None),
        1,
        lambda device, x, step: [replace(layer, device=device)(step)],
        expect,
        None if positions is None else len(positions),
    )


def of_norm(weights: NormWeights) -> Trial:
    def with_each_residual(norm: Norm, x: Tensor) -> list[Tensor]:
        """There is none at first, then one in 16 bits, and from then on one in float32."""
        first, residual = norm(x, None)
        second, residual = norm(x, residual)
        return [first, second, *norm(x, residual)]

    return RowwiseTrial(
        f"the norm of {len(weights.weight)} numbers",
        (weights.eps, weights.centered, weights.bias is None),
        len(weights.weight),
        lambda device, x, step: with_each_residual(partial(add_and_normalize, device, weights), x),
        lambda x, batch: with_each_residual(ReferenceBackend(x.device).norm(weights), x),
    )


def of_logit_rows(width: int) -> Trial:
    return RowwiseTrial(
        f"the choice of logit rows of {width} numbers",
        None,
        width,
        lambda device, x, step: [gather(device, each, step.logit_rows) for each in (x, x.float())],
        lambda x, batch: [x[: len(batch.logit_rows)]] * 2,
    )


def of_attention(layer: PagedAttention) -> Trial:
    spec = layer.spec
    window = f" in a window of {spec.window}" if spec.window else ""
    norms = tuple(norm and norm.eps for norm in (spec.query_norm, spec.key_norm))
    return AttentionTrial(
        f"attention with {spec.num_heads} heads of {spec.head_dim}{window}",
        (
            spec.num_kv_heads,
            spec.scale,
            spec.soft_cap,
            spec.rotary and spec.rotary.cos.shape,
            norms,
        ),
        (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim,
        lambda device, x, step: [replace(layer, device=device)(x, step)],
        layer,
    )


def of_sampler(vocab_size: int, stride: int) -> Trial:
    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        sample_tokens(device, x[: len(step.logit_rows)].float()[:, :vocab_size], step)
        return [step.results]

    return SamplerTrial(f"sampling from {vocab_size} tokens", None, stride, launch, vocab_size)


def _variant_of(matrix: Matrix) -> Hashable:
    return matrix.values.shape, matrix.values.dtype, matrix.bias is None
