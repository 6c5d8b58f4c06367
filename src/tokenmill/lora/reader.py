"""Reads what an adapter's slot holds. Each kind of change becomes factors, gains and shifts."""

import hashlib
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.lora.base import EMBEDDING, TABLES, Base
from tokenmill.lora.changes import Change, Part
from tokenmill.lora.config import LoraError, quoted
from tokenmill.lora.saved import SavedAdapter
from tokenmill.weights.weight import Adapter, AnyWeight, LoraWeights

LEAST_RANK = 16
"""The back ends pad a smaller one to this."""
_NUMBERS_AT_ONCE = 1 << 20


def read_adapter(
    saved: SavedAdapter,
    changes: Mapping[str, Change],
    base: Base,
    check_wanted: Callable[[], None] = lambda: None,
) -> Adapter:
    """`changes` are ones that a slot can hold. Raises `LoraError`, or what `check_wanted` does."""
    modules = {}
    for module, change in changes.items():
        check_wanted()
        if rank_in_slot(change):
            modules[base.names_in_model[module]] = _read(saved, module, change, base)
    return Adapter(_digest(modules), modules)


def rank_in_slot(change: Change) -> int:
    """Each row of a table takes one rank, and so does a bias that comes alone."""
    rank = len({*change.token_ids, *change.other_rows})
    return (rank + change.factors.rank if change.factors else rank) or "bias" in change.whole


def bytes_in_float32(changes: Mapping[str, Change], base: Base, least_rank: int = 1) -> int:
    ranks = ((module, rank) for module, each in changes.items() if (rank := rank_in_slot(each)))
    return 4 * sum(max(rank, least_rank) * sum(base.slots[module]) for module, rank in ranks)


def _read(saved: SavedAdapter, module: str, change: Change, base: Base) -> LoraWeights:
    (num_out, num_in), factors = base.slots[module], change.factors
    if factors:
        a, b, scale = saved.read(factors.a), saved.read(factors.b), factors.scale
    else:
        a, b, scale = torch.ones(0, num_in), torch.ones(num_out, 0), 1.0
    if module in TABLES:
        # Padding cuts too. Tokens that only the adapter has are dropped.
        a, b = pad(a, (0, num_in - a.shape[1])), pad(b, (0, 0, 0, num_out - len(b)))
    if change.token_ids or change.other_rows:
        more_a, more_b = _rows_as_factors(saved, module, change, base)
        a, b = torch.cat([a.float(), more_a]), torch.cat([b.float() * scale, more_b], dim=1)
        scale = 1.0
    if not len(a):
        a, b = torch.zeros(1, num_in), torch.zeros(num_out, 1)
    weights = LoraWeights(a, b, scale)
    if "bias" in change.whole or (factors and (factors.magnitudes or factors.bias)):
        return _with_gains(weights, saved, module, change, base)
    return weights


def _with_gains(
    weights: LoraWeights, saved: SavedAdapter, module: str, change: Change, base: Base
) -> LoraWeights:
    """Trained biases become shifts, and DoRA's magnitudes become gains."""
    a, b, factors = weights.a, weights.b, change.factors

    def vector(part: Part) -> Tensor:
        return pad(saved.read(part).float(), (0, len(b) - part.shape[0]))

    bias, gains = base.bias(module), torch.zeros(len(b))
    shifts = vector(change.whole["bias"]) - bias if "bias" in change.whole else gains
    if factors and factors.bias:
        shifts = shifts + factors.scale * vector(factors.bias)
    if factors and factors.magnitudes:
        lengths = _lengths(base.load(module), a.float(), b.float() * weights.scale)
        ratios = vector(factors.magnitudes) / lengths
        ratios[factors.magnitudes.shape[0] :], ratios[lengths == 0] = 1, 1
        if not ratios.isfinite().all():
            raise LoraError(f"has magnitudes for {quoted(change.name)} that are far too large.")
        # The back end's gains take in the bias, which DoRA leaves alone.
        b, gains, shifts = b.float() * ratios[:, None], ratios - 1, shifts - (ratios - 1) * bias
    return LoraWeights(a, b, weights.scale, gains, shifts)


def _rows_as_factors(
    saved: SavedAdapter, module: str, change: Change, base: Base
) -> tuple[Tensor, Tensor]:
    """One factor picks the tokens, and the other has how their rows differ from the base's."""
    rows: dict[int, Tensor] = {}
    if others := list(change.other_rows):
        rows |= zip(others, saved.read(change.whole["weight"])[others].float(), strict=True)
    if change.token_rows:
        rows |= zip(change.token_ids, saved.read(change.token_rows).float(), strict=True)
    table = base.load(module)
    ids = torch.tensor(list(rows))
    is_known, ids = ids < table.shape[0], ids.clamp(max=table.shape[0] - 1)
    differences = torch.stack(list(rows.values())) - table.rows(ids).dequantize()
    picks = torch.zeros(table.shape[0], len(ids))
    picks[ids, torch.arange(len(ids))] = is_known.float()
    return (picks.T, differences.T) if module == EMBEDDING else (differences, picks)


def _lengths(weight: AnyWeight, a: Tensor, b: Tensor) -> Tensor:
    """The length of each row of `weight + b @ a`, of which a few rows are made at a time."""
    step, lengths = math.ceil(_NUMBERS_AT_ONCE / a.shape[1]), []
    for first in range(0, len(b), step):
        rows = weight.rows(range(first, min(first + step, len(b)))).dequantize()
        lengths.append(rows.addmm(b[first : first + step], a).norm(dim=1))
    return torch.cat(lengths)


def _digest(modules: dict[str, LoraWeights]) -> bytes:
    digest = hashlib.sha256()
    for name, each in sorted(modules.items()):
        tensors = [e for e in (each.a, each.b, each.gains, each.shifts) if e is not None]
        digest.update(repr((name, each.scale, each.rank, [e.dtype for e in tensors])).encode())
        for tensor in tensors:
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
