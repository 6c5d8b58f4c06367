"""A tuned family on one back end, as the engine sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

import torch

from tokenmill.backends.protocol import Backend, BackendOptions, Forward, Launch
from tokenmill.backends.selection import fall_back
from tokenmill.backends.specs import LoraFactors
from tokenmill.backends.step import Batch, CacheBudget, PendingTokens, Samples
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.draft_heads.loading import NewDraftHead, find_draft_head
from tokenmill.models.llama import Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import Peers, Shard
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import LanguageModel, WeightSource, refuse_unread
from tokenmill.models.memory import check_room
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import Model, ModelInfo, PreparedAdapter
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.quantized import as_index
from tokenmill.weights.weight import Adapter, LoraWeights, Quantization, WeightFormat


class _HasSpare(Protocol):
    spare: list[str]


Loaded = TypeVar("Loaded", bound=_HasSpare)


class TunedModel(Model):
    """Owns its back end, and closes it."""

    def __init__(
        self,
        architecture: Architecture,
        read: WeightSource,
        backend: Backend,
        context_length: int | None = None,
        peers: Peers | None = None,
        options: BackendOptions | None = None,
        new_draft_head: NewDraftHead | None = None,
    ) -> None:
        options, served = options or BackendOptions(), architecture.context_length(context_length)
        shard = Shard(peers.rank, peers.size) if peers else Shard()
        build = Builder(
            architecture.config,
            shard,
            read,
            backend,
            peers=peers,
            context_length=served,
            options=options,
            kv_cache_dtype=architecture.kv_cache_dtype,
        )
        family, head = architecture.build(build)
        self.architecture, self._family = architecture, family
        if draft_head := new_draft_head and new_draft_head(build, family, head.layer):
            assert isinstance(family, Llama)
            family.feed(draft_head)
            self.drafter = draft_head.compile()
        self._forward: Forward = lambda step: head(family.forward(step), step)
        self.backend, self._lora_targets = backend, build.lora_targets
        self._launch: Launch | None = None
        self.formats, self.spare = build.formats, build.spare
        self.vocabulary = shard.span(architecture.vocab_size)
        """The tokens whose embeddings this rank holds."""
        sizes = architecture.sizes
        self.info = ModelInfo(
            backend=backend.name,
            description=describe(architecture, backend, build.formats, served),
            vocab_size=architecture.vocab_size,
            hidden_size=architecture.hidden_size,
            context_length=served,
            attention_break_even=sizes.num_active_weights // sizes.attention_cost,
            limits=backend.limits,
            kv_cache_specs=tuple(cache.spec for cache in sizes.caches),
            window=max(cache.window or 0 for cache in sizes.caches) or None,
            num_adapter_slots=options.max_loras,
            adapter_shapes=sizes.adapter_shapes,
        )

    def cache_budget(self) -> CacheBudget:
        return self.backend.cache_budget(self._forward, self.info.context_length)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        sizes = num_pages, self.info.context_length, num_window_pages, num_states
        self._launch = self.backend.compile(self._forward, *sizes)

    def prepare_adapter(self, adapter: Adapter) -> PreparedAdapter:
        modules = adapter.modules
        return {
            layer: layer.prepare([_factors(modules.get(each.module), each) for each in slices])
            for layer, slices in self._lora_targets.items()
            if any(each.module in modules for each in slices)
        }

    def load_adapter(self, slot: int, adapter: PreparedAdapter) -> None:
        for layer in self._lora_targets:
            layer.load(slot, adapter.get(layer))

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        assert self._launch is not None, "open_cache comes first"
        if batch.embeddings:
            batch = self._family.place_embeddings(batch)
        return self._launch(batch, samples)

    def close(self) -> None:
        self.backend.close()


def load_tuned(
    architecture: Architecture,
    checkpoint: Checkpoint,
    backend: Backend,
    options: ModelOptions,
    peers: Peers | None = None,
) -> TunedModel:
    try:
        architecture, read = find_language_model(
            checkpoint, architecture, options.quantize, options.kv_cache_dtype
        )
        new_draft_head = find_draft_head(architecture, checkpoint, options)
    except BaseException:
        backend.close()
        raise

    def make(backend: Backend) -> TunedModel:
        rest = options.context_length, peers, options.backend, new_draft_head
        return TunedModel(architecture, read, backend, *rest)

    return load_checked(make, architecture, read, checkpoint, backend, options, peers)


def load_checked(
    make: Callable[[Backend], Loaded],
    architecture: Architecture,
    read: LanguageModel,
    checkpoint: Checkpoint,
    backend: Backend,
    options: ModelOptions,
    peers: Peers | None = None,
) -> Loaded:
    """Makes the model if it fits, and again on `reference` if the kernels fail their check."""
    try:
        check_room(architecture, checkpoint, backend, options)
        if peers:
            peers.wait_for_all()  # Or a slow rank would count a quick one's weights as taken.
        model = make(backend)
        if not peers or peers.rank == 0:  # The others skip what counts once.
            checkpoint.check_all_read()
            refuse_unread(read.unread(model.spare), checkpoint)
        if (fault := backend.check(architecture.vocab_size)) is None:
            return model
        # The card may have no room for the weights twice.
        del model
        backend.close()
        backend = fall_back(options.backend, backend.name, SetupError(fault))
        check_room(architecture, checkpoint, backend, options)  # Packed weights are widened there.
        return make(backend)
    except BaseException:
        backend.close()
        raise


def find_language_model(
    checkpoint: Checkpoint,
    architecture: Architecture,
    quantize: Quantization | None,
    kv_cache_dtype: str = "auto",
) -> tuple[Architecture, LanguageModel]:
    """Unties the architecture if the checkpoint has its own output layer, as transformers does."""
    source = LanguageModel(checkpoint, architecture.family.naming, architecture.tied, quantize)
    matrices = (e for e in architecture.sizes.slices.values() if e.role in ("table", "projection"))
    is_bf16 = source.is_all_bf16(f"{each.module}.weight" for each in matrices)
    dtype = torch.bfloat16 if is_bf16 else torch.float16
    table_shape = architecture.vocab_size, architecture.hidden_size
    return replace(
        architecture,
        tied=architecture.tied and source.has_one_table(table_shape),
        kv_cache_dtype=torch.int8 if kv_cache_dtype == "int8" else dtype,
    ), source


def _factors(weights: LoraWeights | None, part: Slice) -> LoraFactors | None:
    if weights is None:
        return None
    rows = part.rows if isinstance(part.rows, range) else torch.tensor(part.rows)
    return LoraFactors.of(weights, as_index(rows), slice(part.columns.start, part.columns.stop))


def describe(
    architecture: Architecture, backend: Backend, formats: set[WeightFormat], context_length: int
) -> str:
    millions = architecture.num_weights / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.3g}M"
    layouts = " and ".join(sorted({backend.layout(each).name for each in formats}))
    text = f"{architecture.family.name} with {size} weights in {layouts} on {backend.description}"
    if (short := architecture.sizes.short_context) is None:
        return text
    if context_length > short:
        return f"{text}; every request uses LongRoPE's long factors"
    return (
        f"{text}; LongRoPE's short factors reach {short} tokens, and a TOKENMILL_CONTEXT_LENGTH "
        f"above that, up to {architecture.sizes.max_positions}, switches to the long ones"
    )
