"""Chooses how a model is served, and loads it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tokenmill.backends.machine import compute_dtype
from tokenmill.backends.protocol import Backend
from tokenmill.backends.selection import open_backend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture, read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.draft_heads.eagle3 import is_eagle3
from tokenmill.models.families import FAMILIES, VISION_WRAPPERS
from tokenmill.models.loading.source import WeightSource
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.loader import plan_pooling
from tokenmill.models.pooling.recipe import is_pooling
from tokenmill.models.protocol import Model
from tokenmill.models.tuned import TunedModel, load_tuned

if TYPE_CHECKING:
    from tokenmill.models.fallback.plan import Plan

__all__ = ["ModelOptions", "build_model", "check_config", "load_model", "plan_model"]

logger = logging.getLogger(__name__)


def plan_model(path: Path, config: Config, options: ModelOptions) -> "Architecture | Plan":
    """How a model is to be served: by a tuned family, or through transformers. Reads no weight."""
    if is_pooling(path, config):
        raise SetupError(f"{path} embeds or reranks, and generates no text.")
    try:
        architecture = read_architecture(config)
    except UnsupportedError as reason:
        # This import is slow, and the usual start does not need it.
        from tokenmill.models.fallback.plan import make_plan

        return make_plan(config, options, str(reason))
    caches = architecture.sizes.caches
    if options.kv_cache_dtype == "int8" and any(
        e.per_token and not e.vectors_per_token for e in caches
    ):
        raise SetupError(
            f"TOKENMILL_KV_CACHE_DTYPE=int8 is not for {architecture.family.name}, whose latent "
            "cache is compressed already, and is kept in 16 bits. Leave it at auto."
        )
    if options.tensor_parallel > 1:
        architecture.check_split(options.tensor_parallel)
    return architecture


def check_config(path: Path, options: ModelOptions | None = None) -> None:
    """Raises the `SetupError` that loading would, as far as that needs no weights.

    Without `options` no setting or device has a say, as for a download for another machine.
    """
    config = read_config(path)
    if is_eagle3(config):
        return  # Only the model that it is to draft for can tell whether it fits.
    if options:
        check_device(config, options)
    plan = plan_pooling if is_pooling(path, config) else plan_model
    plan(path, config, options or ModelOptions())


def check_device(config: Config, options: ModelOptions) -> None:
    """Holds for the fallback too, and for a family inside any wrapper."""
    parts = config, config.get("text_config")
    types = (str(each.get("model_type")) for each in parts if isinstance(each, dict))
    families = (FAMILIES.get(VISION_WRAPPERS.get(each, each)) for each in types)
    overflows = any(family and family.overflows_float16 for family in families)
    if overflows and compute_dtype(torch.bfloat16, options.backend.device) == torch.float16:
        raise SetupError(
            "This model's activations overflow float16, and this GPU has no bfloat16. Use a GPU "
            "of compute capability 8.0 or later, such as an L4 or A100, or TOKENMILL_BACKEND=cpu."
        )


def load_model(path: Path, options: ModelOptions) -> Model:
    """Loads a folder or a GGUF file. Of a vision checkpoint, it loads the language model."""
    config = read_config(path, options.overlay)
    if is_eagle3(config):
        raise SetupError(
            f"{path} is an EAGLE-3 head. Serve the model that it was trained for, and give the "
            "head as TOKENMILL_DRAFT_MODEL."
        )
    check_device(config, options)
    plan = plan_model(path, config, options)
    is_tuned_and_whole = isinstance(plan, Architecture) and options.tensor_parallel == 1
    if isinstance(options.draft_head, Path) and not is_tuned_and_whole:
        raise SetupError(
            "TOKENMILL_DRAFT_MODEL is an EAGLE-3 head, which drafts only for a tuned family, and "
            "without TOKENMILL_TENSOR_PARALLEL. Set it to none."
        )
    checkpoint = open_checkpoint(path, options.overlay)
    for note in checkpoint.notes:
        logger.warning("%s", note)
    if options.quantize and any(info.format for info in checkpoint.tensors.values()):
        logger.warning(
            "The checkpoint is quantized already. TOKENMILL_QUANTIZE=%s applies only to the "
            "matrices that it left in floats.",
            options.quantize,
        )
    if not isinstance(plan, Architecture):
        from tokenmill.models.fallback.loader import open_fallback

        return open_fallback(plan, checkpoint, options)
    if options.tensor_parallel == 1:
        backend = open_backend(options.backend, options.quantize)
        return load_tuned(plan, checkpoint, backend, options)
    from tokenmill.models.parallel.model import ParallelModel

    return ParallelModel(path, options)


def build_model(
    config: Config, make_weight: WeightSource, backend: Backend, context_length: int | None = None
) -> Model:
    """A tuned model without a checkpoint, for benchmarks and self-tests on random weights."""
    return TunedModel(read_architecture(config), make_weight, backend, context_length)
