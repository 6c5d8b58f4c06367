from contextlib import closing

import pytest

from tests.openai.calls import KEY, serving
from tests.support.hub import model_folder
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings


@pytest.fixture(scope="package")
def settings():
    return Settings(
        openai_host="127.0.0.1", api_key=KEY, max_input_tokens=1024, kv_cache_tokens=16384
    )


@pytest.fixture(scope="package")
def service(settings):
    with closing(Service(model_folder(), settings)) as service:
        yield service


@pytest.fixture(scope="package")
def client(service, settings):
    with serving(service, settings) as (client, _):
        yield client
