"""Turns stored weights into a back end's layers: one rank's shard, with projections fused."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import repeat

import torch
from torch import Tensor

from tokenmill.backends.protocol import (
    Attention,
    AttentionSpec,
    Backend,
    BackendOptions,
    Embedding,
    Expert,
    Experts,
    ExpertsSpec,
    GatedDeltaSpec,
    Linear,
    Norm,
    NormWeights,
)
from tokenmill.models.architecture import Architecture
from tokenmill.models.expert_names import Projection, expert_name
from tokenmill.models.layer_shapes import AttentionShape, ExpertsShape, GatedDeltaShape
from tokenmill.models.layers import Block, BranchNorms, Layers, Mlp, PerLayerInput
from tokenmill.models.linear_loader import LinearLoader
from tokenmill.models.naming import HEAD, WeightSource, read_floats
from tokenmill.models.pieces import PER_LAYER_TABLE, LayerPieces
from tokenmill.models.shard import Shard
from tokenmill.weights.weight import AnyWeight, Weight


class WeightLoader:
    def __init__(
        self,
        architecture: Architecture,
        read: WeightSource,
        backend: Backend,
        shard: Shard,
        context_length: int,
        options: BackendOptions,
    ) -> None:
        self._model, self._family = architecture, architecture.family
        self._names = architecture.family.tensors
        self._read, self._backend, self._shard = read, backend, shard
        self._linears = LinearLoader(read, backend, options, self._family.transposed)
        self._pieces = [
            LayerPieces(architecture, i, shard) for i in range(len(architecture.layers))
        ]
        self._rotary = cache(lambda rope: rope and rope.tables(context_length))
        self._query_scales = cache(lambda rope: rope and rope.query_scales(context_length))

    def load(self) -> Layers:
        model, linears = self._model, self._linears
        # The largest tensors go first, while there is most room for them to be held twice.
        head = self._backend.head(self._table(HEAD, model.hidden_size), model.logit_cap)
        embedding = self._embedding(head)
        inputs = self._per_layer_inputs() if model.per_layer_size else repeat(None)
        blocks: list[Block] = []
        for _, per_layer_input in zip(model.layers, inputs, strict=False):
            blocks.append(self._block(blocks, per_layer_input))
        final_norm = self._norm_weights(self._names.final_norm, scale=model.logit_scale)
        norm = self._backend.norm(final_norm)
        return Layers(embedding, blocks, norm, head, linears.formats, linears.lora_targets)

    def _table(self, name: str, width: int) -> AnyWeight:
        whole = self._linears.weight(name, (self._model.vocab_size, width))
        return whole.rows(self._shard.vocabulary)

    def _embedding(self, head: Linear) -> Embedding:
        model, names = self._model, self._names
        positions = None
        if names.positions and self._shard.is_first:
            shape = (model.max_positions, model.hidden_size)
            positions = self._floats(f"{names.positions}.weight", *shape)
        return self._backend.embedding(
            head if model.tied else self._table(f"{names.embedding}.weight", model.hidden_size),
            scale=model.hidden_size**0.5 if self._family.scales_embedding else 1.0,
            positions=positions,
        )

    def _per_layer_inputs(self) -> list[PerLayerInput]:
        backend, linear, size = self._backend, self._linears.linear, self._model.per_layer_size
        whole = self._table(PER_LAYER_TABLE, size * len(self._pieces))
        parts = (whole.columns(range(i * size, (i + 1) * size)) for i in range(len(self._pieces)))
        tables = [backend.embedding(part, size**0.5, given_part=None) for part in parts]
        projections = [linear(pieces.per_layer_in) for pieces in self._pieces]
        # The projection is divided by the root of the hidden size, which a norm only feels in eps.
        weight = self._floats("per_layer_projection_norm.weight", size)
        norm = backend.norm(NormWeights(weight, self._model.norm_eps * self._model.hidden_size))
        return [
            PerLayerInput(
                table,
                projection,
                norm,
                gate=linear(pieces.per_layer_gate),
                out=linear(pieces.per_layer_out),
                out_norm=self._norm(pieces.prefix + "post_per_layer_input_norm"),
            )
            for table, projection, pieces in zip(tables, projections, self._pieces, strict=True)
        ]

    def _block(self, earlier: list[Block], per_layer_input: PerLayerInput | None) -> Block:
        model, names, index = self._model, self._names, len(earlier)
        layer, pieces, linear = model.layers[index], self._pieces[index], self._linears.linear
        at, shape, experts = pieces.prefix, layer.attention, layer.experts
        is_recurrent = isinstance(shape, GatedDeltaShape)
        qkv_bias = model.qkv_bias and not is_recurrent
        out_bias = model.attention_out_bias and not is_recurrent and self._shard.is_first
        return Block(
            attention_norm=self._norm(at + names.attention_norm),
            attention_in=linear(pieces.attention_in, qkv_bias),
            output_gate=linear(pieces.output_gate, qkv_bias) if pieces.output_gate else None,
            attention=(
                self._gated_delta(pieces, shape)
                if isinstance(shape, GatedDeltaShape)
                else self._attention(at, shape, earlier)
            ),
            attention_out=linear(pieces.attention_out, out_bias),
            attention_out_norm=self._optional_norm(at, names.attention_out_norm),
            mlp_norm=self._norm(at + names.mlp_norm),
            mlp=self._mlp(pieces) if layer.mlp_size else None,
            experts=self._experts(at, experts) if experts else None,
            branch_norms=self._branch_norms(at) if experts and experts.has_own_norms else None,
            mlp_out_norm=self._optional_norm(at, names.mlp_out_norm),
            per_layer_input=per_layer_input,
            deepstack=self._deepstack(index) if index < model.num_deepstack else None,
            scale=float(self._floats(at + names.layer_scale, 1)) if names.layer_scale else 1.0,
        )

    def _attention(self, at: str, shape: AttentionShape, earlier: list[Block]) -> Attention:
        model, names, width = self._model, self._names, shape.head_dim
        heads, kv_heads = self._shard.heads(shape.num_heads, shape.num_kv_heads)
        has_keys = shape.shared_layer is None
        query_norm = key_norm = value_norm = sinks = None
        if norms := names.query_key_norms:
            query_norm = self._head_norm(at + norms[0], shape)
            key_norm = self._head_norm(at + norms[1], shape) if has_keys else None
        if self._family.value_norm and has_keys:
            value_norm = NormWeights(torch.ones(width), model.norm_eps)
        if names.sinks:
            sinks = self._floats(at + names.sinks, shape.num_heads)[list(heads)].float()
        spec = AttentionSpec(
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_dim=width,
            scale=shape.scale,
            rotary=self._rotary(shape.rope),
            window=shape.window,
            soft_cap=model.attention_cap,
            query_norm=query_norm,
            key_norm=key_norm,
            kv_cache_dtype=model.kv_cache_dtype,
            value_norm=value_norm,
            sinks=sinks,
            query_scales=self._query_scales(shape.rope),
            sees_ahead=shape.sees_ahead,
        )
        if shape.shared_layer is None:
            return self._backend.attention(spec)
        return self._backend.attention(spec, earlier[shape.shared_layer].attention)

    def _head_norm(self, module: str, shape: AttentionShape) -> NormWeights:
        stored = self._norm_weights(module, shape.head_dim)
        return replace(stored, weight=stored.weight[list(shape.head_order)])

    def _gated_delta(self, pieces: LayerPieces, shape: GatedDeltaShape) -> Attention:
        at, qkv = pieces.prefix + "linear_attn.", pieces.attention_in[:3]
        heads, key_heads = self._shard.heads(shape.num_heads, shape.num_kv_heads)
        taps = self._floats(at + "conv1d.weight", qkv[0].shape[0], 1, shape.kernel)
        spec = GatedDeltaSpec(
            num_key_heads=len(key_heads),
            num_value_heads=len(heads),
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
            convolution=taps[[row for piece in qkv for row in piece.rows], 0].float(),
            decay_rates=-self._floats(at + "A_log", shape.num_heads)[list(heads)].float().exp(),
            time_bias=self._floats(at + "dt_bias", shape.num_heads)[list(heads)].float(),
            # Unlike the family's other norms, this one is stored with no offset.
            norm=NormWeights(
                self._floats(at + "norm.weight", shape.value_dim), self._model.norm_eps
            ),
        )
        return self._backend.gated_delta(spec)

    def _mlp(self, pieces: LayerPieces) -> Mlp:
        model, linears = self._model, self._linears
        if self._family.gated_mlp:
            into = linears.gated_linear(pieces.mlp_in, model.activation)
        else:
            into = linears.linear(pieces.mlp_in, model.mlp_bias, model.activation)
        out = linears.linear(pieces.mlp_out, model.mlp_bias and self._shard.is_first)
        gate = pieces.shared_expert_gate
        return Mlp(into, out, linears.linear(gate) if gate else None)

    def _experts(self, at: str, shape: ExpertsShape) -> Experts:
        def for_each_expert(name: str, is_stored: bool) -> Tensor | None:
            return self._floats(name, shape.count).float() if is_stored else None

        router = at + self._names.router
        spec = ExpertsSpec(
            router=self._floats(f"{router}.weight", shape.count, self._model.hidden_size),
            top_k=shape.top_k,
            activation=shape.activation,
            router_bias=for_each_expert(f"{router}.bias", self._family.expert_biases),
            renormalize=shape.renormalize,
            expert_scales=for_each_expert(at + "router.per_expert_scale", shape.has_own_norms),
        )
        return self._backend.experts(spec, self._each_expert(at, shape))

    def _each_expert(self, at: str, shape: ExpertsShape) -> Iterator[Expert]:
        """Every rank has a slice of every expert, so routing gives all the same work."""
        size, hidden_size, own = shape.size, self._model.hidden_size, self._shard.expert(shape.size)

        def weight(index: int, projection: Projection, out: int, in_: int) -> AnyWeight:
            return self._linears.weight(expert_name(at, index, projection, "weight"), (out, in_))

        def bias(index: int, projection: Projection, out: int, rows: range) -> Tensor | None:
            if not self._family.expert_biases:
                return None
            stored = self._floats(expert_name(at, index, projection, "bias"), out)
            counts = projection != "down_proj" or self._shard.is_first
            return stored[rows.start : rows.stop] if counts else None

        for index in range(shape.count):
            yield Expert(
                gate=weight(index, "gate_proj", size, hidden_size).rows(own),
                up=weight(index, "up_proj", size, hidden_size).rows(own),
                down=weight(index, "down_proj", hidden_size, size).columns(own),
                gate_bias=bias(index, "gate_proj", size, own),
                up_bias=bias(index, "up_proj", size, own),
                down_bias=bias(index, "down_proj", hidden_size, range(hidden_size)),
            )

    def _branch_norms(self, at: str) -> BranchNorms:
        size = self._model.hidden_size
        router_scale = self._floats(at + "router.scale", size).float() * size**-0.5
        return BranchNorms(
            mlp_out=self._norm(at + "post_feedforward_layernorm_1"),
            router=self._backend.norm(NormWeights(router_scale, self._model.norm_eps)),
            experts=self._norm(at + "pre_feedforward_layernorm_2"),
            experts_out=self._norm(at + "post_feedforward_layernorm_2"),
        )

    def _deepstack(self, index: int) -> Embedding:
        """Zeros, but for the rows whose embeddings are given."""
        table = Weight(torch.ones(1, self._model.hidden_size))
        return self._backend.embedding(table, scale=0.0, given_part=index + 1)

    def _optional_norm(self, at: str, name: str | None) -> Norm | None:
        return self._norm(at + name) if name else None

    def _norm(self, module: str) -> Norm:
        return self._backend.norm(self._norm_weights(module))

    def _norm_weights(self, module: str, size: int = 0, scale: float = 1.0) -> NormWeights:
        family, size = self._family, size or self._model.hidden_size
        weight = self._floats(f"{module}.weight", size)
        if family.norm_offset or scale != 1:
            # In 16 bits, adding the offset would round most of a small weight away.
            weight = (weight.float() + family.norm_offset) * scale
        bias = self._floats(f"{module}.bias", size) if family.layer_norm else None
        return NormWeights(weight, self._model.norm_eps, bias, centered=family.layer_norm)

    def _floats(self, name: str, *shape: int) -> Tensor:
        return read_floats(self._read, name, shape)
