"""`tokenmill serve`: runs Cog's own server as an image would, and sees that it ends cleanly."""

import json
import os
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

import psutil
import requests

from tokenmill.cog import lifeline
from tokenmill.cog.schema import CLASS_NAME, openapi_schema, predictor_file, read_signature
from tokenmill.errors import SetupError
from tokenmill.hub.locate import choose_model
from tokenmill.runtime.settings import Settings, read_settings

_EXIT_SECONDS = 5.0
# The server runs in another folder, where these would mean something else if they are relative.
_PATH_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


class _Alarm:
    """Unlike an `Event`, safe in a signal handler, and each ring ends one wait."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[bool] = SimpleQueue()

    def ring(self) -> None:
        self._rings.put(True)

    def wait(self, seconds: float | None = None) -> bool:
        try:
            return self._rings.get(timeout=seconds)
        except Empty:
            return False


def serve(host: str, port: int) -> None:
    """Returns after a signal or Cog's /shutdown. Raises `SetupError` if the server fails."""
    settings = read_settings()
    address = _bindable_address(host, port)
    cog_host = f"[{address}]" if ":" in address else address
    stop = _Alarm()
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
        environment = _prepare(Path(scratch), settings, address, port)
        worker_end, our_end = os.pipe()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: stop.ring())
        server = subprocess.Popen(
            [sys.executable, "-m", "cog.server.http", "--host", cog_host],
            cwd=scratch,
            env=environment | {lifeline.VARIABLE: str(worker_end)},
            stdin=subprocess.DEVNULL,
            pass_fds=[worker_end],
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )
        os.close(worker_end)

        def stop_when_server_ends() -> None:
            server.wait()
            stop.ring()

        Thread(target=stop_when_server_ends, daemon=True).start()
        try:
            if _wait_until_ready(f"http://{cog_host}:{port}", stop):
                print(f"Tokenmill is ready at http://{cog_host}:{port}", file=sys.stderr)
                stop.wait()
                _drain(server, our_end, stop, settings.shutdown_seconds)
            if (status := server.poll()) not in (None, 0):
                raise SetupError(f"Cog's server ended with status {status}.")
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _bindable_address(host: str, port: int) -> str:
    """Cog takes no host names, and a busy port would have us greet another server as ours."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return str(address[0])


def _prepare(folder: Path, settings: Settings, address: str, port: int) -> dict[str, str]:
    """Puts into `folder` what `cog build` would, and gives the server's environment."""
    model = choose_model(settings.model, os.environ.get("COG_WEIGHTS"))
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
        "COG_LOG_LEVEL": "warn",
        "LOG_FORMAT": "console",
        "NO_COLOR": "" if sys.stderr.isatty() else "1",
        **os.environ,
        **paths,
        "COG_PREDICT_TYPE_STUB": f"{predictor_file()}:{CLASS_NAME}",
        "PATH": os.pathsep.join([str(interpreter.parent), *os.get_exec_path()]),
        "PORT": str(port),
        "TOKENMILL_MODEL": str(model),
        "TOKENMILL_METRICS_HOST": os.environ.get("TOKENMILL_METRICS_HOST") or address,
    }


def _wait_until_ready(url: str, stop: _Alarm) -> bool:
    with requests.Session() as session:
        session.trust_env = False  # no proxy stands between us and our own server
        is_stopping = False
        while not is_stopping:
            # A caller may have seen the server ready before we did, so look once more on a signal.
            is_stopping = stop.wait(0.05)
            try:
                health = session.get(f"{url}/health-check", timeout=10).json()
            except requests.RequestException:
                continue
            if health["status"] in ("SETUP_FAILED", "DEFUNCT"):
                # Cog wraps our message in several prefixes of its own.
                logs = str(health.get("setup", {}).get("logs", "Set-up failed."))
                raise SetupError(logs.rpartition(f"{SetupError.__name__}: ")[2].strip())
            if health["status"] != "STARTING":
                if is_stopping:
                    stop.ring()
                return True
    return False


def _drain(
    server: subprocess.Popen[bytes], lifeline_end: int, stop: _Alarm, grace_seconds: float
) -> None:
    """Lets predictions end and the processes leave. A second signal cuts the wait short."""
    try:
        workers = psutil.Process(server.pid).children()
    except psutil.NoSuchProcess:
        return
    os.close(lifeline_end)
    if not _any_alive(workers):
        server.terminate()
    if server.poll() is None:
        stop.wait(grace_seconds + _EXIT_SECONDS)
    deadline = time.monotonic() + _EXIT_SECONDS
    while server.poll() is not None and _any_alive(workers) and time.monotonic() < deadline:
        time.sleep(0.02)


def _any_alive(processes: list[psutil.Process]) -> bool:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
