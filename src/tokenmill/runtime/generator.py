"""The language model of a service, with its tokenizer, media, adapters, draft and engine."""

import logging
from contextlib import ExitStack

from tokenmill.backends.step import PAGE_SIZE
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.lora.loras import LoraOptions, Loras
from tokenmill.media.media import Media, MediaOptions
from tokenmill.models.loader import load_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.quantized_copy import QuantizedCopy, would_pay
from tokenmill.processing.generation_config import GenerationConfig
from tokenmill.processing.processor import InputProcessor, Limits
from tokenmill.runtime.draft import load_draft, with_draft_head
from tokenmill.runtime.model_files import ModelFiles, drafts_by_default
from tokenmill.runtime.options import fill_options
from tokenmill.runtime.settings import Settings

log = logging.getLogger(__name__)


class ServedGenerator:
    """One loaded model that generates. Raises `SetupError`."""

    def __init__(
        self,
        files: ModelFiles,
        generation: GenerationConfig,
        settings: Settings,
        options: ModelOptions,
        max_queue: int,
        memory_share: float,
    ) -> None:
        with ExitStack() as on_failure:
            options = with_draft_head(options, files.draft, drafts_by_default(settings))
            options, adapter = files.plan(options)
            model = load_model(files.weights, options)
            on_failure.callback(model.close)
            self.info = model.info
            self.tokenizer = files.tokenizer()
            # Before the vision tower, which a GGUF model goes without if there is no room.
            draft, self.draft_copy = None, None
            if files.draft and not model.drafter:
                draft = load_draft(files.draft, self.tokenizer, options)
                on_failure.callback(draft.close)
            media = fill_options(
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
            if not (draft or model.drafter) and drafts_by_default(settings) and would_pay(model):
                self.draft_copy = QuantizedCopy(model, files.weights, memory_share, options.overlay)
            drafter = model.drafter or self.draft_copy
            drafting = draft.info if draft else drafter
            self._draft_description = f"Draft model: {drafting.description}" if drafting else ""
            engine = fill_options(
                EngineOptions,
                settings,
                prefix_cache=settings.caches_prefixes,
                max_queue=max_queue,
                memory_share=memory_share,
            )
            self.engine = Engine(model, engine, draft, drafter)
            on_failure.pop_all()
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
        return [
            self.info.description,
            self._media.description,
            *filter(None, [self._draft_description, self.loras.description]),
            f"Served context: {self.limits.context_length} tokens, of which a prompt may take "
            f"{self.limits.max_input_tokens}. "
            f"The KV pool holds {self.engine.stats().num_pages * PAGE_SIZE}.",
        ]

    def close(self) -> None:
        """Follows the engine's shutdown."""
        if self.draft_copy:
            self.draft_copy.close()
        self._media.close()
        self.loras.close()
        self.processor.close()


def _warn_if_lowered(setting: str, wanted: int | None, served: int) -> None:
    if wanted is not None and served < wanted:
        log.warning(
            "TOKENMILL_%s is %d, but the model and the KV pool allow only %d.",
            setting,
            wanted,
            served,
        )
