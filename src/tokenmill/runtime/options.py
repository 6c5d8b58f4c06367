"""Settings as the options of the lower layers, which do not know `Settings`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tokenmill.runtime.settings import Settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from tokenmill.backends.protocol import BackendOptions
    from tokenmill.models.options import ModelOptions

Options = TypeVar("Options", bound="DataclassInstance")


def fill_options(options: type[Options], settings: Settings, **others: Any) -> Options:
    """An option that has a setting's name gets its value."""
    names = {each.name for each in fields(options)} & Settings.model_fields.keys()
    return options(**{name: getattr(settings, name) for name in names} | others)


def backend_options(settings: Settings, max_loras: int = 0) -> "BackendOptions":
    from tokenmill.backends.protocol import BackendOptions

    return fill_options(BackendOptions, settings, name=settings.backend, max_loras=max_loras)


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
    return fill_options(ModelOptions, settings, backend=backend)
