"""Assembles the model, tokenizer, media and engine that every front door shares."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.runtime.sampling_defaults import read_sampling_defaults
from tokenmill.runtime.settings import Settings
from tokenmill.tokenizer.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenmill.backends.protocol import BackendOptions
    from tokenmill.runtime.telemetry import Telemetry

MAX_QUEUE = 1024
# Twice Cog's slots, because a cancelled validation frees its slot before its thread.
_VALIDATION_THREADS = 128

log = logging.getLogger(__name__)


class Service:
    """A loaded model that is ready for predictions. Raises `SetupError`."""

    def __init__(self, folder: Path, settings: Settings, max_queue: int = MAX_QUEUE) -> None:
        self.model_name = name_of(folder)
        wants_defaults = settings.sampling_defaults == "model"
        self.sampling_defaults = read_sampling_defaults(folder) if wants_defaults else {}
        self.telemetry: Telemetry | None = None
        """A server sets it, and each prediction from then on is counted."""
        # All on one thread: of two that import transformers at once, one gets an empty module.
        with ExitStack() as on_failure:
            from tokenmill.backends.machine import return_freed_memory
            from tokenmill.engine.engine import Engine, EngineOptions
            from tokenmill.intake.intake import Intake, Limits
            from tokenmill.intake.media.media import Media, MediaOptions
            from tokenmill.models.loader import ModelOptions, load_model

            backend = backend_options(settings)
            options = ModelOptions(
                backend, settings.context_length, settings.tensor_parallel, settings.quantize
            )
            model = load_model(folder, options)
            on_failure.callback(model.close)
            self.model_info = model.info
            # Before the engine, which gives the cache the memory that the vision tower has left.
            self._media = Media(
                folder,
                model.info.hidden_size,
                backend.device,
                MediaOptions(
                    max_image_bytes=int(settings.max_image_bytes),
                    allow_private_urls=settings.allow_private_urls,
                    proxy=str(settings.image_proxy) if settings.image_proxy else None,
                    enable_prompt_embeds=settings.enable_prompt_embeds,
                    share_images=settings.prefix_cache,
                    threads=settings.threads,
                ),
            )
            on_failure.callback(self._media.close)
            self.tokenizer = load_tokenizer(folder)
            self.engine = Engine(
                model,
                EngineOptions(
                    kv_cache_tokens=settings.kv_cache_tokens,
                    prefix_cache=settings.prefix_cache,
                    speculation=settings.speculation,
                    max_queue=max_queue,
                ),
            )
            on_failure.pop_all()
        return_freed_memory()
        context_length = self.engine.context_length
        self.limits = Limits(
            context_length=context_length,
            max_input_tokens=min(settings.max_input_tokens or context_length, context_length - 1),
            vocab_size=model.info.vocab_size,
        )
        self.validators = ThreadPoolExecutor(_VALIDATION_THREADS, "tokenmill-intake")
        self.intake = Intake(self.tokenizer, self.limits, self._media)
        _warn_if_lowered("CONTEXT_LENGTH", settings.context_length, context_length)
        _warn_if_lowered(
            "MAX_INPUT_TOKENS", settings.max_input_tokens, self.limits.max_input_tokens
        )

    def describe(self) -> list[str]:
        from tokenmill.backends.step import PAGE_SIZE

        return [
            self.model_info.description,
            self._media.description,
            f"Served context: {self.limits.context_length} tokens, of which a prompt may take "
            f"{self.limits.max_input_tokens}. "
            f"The KV pool holds {self.engine.stats().num_pages * PAGE_SIZE}.",
        ]

    def close(self, grace_seconds: float = 0.0) -> None:
        """Running predictions may finish within the grace period; the rest get E2000."""
        self.engine.shutdown(grace_seconds)
        self._media.close()
        self.intake.close()


def name_of(folder: Path) -> str:
    """The model's id on the Hub, or its folder's name. A path would tell callers too much."""
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return folder.name


def backend_options(settings: Settings) -> "BackendOptions":
    from tokenmill.backends.protocol import BackendOptions

    return BackendOptions(
        name=settings.backend,
        batch_invariant=settings.batch_invariant,
        threads=settings.threads,
    )


def _warn_if_lowered(setting: str, wanted: int | None, served: int) -> None:
    if wanted is not None and served < wanted:
        log.warning(
            "TOKENMILL_%s is %d, but the model and the KV pool allow only %d.",
            setting,
            wanted,
            served,
        )
