from contextlib import closing

import openai
import pytest

from tests.support.hub import model_folder
from tokenmill.openai.server import OpenAIServer
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

KEY = "sk-a-test-key"


@pytest.fixture(scope="package")
def settings():
    return Settings(
        openai_host="127.0.0.1", api_key=KEY, max_input_tokens=1024, kv_cache_tokens=8192
    )


@pytest.fixture(scope="package")
def service(settings):
    with closing(Service(model_folder(), settings)) as service:
        yield service


@pytest.fixture(scope="package")
def client(service, settings):
    with (
        closing(OpenAIServer(service, settings)) as server,
        openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client,
    ):
        yield client
