"""Checks and loads an embedder or a reranker."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenmill.backends.protocol import Backend
from tokenmill.backends.selection import open_backend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture, read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.families import DECODER_EMBEDDERS, ENCODERS
from tokenmill.models.loading.source import LanguageModel
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.model import TunedPoolingModel
from tokenmill.models.pooling.recipe import Recipe, read_recipe
from tokenmill.models.tuned import load_checked
from tokenmill.weights.protocol import Checkpoint

USUAL_CONTEXT = 8192
"""Attention's work grows with the square of a text, so a longer one has to be asked for."""


@dataclass(frozen=True, slots=True)
class PoolingPlan:
    architecture: Architecture
    recipe: Recipe
    context_length: int
    options: ModelOptions

    def load(self, checkpoint: Checkpoint, backend: Backend) -> TunedPoolingModel:
        """`backend` was opened with the plan's own options."""
        architecture, options = self.architecture, self.options
        read = LanguageModel(checkpoint, architecture.family.naming, False, options.quantize)
        make = partial(TunedPoolingModel, architecture, self.recipe, self.context_length, read)
        return load_checked(make, architecture, read, checkpoint, backend, options)


def plan_pooling(folder: Path, config: Config, options: ModelOptions) -> PoolingPlan:
    """Reads no weight. Raises `SetupError`."""
    recipe, model_type = read_recipe(folder, config), config.get("model_type")
    if options.tensor_parallel > 1:
        raise SetupError(
            "An embedder or a reranker runs on one device. Unset TOKENMILL_TENSOR_PARALLEL."
        )
    try:
        if model_type not in (known := [*ENCODERS, *DECODER_EMBEDDERS]):
            raise UnsupportedError(f"its type is {model_type!r}, and not one of {', '.join(known)}")
        architecture = read_architecture(config, has_head=False)
    except UnsupportedError as reason:
        raise SetupError(f"This embedder or reranker cannot be served, because {reason}.") from None
    usual = min(recipe.max_tokens or USUAL_CONTEXT, USUAL_CONTEXT)
    length = architecture.context_length(options.context_length or usual)
    # Stored vectors are compared with later ones, so a text's bits never depend on the load.
    backend = replace(options.backend, batch_invariant=True, max_loras=0)
    return PoolingPlan(architecture, recipe, length, replace(options, backend=backend))


def load_pooling_model(folder: Path, options: ModelOptions) -> TunedPoolingModel:
    plan, checkpoint = plan_pooling(folder, read_config(folder), options), open_checkpoint(folder)
    return plan.load(checkpoint, open_backend(plan.options.backend, options.quantize))
