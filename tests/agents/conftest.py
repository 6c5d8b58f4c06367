from contextlib import closing
from functools import partial

import anthropic
import pytest

from tests.openai.calls import KEY, serving
from tests.support.scripts import follow_script
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings


@pytest.fixture(scope="package")
def service(tiny_model):
    settings = Settings(kv_cache_tokens=8192, context_length=2048, max_input_tokens=2040)
    with closing(Service(tiny_model, settings)) as service:
        yield service


@pytest.fixture(scope="package")
def client(service):
    """It checks each reply and event against the package's own types, as `claude` does."""
    with serving(service, Settings(api_key=[KEY, "another"])) as (client, _):
        client._strict_response_validation = True
        yield client


@pytest.fixture(scope="package")
def claude(client):
    url = f"http://127.0.0.1:{client.base_url.port}"
    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=url, api_key=KEY, **options) as claude:
        yield claude


@pytest.fixture
def script(service, monkeypatch):
    return partial(follow_script, service, monkeypatch)


@pytest.fixture
def prompts(service, monkeypatch):
    """The text of each prompt that has passed validation."""
    validate, seen = service.generator.processor.validate, []

    def noting(*arguments):
        validated = validate(*arguments)
        seen.append(service.tokenizer.decode(list(validated.request.token_ids)))
        return validated

    monkeypatch.setattr(service.generator.processor, "validate", noting)
    return seen
