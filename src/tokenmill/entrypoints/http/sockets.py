"""Listening sockets, and the rule that an open address needs a key."""

import ipaddress
import socket

from tokenmill.errors import SetupError
from tokenmill.runtime.settings import Settings

BACKLOG = 4096
WEBHOOK_HEADER = "tokenmill-webhook"
"""Marks our own webhooks, so that a caller cannot have the server call itself."""


def listen(host: str, port: int, options: str) -> socket.socket:
    """`options` names what the operator can change. Raises `SetupError`."""
    try:
        family, address = _resolve(host, port)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change {options}."
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def require_key_beyond_loopback(host: str, settings: Settings) -> None:
    """Raises `SetupError`."""
    if not settings.api_key and not is_loopback(host):
        raise SetupError(
            f"{host} is not a loopback address, so whoever can reach it could use the server. "
            "Set TOKENMILL_API_KEY to a key, or to none if something else guards the address."
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(_resolve(host, 0)[1][0]).is_loopback
    except OSError:
        return False


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, (str(address[0]), port)
