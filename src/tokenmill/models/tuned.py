"""The decoder on one back end, as the engine sees it."""

from tokenmill.backends.protocol import Backend, Launch
from tokenmill.backends.selection import fall_back
from tokenmill.backends.step import Batch, CacheBudget, PendingTokens, Samples
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.decoder import Decoder
from tokenmill.models.memory import check_fits
from tokenmill.models.naming import WeightSource, find_language_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec, ModelInfo
from tokenmill.models.shard import Peers, weights_of
from tokenmill.weights.checkpoint import Checkpoint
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
    ) -> None:
        served = architecture.context_length(context_length)
        self.decoder = Decoder(architecture, read, backend, served, peers)
        self._backend = backend
        self._launch: Launch | None = None
        # For each position seen, a query is multiplied by a key and a weight by a value.
        attention_cost = 2 * architecture.num_heads * architecture.head_dim
        cached_per_layer = 2 * architecture.num_kv_heads * architecture.head_dim
        self.info = ModelInfo(
            backend=backend.name,
            description=_describe(architecture, backend, self.decoder.formats, served),
            vocab_size=architecture.vocab_size,
            hidden_size=architecture.hidden_size,
            context_length=served,
            attention_break_even=architecture.weights_per_layer // attention_cost,
            limits=backend.limits,
            kv_cache_specs=tuple(
                KVCacheSpec.SLIDING_WINDOW if layer.window else KVCacheSpec.FULL_ATTENTION
                for layer in architecture.layers
            ),
            weights_in_kv_tokens=architecture.num_weights
            // (len(architecture.layers) * cached_per_layer),
        )

    def affordable_pages(self) -> int:
        return self.cache_budget().num_pages

    def cache_budget(self) -> CacheBudget:
        forward, context_length = self.decoder.forward, self.info.context_length
        if hasattr(self._backend, "affordable_pages"):
            return CacheBudget(self._backend.affordable_pages(forward, context_length), 1)
        return self._backend.cache_budget(forward, context_length)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        pools = (num_window_pages, num_states) if num_window_pages or num_states else ()
        forward, context_length = self.decoder.forward, self.info.context_length
        self._launch = self._backend.compile(forward, num_pages, context_length, *pools)

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        assert self._launch is not None, "open_cache comes first"
        return self._launch(batch, samples)

    def forget(self, sequence_id: int) -> None:
        """All of a sequence's state is in its pages."""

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
        _check_room(architecture, backend, options)
        if peers:
            peers.wait_for_all()  # Or a slow rank would count a quick one's weights as taken.
        architecture, read = find_language_model(checkpoint, architecture, options.quantize)
        model = TunedModel(architecture, read, backend, options.context_length, peers)
        if (fault := backend.check(architecture.vocab_size)) is None:
            return model
        # The card may have no room for the weights twice.
        del model
        backend.close()
        backend = fall_back(options.backend, backend.name, SetupError(fault))
        return TunedModel(architecture, read, backend, options.context_length, peers)
    except BaseException:
        backend.close()
        raise


def _check_room(architecture: Architecture, backend: Backend, options: ModelOptions) -> None:
    num_ranks = options.tensor_parallel
    shards = [weights_of(architecture, rank, num_ranks) for rank in range(num_ranks)]
    cures = [] if options.quantize else ["set TOKENMILL_QUANTIZE=int8"]
    on_gpus = backend.device.type == "cuda"
    if on_gpus:
        cures.append("split it over more GPUs with TOKENMILL_TENSOR_PARALLEL")
    bits = backend.layout(options.quantize or "float").bits
    # Ranks on the CPU all draw on the same memory.
    needed = (max(shards) if on_gpus else sum(shards)) * bits / 8
    check_fits(needed, backend.free_bytes(), backend.device.type, cures)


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
