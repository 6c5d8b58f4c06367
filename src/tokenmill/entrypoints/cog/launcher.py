"""`tokenmill serve`: runs Cog's own server behind the one port, and sees that it ends cleanly."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from tokenmill.entrypoints.cog import lifeline
from tokenmill.entrypoints.cog.schema import (
    CLASS_NAME,
    openapi_schema,
    predictor_file,
    read_signature,
)
from tokenmill.entrypoints.cog.server_log import Event, ServerLog
from tokenmill.entrypoints.cog.webhooks import Relay
from tokenmill.entrypoints.http.sockets import listen, require_key_beyond_loopback, url_of
from tokenmill.errors import SetupError
from tokenmill.hub.locate import choose_model, find_model
from tokenmill.runtime.logs import loading
from tokenmill.runtime.paths import absolute_paths
from tokenmill.runtime.settings import PREFIX, Settings

# The server runs in another folder, where these would mean something else if they are relative.
_PATH_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def serve(settings: Settings, host: str, port: int) -> None:
    """Returns after a signal or Cog's /shutdown. Raises `SetupError` if the server fails."""
    require_key_beyond_loopback(host, settings)
    listener = listen(host, port, "--host or --port")
    url, address = url_of(listener), listener.getsockname()[0]
    if settings.openai_port:
        if settings.openai_port == port:
            raise SetupError("--port and --openai-port must differ.")
        openai_host = os.environ.get("TOKENMILL_OPENAI_HOST") or address
        require_key_beyond_loopback(openai_host, settings)
        # A busy port should not wait for the model to load.
        listen(openai_host, settings.openai_port, "--host or --openai-port").close()
    choice = (settings.model, os.environ.get("COG_WEIGHTS"))
    model = choose_model(*choice)
    # The worker has no terminal on which to show a download.
    if sys.stderr.isatty():
        from tokenmill.runtime.model_files import ModelFiles  # slow to import

        ModelFiles.find(find_model(*choice), settings)

    with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
        environment = _prepare(Path(scratch), settings, model, address)
        with listener:
            server = _Server(listener, settings, scratch, environment)
        try:
            with loading(model):
                event = server.next_event()
            if event is Event.READY:
                print(f"Tokenmill is ready at {url}", file=sys.stderr)
                event = server.next_event()
            server.stop(event, settings.shutdown_seconds)
        finally:
            server.kill()


class _Server:
    """Cog's server and all that it starts, in a process group of their own."""

    def __init__(
        self, listener: socket.socket, settings: Settings, folder: str, environment: dict[str, str]
    ) -> None:
        # Unlike an `Event` or a `Queue`, this is safe in a signal handler.
        self._events: SimpleQueue[Event | SetupError] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: self._events.put(Event.SIGNAL))
        host, port = _private_address()
        log = ServerLog(f"{host}:{port}", self._events.put)
        worker_end, self._lifeline = socket.socketpair()
        relay = Relay(host, settings)
        links = lifeline.Links(worker_end.fileno(), listener.fileno(), f"{host}:{port}", relay.url)
        no_proxy = environment.get("NO_PROXY") or environment.get("no_proxy")
        environment |= log.environment | {lifeline.VARIABLE: json.dumps(links), "PORT": str(port)}
        environment["NO_PROXY"] = ",".join(filter(None, [no_proxy, host]))  # for the relay
        log_reader, log_writer = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "cog.server.http", "--host", host],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=log_writer,
            pass_fds=[links.lifeline, links.listener],
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )
        worker_end.close()
        os.close(log_writer)
        Thread(target=self._hear_worker, daemon=True).start()
        self._log_thread = Thread(target=log.follow, args=[log_reader], daemon=True)
        self._log_thread.start()
        Thread(target=self._report_end, daemon=True).start()

    def next_event(self, seconds: float | None = None) -> Event | SetupError | None:
        with suppress(Empty):
            return self._events.get(timeout=seconds)
        return None

    def stop(self, event: Event | SetupError | None, grace_seconds: float) -> None:
        """After a signal, running predictions may end. A second signal cuts the wait short."""
        is_asked = event in (Event.SIGNAL, Event.STOP_REQUEST)
        seconds = grace_seconds + lifeline.EXIT_SECONDS
        if is_asked:
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            # The server may have become ready just before the signal.
            while (event := self.next_event(seconds)) in (Event.READY, Event.STOP_REQUEST):
                pass
        elif isinstance(event, SetupError):
            time.sleep(lifeline.WEBHOOK_SECONDS)  # Told to stop, Cog drops its unsent webhooks.
            self._process.terminate()
            self.next_event(lifeline.EXIT_SECONDS)  # for the callers to get their errors
            raise event
        if event is Event.SERVER_ENDED:
            status = self._process.returncode
            # The worker kills the group if it is asked to stop during set-up.
            if status != 0 and not (is_asked and status == -signal.SIGKILL):
                raise SetupError(f"Cog's server ended with status {status}.")
            self._log_thread.join(seconds)  # for the worker to drain the OpenAI API and leave

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log_thread.join(lifeline.EXIT_SECONDS)

    def _hear_worker(self) -> None:
        with suppress(ConnectionError):
            if self._lifeline.recv(1):
                self._events.put(Event.STOP_REQUEST)

    def _report_end(self) -> None:
        self._process.wait()
        self._events.put(Event.SERVER_ENDED)


def _private_address() -> tuple[str, int]:
    """One of 16 million loopback hosts, so that no web page finds Cog's server by trying ports."""
    octets = (str(secrets.choice(range(1, 255))) for _ in range(3))
    try:
        probe = socket.create_server((f"127.{'.'.join(octets)}", 0))
    except OSError:  # macOS has only the one.
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        host, port = probe.getsockname()
    return host, port


def _prepare(folder: Path, settings: Settings, model: Path | str, address: str) -> dict[str, str]:
    """Puts into `folder` what `cog build` would, and gives the server's environment."""
    signature = read_signature()
    (folder / ".cog").mkdir()
    schema = openapi_schema(signature, version("cog"))
    (folder / ".cog" / "openapi_schema.json").write_text(json.dumps(schema))

    # Cog starts its worker as plain `python`. A virtual environment always has that name.
    interpreter = Path(sys.executable).with_name("python")
    if not (interpreter.exists() and interpreter.samefile(sys.executable)):
        interpreter = folder / "python"
        interpreter.symlink_to(sys.executable)

    paths = {
        name: str(Path(value).expanduser().absolute())
        for name in _PATH_VARIABLES
        if (value := os.environ.get(name))
    }
    return {
        "COG_MAX_CONCURRENCY": str(signature.concurrency),
        **lifeline.FEW_ARENAS,
        **os.environ,
        **paths,
        "COG_PREDICT_TYPE_STUB": f"{predictor_file()}:{CLASS_NAME}",
        "PATH": os.pathsep.join([str(interpreter.parent), *os.get_exec_path()]),
        "TOKENMILL_MODEL": str(model),
        **{PREFIX + name.upper(): path for name, path in absolute_paths(settings, model).items()},
        "TOKENMILL_METRICS_HOST": os.environ.get("TOKENMILL_METRICS_HOST") or address,
        "TOKENMILL_OPENAI_HOST": os.environ.get("TOKENMILL_OPENAI_HOST") or address,
    }
