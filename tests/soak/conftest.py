"""What the property tests and the load test share. SOAK=1 runs both at full size."""

import os
from http.server import BaseHTTPRequestHandler

import pytest

from tests.soak.setups import SETUPS, soaking
from tests.soak.traffic import Traffic, picture
from tests.support.server import loopback_server


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.strip("/")
        body = picture(int(name)) if name.isdigit() else b"not here"
        self.send_response(200 if name.isdigit() else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="package")
def is_full_size():
    return os.environ.get("SOAK") == "1"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with soaking(SETUPS["vision"], tmp_path_factory.mktemp("soak")) as server:
        yield server


@pytest.fixture(scope="package")
def traffic():
    with loopback_server(Pictures) as url:
        yield Traffic(url, os.environ.get("SOAK_SEED", "0"))
