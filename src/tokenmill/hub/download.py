"""Fills a folder with a model, in Hugging Face's plain layout.

Files grow in a staging folder, where a later run resumes them from their last byte.
`snapshot_download` cannot keep that promise: it deletes an unfinished file, and checks no sums.
Files move into place when all have passed their checksums, and `config.json`, or the first GGUF
file, moves last, so a folder that has one holds a whole model.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import RepoFile, constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import explaining_base, named_base
from tokenmill.hub.failures import REFUSALS, explaining_failures
from tokenmill.hub.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE,
    CONFIG,
    DRAFT,
    RECEIPT,
    matching,
    needed_files,
)
from tokenmill.hub.gguf_files import files_in, gguf_models, split_tag
from tokenmill.hub.locate import STAGING
from tokenmill.hub.repository import ProgressBar, list_model

_PARALLEL_FILES = 8

# What has not filled a chunk is lost with the connection, and the library's chunk is 10 MiB.
constants.DOWNLOAD_CHUNK_SIZE = 2**16


def download(
    model: str,
    revision: str | None,
    folder: Path,
    base_model: str | None = None,
    draft_model: str | None = None,
    check_adapter: Callable[[Path, str], None] = lambda config, name: None,
) -> None:
    """An adapter's base and a draft model go into subfolders.

    `base_model` replaces the one that an adapter names. `check_adapter` may refuse its config.
    """
    staging = folder / STAGING
    repository = split_tag(model)[0]
    with explaining_failures(repository), TemporaryDirectory() as scratch:

        def fetch_aside(file: RepoFile, commit: str) -> Path:
            """A model that is refused must leave nothing in `folder`."""
            for path in (folder / file.path, staging / file.path):
                if _is_intact(path, file):
                    return path
            _fetch(
                file, hf_hub_url(repository, file.path, revision=commit), Path(scratch, file.path)
            )
            return Path(scratch, file.path)

        commit, files = list_model(model, revision, fetch_aside)
        base: tuple[str, str | None] | None = None
        if files[0].path == ADAPTER_CONFIG:
            config = fetch_aside(files[0], commit)
            check_adapter(config, model)
            base = (base_model, None) if base_model else named_base(config.read_bytes(), model)
            with explaining_base(model, "Give --base-model"):
                _check_servable(*base, "is an adapter too.")
        elif base_model:
            raise SetupError(f"{model} is a whole model, so it takes no --base-model.")
        if draft_model:
            _check_servable(draft_model, None, "is a LoRA adapter, so it cannot be a draft model.")
        urls = [hf_hub_url(repository, file.path, revision=commit) for file in files]
        # A mirror may serve a model's small files, and refuse its weights.
        get_hf_file_metadata(urls[-1])

        wanted = [
            (file, url)
            for file, url in zip(files, urls, strict=True)
            if not _is_intact(folder / file.path, file)
        ]
        names = [file.path for file in files]
        kept = set(names) - {file.path for file, _ in wanted}
        outdated = _outdated_files(folder, kept, names)

        staging.mkdir(parents=True, exist_ok=True)
        for path in Path(scratch).iterdir():
            shutil.copyfile(path, staging / path.name)
        # Unlike an executor's, these threads do not hold up Ctrl-C.
        with ThreadPool(_PARALLEL_FILES) as pool:
            pool.starmap(_fetch, [(file, url, staging / file.path) for file, url in wanted], 1)

        for name, other in ((BASE, base), (DRAFT, (draft_model, None) if draft_model else None)):
            if other:
                download(*other, folder / name)
            else:
                _remove_download(folder / name)

        last = CONFIG if CONFIG in names else names[0]
        if last in kept:
            (staging / last).parent.mkdir(parents=True, exist_ok=True)
            (folder / last).replace(staging / last)
        for name in sorted(outdated, key=lambda name: (name not in (CONFIG, ADAPTER_CONFIG), name)):
            (folder / name).unlink()
            if "/" in name:
                with suppress(OSError):  # It holds more.
                    (folder / name).parent.rmdir()
        receipt = {"model": model, "commit": commit, "files": names}
        (folder / RECEIPT).write_text(json.dumps(receipt, indent=2))
        for name in [*(set(names) - kept - {last}), last]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        shutil.rmtree(staging)


def _check_servable(model: str, revision: str | None, if_adapter: str) -> None:
    repository = split_tag(model)[0]
    with explaining_failures(repository), TemporaryDirectory() as scratch:

        def fetch(file: RepoFile, commit: str) -> Path:
            _fetch(
                file, hf_hub_url(repository, file.path, revision=commit), Path(scratch, file.path)
            )
            return Path(scratch, file.path)

        if list_model(model, revision, fetch)[1][0].path == ADAPTER_CONFIG:
            raise SetupError(f"{model} {if_adapter}")


def _remove_download(folder: Path) -> None:
    """Leaves whatever came another way."""
    if not (receipt := folder / RECEIPT).exists():
        return
    for name in json.loads(receipt.read_bytes())["files"]:
        (folder / name).unlink(missing_ok=True)
    receipt.unlink()
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):  # It is a file, or holds one.
            path.rmdir()


def _outdated_files(folder: Path, kept: set[str], names: list[str]) -> set[str]:
    """Files of an earlier download. Refuses to touch a model that came another way."""
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    receipt = folder / RECEIPT
    downloaded = set(json.loads(receipt.read_bytes())["files"]) if receipt.exists() else set()
    shards = matching([name for name in present if "/" not in name], ["model*-of-*.safetensors"])
    in_the_way = present & {*names, *needed_files(sorted(present)), *shards}
    if CONFIG not in names:
        ggufs = {name for name in gguf_models(files_in(folder)) if not name.startswith(f"{BASE}/")}
        in_the_way |= present & {*ggufs, ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    if foreign := in_the_way - kept - downloaded:
        raise SetupError(
            f"{folder} holds model files that `tokenmill download` did not put there "
            f"({', '.join(sorted(foreign))}). Move them away first."
        )
    return (present & downloaded) - kept


def _fetch(file: RepoFile, url: str, path: Path) -> None:
    if _is_intact(path, file):
        return
    # Named by content, so that bytes of another model or revision are never continued.
    partial = path.with_name(f"{file.blob_id}.{path.name}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    # A second try, from the first byte, because the damage may be an earlier run's.
    for _ in range(2):
        with partial.open("ab") as output:
            try:
                http_get(
                    url,
                    output,
                    resume_size=min(output.tell(), file.size),
                    headers=build_hf_headers() | {"Accept-Encoding": "identity"},
                    expected_size=file.size,
                    displayed_filename=file.path,
                    tqdm_class=ProgressBar,
                )
            except httpx2.HTTPError as error:
                status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
                if status in REFUSALS:
                    raise
                cause = f"HTTP {status}" if status else type(error).__name__
                raise SetupError(
                    f"The download of {file.path} stopped at {output.tell()} of {file.size} bytes "
                    f"({cause}). Run the command again, and it resumes."
                ) from None
        if _is_intact(partial, file):
            partial.replace(path)
            return
        partial.unlink()
    raise SetupError(f"{file.path} arrived damaged, twice. Run the command again.")


def _is_intact(path: Path, file: RepoFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    if file.lfs:
        digest, expected = hashlib.sha256(), file.lfs.sha256
    else:
        digest, expected = hashlib.sha1(b"blob %d\0" % file.size), file.blob_id
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() == expected
