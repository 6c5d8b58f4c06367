"""The decoder on one back end, as the engine sees it."""

from dataclasses import replace

import torch

from tokenmill.backends.protocol import Backend, BackendOptions, Launch, LoraFactors
from tokenmill.backends.selection import fall_back
from tokenmill.backends.step import Batch, CacheBudget, PendingTokens, Samples
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.decoder import Decoder
from tokenmill.models.layer_shapes import GatedDeltaShape, LayerShape
from tokenmill.models.lora import lora_shapes, shard_adapter
from tokenmill.models.memory import check_room
from tokenmill.models.naming import WeightSource, find_language_model, refuse_unread
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec, ModelInfo, PreparedAdapter
from tokenmill.models.shard import Peers, Shard
from tokenmill.models.weight_loader import WeightLoader
from tokenmill.weights.lora import Adapter, LoraWeights
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.weight import WeightFormat


class TunedModel:
    """Owns its back end, and closes it."""

    def __init__(
        self,
        architecture: Architecture,
        read: WeightSource,
        backend: Backend,
        context_length: int | None = None,
        peers: Peers | None = None,
        options: BackendOptions | None = None,
    ) -> None:
        options, served = options or BackendOptions(), architecture.context_length(context_length)
        shard = Shard(architecture.vocab_size, *((peers.rank, peers.size) if peers else ()))
        layers = WeightLoader(architecture, read, backend, shard, served, options).load()
        self.decoder = Decoder(architecture, layers, backend, shard, peers)
        self._architecture, self._backend = architecture, backend
        self._lora_targets = layers.lora_targets
        self._launch: Launch | None = None
        window = max(layer.window or 0 for layer in architecture.layers)
        self.info = ModelInfo(
            backend=backend.name,
            description=_describe(architecture, backend, layers.formats, served),
            vocab_size=architecture.vocab_size,
            hidden_size=architecture.hidden_size,
            context_length=served,
            attention_break_even=architecture.num_active_weights // architecture.attention_cost,
            limits=backend.limits,
            kv_cache_specs=tuple(map(_kv_cache_spec, architecture.layers)),
            window=window or None,
            num_adapter_slots=options.max_loras,
            adapter_shapes=lora_shapes(layers.lora_targets),
        )

    def cache_budget(self) -> CacheBudget:
        return self._backend.cache_budget(self.decoder.forward, self.info.context_length)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        forward, context_length = self.decoder.forward, self.info.context_length
        pools = num_window_pages, num_states
        self._launch = self._backend.compile(forward, num_pages, context_length, *pools)

    def prepare_adapter(self, adapter: Adapter) -> PreparedAdapter:
        return {
            layer: layer.prepare(list(map(_factors, parts)))
            for layer, parts in shard_adapter(adapter, self._lora_targets).items()
        }

    def load_adapter(self, slot: int, adapter: PreparedAdapter) -> None:
        for layer in self._lora_targets:
            layer.load(slot, adapter.get(layer))

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        assert self._launch is not None, "open_cache comes first"
        if batch.embeddings:
            batch = _for_embedding_layers(batch, self._architecture)
        return self._launch(batch, samples)

    def forget(self, sequence_id: int) -> None:
        """All of a sequence's state is in its pages and its slot."""

    def check_alive(self) -> None:
        """A device in this process only shows that it is lost when a step runs."""

    def close(self) -> None:
        self._backend.close()


def load_tuned(
    architecture: Architecture,
    checkpoint: Checkpoint,
    backend: Backend,
    options: ModelOptions,
    peers: Peers | None = None,
) -> TunedModel:
    try:
        check_room(architecture, checkpoint, backend, options)
        if peers:
            peers.wait_for_all()  # Or a slow rank would count a quick one's weights as taken.
        architecture, read = find_language_model(
            checkpoint, architecture, options.quantize, options.kv_cache_dtype
        )
        model = TunedModel(
            architecture, read, backend, options.context_length, peers, options.backend
        )
        if not peers or peers.rank == 0:  # The others skip what counts once.
            checkpoint.check_all_read()
            refuse_unread(read.unread())
        if (fault := backend.check(architecture.vocab_size)) is None:
            return model
        # The card may have no room for the weights twice.
        del model
        backend.close()
        backend = fall_back(options.backend, backend.name, SetupError(fault))
        check_room(architecture, checkpoint, backend, options)  # Packed weights are widened there.
        return TunedModel(
            architecture, read, backend, options.context_length, peers, options.backend
        )
    except BaseException:
        backend.close()
        raise


def _for_embedding_layers(batch: Batch, architecture: Architecture) -> Batch:
    """Puts all that the model looks up for a given embedding where those layers read it."""
    if architecture.per_layer_size:
        batch = replace(batch, token_ids=batch.token_ids.copy())
        for row, given in batch.embeddings:
            batch.token_ids[row : row + len(given)] = architecture.placeholder_id
    if num_parts := architecture.num_deepstack:
        deepstack, joined = dict(batch.deepstack), []
        for row, given in batch.embeddings:
            zeros = given.new_zeros(len(given), num_parts, architecture.hidden_size)
            parts = deepstack.get(row, zeros)[:, :num_parts].flatten(1)
            joined.append((row, torch.cat([given, parts], dim=1)))
        batch = replace(batch, embeddings=joined, deepstack=())
    return batch


def _factors(weights: LoraWeights | None) -> LoraFactors | None:
    return (weights.a.float(), weights.b.float() * weights.scale) if weights else None


def _kv_cache_spec(layer: LayerShape) -> KVCacheSpec:
    if isinstance(layer.attention, GatedDeltaShape):
        return KVCacheSpec.RECURRENT
    return KVCacheSpec.SLIDING_WINDOW if layer.window else KVCacheSpec.FULL_ATTENTION


def _describe(
    architecture: Architecture, backend: Backend, formats: set[WeightFormat], context_length: int
) -> str:
    millions = architecture.num_weights / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.3g}M"
    layouts = " and ".join(sorted({backend.layout(each).name for each in formats}))
    text = f"{architecture.family.name} with {size} weights in {layouts} on {backend.description}"
    if (short := architecture.short_context) is None:
        return text
    if context_length > short:
        return f"{text}; every request uses LongRoPE's long factors"
    return (
        f"{text}; LongRoPE's short factors reach {short} tokens, and a TOKENMILL_CONTEXT_LENGTH "
        f"above that, up to {architecture.max_positions}, switches to the long ones"
    )
