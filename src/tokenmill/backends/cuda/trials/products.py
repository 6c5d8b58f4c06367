"""Trials of the layers that hold matrices. They multiply by the weights that were loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.cuda.experts import RoutedExperts
from tokenmill.backends.cuda.layers import Dense, Head, TokenEmbedding
from tokenmill.backends.cuda.lora import LoraDense
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.trials.kinds import RowwiseTrial, Trial
from tokenmill.backends.protocol import Activation, ClampedSwiglu, LoraFactors
from tokenmill.backends.reference.rows import ACTIVATIONS
from tokenmill.backends.step import Batch

_NEAR_TIE = 1e-3
"""Of the spread of a row's router logits. The order of a sum may decide between two so close."""
_ADAPTER_SCALE = 0.5


def of_dense(layer: Dense) -> Trial:
    matrix = layer.matrix
    return RowwiseTrial(
        f"the linear layer from {matrix.depth} to {matrix.width}",
        (matrix.variant, layer.activation, layer.gated),
        matrix.depth,
        lambda device, x, step: [replace(layer, device=device)(x)],
        lambda x, batch: [_activate(matrix.multiply_in_float32(x), layer.activation, layer.gated)],
    )


def of_head(layer: Head) -> Trial:
    matrix, cap = layer.matrix, layer.soft_cap

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        logits = matrix.multiply_in_float32(x[: len(batch.logit_rows)])[:, : matrix.num_outputs]
        return [logits if cap is None else (logits / cap).tanh() * cap]

    return RowwiseTrial(
        f"the output layer for {matrix.num_outputs} tokens",
        (matrix.variant, cap),
        matrix.depth,
        lambda device, x, step: [replace(layer, device=device)(x[: len(step.logit_rows)])],
        expect,
    )


def of_embedding(layer: TokenEmbedding) -> Trial:
    matrix, positions, part = layer.matrix, layer.positions, layer.given_part
    given_width = 0 if part is None else (part + 1) * matrix.depth

    def give_first_row(batch: Batch) -> Batch:
        return replace(batch, embeddings=[(0, torch.arange(given_width)[None] % 7 / 8)])

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        token_ids = torch.tensor(batch.token_ids, dtype=torch.long, device=x.device)
        rows = matrix.in_float32(token_ids.clamp(max=matrix.num_outputs - 1)) * layer.scale
        rows *= (token_ids < matrix.num_outputs)[:, None]
        for row, given in batch.embeddings:
            rows[row] = given[0, -matrix.depth :]
        return [rows if positions is None else rows + positions[: len(rows)]]

    return RowwiseTrial(
        f"the embedding of {matrix.num_outputs} tokens",
        (matrix.variant, matrix.depth, layer.scale, positions is None, part),
        1,
        lambda device, x, step: [replace(layer, device=device)(step)],
        expect,
        None if positions is None else len(positions),
        lambda batch: give_first_row(batch) if given_width else batch,
        needs=Needs(given_width=given_width),
    )


def of_experts(layer: RoutedExperts) -> Trial:
    spec, stacks = layer.spec, (*layer.gate_and_up, layer.down)

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        logits = layer.router.multiply_in_float32(x)
        logits += 0 if spec.router_bias is None else spec.router_bias
        ranked, experts = logits.sort(dim=1, descending=True)
        weights = ranked[:, : spec.top_k if spec.renormalize else None].softmax(dim=1)
        chosen, out = experts[:, : spec.top_k], torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == index)
            *wide, down = (stack.matrix(index) for stack in stacks)
            hidden = torch.cat([each.multiply_in_float32(x[rows]) for each in wide], dim=1)
            result = down.multiply_in_float32(_activate(hidden, spec.activation, gated=True))
            scale = 1.0 if spec.expert_scales is None else spec.expert_scales[index]
            out[rows] += result * weights[rows, ranks, None] * scale
        gaps = -ranked[:, spec.top_k - 1 : spec.top_k + 1].diff(dim=1)
        is_near_tie = (gaps <= _NEAR_TIE * (ranked[:, :1] - ranked[:, -1:])).any(dim=1)
        return [out.masked_fill(is_near_tie[:, None], torch.nan)]

    return RowwiseTrial(
        f"the layer of {len(spec.router)} experts",
        (
            tuple(stack.variant for stack in stacks),
            (spec.top_k, spec.activation, spec.renormalize),
            (spec.router_bias is None, spec.expert_scales is None),
        ),
        layer.router.depth,
        lambda device, x, step: [replace(layer, device=device)(x, x, step)],
        expect,
        needs=Needs(has_experts=True),
    )


def of_lora(layer: LoraDense) -> Trial:
    """The last slot holds a made-up adapter for as long as the check takes."""
    base, spec, slot = layer.base, layer.spec, layer.spec.num_slots - 1
    depth = base.matrix.depth

    def made_up() -> list[LoraFactors]:
        generator = torch.Generator().manual_seed(0)
        ranks = [max(1, spec.max_rank >> nth) for nth in range(len(spec.widths))]
        return [
            (
                torch.randn(rank, depth, generator=generator) / depth**0.5,
                torch.randn(width, rank, generator=generator) / rank**0.5,
            )
            for rank, width in zip(ranks, spec.widths, strict=True)
        ]

    @contextmanager
    def loaded() -> Iterator[None]:
        layer.load(slot, layer.prepare(made_up()))
        yield
        layer.load(slot, None)

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        added = torch.cat([x @ a.to(x).T @ b.to(x).T for a, b in made_up()], dim=1)
        total = base.matrix.multiply_in_float32(x) + _ADAPTER_SCALE * added
        return [_activate(total, base.activation, base.gated)]

    def with_adapter(batch: Batch) -> Batch:
        scales = np.array([_ADAPTER_SCALE], np.float32)
        return replace(batch, adapter_slots=np.array([slot], np.int32), adapter_scales=scales)

    return RowwiseTrial(
        f"the adapted linear layer from {depth} to {base.matrix.width}",
        (spec, base.matrix.variant, base.activation, base.gated),
        depth,
        lambda device, x, step: [replace(layer, device=device)(x, step)],
        expect,
        vary=with_adapter,
        arranged=loaded,
        needs=Needs(has_adapters=True),
    )


def _activate(x: Tensor, activation: Activation | ClampedSwiglu | None, gated: bool) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        gate, up = x.clamp(max=activation.limit).chunk(2, dim=1)
        return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-activation.limit) + 1)
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up
