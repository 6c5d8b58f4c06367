"""One server for the property tests and the soak. SOAK=1 runs both at full size."""

import os
from http.server import BaseHTTPRequestHandler

import pytest
import transformers

from tests.intake.media.tiny_vision import SMOL_VLM, save_tiny_vision
from tests.soak.traffic import Traffic, picture
from tests.support.hub import model_folder
from tests.support.server import loopback_server, running_server

POOL_TOKENS = 512
"""Room for about eight of the requests, where 64 are sent at once."""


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
    folder = tmp_path_factory.mktemp("soak")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOL_VLM))
    save_tiny_vision(folder, "idefics3", tokenizer)
    with running_server(
        folder,
        backend="cpu",  # which promises the same bytes under any load
        kv_cache_tokens=POOL_TOKENS,
        allow_private_urls=True,
        enable_prompt_embeds=True,
    ) as server:
        yield server


@pytest.fixture(scope="package")
def traffic():
    with loopback_server(Pictures) as url:
        yield Traffic(url, os.environ.get("SOAK_SEED", "0"))
