"""Where the served model's weights, adapter, draft model and tokenizer come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import find_base, has_tokenizer, is_adapter, text_files
from tokenmill.hub.drafts import NO_DRAFT, find_draft
from tokenmill.hub.files import ADAPTER_CONFIG
from tokenmill.lora.config import LoraError, read_config
from tokenmill.runtime.sampling_defaults import read_sampling_defaults
from tokenmill.runtime.settings import Settings
from tokenmill.tokenizer.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """All methods raise `SetupError`."""

    weights: Path
    """A model's folder, or a GGUF file."""
    adapter: Path | None = None
    draft: Path | None = None

    @classmethod
    def find(cls, model: Path, settings: Settings) -> Self:
        """May download the base model of an adapter, and the draft model."""
        if is_adapter(model):
            check_adapter(model / ADAPTER_CONFIG, f"The adapter in {model}")
            draft = _find_draft(model, settings)
            return cls(find_base(model, settings.base_model), model, draft)
        if settings.base_model:
            raise SetupError(
                f"TOKENMILL_BASE_MODEL is set, but {model} is a whole model and not an adapter "
                "alone. Unset it, or give a folder that holds only the adapter."
            )
        return cls(model, draft=_find_draft(model, settings))

    def tokenizer(self) -> Tokenizer:
        if self.adapter is None:
            return load_tokenizer(self.weights)
        if self.weights.is_dir() or has_tokenizer(self.adapter):
            with text_files(self.adapter, self.weights) as folder:
                try:
                    return load_tokenizer(folder)
                except SetupError as error:
                    raise SetupError(str(error).replace(str(folder), str(self.adapter))) from None
        tokenizer = load_tokenizer(self.weights)
        if (template := self.adapter / "chat_template.jinja").is_file():
            tokenizer.chat_templates = {"default": template.read_text("utf-8-sig")}
        return tokenizer

    def sampling_defaults(self) -> dict[str, object]:
        own = read_sampling_defaults(self.adapter) if self.adapter else {}
        return own or read_sampling_defaults(self.weights)


def check_adapter(config: Path, name: str) -> None:
    """Refuses what its config alone rules out, before a base model is fetched and loaded."""
    try:
        read_config(config.read_bytes())
    except LoraError as error:
        raise SetupError(f"{name} {error}") from None
    except OSError as error:
        raise SetupError(f"{config} cannot be read ({error.strerror}).") from None


def _find_draft(model: Path, settings: Settings) -> Path | None:
    if settings.draft_model == NO_DRAFT:
        return None
    try:
        if settings.draft_model and not settings.speculation:
            raise SetupError("TOKENMILL_SPECULATION is off. Unset one of the two.")
        return find_draft(model, settings.draft_model or None) if settings.speculation else None
    except SetupError as error:
        raise SetupError(f"TOKENMILL_DRAFT_MODEL cannot be used. {error}") from None
