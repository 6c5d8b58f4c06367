"""Assembles the model, tokenizer, media and engine that every entrypoint shares."""

import logging
import sys
import time
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.files import ADAPTER_CONFIG
from tokenmill.hub.names import served_name
from tokenmill.processing.generation_config import read_generation_config
from tokenmill.runtime.model_files import ModelFiles, drafts_by_default
from tokenmill.runtime.settings import Settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from tokenmill.backends.protocol import BackendOptions
    from tokenmill.engine.engine import Engine
    from tokenmill.engine.pooling import PoolingEngine
    from tokenmill.engine.scheduler import EngineStats
    from tokenmill.models.options import ModelOptions
    from tokenmill.models.pooling.recipe import Task
    from tokenmill.runtime.pooling import ServedPooler
    from tokenmill.runtime.telemetry import Telemetry

MAX_QUEUE = 1024
_WAYS = {
    "generate": "send a prompt or messages",
    "embed": "send texts, or call /v1/embeddings or LLM.embed",
    "rerank": "send a query and texts, or call /v1/rerank or LLM.rerank",
}
Options = TypeVar("Options", bound="DataclassInstance")

log = logging.getLogger(__name__)


class Service:
    """A loaded model that is ready for predictions. Raises `SetupError`."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        max_queue: int = MAX_QUEUE,
        memory_share: float = 1.0,
    ) -> None:
        """`memory_share` is of the host's free memory, where replicas share a machine."""
        self.model_name = settings.served_model_name or served_name(folder)
        self.model_aliases = {self.model_name, served_name(folder), settings.model}
        self.prefix_cache = settings.prefix_cache
        self.started_at = int(time.time())
        files = ModelFiles.find(folder, settings)
        _check_lora_dir(settings.lora_dir)
        generation = read_generation_config(files.weights, files.adapter)
        self.waits_for_room = max_queue == sys.maxsize
        """In place of E2001, for callers that are this program's own and could only retry."""
        self.telemetry: Telemetry | None = None
        """A server sets it, and each prediction from then on is counted."""
        # All on one thread: of two that import transformers at once, one gets an empty module.
        with ExitStack() as on_failure:
            from tokenmill.backends.machine import return_freed_memory
            from tokenmill.engine.engine import Engine, EngineOptions
            from tokenmill.lora.loras import LoraOptions, Loras
            from tokenmill.media.media import Media, MediaOptions
            from tokenmill.models.loader import load_model
            from tokenmill.models.quantized_copy import QuantizedCopy, would_pay
            from tokenmill.processing.processor import InputProcessor, Limits
            from tokenmill.runtime.draft import load_draft, with_draft_head
            from tokenmill.runtime.pooling import load_poolers

            options = model_options(settings, files.adapter)
            self.poolers: list[ServedPooler] = []
            # These go first, so that the cache is sized for the memory that they leave.
            for pooler in load_poolers(folder, files, settings, options, max_queue):
                on_failure.callback(pooler.engine.shutdown)
                self.poolers.append(pooler)
            self.generates = not self.poolers or self.poolers[0].name != self.model_name
            """If it does not, it has no `engine`, `processor` or `loras`."""
            if not self.generates:
                own = self.poolers[0]
                self.model_info, self.tokenizer = own.info, own.tokenizer
                self.limits = own.limits
                on_failure.pop_all()
                return_freed_memory()
                return
            options = with_draft_head(options, files.draft, drafts_by_default(settings))
            options, adapter = files.plan(options)
            model = load_model(files.weights, options)
            on_failure.callback(model.close)
            self.model_info = model.info
            media = _fill(
                MediaOptions,
                settings,
                proxy=str(settings.image_proxy) if settings.image_proxy else None,
                share_images=settings.caches_prefixes and settings.prefix_cache_tokens != 0,
            )
            # Before the engine, which gives the cache the memory that the vision tower has left.
            device = options.backend.device
            kernels = options.backend if model.info.backend == "cpu" else None
            self._media = Media(
                files.weights, model.info.hidden_size, device, media, kernels, options.overlay
            )
            on_failure.callback(self._media.close)
            self.tokenizer = files.tokenizer()
            lora = LoraOptions(
                settings.lora_dir,
                settings.max_lora_rank,
                settings.allow_remote_loras,
                media,
                memory_share=memory_share,
                max_expert_rank=options.backend.max_expert_lora_rank,
                own_templates=settings.chat_template is None,
            )
            self.loras = Loras(model, lora, files.weights, self.tokenizer, adapter)
            on_failure.callback(self.loras.close)
            draft, self.draft_copy = None, None
            if files.draft and not model.drafter:
                draft = load_draft(files.draft, self.tokenizer, options)
                on_failure.callback(draft.close)
            elif drafts_by_default(settings) and not model.drafter and would_pay(model):
                self.draft_copy = QuantizedCopy(model, files.weights, memory_share, options.overlay)
            drafter = model.drafter or self.draft_copy
            drafting = draft.info if draft else drafter
            self._draft_description = f"Draft model: {drafting.description}" if drafting else ""
            engine = _fill(
                EngineOptions,
                settings,
                prefix_cache=settings.caches_prefixes,
                max_queue=max_queue,
                memory_share=memory_share,
            )
            self.engine = Engine(model, engine, draft, drafter)
            on_failure.pop_all()
        return_freed_memory()
        if self.draft_copy:
            self.draft_copy.start(self.engine.is_idle)
        context_length = self.engine.context_length
        self.limits = Limits(
            context_length=context_length,
            max_input_tokens=min(settings.max_input_tokens or context_length, context_length - 1),
            vocab_size=model.info.vocab_size,
        )
        self.processor = InputProcessor(
            self.tokenizer, self.limits, self._media, self.loras, generation
        )
        _warn_if_lowered("CONTEXT_LENGTH", settings.context_length, context_length)
        _warn_if_lowered(
            "MAX_INPUT_TOKENS", settings.max_input_tokens, self.limits.max_input_tokens
        )

    def describe(self) -> list[str]:
        from tokenmill.backends.step import PAGE_SIZE

        poolers = [each.description for each in self.poolers]
        if not self.generates:
            return poolers
        return [
            self.model_info.description,
            self._media.description,
            *filter(None, [self._draft_description, self.loras.description]),
            f"Served context: {self.limits.context_length} tokens, of which a prompt may take "
            f"{self.limits.max_input_tokens}. "
            f"The KV pool holds {self.engine.stats().num_pages * PAGE_SIZE}.",
            *poolers,
        ]

    def pooler_named(self, model: object) -> "ServedPooler | None":
        """`model` is whatever a request gave."""
        poolers = self.poolers if isinstance(model, str) else []
        return next((each for each in poolers if model in each.aliases), None)

    def pooler_for(self, task: "Task", model: str = "") -> "ServedPooler":
        """The one of that name, or else the first that does the task. Raises E1004."""
        named = self.pooler_named(model)
        candidates = [named] if named else [] if model in self.model_aliases else self.poolers
        for each in candidates:
            if each.recipe.task == task:
                return each
        if named or not self.generates:
            raise _wrong_task(candidates[0].name, candidates[0].recipe.task, task)
        raise _wrong_task(self.model_name, "generate", task)

    def require_generation(self, model: object = None) -> None:
        """Raises E1004 if the model of that name, or else the first, embeds or reranks."""
        if wrong := self.pooler_named(model) or (None if self.generates else self.poolers[0]):
            raise _wrong_task(wrong.name, wrong.recipe.task, "generate")

    def stats(self) -> "EngineStats":
        """Requests and prompt tokens are those of all the models."""
        total, *others = (each.stats() for each in self._engines)
        return replace(
            total,
            num_waiting=total.num_waiting + sum(each.num_waiting for each in others),
            num_running=total.num_running + sum(each.num_running for each in others),
            prompt_tokens=total.prompt_tokens + sum(each.prompt_tokens for each in others),
        )

    def num_queued(self) -> int:
        """See `Engine.num_queued`. An embedder's requests wait where they were admitted."""
        return self.engine.num_queued() if self.generates else 0

    def fault(self) -> str | None:
        """Why one of the models can serve no request any more, if that is so."""
        return next(filter(None, (each.fault() for each in self._engines)), None)

    @property
    def _engines(self) -> "list[Engine | PoolingEngine]":
        return [*([self.engine] if self.generates else []), *(e.engine for e in self.poolers)]

    def close(self, grace_seconds: float = 0.0) -> None:
        """Running predictions may finish within the grace period; the rest get E2000."""
        deadline = time.monotonic() + grace_seconds
        for engine in self._engines:
            engine.shutdown(max(0.0, deadline - time.monotonic()))
        if not self.generates:
            return
        if self.draft_copy:
            self.draft_copy.close()
        self._media.close()
        self.loras.close()
        self.processor.close()


