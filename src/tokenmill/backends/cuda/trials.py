"""How to run each kind of layer on its own, and what it should give.

Set-up runs a trial twice: without memory, to compile its kernels while the weights load, and then
on the card, to check those very builds.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.encoder import PackedAttention
from tokenmill.backends.cuda.experts import RoutedExperts
from tokenmill.backends.cuda.kernels import per_head
from tokenmill.backends.cuda.kernels.qk_norm import qk_norm
from tokenmill.backends.cuda.kernels.rotary import rotate_and_cache
from tokenmill.backends.cuda.kernels.rowwise import add, add_and_normalize, downcast, gate, gather
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.layers import (
    Dense,
    Head,
    PagedAttention,
    PagedHiddenStates,
    Recurrent,
    TokenEmbedding,
)
from tokenmill.backends.cuda.lora import LoraDense, LoraRoutedExperts, LoraTokenEmbedding, Slots
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import LoraSlots, Norm
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.reference.rows import ACTIVATIONS, activate, multiply_heads, route, soft_cap
from tokenmill.backends.specs import (
    Activation,
    ClampedSwiglu,
    LoraFactors,
    LoraSpec,
    NormWeights,
    QkNormSpec,
    ScanSpec,
)
from tokenmill.backends.step import PAGE_SIZE, Batch

_NEAR_TIE = 1e-3
"""Router logits within this share of their row's spread may be ranked by the order of a sum."""
_ADAPTER_SCALE = 0.5


@dataclass(frozen=True, slots=True)
class Trial:
    name: str
    variant: Hashable
    """Layers with the same name and variant have the same builds."""
    width: int
    launch: Callable[[Device, Tensor, Step], Sequence[Tensor]]
    """Takes a row of `width` numbers for each row of the step."""
    needs: Needs = field(default=Needs(), kw_only=True)

    @property
    def key(self) -> Hashable:
        return self.name, self.variant


@dataclass(frozen=True, slots=True)
class RowwiseTrial(Trial):
    expect: Callable[[Tensor, Batch], Sequence[Tensor]]
    """What `launch` gives, in plain torch and float32. A row of NaN is not judged."""
    max_positions: int | None = None
    vary: Callable[[Batch], Batch] = lambda batch: batch
    """Adds what the layer reads to a plain step."""
    arranged: Callable[[], AbstractContextManager[None]] = nullcontext
    """Sets up what the layer needs for as long as the check takes."""


@dataclass(frozen=True, slots=True)
class AttentionTrial(Trial):
    layer: PagedAttention


@dataclass(frozen=True, slots=True)
class PackedAttentionTrial(Trial):
    layer: PackedAttention


@dataclass(frozen=True, slots=True)
class RecurrentTrial(Trial):
    layer: Recurrent


@dataclass(frozen=True, slots=True)
class SamplerTrial(Trial):
    vocab_size: int


def of_dense(layer: Dense) -> Trial:
    matrix = layer.matrix
    return RowwiseTrial(
        f"the linear layer from {matrix.depth} to {matrix.width}",
        (matrix.variant, layer.activation, layer.gated),
        matrix.depth,
        lambda device, x, step: [replace(layer, device=device)(x)],
        lambda x, batch: [_activate(matrix.multiply_in_float32(x), layer.activation, layer.gated)],
    )


def of_per_head(weights: Tensor, num_passed: int, num_after: int) -> Trial:
    num_heads, width, depth = weights.shape
    size = num_heads * (num_passed + depth)

    def parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x[:, :size].contiguous(), x[:, size:].clone() if num_after else None

    return RowwiseTrial(
        f"the linear layer of {num_heads} heads from {depth} to {width}",
        (num_passed, num_after),
        size + num_after,
        lambda device, x, step: [per_head.multiply_heads(device, weights, num_passed, *parts(x))],
        lambda x, batch: [multiply_heads(weights.float(), num_passed, *parts(x))],
    )


def of_head(layer: Head) -> Trial:
    matrix, cap = layer.matrix, layer.soft_cap

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        logits = matrix.multiply_in_float32(x[: len(batch.logit_rows)])[:, : matrix.num_outputs]
        return [soft_cap(logits, cap)]

    return RowwiseTrial(
        f"the output layer for {matrix.num_outputs} tokens",
        (matrix.variant, cap),
        matrix.depth,
        lambda device, x, step: [replace(layer, device=device)(x[: len(step.logit_rows)])],
        expect,
    )


