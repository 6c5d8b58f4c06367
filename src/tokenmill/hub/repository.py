"""Models on the Hugging Face Hub: what to fetch of one, and its copy in Hugging Face's cache."""

import glob
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.failures import explaining_failures
from tokenmill.hub.files import CONFIG, SHARD_INDEX, SINGLE_FILE
from tokenmill.hub.gguf_files import choose_gguf, files_in, gguf_models, split_tag
from tokenmill.hub.gguf_headers import fetch_header
from tokenmill.tokenizer.gguf import check_tokenizer
from tokenmill.weights.gguf.header import is_gguf, read_header

_CONFIGS = [CONFIG, *files.QUANTIZATION_CONFIGS]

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

    `fetch` is called with a small file and the commit, and gives a copy of that file. The first
    file of a GGUF model is listed first, as is the config of an adapter.
    """
    model, tag = split_tag(model)
    commit, listed = _list_repository(model, revision)
    if parts := _gguf_parts(model, tag, listed):
        with TemporaryDirectory() as scratch, _refusing(model, Path(scratch)):
            _check_config(_fetch_headers(model, commit, parts, Path(scratch)))
        return commit, parts
    if files.is_bare_adapter(list(listed)):
        return commit, [listed[name] for name in files.adapter_files(list(listed), model)]
    names = files.needed_files(list(listed))
    if CONFIG not in names or not {SINGLE_FILE, SHARD_INDEX} & set(names):
        raise SetupError(
            f"{model} does not have both {CONFIG} and safetensors weights ({SINGLE_FILE}, or "
            f"{SHARD_INDEX}), or a GGUF file. Choose one that has; transformers' `save_pretrained` "
            "converts PyTorch .bin checkpoints."
        )
    with TemporaryDirectory() as scratch:
        for name in files.matching(names, _CONFIGS):
            Path(scratch, name).write_bytes(fetch(listed[name], commit).read_bytes())
        with _refusing(model, Path(scratch)):
            _check_config(Path(scratch))
    if files.ADAPTER_CONFIG in listed:
        # It is not fetched: with peft installed, transformers would look for its weights too.
        log.warning(
            "%s has an adapter beside its weights, which is left out. Unless the weights hold it "
            "already, save its two files in a folder of their own and serve that, or merge it "
            "with peft's `merge_and_unload`.",
            model,
        )
    if SHARD_INDEX in names:
        shards = files.shards_in(fetch(listed[SHARD_INDEX], commit).read_bytes(), model)
        if missing := [name for name in shards if name not in listed]:
            raise SetupError(
                f"The {SHARD_INDEX} of {model} names {missing[0]}, which the repository lacks. "
                "Choose another revision or repository."
            )
        names += [name for name in shards if name not in names]
    return commit, [listed[name] for name in names]


def cached_model(model: str, revision: str | None = None) -> Path:
    """The model in Hugging Face's cache. A whole one is used without asking the hub."""
    repository, tag = split_tag(model)

    def fetch(file: RepoFile, commit: str) -> Path:
        return Path(hf_hub_download(repository, file.path, revision=commit, tqdm_class=ProgressBar))

    with explaining_failures(repository):
        if cached := _in_the_cache(repository, tag, revision):
            return cached
        _, needed = list_model(model, revision, fetch)
        log.warning("Downloading %s (%.1f GB).", model, sum(file.size for file in needed) / 1e9)
        folder = _snapshot(
            repository, [glob.escape(file.path) for file in needed], revision=revision
        )
        return folder / needed[0].path if needed[0].path.endswith(".gguf") else folder


@contextmanager
def without_weights(model: str) -> Iterator[Path]:
    """A folder with the model's configs, or a GGUF file with its header alone."""
    repository, tag = split_tag(model)
    with TemporaryDirectory() as scratch:
        with explaining_failures(repository):
            if (path := _in_the_cache(repository, tag)) is None:
                commit, listed = _list_repository(repository, None)
                if parts := _gguf_parts(repository, tag, listed):
                    with _refusing(repository, Path(scratch)):
                        path = _fetch_headers(repository, commit, parts, Path(scratch))
                else:
                    path = Path(scratch)
                    for name in files.matching(list(listed), [*_CONFIGS, files.ADAPTER_CONFIG]):
                        options: dict[str, Any] = {"revision": commit, "tqdm_class": ProgressBar}
                        (path / name).symlink_to(hf_hub_download(repository, name, **options))
        yield path


def _list_repository(model: str, revision: str | None) -> tuple[str, dict[str, RepoFile]]:
    api = HfApi()
    commit = api.model_info(model, revision=revision).sha or revision or "main"
    return commit, {
        entry.path: entry
        for entry in api.list_repo_tree(model, revision=commit, recursive=True)
        if isinstance(entry, RepoFile) and ".." not in entry.path.split("/")
    }


def _gguf_parts(model: str, tag: str | None, listed: dict[str, RepoFile]) -> list[RepoFile]:
    """Empty if another format is to be served."""
    has_others = {SINGLE_FILE, SHARD_INDEX, files.ADAPTER_CONFIG} & listed.keys()
    if tag is None and (has_others or not gguf_models(list(listed))):
        return []
    return [listed[name] for name in choose_gguf(list(listed), tag, model)]


def _fetch_headers(model: str, commit: str, parts: list[RepoFile], folder: Path) -> Path:
    for part in parts:
        fetch_header(model, commit, part, folder / part.path)
    return folder / parts[0].path


def _in_the_cache(model: str, tag: str | None, revision: str | None = None) -> Path | None:
    """Without a tag only the hub knows which GGUF file is meant."""
    with suppress(errors.LocalEntryNotFoundError):
        needed = [] if tag else files.SMALL_FILES
        folder = _snapshot(
            model, needed, ignore_patterns="*/*", local_files_only=True, revision=revision
        )
        if tag is None:
            return folder if _is_whole(folder) else None
        with suppress(SetupError):
            return folder / choose_gguf(files_in(folder), tag, model)[0]
    return None


def _check_config(path: Path) -> None:
    from tokenmill.models.loader import check_config  # It imports torch.

    check_config(path)
    if is_gguf(path):
        check_tokenizer(read_header(path))


@contextmanager
def _refusing(model: str, scratch: Path) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        reason = str(error).replace(str(scratch), model)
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
    if files.is_bare_adapter(names):
        return files.ADAPTER_WEIGHTS in names
    if CONFIG not in names or not files.matching(names, [*files.TOKENIZERS, files.TEKKEN]):
        return False
    if SINGLE_FILE in names or SHARD_INDEX not in names:
        return SINGLE_FILE in names
    shards = files.shards_in((folder / SHARD_INDEX).read_bytes(), folder)
    return all((folder / name).is_file() for name in shards)