def _wrong_task(name: str, own: str, wanted: str) -> RequestError:
    cure = "Name a model that can" if wanted == "generate" else "Name one of EXTRA_MODELS that can"
    return RequestError(
        Code.WRONG_TASK, f"{name} cannot {wanted}. {cure}, or use this one to {own}: {_WAYS[own]}."
    )


def _fill(options: type[Options], settings: Settings, **others: Any) -> Options:
    """An option that has a setting's name gets its value. Lower layers do not know `Settings`."""
    names = {each.name for each in fields(options)} & Settings.model_fields.keys()
    return options(**{name: getattr(settings, name) for name in names} | others)


def backend_options(settings: Settings, max_loras: int = 0) -> "BackendOptions":
    from tokenmill.backends.protocol import BackendOptions

    return _fill(BackendOptions, settings, name=settings.backend, max_loras=max_loras)


def model_options(settings: Settings, adapter: Path | None = None) -> "ModelOptions":
    """`adapter` is the one that is served as the model."""
    from tokenmill.lora.directory import installed_names
    from tokenmill.lora.saved import rank_on_experts
    from tokenmill.models.options import ModelOptions

    backend = backend_options(settings, settings.max_loras)
    if settings.backend == "cuda" or backend.device.type == "cuda":
        # There, slots take memory and start-up time, so there are none without a use for them.
        installed = [settings.lora_dir / name for name in installed_names(settings.lora_dir)]
        known = [adapter, *installed] if adapter else installed
        rank = max(map(rank_on_experts, known), default=0)
        is_many = settings.lora_dir.is_dir() or settings.allow_remote_loras
        # A slot for experts can take gigabytes.
        num_slots = (
            backend.max_loras if is_many and not rank else min(backend.max_loras, len(known))
        )
        backend = replace(backend, max_loras=num_slots, max_expert_lora_rank=rank)
    return _fill(ModelOptions, settings, backend=backend)


def _check_lora_dir(folder: Path) -> None:
    """With no adapter installed, any `model` on the OpenAI API gets the base model."""
    default = Settings.model_fields["lora_dir"].default
    if (folder / ADAPTER_CONFIG).exists():
        raise SetupError(
            f"TOKENMILL_LORA_DIR is {folder}, which is itself an adapter. Only its subfolders are "
            "served, so move the adapter into one, or give the folder above it."
        )
    # By its end, because `serve` hands its worker the default as a whole path.
    if not folder.is_dir() and not folder.match(str(default)):
        raise SetupError(f"TOKENMILL_LORA_DIR is {folder}, but there is no such folder. Make it.")


def _warn_if_lowered(setting: str, wanted: int | None, served: int) -> None:
    if wanted is not None and served < wanted:
        log.warning(
            "TOKENMILL_%s is %d, but the model and the KV pool allow only %d.",
            setting,
            wanted,
            served,
        )
