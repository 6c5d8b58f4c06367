"""Retries, and why a model cannot be had. The hub's messages stay out: they hold signed URLs."""

import errno
import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies

import httpx2
from huggingface_hub import constants, errors

from tokenmill.errors import SetupError

CONNECT_SECONDS = 6
"""A resolver asks again after five, so one lost packet does no harm."""

REFUSALS = (401, 403, 404)
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4, 8, 16)
_MAX_RETRY_SECONDS = 300
_LOG_IN = "set HF_TOKEN or run `hf auth login`"

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """Raises if `work` takes longer, and leaves it to end on its own thread."""
    with ThreadPool(1) as pool:
        return pool.apply_async(work).get(seconds)


def require_network() -> None:
    """Where packets vanish, as in a container with no way out, a look-up takes 20 s to fail."""
    if not constants.is_offline_mode() and not getproxies().keys() & {"http", "https", "all"}:
        host = urlsplit(constants.ENDPOINT).hostname
        within(CONNECT_SECONDS, lambda: socket.getaddrinfo(host, None))


def retried(request: Callable[[], Result]) -> Result:
    """Asks again while the hub is busy. The library does so for only some of its requests."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if (status := error.response.status_code) not in _PASSING_FAULTS:
                raise
            asked = error.response.headers.get("Retry-After", "")
            wait = min(int(asked), _MAX_RETRY_SECONDS) if asked.isdecimal() else seconds
        log.warning("Hugging Face answered HTTP %d. Trying again in %d s.", status, wait)
        time.sleep(wait)
    return request()


@contextmanager
def explaining_failures(model: str) -> Iterator[None]:
    """Turns the hub's errors into `SetupError`."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        # The library wraps most answers in an error that tells of the network.
        cause: BaseException | None = error
        while cause is not None:
            if explanation := _explain(cause, model):
                raise SetupError(explanation) from None
            cause = cause.__cause__
        raise SetupError(
            f"Cannot get {model} from Hugging Face ({type(error).__name__}). Check the network and "
            "HF_HUB_OFFLINE, and try again. A server with no network needs its model in weights/."
        ) from None


def _explain(error: BaseException, model: str) -> str | None:
    match error:
        case errors.GatedRepoError():
            return (
                f"{model} is gated. Accept its terms on its Hugging Face page, then {_LOG_IN}. "
                "For an image, run `tokenmill download` first, so that it needs no token."
            )
        case errors.RevisionNotFoundError():
            return f"{model} has no such revision. Give a branch, a tag or a commit of it."
        case errors.HFValidationError():
            return f"{model!r} is neither a folder nor a Hugging Face model id (owner/name)."
        case errors.HfHubHTTPError() if error.response.status_code in REFUSALS:
            return (
                f"{model} is not a folder here, and Hugging Face, or a mirror of it, has no such "
                f"model or keeps it private (HTTP {error.response.status_code}). Check the name; "
                f"if it needs a valid token, {_LOG_IN}."
            )
        case errors.HfHubHTTPError():
            return (
                f"Hugging Face answered HTTP {error.response.status_code} for {model}. "
                "Try again later."
            )
        case httpx2.ProxyError():
            return f"The proxy refused the connection to Hugging Face, which {model} needs."
        case OSError(filename=str(filename)):
            return f"Cannot store {model} at {filename}: {error.strerror}."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG | errno.EIO):
            return f"Cannot store {model}: {error.strerror}."
    return None
