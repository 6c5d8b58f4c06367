import pytest

from tests.support.tiny_encoders import save_tiny_embedder, save_tiny_reranker
from tokenmill import LLM

PROMPTS = {"prompts": {"query": "ask ", "passage": "read ", "title": "name it "}}


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    files = {
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "config_sentence_transformers.json": PROMPTS,
    }
    embedder = save_tiny_embedder(root / "embedder", files=files)
    return embedder, save_tiny_reranker(root / "reranker", max_position_embeddings=40)


@pytest.fixture(scope="package")
def llm(tiny_model, folders):
    """A chat model, with an embedder and a reranker beside it."""
    with LLM(tiny_model, extra_models=list(folders), served_model_name="chat") as llm:
        yield llm


@pytest.fixture(scope="package")
def embedder(folders):
    with LLM(folders[0]) as llm:
        yield llm
