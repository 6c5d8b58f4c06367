"""Where the served model's weights, adapter and tokenizer come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import find_base, has_tokenizer, is_adapter, text_files
from tokenmill.runtime.sampling_defaults import read_sampling_defaults
from tokenmill.runtime.settings import Settings
from tokenmill.tokenizer.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """All methods raise `SetupError`."""

    weights: Path
    """A model's folder, or a GGUF file."""
    adapter: Path | None = None

    @classmethod
    def find(cls, model: Path, settings: Settings) -> Self:
        """May download the base model of an adapter."""
        if is_adapter(model):
            return cls(find_base(model, settings.base_model), model)
        if settings.base_model:
            raise SetupError(
                f"TOKENMILL_BASE_MODEL is set, but {model} is a whole model and not an adapter "
                "alone. Unset it, or give a folder that holds only the adapter."
            )
        return cls(model)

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
