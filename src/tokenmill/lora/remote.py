"""Fetches an adapter that a caller names by URL or Hub id, under the guards of image URLs."""

import math
import re
import time
from collections.abc import Callable
from gzip import GzipFile
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from tokenmill.errors import Code, RequestError
from tokenmill.lora.archives import unpack
from tokenmill.lora.config import CONFIG, MAX_CONFIG_BYTES, WEIGHTS, LoraError
from tokenmill.media.fetching import FetchError, fetch
from tokenmill.media.limits import MIB, MediaOptions

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w./-]{0,200}))?", re.ASCII)
_BYTES_PER_SECOND = 10 * MIB
"""A download earns time at this rate, since an adapter may be a hundred times an image's size."""


def is_remote(name: str) -> bool:
    return "://" in name or bool(_HUB_ID.fullmatch(name))


class Download:
    """Fills an empty folder with one adapter's two files.

    Raises `LoraError`, `RequestError`, or what `check_wanted` does.
    """

    def __init__(
        self, folder: Path, options: MediaOptions, max_bytes: int, check_wanted: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._options = options
        self._max_bytes = max_bytes
        self._check_wanted = check_wanted
        self._started = time.monotonic()
        self._num_bytes = 0

    def run(self, name: str) -> None:
        urls = _hub_urls(name) or _file_urls(name)
        if urls is None:
            unpack(self._fetch(name, "archive", is_first=True), self._copy)
        else:
            self._fetch(urls[0], CONFIG, is_first=True)
            self._fetch(urls[1], WEIGHTS, is_first=False)

    def _fetch(self, url: str, name: str, is_first: bool) -> Path:
        # The operator may have chosen a mirror of the Hub that has no TLS.
        keeps_https = url.lower().startswith("https")
        with (self._folder / name).open("wb") as file:
            writer = self._writer(file, name)
            try:
                fetch(url, writer, self._options, math.inf, lambda: self._tick(writer), keeps_https)
            except FetchError as error:
                raise _not_fetched(name, error, is_first) from None
        self._num_bytes += writer.size
        return self._folder / name

    def _copy(self, stream: IO[bytes] | GzipFile, name: str) -> Path:
        with (self._folder / name).open("wb") as file:
            writer = self._writer(file, name)
            while piece := stream.read(MIB):
                self._check_wanted()
                writer.write(piece)
        return self._folder / name

    def _writer(self, file: IO[bytes], name: str) -> "_Writer":
        return _Writer(file, name, MAX_CONFIG_BYTES if name == CONFIG else self._max_bytes)

    def _tick(self, writer: "_Writer") -> bool:
        """Ends a download by raising."""
        self._check_wanted()
        seconds = self._options.fetch_seconds
        earned = (self._num_bytes + writer.size) / _BYTES_PER_SECOND
        if time.monotonic() - self._started > seconds + earned:
            raise FetchError(
                f"it must arrive within {seconds:g} seconds, and one more for each "
                f"{_BYTES_PER_SECOND // MIB} MiB"
            )
        return False


class _Writer:
    def __init__(self, file: IO[bytes], name: str, max_bytes: int) -> None:
        self._file = file
        self._name = name
        self._max_bytes = max_bytes
        self.size = 0

    def expect(self, size: int) -> None:
        if size > self._max_bytes:
            raise LoraError(
                f"is too large: its {self._name} has at least {size} bytes, and the limit is "
                f"{self._max_bytes}. Leave out all but the adapter, or lower its rank."
            )

    def write(self, piece: bytes) -> None:
        self.size += len(piece)
        self.expect(self.size)
        self._file.write(piece)


def _hub_urls(name: str) -> tuple[str, str] | None:
    """No token goes with these: a caller must not reach the operator's private repositories."""
    if not (match := _HUB_ID.fullmatch(name)):
        return None
    from huggingface_hub import hf_hub_url

    try:
        config, weights = (hf_hub_url(match[1], f, revision=match[2]) for f in (CONFIG, WEIGHTS))
    except ValueError:
        raise _not_found("is not a Hugging Face id (owner/name).") from None
    return config, weights


def _file_urls(url: str) -> tuple[str, str] | None:
    """None for an archive."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _not_found("is a malformed URL.") from None
    if parts.scheme != "https":
        raise _not_found("is a URL, but not an https one. Use https.")
    folder, _, name = parts.path.rpartition("/")
    if name and not name.endswith(".safetensors"):
        return None
    config, weights = (parts._replace(path=f"{folder}/{f}") for f in (CONFIG, name or WEIGHTS))
    return config.geturl(), weights.geturl()


def _not_fetched(name: str, error: FetchError, is_first: bool) -> Exception:
    if error.status == 404 and not is_first:
        return LoraError(f"has no {WEIGHTS}, and only safetensors are read.")
    return _not_found(f"could not be fetched ({name}): {error.reason}.")


def _not_found(reason: str) -> RequestError:
    return RequestError(Code.LORA_NOT_FOUND, f"lora {reason}")
