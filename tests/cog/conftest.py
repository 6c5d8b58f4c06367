import pytest

from tests.support.hub import model_folder
from tests.support.server import running_server


@pytest.fixture(scope="package")
def server():
    settings = {"max_input_tokens": 1024, "kv_cache_tokens": 8192, "allow_private_urls": True}
    with running_server(model_folder(), **settings) as server:
        yield server