def of_embedding(layer: TokenEmbedding) -> RowwiseTrial:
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


def of_experts(
    layer: RoutedExperts,
    adapted: LoraRoutedExperts | None = None,
    added: Callable[[Tensor, int, bool], Tensor | float] = lambda x, expert, is_down: 0.0,
) -> RowwiseTrial:
    spec, router, stacks = layer.spec, layer.router.matrix, (*layer.gate_and_up, layer.down)
    count, width = len(spec.router), layer.down.width

    def inputs_in(x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, :width].contiguous(), x[:, : router.depth].contiguous()

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        x, routed = inputs_in(x)
        logits = router.multiply_in_float32(routed).unflatten(1, (-1, count)).sum(dim=1)
        (chosen, weights, margins), out = route(spec, logits), torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == index)
            *wide, down = (stack.matrix(index) for stack in stacks)
            hidden = torch.cat([each.multiply_in_float32(x[rows]) for each in wide], dim=1)
            hidden = _activate(
                hidden + added(x[rows], index, False), spec.activation, layer.is_gated
            )
            result = down.multiply_in_float32(hidden) + added(hidden, index, True)
            out[rows] += result * weights[rows, ranks, None]
        return [out.masked_fill(~(margins > _NEAR_TIE)[:, None], torch.nan)]

    vectors = spec.router_bias, spec.expert_scales, spec.selection_bias
    return RowwiseTrial(
        f"the layer of {count} experts",
        (
            (router.variant, *(stack.variant for stack in stacks)),
            (spec.top_k, spec.activation, spec.renormalize, spec.scoring),
            (spec.num_groups, spec.top_groups, *(each is None for each in vectors)),
        ),
        max(width, router.depth),
        lambda device, x, step: [replace(adapted or layer, device=device)(*inputs_in(x), step)],
        expect,
        needs=Needs(has_experts=True),
    )


def of_lora_experts(layer: LoraRoutedExperts) -> Trial:
    """The router's slot stays empty, since its rounding would tip choices. It has its own trial."""
    both = layer.into, layer.down
    made_up = cache(lambda: [_made_up(each) for each in both])

    def factors(expert: int, is_down: bool) -> list[LoraFactors]:
        return [LoraFactors(e.a, e.b.roll(expert, dims=0)) for e in made_up()[is_down]]

    def added(x: Tensor, expert: int, is_down: bool) -> Tensor:
        terms = [x @ each.a.to(x).T @ each.b.to(x).T for each in factors(expert, is_down)]
        return _ADAPTER_SCALE * torch.cat(terms, dim=1)

    def parts() -> list[LoraFactors]:
        experts = range(len(layer.base.spec.router))
        return [e for index in experts for e in factors(index, False) + factors(index, True)]

    plain = of_experts(layer.base, layer, added)
    return _adapted(replace(plain, name=f"{plain.name}, adapted"), layer, layer.into.spec, parts)


def of_lora(layer: LoraDense) -> Trial:
    base, matrix = layer.base, layer.base.matrix
    is_head = isinstance(base, Head)

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        if is_head:
            x, step = x[: len(step.logit_rows)], replace(step)
            step.keep_logit_rows()
        return [replace(layer, device=device)(x, step)]

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        x = x[: len(batch.logit_rows)] if is_head else x
        y = matrix.multiply_in_float32(x)[:, : matrix.num_outputs]
        # A router's second term has no part.
        parts = y[:, : sum(layer.spec.widths)].split(list(layer.spec.widths), dim=1)
        for own, part in zip(parts, _made_up(layer), strict=True):
            a, b, gains, shifts = (each.to(x) for each in part if each is not None)
            own += _ADAPTER_SCALE * (x @ a.T @ b.T + gains * own + shifts)
        if isinstance(base, Head):
            return [soft_cap(y, base.soft_cap)]
        return [_activate(y, base.activation, base.gated)]

    name = f"the adapted linear layer from {matrix.depth} to {matrix.width}"
    ending = base.soft_cap if isinstance(base, Head) else (base.activation, base.gated)
    trial = RowwiseTrial(name, (matrix.variant, ending), matrix.depth, launch, expect)
    return _adapted(trial, layer, layer.spec, partial(_made_up, layer))


