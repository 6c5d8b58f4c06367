"""Models on the Hugging Face Hub: what to fetch of one, and its copy in Hugging Face's cache."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.failures import explaining_failures
from tokenmill.hub.files import CONFIG, SHARD_INDEX, SINGLE_FILE

log = logging.getLogger(__name__)


class ProgressBar(tqdm):
    """Shows on a terminal only. Some of the library's own would fill a log too."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # Cog replaces stderr with an object that need not be a whole file.
        if not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
            options["disable"] = True
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


def list_model(
    model: str, revision: str | None, fetch: Callable[[RepoFile, str], Path]
) -> tuple[str, list[RepoFile]]:
    """The commit and the files to fetch. Refuses a model that could not be served.

    `fetch` is called with a small file and the commit, and gives a copy of that file.
    """
    api = HfApi()
    commit = api.model_info(model, revision=revision).sha or revision or "main"
    listed = {
        entry.path: entry
        for entry in api.list_repo_tree(model, revision=commit, recursive=True)
        if isinstance(entry, RepoFile)
    }
    files.refuse_bare_adapter(list(listed), model)
    names = files.needed_files(list(listed))
    if CONFIG not in names or not {SINGLE_FILE, SHARD_INDEX} & set(names):
        raise SetupError(
            f"{model} does not have both {CONFIG} and safetensors weights ({SINGLE_FILE}, or "
            f"{SHARD_INDEX}). Choose a repository that has; transformers' `save_pretrained` "
            "converts PyTorch .bin checkpoints."
        )
    _check_config(fetch(listed[CONFIG], commit), model)
    if files.ADAPTER_CONFIG in listed:
        # It is not fetched: with peft installed, transformers would look for its weights too.
        log.warning(
            "%s has an adapter beside its weights, which is left out. Unless the weights hold it "
            "already, merge it into them with peft's `merge_and_unload`.",
            model,
        )
    if SHARD_INDEX in names:
        shards = files.shards_in(fetch(listed[SHARD_INDEX], commit).read_bytes(), model)
        if missing := [name for name in shards if name not in listed or ".." in name.split("/")]:
            raise SetupError(
                f"The {SHARD_INDEX} of {model} names {missing[0]}, which the repository lacks. "
                "Choose another revision or repository."
            )
        names += [name for name in shards if name not in names]
    return commit, [listed[name] for name in names]


def cached_model(model: str) -> Path:
    """The model's folder in Hugging Face's cache. A whole one is used without asking the hub."""

    def fetch(file: RepoFile, commit: str) -> Path:
        return Path(hf_hub_download(model, file.path, revision=commit, tqdm_class=ProgressBar))

    with explaining_failures(model):
        with suppress(errors.LocalEntryNotFoundError):
            folder = _snapshot(
                model, files.SMALL_FILES, ignore_patterns="*/*", local_files_only=True
            )
            if _is_whole(folder):
                return folder
        _, needed = list_model(model, None, fetch)
        log.warning("Downloading %s (%.1f GB).", model, sum(file.size for file in needed) / 1e9)
        return _snapshot(model, [file.path for file in needed])


def _check_config(config: Path, model: str) -> None:
    from tokenmill.models.loader import check_config  # It imports torch.

    try:
        check_config(config.parent)
    except SetupError as error:
        reason = str(error).replace(str(config.parent), model)
        raise SetupError(
            f"{model} cannot be served, so its weights were not fetched. {reason}"
        ) from None


def _snapshot(model: str, patterns: list[str], **options: Any) -> Path:
    return Path(
        snapshot_download(model, allow_patterns=patterns, tqdm_class=ProgressBar, **options)
    )


def _is_whole(folder: Path) -> bool:
    """The cache names a file only when all of it is there, but it may lack some files."""
    names = [path.name for path in folder.iterdir()]
    if CONFIG not in names or not files.matching(names, [*files.TOKENIZERS, files.TEKKEN]):
        return False
    if SINGLE_FILE in names or SHARD_INDEX not in names:
        return SINGLE_FILE in names
    shards = files.shards_in((folder / SHARD_INDEX).read_bytes(), folder)
    return all((folder / name).is_file() for name in shards)
