"""Where the served model's weights, adapter, draft model and tokenizer come from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import find_base, has_tokenizer, is_adapter, text_files
from tokenmill.hub.files import ADAPTER_CONFIG, DRAFT, EXTRA, adapter_files
from tokenmill.hub.locate import find_model, folder_or_hub_id
from tokenmill.hub.names import read_receipt
from tokenmill.lora.config import LoraError, read_config
from tokenmill.runtime.settings import Settings
from tokenmill.tokenizer.pretrained import read_chat_templates, read_template
from tokenmill.tokenizer.tokenizer import Tokenizer, load_tokenizer
from tokenmill.weights.side_files import read_text

if TYPE_CHECKING:
    from tokenmill.lora.served import ServedAdapter
    from tokenmill.models.options import ModelOptions

AUTO_DRAFT, NO_DRAFT = "auto", "none"
"""The values of the setting that name no model."""


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """All methods raise `SetupError`."""

    weights: Path
    """A model's folder, or a GGUF file."""
    adapter: Path | None = None
    draft: Path | None = None
    chat_template: Path | None = None
    template_date: date | None = None

    @classmethod
    def find(cls, model: Path, settings: Settings, find: Callable[..., Path] = find_model) -> Self:
        """May download the draft model. `find` gets the base model of an adapter."""
        adapter = adapter_in(model, settings)
        draft = _find_draft(model, settings)
        if is_adapter(model):
            model = find_base(model, settings.base_model, find)
            if _has_adapter(model) and settings.adapter != "merged":
                raise SetupError(
                    f"The base model, {model}, has an adapter beside its weights, and only one can "
                    "be applied. Set TOKENMILL_ADAPTER=merged if the weights hold it already."
                )
        elif settings.base_model:
            raise SetupError(
                f"TOKENMILL_BASE_MODEL is set, but {model} is a whole model and not an adapter "
                "alone. Unset it, or give a folder that holds only the adapter."
            )
        return cls(model, adapter, draft, settings.chat_template, settings.template_date)

    def plan(
        self, options: "ModelOptions", has_values: bool = True
    ) -> "tuple[ModelOptions, ServedAdapter | None]":
        """How the adapter is to be served, and the options that load the weights for that."""
        if not self.adapter:
            return options, None
        from tokenmill.lora.served import plan_adapter  # It imports torch.

        served = plan_adapter(self.adapter, self.weights, options, has_values)
        return replace(options, overlay=served.overlay), served

    def tokenizer(self) -> Tokenizer:
        """The setting's chat template wins over the adapter's, and that over the model's."""
        adapter, weights = self.adapter, self.weights
        if adapter and (weights.is_dir() or has_tokenizer(adapter)):
            with text_files(adapter, weights) as folder:
                try:
                    tokenizer = load_tokenizer(folder)
                except SetupError as error:
                    raise SetupError(str(error).replace(str(folder), str(adapter))) from None
            tokenizer.chat_templates = (
                read_chat_templates(weights)
                if weights.is_dir()
                else load_tokenizer(weights).chat_templates
            )
        else:
            tokenizer = load_tokenizer(weights)
        if self.chat_template:
            tokenizer.chat_templates = {"default": read_template(self.chat_template)}
        elif adapter:
            tokenizer.chat_templates = read_chat_templates(adapter) or tokenizer.chat_templates
        tokenizer.template_date = self.template_date
        return tokenizer


def downloaded_extras(model: Path) -> dict[str, Path]:
    """The folders that `tokenmill download --extra-models` filled, by their models' ids."""
    places = [model] if model.is_dir() else model.parents[:2]
    folders = sorted(folder for place in places for folder in place.glob(f"{EXTRA}/*"))
    return {receipt["model"]: each for each in folders if (receipt := read_receipt(each))}


def find_extras(model: Path, settings: Settings) -> dict[str, Path]:
    """`EXTRA_MODELS` by name, or else those that were downloaded with `model`. May download."""
    here = downloaded_extras(model)
    try:
        return {
            name: here.get(name) or _find_helper(name)
            for name in settings.extra_models or here
            if name != "none"
        }
    except SetupError as error:
        raise SetupError(f"A model of TOKENMILL_EXTRA_MODELS cannot be used. {error}") from None


def adapter_in(model: Path, settings: Settings) -> Path | None:
    """`model`, if it holds an adapter that is to be applied."""
    if not _has_adapter(model):
        if settings.adapter == "apply":
            raise SetupError(
                f"TOKENMILL_ADAPTER is apply, but {model} has no {ADAPTER_CONFIG}. "
                "Unset it, or download the model again."
            )
        return None
    if not is_adapter(model):
        if settings.adapter is None:
            raise SetupError(
                f"{model} has an adapter beside whole weights, and nothing says whether they hold "
                "it already. Set TOKENMILL_ADAPTER to merged if they do, or else to apply."
            )
        if settings.adapter == "merged":
            return None
        adapter_files([path.name for path in model.iterdir()], model)
    check_adapter(read_text(model / ADAPTER_CONFIG).encode(), f"The adapter in {model}")
    return model


def check_adapter(config: bytes, name: str) -> None:
    """Refuses what its config alone rules out, before a base model is fetched and loaded."""
    try:
        read_config(config)
    except LoraError as error:
        raise SetupError(f"{name} {error}") from None


def named_draft(setting: str | None) -> str | None:
    return setting if setting and setting not in (AUTO_DRAFT, NO_DRAFT) else None


def drafts_by_default(settings: Settings) -> bool:
    return settings.speculation and (settings.draft_model or AUTO_DRAFT) == AUTO_DRAFT


def _has_adapter(model: Path) -> bool:
    return (model / ADAPTER_CONFIG).exists()


def _find_helper(name: str) -> Path:
    """A draft model or an embedder, which neither sees nor chats."""
    return find_model(str(folder_or_hub_id(name, "It")), alone=True)


def _find_draft(model: Path, settings: Settings) -> Path | None:
    """The one that was downloaded with `model`, unless the setting names another."""
    name = named_draft(settings.draft_model)
    if not (name or drafts_by_default(settings)):
        return None
    try:
        if not settings.speculation:
            raise SetupError("TOKENMILL_SPECULATION is off. Unset one of the two.")
        # A GGUF file lies in the download's folder, or in a subfolder if it is split.
        for folder in [model] if model.is_dir() else model.parents[:2]:
            if (receipt := read_receipt(folder / DRAFT)) and name in (None, receipt["model"]):
                name = str(folder / DRAFT)
        draft = _find_helper(name) if name else None
        if draft and is_adapter(draft):
            raise SetupError(f"{name} is a LoRA adapter. Give a whole model.")
    except SetupError as error:
        raise SetupError(f"TOKENMILL_DRAFT_MODEL cannot be used. {error}") from None
    return draft
