"""Fills a folder with a model, in Hugging Face's plain layout.

Files grow in a staging folder, where a later run resumes them from their last byte; the hub's own
client starts each file again. They move into place when all have passed their checksums, and
`config.json` moves last, so a folder that has one holds a whole model.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import requests
from huggingface_hub import RepoFile, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from tokenmill.errors import SetupError
from tokenmill.hub.files import CONFIG
from tokenmill.hub.locate import STAGING
from tokenmill.hub.repository import explaining_failures, list_model, needed_files

RECEIPT = ".download.json"
"""Names the model, its commit and its files: only these may be replaced by a later download."""

_PARALLEL_FILES = 8
_CHUNK_BYTES = 2**16
_TIMEOUT_SECONDS = 60
_FRUITLESS_ATTEMPTS = 3


def download(model: str, revision: str | None, folder: Path) -> None:
    with explaining_failures(model):
        listing = list_model(model, revision)
        urls = [hf_hub_url(model, file.path, revision=listing.commit) for file in listing.files]
        # A gated model lists its files to anyone; this is the call that it refuses.
        get_hf_file_metadata(urls[-1])

        wanted = [
            (file, url)
            for file, url in zip(listing.files, urls, strict=True)
            if not _is_intact(folder / file.path, file)
        ]
        names = [file.path for file in listing.files]
        kept = set(names) - {file.path for file, _ in wanted}
        outdated = _outdated_files(folder, kept, names)

        staging = folder / STAGING
        staging.mkdir(parents=True, exist_ok=True)
        if wanted:
            _fetch_all(model, wanted, staging)

        if CONFIG in kept:
            (folder / CONFIG).replace(staging / CONFIG)
        for name in sorted(outdated, key=lambda name: name != CONFIG):
            (folder / name).unlink()
        receipt = {"model": model, "commit": listing.commit, "files": names}
        (folder / RECEIPT).write_text(json.dumps(receipt, indent=2))
        for name in [*(set(names) - kept - {CONFIG}), CONFIG]:
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
        shutil.rmtree(staging)


def _outdated_files(folder: Path, kept: set[str], names: list[str]) -> set[str]:
    """Files of an earlier download. Refuses to touch a model that came another way."""
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    receipt = folder / RECEIPT
    downloaded = set(json.loads(receipt.read_bytes())["files"]) if receipt.exists() else set()
    in_the_way = present & {*names, *needed_files(sorted(present))}
    if foreign := in_the_way - kept - downloaded:
        raise SetupError(
            f"{folder} holds model files that `tokenmill download` did not put there "
            f"({', '.join(sorted(foreign))}). Move them away first."
        )
    return (present & downloaded) - kept


def _fetch_all(model: str, wanted: list[tuple[RepoFile, str]], staging: Path) -> None:
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    stopped = Event()
    with (
        Progress(*columns, console=Console(stderr=True)) as progress,
        ThreadPoolExecutor(_PARALLEL_FILES) as pool,
    ):
        task = progress.add_task(model, total=sum(file.size for file, _ in wanted))

        def advance(num_bytes: int) -> None:
            if stopped.is_set():
                raise InterruptedError
            progress.advance(task, num_bytes)

        try:
            fetches = [
                pool.submit(_fetch, file, url, staging / file.path, advance) for file, url in wanted
            ]
            for fetch in fetches:
                fetch.result()
        finally:
            stopped.set()


def _fetch(file: RepoFile, url: str, path: Path, advance: Callable[[int], None]) -> None:
    if _is_intact(path, file):
        advance(file.size)
        return
    # Named by content, so that bytes of another model or revision are never continued.
    partial = path.with_name(f"{file.blob_id}.{path.name}")
    partial.parent.mkdir(exist_ok=True)
    # A second try, from the first byte, because the damage may be an earlier run's.
    for _ in range(2):
        partial.touch()
        advance(partial.stat().st_size)
        _complete(file, url, partial, advance)
        if _is_intact(partial, file):
            partial.replace(path)
            return
        advance(-partial.stat().st_size)
        partial.unlink()
    raise SetupError(f"{file.path} arrived damaged, twice. Run the command again.")


def _complete(file: RepoFile, url: str, partial: Path, advance: Callable[[int], None]) -> None:
    failures = 0
    while (size := partial.stat().st_size) < file.size:
        try:
            _append(url, partial, advance)
        except requests.RequestException as error:
            answer = error.response
            cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
        else:
            cause = "the server sent too little"
        failures = 0 if partial.stat().st_size > size else failures + 1
        if failures == _FRUITLESS_ATTEMPTS:
            raise SetupError(
                f"The download of {file.path} stopped at {size} of {file.size} bytes ({cause}). "
                "Run the command again, and it resumes."
            )


def _append(url: str, partial: Path, advance: Callable[[int], None]) -> None:
    start = partial.stat().st_size
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    # requests drops the token when the hub redirects to another host.
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        is_resumed = response.status_code == requests.codes.partial_content
        if not is_resumed:
            advance(-start)
        with partial.open("ab" if is_resumed else "wb") as output:
            for chunk in response.iter_content(_CHUNK_BYTES):
                output.write(chunk)
                advance(len(chunk))


def _is_intact(path: Path, file: RepoFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    if file.lfs:
        digest, expected = hashlib.sha256(), file.lfs.sha256
    else:
        digest, expected = hashlib.sha1(b"blob %d\0" % file.size), file.blob_id
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() == expected