def of_lora_embedding(layer: LoraTokenEmbedding) -> Trial:
    plain = of_embedding(layer.base)

    def expect(x: Tensor, batch: Batch) -> list[Tensor]:
        (part,), token_ids = _made_up(layer), torch.tensor(batch.token_ids, dtype=torch.long)
        low = part.a.T[token_ids.clamp(max=layer.depth - 1)] * (token_ids < layer.depth)[:, None]
        low[[row for row, _ in batch.embeddings]] = 0
        added = low @ part.b.T * (_ADAPTER_SCALE * layer.base.scale)
        return [plain.expect(x, batch)[0] + added.to(x)]

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        return [replace(layer, device=device)(step)]

    trial = replace(plain, name=f"{plain.name}, adapted", launch=launch, expect=expect)
    return _adapted(trial, layer, layer.spec, partial(_made_up, layer))


def _made_up(layer: Slots[Any]) -> list[LoraFactors]:
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    parts, is_linear = [], not isinstance(layer, LoraTokenEmbedding)
    for nth, width in enumerate(layer.spec.widths):
        rank = max(1, layer.spec.max_rank >> nth)
        a = randn(rank, layer.depth) / (layer.depth**0.5 if is_linear else 16)
        terms = randn(2, width) / 2 if is_linear else ()
        parts.append(LoraFactors(a, randn(width, rank) / rank**0.5, *terms))
    return parts


def _adapted(
    trial: RowwiseTrial, layer: LoraSlots, spec: LoraSpec, parts: Callable[[], list[LoraFactors]]
) -> Trial:
    """The last slot holds a made-up adapter for as long as the check takes."""
    slot = spec.num_slots - 1

    @contextmanager
    def loaded() -> Iterator[None]:
        layer.load(slot, layer.prepare(parts()))
        yield
        layer.load(slot, None)

    def with_adapter(batch: Batch) -> Batch:
        slots, scales = np.array([slot], np.int32), np.array([_ADAPTER_SCALE], np.float32)
        return replace(trial.vary(batch), adapter_slots=slots, adapter_scales=scales)

    variant, needs = (trial.variant, spec), trial.needs | Needs(has_adapters=True)
    return replace(trial, variant=variant, vary=with_adapter, arranged=loaded, needs=needs)


def _activate(x: Tensor, activation: Activation | ClampedSwiglu | None, gated: bool) -> Tensor:
    return x if activation is None else activate(activation, *x.chunk(1 + gated, dim=1))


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


def of_wide_norm(weights: NormWeights, has_residual: bool) -> Trial:
    def run(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
        return norm(x.float(), x.float() if has_residual else None)

    return RowwiseTrial(
        f"the norm of {len(weights.weight)} numbers in float32",
        (weights.eps, weights.centered, weights.bias is None, has_residual),
        len(weights.weight),
        lambda device, x, step: run(partial(add_and_normalize, device, weights), x),
        lambda x, batch: run(ReferenceBackend(x.device).norm(weights), x),
    )


def of_qk_norm(spec: QkNormSpec) -> Trial:
    return RowwiseTrial(
        f"the norm of {len(spec.weight)} queries and keys",
        (spec.num_queries, spec.eps),
        2 * len(spec.weight) - spec.num_queries,
        lambda device, x, step: [qk_norm(device, spec, lambda terms: terms, x)],
        lambda x, batch: [ReferenceBackend(x.device).qk_norm(spec, lambda terms: terms)(x)],
    )


def of_add(first: Tensor, second: Tensor | None) -> Trial:
    """Also tries the rounding that a float32 sum gets on its way into a product."""
    first_type, second_type = first.dtype, None if second is None else second.dtype

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        y = None if second_type is None else x.flip(1).to(second_type)
        total = add(device, x.to(first_type), y, 0.5)
        return [total, downcast(device, total)]

    return RowwiseTrial(
        f"the sum of {first.shape[1]} numbers",
        (first_type, second_type),
        first.shape[1],
        launch,
        lambda x, batch: [(x if second_type is None else x + x.flip(1)) / 2] * 2,
    )


def of_gate(values: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]) -> Trial:
    values_type, gates_type, num_gates = values.dtype, gates.dtype, gates.shape[1]

    def gates_in(x: Tensor) -> Tensor:
        return x.flip(1)[:, :num_gates].to(gates_type).contiguous()

    return RowwiseTrial(
        f"the gate on {values.shape[1]} numbers",
        (values_type, gates_type, num_gates, activation),
        values.shape[1],
        lambda device, x, step: [gate(device, x.to(values_type), gates_in(x), activation)],
        lambda x, batch: [x * ACTIVATIONS[activation](gates_in(x).float())],
    )


