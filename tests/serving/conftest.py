import pytest

from tests.support.hub import model_folder
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights behind a real tokenizer, with a context that takes long to fill."""
    folder = tmp_path_factory.mktemp("tiny")
    return save_tiny_model(folder, tokenizer_from=model_folder(), max_position_embeddings=65536)


@pytest.fixture(scope="package")
def server():
    with running_server(model_folder(), max_input_tokens=1024, kv_cache_tokens=8192) as server:
        yield server
