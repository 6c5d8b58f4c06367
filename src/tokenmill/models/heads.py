"""Heads, which turn a family's hidden states into a step's result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import NormWeights
from tokenmill.backends.step import Ints
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import HEAD
from tokenmill.models.protocol import Floats

HostLayer = Callable[[Floats], Floats]
"""Takes one text's pooled vector, in numpy, so that no other text can change its bits."""

ACTIVATIONS: dict[str, HostLayer] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}
_POOLINGS: dict[str, Callable[[Floats, Ints], Floats]] = {
    "cls": lambda hidden, rows: hidden[0],
    "lasttoken": lambda hidden, rows: hidden[-1],
    "max": lambda hidden, rows: hidden.max(axis=0),
    "mean": lambda hidden, rows: hidden.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda hidden, rows: hidden.sum(axis=0) / math.sqrt(len(rows)),
    "weightedmean": lambda hidden, rows: np.average(hidden, axis=0, weights=rows + 1),
}


class LogitsHead:
    def __init__(self, build: Builder) -> None:
        self._ops, self._vocab_size = build.ops, build.config.size("vocab_size")
        cap = build.config["final_logit_softcapping"]
        module, shape = HEAD.removesuffix(".weight"), (self._vocab_size, build.hidden_size)
        self.layer = build.backend.head(build.table(module), cap)
        own = Slice(module, shape, build.split(shape[0], "tokens"), range(shape[1]))
        self._adapted = build.with_slots(self.layer, [own])

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        """From `[rows, hidden_size]` to float32 `[rows, vocab_size]`."""
        return self._ops.join_over_ranks(self._adapted(hidden, step), self._vocab_size)


@dataclass(frozen=True, slots=True)
class Pooler:
    """Makes one vector of a text's hidden states: that of each mode, side by side."""

    modes: tuple[str, ...]

    def rows(self, length: int, num_skipped: int) -> Ints:
        """The tokens whose hidden states it needs. The last layer is spared the others."""
        rows = np.arange(min(num_skipped, length - 1), length, dtype=np.int32)
        if self.modes == ("cls",):
            return rows[:1]
        return rows[-1:] if self.modes == ("lasttoken",) else rows

    def __call__(self, hidden: Floats, rows: Ints) -> Floats:
        return np.concatenate([_POOLINGS[mode](hidden, rows) for mode in self.modes])


class Classifier(NamedTuple):
    """A reranker's head, which ends with one number."""

    pooling: str
    layers: Sequence[HostLayer]


def dense(build: Builder, module: str, size: int = 0, has_bias: bool = True) -> HostLayer:
    """From the hidden size to `size`, or else to the same."""
    size = size or build.hidden_size
    bias = build.floats(f"{module}.bias", size) if has_bias else None
    return affine(build.floats(f"{module}.weight", size, build.hidden_size), bias)


def affine(weight: Tensor, bias: Tensor | None) -> HostLayer:
    matrix, shift = _copy(weight), 0 if bias is None else _copy(bias)
    # Not `@`: BLAS would wake threads of its own, which spin beside the back end's.
    return lambda x: np.einsum("oi,i->o", matrix, x) + shift


def layer_norm(weights: NormWeights) -> HostLayer:
    gain, eps = _copy(weights.weight), weights.eps
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + eps) * gain


def gelu(x: Floats) -> Floats:
    return x * (1 + np.array([*map(math.erf, (x / math.sqrt(2)).tolist())], np.float32)) / 2


def _copy(stored: Tensor) -> Floats:
    return stored.float().numpy().copy()
