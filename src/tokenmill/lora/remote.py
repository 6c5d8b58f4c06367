"""Fetches an adapter that a caller names by URL or Hub id, under the guards of image URLs."""

import io
import math
import re
import time
from collections.abc import Callable
from gzip import GzipFile
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from tokenmill.errors import Code, RequestError
from tokenmill.lora.archives import unpack
from tokenmill.lora.config import CONFIG, MAX_CONFIG_BYTES, WEIGHTS, LoraError
from tokenmill.media.fetching import FetchError, fetch
from tokenmill.media.limits import MIB, MediaOptions

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w./-]{0,200}))?", re.ASCII)
_ARCHIVE = "archive"
_BYTES_PER_SECOND = 10 * MIB
"""A download earns time at this rate, since an adapter may be a hundred times an image's size."""


def is_remote(name: str) -> bool:
    return "://" in name or bool(_HUB_ID.fullmatch(name))


def download(
    name: str, folder: Path, options: MediaOptions, max_bytes: int, check_wanted: Callable[[], None]
) -> None:
    """Fills an empty folder with an adapter's two files. Raises `LoraError` or `RequestError`."""
    deadline = time.monotonic() + options.fetch_seconds

    def tick() -> bool:
        check_wanted()
        earned = sum(path.stat().st_size for path in folder.iterdir()) / _BYTES_PER_SECOND
        if time.monotonic() > deadline + earned:
            raise FetchError(
                f"it must arrive within {options.fetch_seconds:g} seconds, and one more for each "
                f"{_BYTES_PER_SECOND // MIB} MiB"
            )
        return False

    def copy(stream: IO[bytes] | GzipFile, file_name: str) -> Path:
        with _CappedFile(folder / file_name, max_bytes) as file:
            while piece := stream.read(MIB):
                check_wanted()
                file.write(piece)
        return folder / file_name

    urls = _hub_urls(name) or _file_urls(name)
    for file_name, url in urls.items():
        # The operator may have chosen a mirror of the Hub that has no TLS.
        keeps_https = url.lower().startswith("https")
        try:
            with _CappedFile(folder / file_name, max_bytes) as file:
                fetch(url, file, options, math.inf, tick, keeps_https)
        except FetchError as error:
            if error.status == 404 and file_name == WEIGHTS:
                raise LoraError(f"has no {WEIGHTS}, and only safetensors are read.") from None
            raise _not_found(f"could not be fetched ({file_name}): {error.reason}.") from None
    if _ARCHIVE in urls:
        unpack(folder / _ARCHIVE, copy)


class _CappedFile(io.BufferedWriter):
    def __init__(self, path: Path, max_bytes: int) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._path, self._max_bytes = path, MAX_CONFIG_BYTES if path.name == CONFIG else max_bytes

    def expect(self, size: int) -> None:
        if size > self._max_bytes:
            raise LoraError(
                f"is too large: its {self._path.name} has at least {size} bytes, and the limit is "
                f"{self._max_bytes}. Leave out all but the adapter, or lower its rank."
            )

    def write(self, piece: Any) -> int:
        self.expect(self.tell() + len(piece))
        return super().write(piece)


def _hub_urls(name: str) -> dict[str, str] | None:
    """No token goes with these: a caller must not reach the operator's private repositories."""
    if not (match := _HUB_ID.fullmatch(name)):
        return None
    from huggingface_hub import hf_hub_url

    try:
        return {file: hf_hub_url(match[1], file, revision=match[2]) for file in (CONFIG, WEIGHTS)}
    except ValueError:
        raise _not_found("is not a Hugging Face id (owner/name).") from None


def _file_urls(url: str) -> dict[str, str]:
    """Gives the URL of each file to fetch: the adapter's two, or an archive."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _not_found("is a malformed URL.") from None
    if parts.scheme != "https":
        raise _not_found("is a URL, but not an https one. Use https.")
    folder, _, name = parts.path.rpartition("/")
    if name and not name.endswith(".safetensors"):
        return {_ARCHIVE: url}
    config, weights = (parts._replace(path=f"{folder}/{f}") for f in (CONFIG, name or WEIGHTS))
    return {CONFIG: config.geturl(), WEIGHTS: weights.geturl()}


def _not_found(reason: str) -> RequestError:
    return RequestError(Code.LORA_NOT_FOUND, f"lora {reason}")
