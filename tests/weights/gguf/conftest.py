import pytest

from tests.support.gguf_files import convert


@pytest.fixture(scope="package")
def llama():
    """The metadata, tensors and oracle of a tiny Llama in Q4_0. Tests change only copies."""
    return convert("llama2", lambda name: "Q4_0")
