"""Downloads a caller's URL. No error or log line quotes any part of it: URLs carry secrets."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from typing import Protocol
from urllib.parse import urljoin, urlsplit

import requests
from urllib3 import exceptions as urllib3_errors
from urllib3.util import parse_url

from tokenmill.errors import Code, RequestError
from tokenmill.media.limits import MediaOptions
from tokenmill.media.shared_work import POLL_SECONDS
from tokenmill.media.transport import Dialer, DialError, DialingAdapter, refuse_private_host

MAX_REDIRECTS = 5

_THREAD_NAME = "tokenmill-fetch"
_READ_BYTES = 2**16
_HEADERS = {
    "User-Agent": "Tokenmill (image fetcher)",
    "Accept": "image/*, */*;q=0.5",
    "Accept-Encoding": "identity",
}

# urllib3 logs whole URLs, and at warning level when a server's headers are malformed.
for _module in ("connection", "connectionpool", "response"):
    logging.getLogger(f"urllib3.{_module}").addFilter(
        lambda record: record.threadName != _THREAD_NAME
    )


class Writer(Protocol):
    """Either method may raise, to refuse a file that is too large."""

    def expect(self, size: int) -> None: ...

    def write(self, piece: bytes, /) -> object: ...


class FetchError(RequestError):
    """The message is about an image. The fields let a caller word it for another kind of file."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(
            Code.IMAGE_FETCH_FAILED,
            f"could not be fetched: {reason}. Check the URL, or send the image as a data: URL.",
        )
        self.reason = reason
        self.status = status


def fetch(
    url: str,
    writer: Writer,
    options: MediaOptions,
    deadline: float,
    cancelled: Callable[[], bool],
    keeps_https: bool = False,
) -> None:
    """Downloads on another thread: socket timeouts bound neither a lookup nor a slow drip."""
    # With a proxy, every socket goes to it, and the operator has chosen its address.
    dialer = (
        Dialer(True, "the proxy's host") if options.proxy else Dialer(options.allow_private_urls)
    )
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            _download(url, writer, dialer, options, keeps_https)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(_explained(error))

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    try:
        while not wait([outcome], POLL_SECONDS).done:
            if cancelled():
                raise CancelledError
            if time.monotonic() > deadline:
                raise FetchError(
                    f"a request's images must all arrive within {options.fetch_seconds:g} seconds"
                )
        outcome.result()
    finally:
        dialer.hang_up()


def _download(
    url: str, writer: Writer, dialer: Dialer, options: MediaOptions, keeps_https: bool
) -> None:
    proxies = {"all": options.proxy} if options.proxy else {}
    trusted = os.environ.get("REQUESTS_CA_BUNDLE") or True
    for _ in range(MAX_REDIRECTS + 1):
        request = requests.Request("GET", url, headers=_HEADERS).prepare()
        if options.proxy and not options.allow_private_urls:
            refuse_private_host(parse_url(request.url or "").host or "")
        with (
            closing(DialingAdapter(dialer)) as adapter,
            adapter.send(request, stream=True, verify=trusted, proxies=proxies) as response,
        ):
            if not response.is_redirect:
                _read_body(response, writer)
                return
            url = _redirect_target(url, response.headers["location"])
            if keeps_https and urlsplit(url).scheme != "https":
                raise FetchError("it redirects from https to http")
    raise FetchError(f"it redirects more than {MAX_REDIRECTS} times")


def _redirect_target(url: str, location: str) -> str:
    # Headers are read as Latin-1, but servers send UTF-8.
    target = urljoin(url, location.encode("latin-1").decode(errors="replace"))
    if urlsplit(target).scheme not in ("http", "https"):
        raise FetchError("it redirects to something other than an http(s) URL")
    return target


def _read_body(response: requests.Response, writer: Writer) -> None:
    if response.status_code != requests.codes.ok:
        status = response.status_code
        raise FetchError(f"its server answered with HTTP status {status}", status)
    writer.expect(response.raw.length_remaining or 0)
    # `read1` gives what has arrived, so the cap acts at once even if the server then stalls.
    while piece := response.raw.read1(_READ_BYTES, decode_content=True):
        writer.write(piece)


def _explained(error: Exception) -> Exception:
    """Our own words for the libraries' errors, whose text holds the URL."""
    match error:
        case DialError():
            return FetchError(str(error))
        case requests.exceptions.ProxyError():
            return FetchError("the proxy refused it, or could not reach its host")
        case requests.exceptions.SSLError() | urllib3_errors.SSLError():
            return FetchError("the TLS connection failed, or its certificate is not trusted")
        case urllib3_errors.DecodeError():
            return FetchError("the response does not match its Content-Encoding")
        case requests.exceptions.InvalidHeader():
            return FetchError("its server sent malformed headers")
        case ValueError():
            return FetchError("its URL, or one that it redirects to, is malformed")
        case requests.RequestException() | urllib3_errors.HTTPError():
            return FetchError("its server broke off, or did not answer in HTTP")
    return error
