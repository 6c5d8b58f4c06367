"""Models in Hugging Face's cache.

Other programs fill it file by file, so only the repository's list of files can tell whether a
model is whole. That list is kept, and from then on the model starts without the network.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.failures import explaining_failures, retried, within
from tokenmill.hub.gguf_files import files_in
from tokenmill.hub.names import ModelId
from tokenmill.hub.repository import Repository, files_to_fetch
from tokenmill.tokenizer.pretrained import read_chat_templates
from tokenmill.weights.gguf.header import part_names

_PATIENCE_SECONDS = 3
"""The wait for the list of files, where the cache seems whole without it."""

log = logging.getLogger(__name__)


def cached_model(model: ModelId, backend: str | None) -> Path:
    """Downloads what the cache lacks."""
    snapshot = _snapshot_of(model)
    if snapshot and (whole := _whole_model(model, snapshot, _listing(model, snapshot))):
        return whole
    alone = snapshot and _gguf_alone(model, snapshot)
    likely = alone or (snapshot and _whole_model(model, snapshot, _likely_listing(model, snapshot)))
    try:
        with explaining_failures(model.repository):
            ask = partial(Repository, model)
            repository = within(_PATIENCE_SECONDS, ask) if likely else ask()
    except SetupError as error:
        if likely:
            return likely
        if snapshot is None:
            raise
        raise SetupError(
            f"{error} The cache may hold only a part of that model. To serve what is there, "
            f"give {snapshot} as the model."
        ) from None
    try:
        with explaining_failures(model.repository):
            return _complete(repository, backend)
    except SetupError as error:
        if not alone:
            raise
        log.warning("%s Serving the cached model without the files that go with it.", error)
        return alone


@contextmanager
def without_weights(model: ModelId, headers: bool = False) -> Iterator[Path]:
    """Gives a folder with the model's configs, or a GGUF file with its header alone."""
    if snapshot := _snapshot_of(model):
        names = _listing(model, snapshot) or _likely_listing(model, snapshot)
        if whole := _whole_model(model, snapshot, names):
            yield whole
            return
    with TemporaryDirectory(prefix=files.OUTLINE) as scratch:
        try:
            with explaining_failures(model.repository):
                repository = Repository(model)
                headers = headers or files.ADAPTER_CONFIG in repository.needed
                path = repository.describe_in(Path(scratch), headers)
        except SetupError:
            if not (alone := snapshot and _gguf_alone(model, snapshot)):
                raise
            path = alone
        yield path


def _complete(repository: Repository, backend: str | None) -> Path:
    model = repository.model
    snapshot = _snapshot_of(model._replace(revision=repository.commit))
    if _missing(repository, snapshot):
        repository.check_servable(backend)
    needed, listing = repository.needed, _listing_file(model, repository.commit)
    # Kept first, so that a model whose download was cut off never passes for whole.
    with suppress(OSError):  # The cache may be read-only.
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(repository.names))
    if missing := _missing(repository, snapshot):
        log.warning("Downloading %s (%.1f GB).", model, sum(map(repository.size_of, missing)) / 1e9)
        repository.fetch(missing, None)
    # Asked for a file by its branch, the library notes which commit the branch is at.
    retried(partial(hf_hub_download, model.repository, needed[0], revision=model.revision))
    snapshot = _snapshot_of(model._replace(revision=repository.commit))
    assert snapshot is not None
    return _model_in(snapshot, needed)


def _missing(repository: Repository, snapshot: Path | None) -> list[str]:
    return [name for name in repository.needed if not (snapshot and (snapshot / name).is_file())]


def _gguf_alone(model: ModelId, snapshot: Path) -> Path | None:
    """A cached GGUF model, which serves text even if its mmproj file or template cannot be had."""
    with suppress(SetupError):
        first = files_to_fetch(model, _listing(model, snapshot), None)[0]
        if first.endswith(".gguf"):
            return _whole_model(model, snapshot, part_names(first))
    return None


def _snapshot_of(model: ModelId) -> Path | None:
    with explaining_failures(model.repository), suppress(errors.LocalEntryNotFoundError):
        find = partial(snapshot_download, allow_patterns=[], local_files_only=True)
        return Path(str(find(model.repository, revision=model.revision)))
    return None


def _listing_file(model: ModelId, commit: str) -> Path:
    folder = repo_folder_name(repo_id=model.repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, folder, "listings", f"{commit}.json")


def _listing(model: ModelId, snapshot: Path) -> list[str]:
    """The repository's files, as kept here or by `snapshot_download`. Empty if unknown."""
    with suppress(OSError, ValueError):
        return list(json.loads(_listing_file(model, snapshot.name).read_bytes()))
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(model.repository, revision=snapshot.name)
        return [file.path for file in tree]
    return files_in(snapshot) if model.tag else []


def _likely_listing(model: ModelId, snapshot: Path) -> list[str]:
    """What is there, and what a model usually has, unless the library saw that this one has not."""
    names = [path.name for path in snapshot.iterdir()]
    if model.tag or files.is_bare_adapter(names):
        return names
    usual = ["generation_config.json", "tokenizer_config.json"]
    if not files.matching(names, [*files.TOKENIZERS, files.TEKKEN]):
        names.append("tokenizer.json")
    if not read_chat_templates(snapshot):
        usual.append("chat_template.jinja")
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    likely = names + [name for name in usual if not (absent / name).exists()]
    # Without a tag, only the hub knows which GGUF file is meant.
    return [name for name in likely if not name.endswith(".gguf")]


def _whole_model(model: ModelId, snapshot: Path, names: list[str]) -> Path | None:
    """Gives the model if its files are all there. The cache names a file only once it is whole."""
    with suppress(SetupError, OSError):
        needed = files_to_fetch(model, names, lambda name: (snapshot / name).read_bytes())
        if all((snapshot / name).is_file() for name in needed):
            return _model_in(snapshot, needed)
    return None


def _model_in(snapshot: Path, needed: list[str]) -> Path:
    return snapshot / needed[0] if needed[0].endswith(".gguf") else snapshot
