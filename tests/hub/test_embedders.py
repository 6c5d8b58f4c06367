"""An embedder's own files are downloaded, as the model or beside it."""

import json

import pytest

from tests.hub.repositories import SINGLE, UNNEEDED, contents
from tests.support.tiny_encoders import modules
from tokenmill.entrypoints.cli import inspect
from tokenmill.entrypoints.cli.main import download
from tokenmill.errors import SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.model_files import find_extras
from tokenmill.runtime.settings import Settings

_CONFIGS = {
    "config.json": {"model_type": "bert"},
    "modules.json": modules({"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}),
    "sentence_bert_config.json": {"max_seq_length": 77},
    "1_Pooling/config.json": {"pooling_mode": "cls"},
    "2_Dense/config.json": {"in_features": 768, "out_features": 8},
}
EMBEDDER = SINGLE | {name: json.dumps(content).encode() for name, content in _CONFIGS.items()}
EMBEDDER |= {"2_Dense/model.safetensors": b"dense"}


@pytest.fixture
def weights(hub, tmp_path, monkeypatch):
    hub.models["test/embedder"] = EMBEDDER | UNNEEDED
    monkeypatch.chdir(tmp_path)
    return tmp_path / "weights"


def test_an_embedder_is_inspected_downloaded_and_cached_with_its_modules(weights, capsys):
    inspect.run("test/embedder", as_json=True)
    assert json.loads(capsys.readouterr().out)["context_length"] == 77
    download("test/embedder")
    assert contents(weights) == contents(find_model("test/embedder")) == EMBEDDER


def test_extra_models_are_served_until_a_download_without_them(hub, weights):
    download("test/single", extra_models="test/embedder")
    hub.num_requests = 0
    for settings in (Settings(), Settings(extra_models="test/embedder")):
        (name, folder), *others = find_extras(find_model(None), settings).items()
        assert (name, contents(folder), others) == ("test/embedder", EMBEDDER, [])
    assert find_extras(weights, Settings(extra_models="none")) == {}
    assert hub.num_requests == 0
    download("test/single")
    assert find_extras(weights, Settings()) == {}


def test_a_chat_model_is_not_downloaded_as_an_extra(weights):
    with pytest.raises(SetupError, match="test/sharded is no embedder"):
        download("test/single", extra_models="test/sharded")
    assert not weights.exists()
