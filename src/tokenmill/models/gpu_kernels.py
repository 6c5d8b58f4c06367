"""Compiles a model's GPU kernels on a machine without a GPU, for an image to hold."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from torch import Tensor

from tokenmill.backends.cuda.ahead_of_time import compiling_backend
from tokenmill.backends.cuda.card import REPLICATE_CARDS
from tokenmill.backends.cuda.kernel_cache import PREBUILT
from tokenmill.models.architecture import Architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.loader import plan_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.loader import PoolingPlan, plan_pooling
from tokenmill.models.pooling.recipe import is_pooling
from tokenmill.models.tuned import load_tuned
from tokenmill.weights.protocol import Checkpoint, TensorInfo
from tokenmill.weights.quantized import QuantizedWeight
from tokenmill.weights.weight import AnyWeight

logger = logging.getLogger(__name__)


def prebuild(
    path: Path,
    options: ModelOptions,
    cards: Iterable[str] = REPLICATE_CARDS,
    folder: Path = PREBUILT,
) -> None:
    """Adds to `folder` all that `load_model` would compile on those of `REPLICATE_CARDS`.

    A start finds the default folder by itself, and another if TRITON_CACHE_DIR names it. This
    needs a C compiler and memory for one layer, and leaves the process unable to use a real card.
    """
    config = read_config(path, options.overlay)
    plan = (plan_pooling if is_pooling(path, config) else plan_model)(path, config, options)
    if isinstance(plan, PoolingPlan):
        options = plan.options
    elif not isinstance(plan, Architecture):
        return  # The fallback's kernels are compiled at set-up.
    checkpoint = _FirstOfEachKind(open_checkpoint(path, options.overlay))
    size = options.tensor_parallel
    for name, rank in product(cards, range(size)):
        logger.info("Compiling the kernels of %s for the %s.", path, name)
        card, peers = REPLICATE_CARDS[name], _AbsentPeers(rank, size) if size > 1 else None
        with compiling_backend(card, folder, options.backend, options.quantize) as backend:
            if isinstance(plan, PoolingPlan):
                plan.load(checkpoint, backend)
            else:
                load_tuned(plan, checkpoint, backend, options, peers).cache_budget()


class _FirstOfEachKind(Checkpoint):
    """Kernels depend on a matrix's shape and format, so one layer's stands for every other's."""

    def __init__(self, real: Checkpoint) -> None:
        self.config, self.tensors = real.config, real.tensors
        self._real = real
        self._first: dict[tuple[str, TensorInfo, bool], AnyWeight] = {}

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        kind = re.sub(r"\.\d+\.", ".", name), self.tensors[name], expert is None
        weight = self._first.get(kind) or self._real.load(name, expert)
        # Columns that GPTQ has shuffled are padded in each matrix's own way.
        is_shuffled = isinstance(weight, QuantizedWeight) and any(
            (scale.groups.diff() < 0).any() for scale in weight.scales
        )
        if len(weight.shape) > 1 and not is_shuffled:
            self._first[kind] = weight
        return weight


@dataclass
class _AbsentPeers:
    rank: int
    size: int

    def wait_for_all(self) -> None:
        """Ranks are compiled in turn."""

    def add_up(self, part: Tensor) -> Tensor:
        return part

    def join(self, part: Tensor, width: int) -> Tensor:
        return part.new_empty(len(part), width)
