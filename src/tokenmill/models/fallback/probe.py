"""Finds out, by trying, how a model's state may be used.

Some of transformers' recurrent layers silently start afresh when they are given several tokens, and
some keep their state in the model, where sequences would share it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

import torch
from torch import Tensor

from tokenmill.errors import DeviceLostError
from tokenmill.models.fallback.network import Network, State, state_bytes

logger = logging.getLogger(__name__)

_LENGTH = 12
_SINGLE_CUTS = (0, 8, 9, 10, 11, _LENGTH)
_PIECE_CUTS = (0, 8, _LENGTH)
_FLOAT32_ROUNDING = 2e-5
_NUDGE = 2**-10
"""About what a cache in float16 rounds away."""
_MASKED = 1e4
"""Some models rule tokens out with the lowest float."""


class Resumes(Enum):
    """With how many tokens a sequence can go on from its state."""

    ANY = "prompts are read in pieces"
    ONE = "each prompt is read in one step"
    NONE = "its cache is not usable, so each token reads the whole text again"


@dataclass(frozen=True, slots=True)
class Traits:
    resumes: Resumes
    is_causal: bool
    counts_from_zero: bool
    """RoBERTa's positions begin after the id of its padding token."""
    vocab_size: int
    bytes_per_token: int
    bytes_per_sequence: int
    rounding: float = 0.0
    """The `relative_error` between reading a text whole and token by token, or more."""


def ordinary_ids(count: int, num_ids: int) -> list[int]:
    """Low ids are often padding, and high ones stand for images: both are treated specially."""
    return [num_ids // 4 + (index * 37) % (num_ids // 2) for index in range(count)]


def probe(network: Network, num_ids: int, rounds_activations: bool) -> Traits:
    ids = ordinary_ids(_LENGTH, num_ids)
    whole, _ = network.run(ids, num_logits=_LENGTH)
    noise = _noise(network, ids, whole) if rounds_activations else 0.0
    allowed = _rounding_allowance(whole, network.dtype) + 3 * noise
    counts_from_zero = True
    if network.takes_positions:
        network.takes_positions = False
        stock, _ = network.run(ids, num_logits=_LENGTH)
        counts_from_zero = not relative_error(whole, stock) > allowed
        network.takes_positions = counts_from_zero
        whole = whole if counts_from_zero else stock
    half = _LENGTH // 2
    other_ending, _ = network.run(ids[:half] + ids[:half], num_logits=_LENGTH)
    is_causal = not relative_error(other_ending[:half], whole[:half]) > allowed

    singly = _error_in_parts(network, ids, _SINGLE_CUTS, whole)
    if not singly <= allowed:
        # Every run then starts at 0, and Reformer cannot pad a text whose positions are given.
        network.takes_positions = False
        return Traits(Resumes.NONE, is_causal, counts_from_zero, whole.shape[1], 0, 0)
    # Going on token by token is what `generate` does, so its error shows what rounding costs.
    in_pieces = _error_in_parts(network, ids, _PIECE_CUTS, whole)
    rounding = max(singly, noise)
    resumes = Resumes.ANY if in_pieces <= max(3 * rounding, _FLOAT32_ROUNDING) else Resumes.ONE
    shorter, longer = (state_bytes(network.run(part, state={})[1]) for part in (ids[:half], ids))
    per_token = max(0, longer - shorter) // half
    per_sequence = longer - per_token * _LENGTH
    return Traits(
        resumes, is_causal, counts_from_zero, whole.shape[1], per_token, per_sequence, rounding
    )


def _noise(network: Network, ids: list[int], whole: Tensor) -> float:
    """Kernels round activations, to as few as 8 bits. So the least change has a certain cost."""

    def nudge(layer: object, arguments: object, embedded: Tensor) -> Tensor:
        waves = torch.arange(embedded.numel(), device=embedded.device).view_as(embedded).sin()
        return (embedded * (1 + _NUDGE * waves)).to(embedded.dtype)

    with network.module.get_input_embeddings().register_forward_hook(nudge):
        return relative_error(network.run(ids, num_logits=_LENGTH)[0], whole)


def _error_in_parts(network: Network, ids: list[int], cuts: Sequence[int], whole: Tensor) -> float:
    state: State = {}
    parts = []
    try:
        for start, stop in pairwise(cuts):
            logits, state = network.run(ids[start:stop], start, state, stop - start)
            if not state:
                return torch.inf
            if start:
                parts.append(logits)
            else:
                network.run(ids[:-4:-1], state={})  # Another sequence, which must change nothing.
    except (torch.OutOfMemoryError, MemoryError, DeviceLostError):
        raise
    except Exception:
        logger.debug("The model cannot go on from its cache.", exc_info=True)
        return torch.inf
    return relative_error(torch.cat(parts), whole[cuts[1] :])


def _rounding_allowance(logits: Tensor, dtype: torch.dtype) -> float:
    """Some models' logits all lie far from zero, where 16 bits are coarse."""
    usable = logits[:, (logits.abs() < _MASKED).all(dim=0)]
    of_the_logits = torch.finfo(dtype).eps * float(usable.abs().mean() / usable.std(dim=1).mean())
    return of_the_logits + (5e-3 if dtype == torch.float32 else 0.15)


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """Gives the error as a share of the spread within rows, as a row's shift changes nothing."""
    variances = []
    for ours, theirs in zip(logits.flatten(0, -2), expected.flatten(0, -2), strict=True):
        variances.append(torch.stack((ours - theirs, theirs))[:, theirs.abs() < _MASKED].var(dim=1))
    error, spread = torch.stack(variances).sum(dim=0).sqrt()
    return float(error / spread)
