"""Containers of Tokenmill's images, on a network with no route out."""

import http.client
import json
import subprocess
import uuid
from contextlib import contextmanager, suppress

import requests

from tests.support.server import TIMEOUT, Result, Stream
from tests.support.waiting import wait_until


def run(*command, cwd=None, check=True):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert not (check and result.returncode), (
        f"{command}\n{(result.stdout + result.stderr)[-6000:]}"
    )
    return result


def docker(*arguments):
    return run("docker", *arguments).stdout.strip()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def layers_of(image):
    """Each layer's bytes, unpacked, with the step that made it."""
    form = ["--no-trunc", "--human=false", "--format", "{{.Size}} {{.CreatedBy}}"]
    rows = (line.partition(" ") for line in docker("history", *form, image).splitlines())
    return [(int(size), step) for size, _, step in rows if size.isdigit() and int(size)][::-1]


class Container:
    def __init__(self, name):
        self.name = name

    def start(self):
        """Gives Cog's verdict on set-up."""
        docker("start", self.name)
        self.host = inspect(self.name)["NetworkSettings"]["Networks"][self.name]["IPAddress"]
        self.url = f"http://{self.host}:5000"
        wait_until(lambda: self.health() not in (None, "STARTING"), "set-up", TIMEOUT)
        return self.health()

    def health(self):
        with suppress(requests.ConnectionError):
            return self.get("/health-check")["status"]

    def get(self, path):
        return requests.get(self.url + path, timeout=TIMEOUT).json()

    def predict(self, **inputs):
        answer = requests.post(f"{self.url}/predictions", json={"input": inputs}, timeout=TIMEOUT)
        return Result.of(answer.json())

    def stream(self, **inputs):
        connection = http.client.HTTPConnection(self.host, 5000, timeout=TIMEOUT)
        headers = {"Content-Type": "application/json", "Accept": "text/event-stream"}
        connection.request("POST", "/predictions", json.dumps({"input": inputs}), headers)
        return Stream(connection, connection.getresponse())

    def log(self):
        result = run("docker", "logs", self.name)
        return result.stdout + result.stderr


@contextmanager
def container_of(image, *options, **settings):
    """Not started yet. Settings are named as in `openai_port=8000`."""
    name = f"tokenmill-test-{uuid.uuid4().hex[:8]}"
    variables = [f"--env=TOKENMILL_{key.upper()}={value}" for key, value in settings.items()]
    docker("network", "create", "--internal", name)
    try:
        docker("create", "--name", name, "--network", name, *options, *variables, image)
        yield Container(name)
    finally:
        run("docker", "rm", "--force", name, check=False)
        docker("network", "rm", name)
