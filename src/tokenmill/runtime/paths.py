"""The settings that may be relative paths, for a process that runs in another directory."""

from pathlib import Path

from tokenmill.hub.adapters import choose_base, is_adapter
from tokenmill.hub.gguf_files import split_tag
from tokenmill.runtime.model_files import named_draft
from tokenmill.runtime.settings import Settings


def absolute_paths(settings: Settings, model: Path | str) -> dict[str, str]:
    """The paths by their settings' names. `model` is from `choose_model`. Raises `SetupError`."""
    named = {"base_model": settings.base_model, "draft_model": named_draft(settings.draft_model)}
    if isinstance(model, Path) and is_adapter(model):
        named["base_model"] = str(choose_base(model, settings.base_model))
    found = {name: Path(value) for name, value in named.items() if value and is_here(value)}
    paths = found | {"lora_dir": settings.lora_dir, "chat_template": settings.chat_template}
    extras = (str(Path(e).absolute()) if is_here(e) else e for e in settings.extra_models)
    listed = {"extra_models": ",".join(extras)} if settings.extra_models else {}
    return {name: str(path.absolute()) for name, path in paths.items() if path} | listed


def is_here(name: str) -> bool:
    """Whether a model's name is a path that exists, with or without a GGUF tag."""
    return Path(name).exists() or Path(split_tag(name)[0]).exists()
