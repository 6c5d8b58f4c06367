"""The decoder of every tuned family, on every back end."""

from functools import partial, reduce

from torch import Tensor

from tokenmill.backends.protocol import Backend, Norm, Step
from tokenmill.models.architecture import Architecture
from tokenmill.models.layer_shapes import AttentionShape
from tokenmill.models.layers import Block, Layers, Mlp, PerLayerInput
from tokenmill.models.shard import Peers, Shard


class Decoder:
    """With `peers`, one rank's shard of the heads, the MLP, each expert and the vocabulary."""

    def __init__(
        self,
        architecture: Architecture,
        layers: Layers,
        backend: Backend,
        shard: Shard,
        peers: Peers | None = None,
    ) -> None:
        self._architecture = architecture
        self._layers = layers
        self._backend = backend
        self._peers = peers
        self.shard = shard
        self.formats = layers.formats
        last = layers.blocks[-1]
        self._drops_rows_early = isinstance(
            architecture.layers[-1].attention, AttentionShape
        ) and not (last.output_gate or last.per_layer_input or last.deepstack)
        """Whether the rest of the last block can do without the rows that want no logits."""

    def forward(self, step: Step) -> Tensor:
        """Each norm first adds the last block's output `x` to the residual stream."""
        model, layers, backend = self._architecture, self._layers, self._backend
        x = self._scaled(self._sum_over_ranks(layers.embedding(step)), model.input_scale)
        embedded = backend.add(x, None) if model.per_layer_size else x
        residual: Tensor | None = None
        for block in layers.blocks:
            x, residual = block.attention_norm(x, residual)
            x = self._attend(block, x, step)
            if block is layers.blocks[-1] and self._drops_rows_early:
                x, residual = backend.logit_rows(x, step), backend.logit_rows(residual, step)
            x = self._sum_over_ranks(block.attention_out(x, step))
            x = self._scaled(_normalized(x, block.attention_out_norm), model.residual_scale)

            x, residual = block.mlp_norm(x, residual)
            x, residual = self._feed_forward(block, x, residual, step)
            x = self._scaled(_normalized(x, block.mlp_out_norm), model.residual_scale)

            if block.per_layer_input:
                residual = backend.add(x, residual)
                x = self._per_layer_input(block.per_layer_input, embedded, residual, step)
            if block.scale != 1:
                x, residual = backend.add(x, residual, block.scale), None
        if not self._drops_rows_early:
            x = backend.logit_rows(x, step)
            residual = None if residual is None else backend.logit_rows(residual, step)
        x, _ = layers.final_norm(x, residual)
        return self._join_over_ranks(layers.head(x))

    def _attend(self, block: Block, x: Tensor, step: Step) -> Tensor:
        result = block.attention(block.attention_in(x, step), step)
        if block.output_gate:
            return self._backend.gate(result, block.output_gate(x, step), "sigmoid")
        return result

    def _feed_forward(
        self, block: Block, x: Tensor, residual: Tensor, step: Step
    ) -> tuple[Tensor, Tensor]:
        summed = self._sum_over_ranks
        terms = [self._mlp(block.mlp, x, step)] if block.mlp else []
        if block.experts and (norms := block.branch_norms):
            dense = _normalized(summed(terms[0]), norms.mlp_out)
            routed, residual = norms.router(residual, None)
            x, residual = norms.experts(residual, None)
            sparse = _normalized(summed(block.experts(x, routed, step)), norms.experts_out)
            return self._backend.add(dense, sparse), residual
        if block.experts:
            terms.append(block.experts(x, x, step))
        if block.deepstack:  # Only the first rank is given embeddings, so they count once.
            terms.append(block.deepstack(step))
        return summed(reduce(lambda a, b: self._backend.add(a, b), terms)), residual

    def _mlp(self, mlp: Mlp, x: Tensor, step: Step) -> Tensor:
        result = mlp.out(mlp.into(x, step), step)
        return self._backend.gate(result, mlp.gate(x, step), "sigmoid") if mlp.gate else result

    def _per_layer_input(
        self, layer: PerLayerInput, embedded: Tensor, residual: Tensor, step: Step
    ) -> Tensor:
        model, backend = self._architecture, self._backend
        looked_up = self._sum_over_ranks(layer.table(step), model.per_layer_size)
        projected = _normalized(layer.from_embedding(embedded, step), layer.norm)
        x = backend.add(looked_up, projected, 0.5**0.5)
        x = backend.gate(x, layer.gate(residual, step), model.activation)
        return _normalized(layer.out(x, step), layer.out_norm)

    def _scaled(self, x: Tensor, scale: float) -> Tensor:
        return x if scale == 1 else self._backend.add(x, None, scale)

    def _sum_over_ranks(self, x: Tensor, width: int = 0) -> Tensor:
        if self._peers is None:
            return x
        width = width or self._architecture.hidden_size
        return self._backend.collective(self._peers.add_up, x, width)

    def _join_over_ranks(self, logits: Tensor) -> Tensor:
        if self._peers is None:
            return logits
        width = self._architecture.vocab_size
        return self._backend.collective(partial(self._peers.join, width=width), logits, width)


def _normalized(x: Tensor, norm: Norm | None) -> Tensor:
    return norm(x, None)[0] if norm else x
