"""`tokenmill serve`: runs Cog's own server as an image would, and sees that it ends cleanly."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from tokenmill.entrypoints.cog import lifeline, prediction_ids
from tokenmill.entrypoints.cog.schema import (
    CLASS_NAME,
    openapi_schema,
    predictor_file,
    read_signature,
)
from tokenmill.entrypoints.cog.server_log import Ready, ServerLog
from tokenmill.errors import SetupError
from tokenmill.hub.locate import choose_model, find_model
from tokenmill.runtime.paths import absolute_paths
from tokenmill.runtime.settings import PREFIX, Settings

# The server runs in another folder, where these would mean something else if they are relative.
_PATH_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


class _Stop(Enum):
    SIGNAL = auto()
    SERVER_ENDED = auto()


def serve(
    settings: Settings, host: str, port: int, loading: Callable[[str], AbstractContextManager[None]]
) -> None:
    """Returns after a signal or Cog's /shutdown. Raises `SetupError` if the server fails.

    `loading(model)` is open during set-up.
    """
    address = _bindable_address(host, port, "--host or --port")
    if settings.openai_port:
        openai_host = os.environ.get("TOKENMILL_OPENAI_HOST") or address
        _bindable_address(openai_host, settings.openai_port, "--host or --openai-port")
        if settings.openai_port == port:
            raise SetupError("--port and --openai-port must differ.")
    choice = (settings.model, os.environ.get("COG_WEIGHTS"))
    model = choose_model(*choice)
    # The worker has no terminal on which to show a download.
    if sys.stderr.isatty():
        from tokenmill.runtime.model_files import ModelFiles  # slow to import

        ModelFiles.find(find_model(*choice), settings)

    cog_host = f"[{address}]" if ":" in address else address
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
        environment = _prepare(Path(scratch), settings, model, address, port)
        server = _Server(cog_host, port, scratch, environment)
        try:
            with loading(str(model)):
                event = server.next_event()
            if isinstance(event, Ready):
                print(f"Tokenmill is ready at {server.url}", file=sys.stderr)
                event = server.next_event()
            server.stop(event, settings.shutdown_seconds)
        finally:
            server.kill()


class _Server:
    """Cog's server and all that it starts, in a process group of their own."""

    def __init__(self, host: str, port: int, folder: str, environment: dict[str, str]) -> None:
        self.url = f"http://{host}:{port}"
        # Unlike an `Event` or a `Queue`, this is safe in a signal handler.
        self._events: SimpleQueue[Ready | _Stop | SetupError] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: self._events.put(_Stop.SIGNAL))
        log = ServerLog(self.url, self._events.put)
        worker_end, self._lifeline = os.pipe()
        log_reader, log_writer = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "cog.server.http", "--host", host],
            cwd=folder,
            env=environment | log.environment | {lifeline.VARIABLE: str(worker_end)},
            stdin=subprocess.DEVNULL,
            stderr=log_writer,
            pass_fds=[worker_end],
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )
        os.close(worker_end)
        os.close(log_writer)
        self._log_thread = Thread(target=log.follow, args=[log_reader], daemon=True)
        self._log_thread.start()
        Thread(target=self._report_end, daemon=True).start()

    def next_event(self, seconds: float | None = None) -> Ready | _Stop | SetupError | None:
        with suppress(Empty):
            return self._events.get(timeout=seconds)
        return None

    def stop(self, event: Ready | _Stop | SetupError | None, grace_seconds: float) -> None:
        """After a signal, running predictions may end. A second signal cuts the wait short."""
        is_asked, seconds = event is _Stop.SIGNAL, grace_seconds + lifeline.EXIT_SECONDS
        if is_asked:
            os.close(self._lifeline)
            # The server may have become ready just before the signal.
            while isinstance(event := self.next_event(seconds), Ready):
                pass
        elif isinstance(event, SetupError):
            self._process.terminate()
            self.next_event(lifeline.EXIT_SECONDS)  # for the callers to get their errors
            raise event
        if event is _Stop.SERVER_ENDED:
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

    def _report_end(self) -> None:
        self._process.wait()
        self._events.put(_Stop.SERVER_ENDED)


def _bindable_address(host: str, port: int, options: str) -> str:
    """Cog takes no host names, and a busy port should not wait for the model to load."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change {options}."
        ) from None
    return str(address[0])


def _prepare(
    folder: Path, settings: Settings, model: Path | str, address: str, port: int
) -> dict[str, str]:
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
        **os.environ,
        **paths,
        **prediction_ids.SERVER_ENVIRONMENT,
        "COG_PREDICT_TYPE_STUB": f"{predictor_file()}:{CLASS_NAME}",
        "PATH": os.pathsep.join([str(interpreter.parent), *os.get_exec_path()]),
        "PORT": str(port),
        "TOKENMILL_MODEL": str(model),
        **{PREFIX + name.upper(): path for name, path in absolute_paths(settings, model).items()},
        "TOKENMILL_METRICS_HOST": os.environ.get("TOKENMILL_METRICS_HOST") or address,
        "TOKENMILL_OPENAI_HOST": os.environ.get("TOKENMILL_OPENAI_HOST") or address,
        "TOKENMILL_OPENAI_PORT": str(settings.openai_port or ""),
    }
