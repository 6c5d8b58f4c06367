"""The OpenAI API on a port, served from a thread of the engine's process."""

import ipaddress
import logging
import resource
import socket
from contextlib import suppress
from threading import Thread

import uvicorn

from tokenmill.entrypoints.openai.app import create_app
from tokenmill.errors import SetupError
from tokenmill.runtime.service import MAX_QUEUE, Service
from tokenmill.runtime.settings import Settings

_BACKLOG = 4096
_OPEN_FILES = 65536
# Longer than clients and load balancers keep an idle connection, so that none is closed just as
# it is used again.
_KEEP_ALIVE_SECONDS = 75

log = logging.getLogger(__name__)


class OpenAIServer:
    """Listens on `settings.openai_port` once it is made. Raises `SetupError`."""

    def __init__(self, service: Service, settings: Settings, max_queue: int = MAX_QUEUE) -> None:
        config = uvicorn.Config(
            create_app(service, settings, max_queue),
            loop="asyncio",
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        listener = _listen(settings.openai_host, settings.openai_port or 0)
        host, self.port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"
        warn_if_open(host, settings)
        _forward_uvicorn_log()
        _allow_many_connections()
        self._server = uvicorn.Server(config)
        self._thread = Thread(
            target=self._server.run, args=[[listener]], name="tokenmill-openai", daemon=True
        )
        self._thread.start()
        log.info("The OpenAI API is at %s", self.url)

    def stop_listening(self) -> None:
        """Returns at once. Open responses go on."""
        self._server.should_exit = True

    def close(self, grace_seconds: float = 2.0) -> None:
        """Lets open responses end within the grace period, and cuts off those that are left."""
        self.stop_listening()
        self._thread.join(grace_seconds)
        # Which ends their tasks as a client's leaving does.
        for connection in list(self._server.server_state.connections):
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                connection.loop.call_soon_threadsafe(connection.transport.abort)
        self._thread.join(1.0)


def warn_if_open(address: str, settings: Settings) -> None:
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning(
            "The OpenAI API listens on %s with no key, so whoever can reach it can use it. "
            "Set TOKENMILL_API_KEY, or set TOKENMILL_OPENAI_HOST to 127.0.0.1.",
            address,
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(
            f"TOKENMILL_OPENAI_PORT: cannot listen on {host} port {port}: {error.strerror}."
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """The usual soft limit of 1024 open files is less than a full queue takes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.handle(record)


def _forward_uvicorn_log() -> None:
    logger = logging.getLogger("uvicorn.error")
    logger.handlers = [_Forwarder()]
    logger.propagate = False
    logger.setLevel(logging.WARNING)
