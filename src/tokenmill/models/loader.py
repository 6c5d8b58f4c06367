"""Chooses how a model is served, and loads it."""

from importlib.util import find_spec
from pathlib import Path

from tokenmill.backends.protocol import Backend
from tokenmill.backends.selection import open_backend
from tokenmill.models.architecture import Config, read_architecture
from tokenmill.models.config_warnings import log_notes, warn_of_adapter, warn_of_rope_settings
from tokenmill.models.families import UnsupportedError
from tokenmill.models.naming import WeightSource
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import Model
from tokenmill.models.shard import check_split
from tokenmill.models.tuned import TunedModel, load_tuned
from tokenmill.weights.checkpoint import open_checkpoint, read_config

__all__ = ["ModelOptions", "build_model", "check_config", "load_model"]


def check_config(folder: Path) -> None:
    """Raises the `SetupError` that loading would, as far as config.json alone decides that.

    No setting or device has a say, because a model may be downloaded for another machine.
    """
    config = read_config(folder)
    try:
        read_architecture(config)
    except UnsupportedError:
        from tokenmill.models.fallback.loader import recognize

        recognize(folder, config)


def load_model(folder: Path, options: ModelOptions) -> Model:
    """Of a vision checkpoint, loads the language model. Raises `SetupError`."""
    config = read_config(folder)
    warn_of_rope_settings(config)
    try:
        architecture = read_architecture(config)
    except UnsupportedError as reason:
        # Both of these imports are slow, and the usual start needs neither.
        from tokenmill.models.fallback.loader import open_fallback

        if not find_spec("peft"):  # With it, transformers applies the adapter.
            warn_of_adapter(folder)
        return open_fallback(folder, config, options, str(reason))
    checkpoint = open_checkpoint(folder)
    log_notes(checkpoint, options)
    warn_of_adapter(folder)
    if options.tensor_parallel == 1:
        backend = open_backend(options.backend, options.quantize)
        return load_tuned(architecture, checkpoint, backend, options)
    from tokenmill.models.parallel.model import ParallelModel

    check_split(architecture, options.tensor_parallel)
    return ParallelModel(folder, options)


def build_model(
    config: Config, make_weight: WeightSource, backend: Backend, context_length: int | None = None
) -> Model:
    """The same decoder without a checkpoint, for benchmarks and self-tests on random weights."""
    return TunedModel(read_architecture(config), make_weight, backend, context_length)
