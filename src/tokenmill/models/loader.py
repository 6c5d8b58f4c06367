"""Chooses how a model is served, and loads it."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.backends.protocol import Backend
from tokenmill.backends.selection import open_backend
from tokenmill.models.architecture import Architecture, Config, read_architecture
from tokenmill.models.config_warnings import log_notes, warn_of_adapter, warn_of_rope_settings
from tokenmill.models.families import UnsupportedError
from tokenmill.models.naming import WeightSource
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import Model
from tokenmill.models.shard import check_split
from tokenmill.models.tuned import TunedModel, load_tuned
from tokenmill.weights.checkpoint import open_checkpoint, read_config

if TYPE_CHECKING:
    from tokenmill.models.fallback.plan import Plan

__all__ = ["ModelOptions", "build_model", "check_config", "load_model", "plan_model"]


def plan_model(path: Path, config: Config, options: ModelOptions) -> "Architecture | Plan":
    """How a model is to be served: by the decoder, or through transformers. Reads no weight."""
    try:
        architecture = read_architecture(config)
    except UnsupportedError as reason:
        # This import is slow, and the usual start does not need it.
        from tokenmill.models.fallback.plan import make_plan

        return make_plan(path, config, options, str(reason))
    if options.tensor_parallel > 1:
        check_split(architecture, options.tensor_parallel)
    return architecture


def check_config(path: Path) -> None:
    """Raises the `SetupError` that loading would, as far as the config alone decides that.

    No setting or device has a say, because a model may be downloaded for another machine.
    """
    plan_model(path, read_config(path), ModelOptions())


def load_model(path: Path, options: ModelOptions) -> Model:
    """From a folder or a GGUF file. Of a vision checkpoint, loads the language model."""
    config = read_config(path)
    warn_of_rope_settings(config)
    plan = plan_model(path, config, options)
    checkpoint = open_checkpoint(path)
    log_notes(checkpoint, options)
    if not isinstance(plan, Architecture):
        from tokenmill.models.fallback.loader import open_fallback

        return open_fallback(path, plan, checkpoint, options)
    warn_of_adapter(path)
    if options.tensor_parallel == 1:
        backend = open_backend(options.backend, options.quantize)
        return load_tuned(plan, checkpoint, backend, options)
    from tokenmill.models.parallel.model import ParallelModel

    return ParallelModel(path, options)


def build_model(
    config: Config, make_weight: WeightSource, backend: Backend, context_length: int | None = None
) -> Model:
    """The same decoder without a checkpoint, for benchmarks and self-tests on random weights."""
    return TunedModel(read_architecture(config), make_weight, backend, context_length)
