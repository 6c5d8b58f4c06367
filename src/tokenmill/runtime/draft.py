"""Loads the draft model, once it is known to have the served model's tokens."""

from dataclasses import replace
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.config import UnsupportedError
from tokenmill.models.draft_heads.eagle3 import is_eagle3
from tokenmill.models.draft_heads.loading import naming_the_draft
from tokenmill.models.loader import ModelOptions, load_model
from tokenmill.models.protocol import Model
from tokenmill.tokenizer.tokenizer import Tokenizer, load_tokenizer


def load_draft(path: Path, tokenizer: Tokenizer, options: ModelOptions) -> Model:
    """`tokenizer` and `options` are the served model's. Raises `SetupError`."""
    with naming_the_draft(path):
        _check_tokens(tokenizer, load_tokenizer(path))
        own = draft_options(options)
        if own.backend.device.type == "cpu" and _can_be_int8(path):
            # That nearly halves a draft's time, and no output depends on it.
            own = replace(own, quantize="int8")
        return load_model(path, own)


def with_draft_head(options: ModelOptions, draft: Path | None, is_auto: bool) -> ModelOptions:
    """A head is loaded with the served model, and any other draft after it."""
    if not draft:
        return replace(options, draft_head="own" if is_auto else None)
    with naming_the_draft(draft):
        return replace(options, draft_head=draft if is_eagle3(read_config(draft)) else None)


def draft_options(served: ModelOptions) -> ModelOptions:
    backend = replace(served.backend, max_loras=0)
    return replace(served, backend=backend, tensor_parallel=1, overlay=None)


def _can_be_int8(path: Path) -> bool:
    try:
        read_architecture(read_config(path))
    except UnsupportedError:
        return False
    return not any(info.format for info in open_checkpoint(path).tensors.values())


def _check_tokens(served: Tokenizer, draft: Tokenizer) -> None:
    """Either may have added tokens of its own after the rest, as fine-tunes do."""
    for token_id in range(max(served.vocab_size, draft.vocab_size)):
        ours, theirs = served.token_bytes[token_id], draft.token_bytes[token_id]
        longer = served if ours else draft
        if ours != theirs and ((ours and theirs) or token_id not in longer.added_tokens):
            raise SetupError(
                f"It has another tokenizer: its token {token_id} is {_spelled(theirs)}, and the "
                f"served model's is {_spelled(ours)}. Choose a smaller model of the same family."
            )


def _spelled(token: bytes) -> str:
    return repr(token.decode(errors="backslashreplace")) if token else "missing"
