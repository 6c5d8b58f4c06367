"""The `reference` implementation of `Eager`. Its layers take torch's tensors as they are."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from tokenmill.backends.protocol import Embedding, Linear, Stack
from tokenmill.backends.reference.rows import Matrix, activate
from tokenmill.backends.sampler import sample
from tokenmill.backends.specs import Activation, AttentionSpec
from tokenmill.backends.step import Batch, SamplingMetadata, Token
from tokenmill.weights.weight import AnyWeight


@dataclass(frozen=True, slots=True)
class ReferenceEager:
    device: torch.device

    def function(self, layers: Linear, width: int) -> Linear:
        def call(x: Tensor) -> Tensor:
            out = layers(x.reshape(-1, width).float())
            return out.view(*x.shape[:-1], out.shape[1]).to(x.dtype)

        return call

    def lookup(self, embedding: Embedding) -> Linear:
        return lambda ids: embedding(SimpleNamespace(token_ids=ids))

    def stack(self, weights: Iterable[AnyWeight], count: int) -> Stack:
        matrices = [Matrix(each, self.device) for each in weights]

        def multiply(
            x: Tensor, ids: Tensor, weights: Tensor | None = None, gate: Activation | None = None
        ) -> Tensor:
            chosen = ids.flatten()
            out = x.new_zeros(len(chosen), len(matrices[0]), dtype=torch.float32)
            for index in chosen.unique().tolist():
                (choices,) = torch.where(chosen == index)
                out[choices] = matrices[index](x[choices // (len(chosen) // len(x))])
            if gate:
                out = activate(gate, *out.chunk(2, dim=1))
            if weights is not None:
                out = (out.unflatten(0, ids.shape) * weights[..., None]).sum(dim=1)
            return out.to(x.dtype)

        return multiply

    def attention(self, specs: Sequence[AttentionSpec]) -> None:
        return None

    def sample(self, logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
        return sample(logits, samples)

    def running(self, batch: Batch | None = None) -> nullcontext[None]:
        return nullcontext()
