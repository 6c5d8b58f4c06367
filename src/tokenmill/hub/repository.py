"""Models on the Hugging Face Hub: which files are needed, and why they cannot be had."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from tokenmill.errors import SetupError
from tokenmill.hub.files import CONFIG

_TOKENIZERS = ["tokenizer.json", "*.model", "vocab.json", "vocab.txt"]
_SMALL_FILES = [
    CONFIG,
    *_TOKENIZERS,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "preprocessor_config.json",
    "processor_config.json",
]
_LICENCES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
"""An image that holds the weights passes them on, so it should hold their terms too."""
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Listing:
    commit: str
    files: list[huggingface_hub.RepoFile]


def needed_files(names: list[str]) -> list[str]:
    """Leaves out other formats of the weights, training state and code."""
    templates = [name for name in _matching(names, [_MORE_TEMPLATES]) if name.count("/") == 1]
    names = [name for name in names if "/" not in name]
    weights = (
        _matching(names, [_SINGLE_FILE])
        or _matching(names, ["model*-of-*.safetensors", _SHARD_INDEX])
        or _matching(names, ["*.safetensors"])
    )
    if weights == [_SHARD_INDEX]:
        weights += _matching(names, ["*.safetensors"])
    return _matching(names, _SMALL_FILES + _LICENCES) + templates + weights


def list_model(model: str, revision: str | None = None) -> Listing:
    api = huggingface_hub.HfApi()
    commit = api.model_info(model, revision=revision).sha or revision or "main"
    files = {
        entry.path: entry
        for entry in api.list_repo_tree(model, revision=commit)
        if isinstance(entry, huggingface_hub.RepoFile)
    }
    names = needed_files(list(files))
    if CONFIG not in names or not _matching(names, ["*.safetensors"]):
        raise SetupError(
            f"{model} does not have both {CONFIG} and safetensors weights. Choose a repository "
            "that has; transformers' `save_pretrained` converts PyTorch .bin checkpoints."
        )
    return Listing(commit, [files[name] for name in names])


def cached_model(model: str) -> Path:
    """The model's folder in Hugging Face's cache. A whole one is used without asking the hub."""
    with explaining_failures(model):
        with suppress(errors.LocalEntryNotFoundError):
            folder = _snapshot(model, _SMALL_FILES, ignore_patterns="*/*", local_files_only=True)
            if _is_whole(folder):
                return folder
        files = list_model(model).files
        log.warning("Downloading %s (%.1f GB).", model, sum(file.size for file in files) / 1e9)
        return _snapshot(model, [file.path for file in files])


@contextmanager
def explaining_failures(model: str) -> Iterator[None]:
    """Turns the hub's errors into `SetupError`. Their text stays out: it holds signed URLs."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(_explain(error, model)) from None


def _explain(error: Exception, model: str) -> str:
    log_in = "set HF_TOKEN or run `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return (
                f"{model} is gated. Accept its terms on its Hugging Face page, then {log_in}. "
                "For an image, run `tokenmill download` first, so that it needs no token."
            )
        case errors.RevisionNotFoundError():
            return f"{model} has no such revision. Give a branch, a tag or a commit of it."
        case errors.HFValidationError():
            return f"{model!r} is neither a folder nor a Hugging Face model id (owner/name)."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{model} is not a folder here, and Hugging Face has no such model or keeps it "
                f"private (HTTP {error.response.status_code}). Check the name; if it is private, "
                f"{log_in}."
            )
        case OSError(filename=str(filename)) if not isinstance(error, errors.HfHubHTTPError):
            return f"Cannot store {model} at {filename}: {error.strerror}."
        case OSError(strerror=str(reason)):
            return f"Cannot download {model}: {reason}."
    return (
        f"Cannot get {model} from Hugging Face ({type(error).__name__}). Check the network and "
        "HF_HUB_OFFLINE, and try again. A server with no network needs its model in weights/."
    )


def _snapshot(model: str, patterns: list[str], **options: Any) -> Path:
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, **options))


def _is_whole(folder: Path) -> bool:
    """The cache names a file only when all of it is there, but it may lack some files."""
    names = [path.name for path in folder.iterdir()]
    if CONFIG not in names or not _matching(names, _TOKENIZERS):
        return False
    if _SINGLE_FILE in names or _SHARD_INDEX not in names:
        return _SINGLE_FILE in names
    shards = json.loads((folder / _SHARD_INDEX).read_bytes())["weight_map"].values()
    return set(shards) <= set(names)


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
