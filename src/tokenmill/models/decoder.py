"""The decoder of every tuned family, on every back end."""

from functools import partial

from torch import Tensor

from tokenmill.backends.protocol import Backend, Norm, Step
from tokenmill.models.architecture import Architecture
from tokenmill.models.naming import WeightSource
from tokenmill.models.shard import Peers, shard_of
from tokenmill.models.weight_loader import WeightLoader


class Decoder:
    """With `peers`, one rank's shard of the heads, the MLP and the vocabulary."""

    def __init__(
        self,
        architecture: Architecture,
        read: WeightSource,
        backend: Backend,
        context_length: int,
        peers: Peers | None = None,
    ) -> None:
        self._architecture = architecture
        self._backend = backend
        self._peers = peers
        self.shard = shard_of(architecture, *((peers.rank, peers.size) if peers else (0, 1)))
        self._layers = WeightLoader(architecture, read, backend, self.shard, context_length).load()
        self.formats = self._layers.formats

    def forward(self, step: Step) -> Tensor:
        """Each norm first adds the last block's output `x` to the residual stream."""
        layers = self._layers
        x = self._sum_over_ranks(layers.embedding(step))
        residual: Tensor | None = None
        for block in layers.blocks:
            x, residual = block.attention_norm(x, residual)
            x = block.attention(block.qkv(x), step)
            if block is layers.blocks[-1]:
                # All keys and values are cached now, so rows that want no logits are done.
                x = self._backend.logit_rows(x, step)
                residual = self._backend.logit_rows(residual, step)
            x = self._sum_over_ranks(block.attention_out(x))
            x = _normalized(x, block.attention_out_norm)

            x, residual = block.mlp_norm(x, residual)
            x = self._sum_over_ranks(block.mlp_out(block.mlp_in(x)))
            x = _normalized(x, block.mlp_out_norm)
        x, _ = layers.final_norm(x, residual)
        return self._join_over_ranks(layers.head(x))

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self._peers is None:
            return x
        return self._backend.collective(self._peers.add_up, x, self._architecture.hidden_size)

    def _join_over_ranks(self, logits: Tensor) -> Tensor:
        if self._peers is None:
            return logits
        width = self._architecture.vocab_size
        return self._backend.collective(partial(self._peers.join, width=width), logits, width)


def _normalized(x: Tensor, norm: Norm | None) -> Tensor:
    return norm(x, None)[0] if norm else x
