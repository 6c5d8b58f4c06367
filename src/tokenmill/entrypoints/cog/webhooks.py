"""Under `tokenmill serve`, Cog sends every webhook to a relay, which delivers it.

Cog would connect to any address and follow any redirect, and it knows a prediction by another id
than the caller does. Its filters, throttling and retries still apply.
"""

import base64
import json
import logging
import os
import secrets
from collections import defaultdict
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Semaphore, Thread, Timer
from urllib.parse import urljoin, urlsplit

import requests
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from tokenmill.entrypoints.cog.tickets import Ticket
from tokenmill.entrypoints.http.sockets import BACKLOG, WEBHOOK_HEADER
from tokenmill.errors import Code, RequestError
from tokenmill.media.transport import Dialer, DialError, DialingAdapter, refuse_private_host
from tokenmill.runtime.settings import Settings

_SECONDS = 25.0  # Cog waits for 30.
_REDIRECTS = 10  # As many as Cog would follow.
_AT_ONCE_FOR_A_CALLER = 256
_HEADERS = ("Content-Type", "User-Agent", "Authorization", "traceparent", "tracestate")

log = logging.getLogger(__name__)


def check(url: str, settings: Settings) -> None:
    """Raises `RequestError`."""
    try:
        _prepare(url, {}, b"", checks_host=not settings.allow_private_urls)
    except DialError as error:
        raise RequestError(Code.INVALID_ARGUMENT, f"webhook cannot be used: {error}.") from None


def by_relay(relay: str, url: str, ticket: Ticket) -> str:
    """The URL for Cog. It holds all that the relay needs, since retries outlast a prediction."""
    order = json.dumps([url, ticket.caller, ticket.id, ticket.cog_id])
    return f"{relay}/{base64.urlsafe_b64encode(order.encode()).decode()}"


class Relay(ThreadingHTTPServer):
    """Runs in the command's process, which outlives a worker and shares no GIL with the engine."""

    request_queue_size = BACKLOG

    def __init__(self, host: str, settings: Settings) -> None:
        super().__init__((host, 0), _Handler)
        self.settings, self.secret = settings, secrets.token_hex(16)
        self.url = f"http://{host}:{self.server_address[1]}/{self.secret}"
        self.turns: dict[str | None, Semaphore] = defaultdict(
            lambda: Semaphore(_AT_ONCE_FOR_A_CALLER)
        )
        # urllib3's warnings quote whole URLs.
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        Thread(target=self.serve_forever, args=[60], daemon=True).start()

    def server_bind(self) -> None:
        """`HTTPServer` would ask DNS for the address's name."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    server: Relay
    timeout = _SECONDS

    def do_POST(self) -> None:
        secret, _, order = self.path[1:].partition("/")
        status: int = HTTPStatus.NOT_FOUND
        if secrets.compare_digest(secret.encode(), self.server.secret.encode()):
            status = self._relay(*json.loads(base64.urlsafe_b64decode(order)))
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()

    def _relay(self, url: str, caller: str | None, prediction_id: str, cog_id: str) -> int:
        payload = self.rfile.read(int(self.headers["Content-Length"]))
        payload = payload.replace(f'"{cog_id}"'.encode(), json.dumps(prediction_id).encode())
        headers = {name: self.headers[name] for name in _HEADERS if name in self.headers}
        turn = self.server.turns[caller]
        if not turn.acquire(blocking=False):
            return HTTPStatus.TOO_MANY_REQUESTS
        try:
            return _deliver(url, headers | {WEBHOOK_HEADER: "1"}, payload, self.server.settings)
        except (DialError, OSError, HTTPError, ValueError) as error:
            # The libraries' messages quote the URL.
            reason = error if isinstance(error, DialError) else type(error).__name__
            log.warning("A webhook was not delivered: %s.", reason)
            return HTTPStatus.BAD_GATEWAY
        finally:
            turn.release()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _deliver(url: str, headers: dict[str, str], payload: bytes, settings: Settings) -> int:
    """Gives the receiver's status. Each connection passes the guard that an image's does."""
    proxies = {"all": str(settings.image_proxy)} if settings.image_proxy else {}
    dialer = Dialer(bool(proxies) or settings.allow_private_urls)
    trusted = os.environ.get("REQUESTS_CA_BUNDLE") or True
    deadline = Timer(_SECONDS, dialer.hang_up)
    deadline.daemon = True
    deadline.start()
    try:
        for _ in range(_REDIRECTS + 1):
            checks_host = bool(proxies) and not settings.allow_private_urls
            request = _prepare(url, headers, payload, checks_host)
            with (
                closing(DialingAdapter(dialer)) as adapter,
                adapter.send(request, stream=True, verify=trusted, proxies=proxies) as reply,
            ):
                # The other redirects ask for a GET, which would deliver nothing.
                if not (reply.is_redirect and reply.status_code in (307, 308)):
                    return HTTPStatus.OK if reply.is_redirect else reply.status_code
                target = urljoin(url, reply.headers["location"])
            if urlsplit(target)[:2] != urlsplit(url)[:2]:
                headers.pop("Authorization", None)
            url = target
        raise DialError(f"it redirects more than {_REDIRECTS} times")
    finally:
        deadline.cancel()
        dialer.hang_up()


def _prepare(
    url: str, headers: dict[str, str], payload: bytes, checks_host: bool
) -> requests.PreparedRequest:
    try:
        request = requests.Request("POST", url, headers, data=payload).prepare()
        parts = parse_url(request.url or "")
    except ValueError:
        parts = None
    if not parts or parts.scheme not in ("http", "https"):
        raise DialError("it is not an http(s) URL")
    if checks_host:
        refuse_private_host(parts.host or "")
    return request
