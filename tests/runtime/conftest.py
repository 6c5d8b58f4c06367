import pytest

from tests.support.hub import model_folder
from tokenmill import LLM


@pytest.fixture(scope="package")
def llm():
    with LLM(model_folder(), kv_cache_tokens=4096, max_input_tokens=512) as llm:
        yield llm


@pytest.fixture(scope="package")
def tiny(tiny_model):
    with LLM(tiny_model, kv_cache_tokens=65536) as llm:
        yield llm
