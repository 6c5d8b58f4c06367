"""Finds the draft head that the options ask for, and builds it beside the model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.backends.protocol import Linear
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.draft_heads import eagle3, mtp
from tokenmill.models.draft_heads.head import DraftHead
from tokenmill.models.family import Family
from tokenmill.models.llama import Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import LanguageModel
from tokenmill.models.memory import check_fits
from tokenmill.models.options import ModelOptions
from tokenmill.weights.protocol import Checkpoint

logger = logging.getLogger(__name__)

_SHARE_OF_FREE = 0.25
"""A head that nobody asked for leaves the rest of the free memory to the cache."""

NewDraftHead = Callable[[Builder, Family, Linear], DraftHead | None]
"""Takes the model's builder, its layers and its output layer."""


@contextmanager
def naming_the_draft(path: Path) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"TOKENMILL_DRAFT_MODEL ({path}) cannot be used. {error}") from error


def find_draft_head(
    architecture: Architecture, checkpoint: Checkpoint, options: ModelOptions
) -> NewDraftHead | None:
    """Raises `SetupError` for a named head that does not fit the model, and reads no weight."""
    if isinstance(folder := options.draft_head, Path):
        return _find_eagle3(folder, architecture, options)
    is_wanted = options.draft_head == "own" and options.tensor_parallel == 1
    if not (is_wanted and (stored := mtp.find(architecture, checkpoint))):
        return None

    def new_mtp(build: Builder, model: Family, logits: Linear) -> DraftHead | None:
        assert isinstance(model, Llama)
        start = f"{stored.prefix}{stored.layer}."
        if _num_bytes(checkpoint, start) > _SHARE_OF_FREE * build.backend.free_bytes():
            logger.warning("The checkpoint's MTP layer is not used, since memory is short.")
            return None
        read = LanguageModel(checkpoint, model.naming, False, options.quantize, stored.prefix)
        try:
            return mtp.Mtp(build.for_draft_head(read, build.config), model, logits, stored)
        except SetupError as error:
            logger.warning("The checkpoint's MTP layer is not used. %s", error)
            return None

    return new_mtp


def _find_eagle3(folder: Path, architecture: Architecture, options: ModelOptions) -> NewDraftHead:
    with naming_the_draft(folder):
        config = eagle3.Eagle3Config.read(read_config(folder), architecture)
        token_ids, checkpoint = config.token_ids(folder), open_checkpoint(folder)
    has_table = any(name.endswith("embed_tokens.weight") for name in checkpoint.tensors)

    def new_eagle3(build: Builder, model: Family, logits: Linear) -> DraftHead:
        assert isinstance(model, Llama)
        backend = build.backend
        with naming_the_draft(folder):
            check_fits(_num_bytes(checkpoint), backend.free_bytes(), backend.device.type, [])
            read = LanguageModel(checkpoint, eagle3.NAMING, False, options.quantize)
            own = build.for_draft_head(read, config.layer)
            return eagle3.Eagle3(own, model, config, token_ids, has_table)

    return new_eagle3


def _num_bytes(checkpoint: Checkpoint, prefix: str = "") -> int:
    return sum(e.num_bytes for name, e in checkpoint.tensors.items() if name.startswith(prefix))
