"""Cog's real server around the predictor, on loopback.

with running_server(folder, kv_cache_tokens=512) as server:
    result = server.predict(prompt="Hello", max_tokens=4)
    result.status, result.text, result.metrics, result.error
"""

import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from threading import Thread

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until
from tokenmill.entrypoints.cog.schema import openapi_schema, read_signature

TIMEOUT = 180
TOKENMILL = [sys.executable, "-m", "tokenmill.entrypoints.cli.main"]

# This process's own, and below those that the system hands out, so none is taken before its use.
_PORTS = itertools.count(11_000 + os.getpid() % 200 * 100)


@dataclass
class Result:
    status: str
    """Cog's, or `http 422` and the like."""
    pieces: list
    metrics: dict
    error: str
    logs: str = ""

    @classmethod
    def of(cls, body):
        return cls(
            body["status"],
            body.get("output") or [],
            body.get("metrics") or {},
            body.get("error") or "",
            body.get("logs") or "",
        )

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def code(self):
        """Such as `E1002`, or None."""
        found = re.search(r"\b(E\d{4}) [A-Za-z]+: \S", self.error)
        return found and found[1]


class Stream:
    """An SSE prediction. Iterate it for pieces; `close` is a client's disconnect."""

    def __init__(self, connection, response):
        self._connection, self._response = connection, response
        self.pieces = []
        self.result = None
        if response.status != 200:
            self.result = Result(f"http {response.status}", [], {}, response.read().decode())
            self.close()

    def __iter__(self):
        return self

    def __next__(self):
        event = None
        while self.result is None:
            line = self._response.readline()
            assert line, "The stream ended without a `completed` event."
            if line.startswith(b"event:"):
                event = line[6:].strip()
            elif line.startswith(b"data:") and event == b"output":
                self.pieces.append(json.loads(line[5:])["chunk"])
                return self.pieces[-1]
            elif line.startswith(b"data:") and event in (b"completed", b"error"):
                self.result = Result.of({"status": "cut off"} | json.loads(line[5:]))
                self.result.pieces = self.pieces
                self.close()
        raise StopIteration

    def finish(self):
        for _ in self:
            pass
        return self.result

    def close(self):
        self._response.close()
        self._connection.close()


