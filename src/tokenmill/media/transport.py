"""A `requests` adapter whose sockets are checked before they connect and can be cut at any time."""

import socket
import threading
from contextlib import suppress
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, ProxyManager
from urllib3.connection import HTTPConnection, HTTPSConnection

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ALSO_INTERNAL = (
    ip_network("192.0.0.0/24"),  # Protocol assignments; older Pythons call most of it global.
    ip_network("168.63.129.16/32"),  # Azure's link from a machine to its host.
)
_CONNECT_SECONDS = 5.0
"""The wait for each of a host's addresses, so that a dead one leaves time for the next."""
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")
_PRIVATE = (
    "it leads to a loopback, private or link-local address, which this server "
    "refuses unless TOKENMILL_ALLOW_PRIVATE_URLS is on"
)


class DialError(Exception):
    """Says why there is no connection. No OSError, so that urllib3 lets it through unwrapped."""


def is_public(address: str) -> bool:
    """False for loopback, private, link-local, shared, reserved and multicast addresses."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        # Packets to some IPv6 addresses end up at an IPv4 host, which then decides.
        carried = parsed.ipv4_mapped or parsed.sixtofour
        if parsed in _NAT64:
            parsed = ip_address(parsed.packed[-4:])
        elif carried:
            parsed = carried
        elif parsed not in _GLOBAL_UNICAST:
            return False
    is_internal = any(parsed in network for network in _ALSO_INTERNAL)
    return parsed.is_global and not parsed.is_multicast and not is_internal


def refuse_private_host(host: str) -> None:
    """Checks a host that a proxy will connect to. Many names resolve only at the proxy."""
    name = host.strip("[]").rstrip(".").lower()
    try:
        routes = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        is_private = not all(is_public(str(route[4][0])) for route in routes)
    except (socket.gaierror, UnicodeError):
        is_private = "." not in name or ":" in name or name.endswith(_LOCAL_DOMAINS)
    if is_private:
        raise DialError(_PRIVATE)


class Dialer:
    """Opens the sockets of one download."""

    def __init__(self, allow_private: bool, peer: str = "its host") -> None:
        self._allow_private = allow_private
        self._peer = peer
        self._lock = threading.Lock()
        self._handle: socket.socket | None = None
        self._is_hung_up = False

    def dial(self, host: str, port: int) -> socket.socket:
        """Resolves once and connects to a checked address, so a second answer cannot matter."""
        try:
            routes = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            raise DialError(f"{self._peer} name does not resolve") from None
        if not self._allow_private:
            routes = [route for route in routes if is_public(str(route[4][0]))]
        if not routes:
            raise DialError(_PRIVATE)
        reason = None
        for family, kind, protocol, _, address in routes:
            try:
                return self._connect(socket.socket(family, kind, protocol), address)
            except OSError as error:
                reason = error.strerror or "timed out"
        raise DialError(f"{self._peer} cannot be reached ({reason})")

    def hang_up(self) -> None:
        """Ends the download's blocked reads, from any thread, and allows no new connection."""
        with self._lock:
            self._is_hung_up = True
            self._cut()

    def _connect(self, connection: socket.socket, address: tuple[Any, ...]) -> socket.socket:
        try:
            with self._lock:
                if self._is_hung_up:
                    raise DialError("the download was stopped")
                self._cut()
                # TLS takes the descriptor away from `connection`; a duplicate stays ours.
                self._handle = connection.dup()
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect(address)
            connection.settimeout(None)
        except BaseException:
            connection.close()
            raise
        return connection

    def _cut(self) -> None:
        if self._handle is not None:
            with self._handle, suppress(OSError):
                self._handle.shutdown(socket.SHUT_RDWR)
            self._handle = None


class _Connection(HTTPConnection):
    def __init__(self, *args: Any, dialer: Dialer, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dialer = dialer

    def _new_conn(self) -> socket.socket:
        return self._dialer.dial(self.host, self.port)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


class DialingAdapter(HTTPAdapter):
    """Used without a session, so that no proxy variable, netrc or cookie jar takes part."""

    def __init__(self, dialer: Dialer) -> None:
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {
            "http": lambda *args, **kwargs: _Pool(*args, dialer=dialer, **kwargs),
            "https": lambda *args, **kwargs: _TlsPool(*args, dialer=dialer, **kwargs),
        }

    def proxy_manager_for(self, proxy: str, **options: Any) -> ProxyManager:
        manager: ProxyManager = super().proxy_manager_for(proxy, **options)
        manager.pool_classes_by_scheme = self.poolmanager.pool_classes_by_scheme
        return manager