def of_logit_rows(width: int) -> Trial:
    return RowwiseTrial(
        f"the choice of logit rows of {width} numbers",
        None,
        width,
        lambda device, x, step: [gather(device, each, step.logit_rows) for each in (x, x.float())],
        lambda x, batch: [x[: len(batch.logit_rows)]] * 2,
    )


def of_sampler(vocab_size: int, stride: int) -> Trial:
    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        sample_tokens(device, x[: len(step.logit_rows)].float()[:, :vocab_size], step)
        return [step.results]

    return SamplerTrial(f"sampling from {vocab_size} tokens", None, stride, launch, vocab_size)


def of_attention(layer: PagedAttention) -> Trial:
    spec, rotary = layer.spec, layer.spec.rotary

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        if not layer.is_writer:
            # Stands in for the earlier layer.
            queries = x[:, : spec.num_heads * spec.head_dim].contiguous()
            rotate_and_cache(device, spec, layer.cache.cell, x, step, is_writer=True)
            x = queries
        return [replace(layer, device=device)(x, step)]

    window = f" in a window of {spec.window}" if spec.window else ""
    norms = tuple(norm and norm.eps for norm in (spec.query_norm, spec.key_norm, spec.value_norm))
    return AttentionTrial(
        f"attention with {spec.num_heads} heads of {spec.head_dim}{window}",
        (
            (spec.num_kv_heads, spec.scale, spec.soft_cap, norms, layer.cache.dtype),
            rotary and (rotary.cos.shape, rotary.axes is None),
            (spec.sinks is None, spec.query_scales is None, spec.is_bidirectional, layer.is_writer),
            (spec.skips_first, spec.latent_dim),
        ),
        spec.num_inputs,
        launch,
        layer,
        needs=Needs((layer.planner,), has_windows=bool(spec.window)),
    )


def of_hidden_states(layer: PagedHiddenStates) -> Trial:
    num_pages = 2

    @contextmanager
    def with_pages() -> Iterator[None]:
        _memory = layer.cache.allocate(layer.device, num_pages)
        yield

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        own = replace(layer, device=device)
        own.keep(x, step)
        return [own.previous(step)]

    return RowwiseTrial(
        f"the cache of hidden states of {layer.width} numbers",
        None,
        layer.width,
        launch,
        lambda x, batch: [torch.cat([torch.zeros_like(x[:1]), x[:-1]])],
        num_pages * PAGE_SIZE,
        arranged=with_pages,
        needs=Needs(has_hidden_states=True),
    )


def of_packed_attention(layer: PackedAttention) -> Trial:
    spec = layer.spec
    return PackedAttentionTrial(
        f"an encoder's attention with {spec.num_heads} heads of {spec.head_dim}",
        spec.window,  # An encoder's layers differ in nothing else.
        spec.num_inputs,
        lambda device, x, step: [replace(layer, device=device)(x, step)],
        layer,
        needs=Needs(has_states=True),  # Such a step has the table of sequences.
    )


def of_recurrent(layer: Recurrent) -> Trial:
    spec, shape = layer.spec, shape_of(layer.spec)
    return RecurrentTrial(
        f"the {shape.rule} of {shape.values} values",
        (shape, spec.convolution_bias is None, isinstance(spec, ScanSpec) and spec.norm.eps),
        shape.width,
        lambda device, x, step: [replace(layer, device=device)(x, step)],
        layer,
        needs=Needs(has_states=True),
    )