class Server:
    def __init__(self, process, port, metrics_port, log_file):
        self.process, self.port, self.metrics_port = process, port, metrics_port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {}
        """Sent with each request on `port`."""
        self._log_file = log_file

    def predict(self, **inputs):
        """A plain JSON prediction."""
        return self.send({"input": inputs})

    def send(self, body, headers=None):
        connection, response = self._post(body, headers or {})
        with closing(connection):
            text = response.read().decode()
        if response.status in (200, 202):
            return Result.of(json.loads(text))
        return Result(f"http {response.status}", [], {}, text)

    def stream(self, id=None, **inputs):
        body = {"input": inputs} | ({"id": id} if id else {})
        return Stream(*self._post(body, {"Accept": "text/event-stream"}))

    def abandon(self, **inputs):
        """Sends a JSON prediction and reads nothing. Closing the result is a disconnect."""
        return self._request({"input": inputs}, {})

    def cancel(self, id):
        """True if the server knew the prediction."""
        return _fetch(self.port, f"/predictions/{id}/cancel", "POST", self.headers)[0] == 200

    def get(self, path):
        return json.loads(_fetch(self.port, path, "GET", self.headers)[1])

    def health(self):
        """`READY`, `UNHEALTHY` and so on, or None if nothing answers."""
        with suppress(ConnectionError):
            return self.get("/health-check")["status"]

    def metric(self, name, **labels):
        """The sum of a Prometheus metric's samples with these labels. Leave out `tokenmill_`."""
        text = _fetch(self.metrics_port, "/metrics")[1].decode()
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"tokenmill_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"There is no metric {name} with {labels}."
        return sum(values)

    def wait_until_idle(self):
        """Returns once the engine holds no request and no page."""
        gauges = ("requests_waiting", "requests_running", "kv_pages_in_use")
        wait_until(lambda: not any(self.metric(name) for name in gauges), "an idle engine")

    def log(self):
        return self._log_file.read_text(errors="replace")

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def worker(self):
        """The process that holds the engine."""
        return next(p for p in self.processes() if "_run_worker" in " ".join(p.cmdline()))

    def _request(self, body, headers):
        connection = _connect(self.port)
        headers = {"Content-Type": "application/json"} | self.headers | headers
        connection.request("POST", "/predictions", json.dumps(body), headers)
        return connection

    def _post(self, body, headers):
        """Retries on 409, which Cog gives now and then with room to spare."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            connection = self._request(body, headers)
            response = connection.getresponse()
            if response.status != 409 or time.monotonic() > deadline:
                return connection, response
            connection.close()
            time.sleep(0.02)


@contextmanager
def running_server(model, **options):
    """`starting_server`, once it is ready."""
    with starting_server(model, **options) as server:
        process = server.process
        wait_until(
            lambda: process.poll() is not None or server.health() not in (None, "STARTING"),
            "set-up",
            TIMEOUT,
        )
        assert process.poll() is None and server.health() == "READY", server.log()
        yield server


@contextmanager
def starting_server(model, *, arguments=(), env=None, command=None, cwd=None, **settings):
    """Settings are named as in `kv_cache_tokens=512`. `env` holds any other variables.

    `arguments` go to `tokenmill serve`. `command` replaces that; it gets its port in PORT.
    """
    port, metrics_port = free_port(), free_port()
    environment = clean_environment(model=model, metrics_port=metrics_port, **settings)
    environment |= {"PORT": str(port), "TOKENMILL_METRICS_HOST": "127.0.0.1"} | (env or {})
    with tempfile.TemporaryDirectory() as scratch:
        log_file = Path(scratch, "server.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                command or [*TOKENMILL, "serve", "--port", str(port), *map(str, arguments)],
                env=environment,
                cwd=cwd or scratch,
                stdout=log,
                stderr=log,
            )
        server = Server(process, port, metrics_port, log_file)
        if key := settings.get("api_key"):
            server.headers = {"Authorization": f"Bearer {key}"}
        try:
            yield server
        finally:
            _stop(server)


def as_in_an_image(folder, predictor="predict.py", python=None):
    """Arguments for `running_server` that start Cog in `folder` as an image does.

    `python` is an interpreter that has had the images' build steps.
    """
    signature = read_signature()
    (folder / ".cog").mkdir()
    schema = openapi_schema(signature, "test")
    (folder / ".cog" / "openapi_schema.json").write_text(json.dumps(schema))
    variables = {}
    if python is None:
        python, variables = sys.executable, {"PYTHONPATH": _path_with_image_hook(folder)}
    return {
        "command": [python, "-m", "cog.server.http", "--host", "127.0.0.1"],
        "cwd": folder,
        "env": {
            "COG_PREDICT_TYPE_STUB": f"{predictor}:Predictor",
            "COG_MAX_CONCURRENCY": str(signature.concurrency),
            "PATH": os.pathsep.join([str(Path(python).parent), os.environ["PATH"]]),
            **variables,
        },
    }


def _path_with_image_hook(folder):
    (hook := folder / ".cog" / "site").mkdir()
    (hook / "sitecustomize.py").write_text("import tokenmill.entrypoints.cog.image")
    return os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))


def run_tokenmill(*arguments, cwd, env=None, command=TOKENMILL, stdin=None, **settings):
    """Runs the command line to its end."""
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=clean_environment(**settings) | (env or {}),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT,
    )


def clean_environment(**settings):
    """This process's environment, with the given settings in place of the developer's own."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TOKENMILL_", "COG_"))}
    return inherited | {
        f"TOKENMILL_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }


@contextmanager
def loopback_server(handler):
    """Serves a `BaseHTTPRequestHandler` class quietly, and gives its URL."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def webhook_receiver():
    """Gives a function that starts a prediction by webhook, and a queue of their results.

    `tokenmill serve` needs `allow_private_urls` to reach it.
    """
    results = Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            results.put(Result.of(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    def start(server, **inputs):
        body = {"input": inputs, "webhook": url, "webhook_events_filter": ["completed"]}
        assert server.send(body, {"Prefer": "respond-async"}).status == "starting"

    with loopback_server(Handler) as url:
        yield start, results


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)


def _fetch(port, path, method="GET", headers=()):
    with closing(_connect(port)) as connection:
        connection.request(method, path, headers=dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def _stop(server):
    if server.process.poll() is not None:
        return
    processes = server.processes()
    server.process.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.process.wait(5)
    for process in filter(is_alive, processes):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    server.process.wait()
