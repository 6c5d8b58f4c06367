"""A draft model is downloaded with the served one, and found without the network."""

import json

import pytest

from tests.hub.repositories import SHARDED, SINGLE, contents
from tokenmill.entrypoints.cli.main import download
from tokenmill.errors import SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.model_files import ModelFiles
from tokenmill.runtime.settings import Settings


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "weights"


def draft_of(model=None, **settings):
    return ModelFiles.find(model or find_model(None), Settings(**settings)).draft


def test_a_downloaded_draft_is_used_until_a_download_without_one(hub, weights):
    download("test/sharded", draft_model="test/single")
    assert contents(weights / "draft") == SINGLE
    hub.num_requests = 0
    assert draft_of() == draft_of(draft_model="test/single") == weights / "draft"
    assert draft_of(weights / "Q4" / "split.gguf") == weights / "draft"
    assert draft_of(speculation=False) is draft_of(draft_model="none") is None
    assert hub.num_requests == 0
    assert contents(draft_of(draft_model="test/sharded")) == SHARDED

    download("test/single")
    assert (draft_of(), contents(weights)) == (None, SINGLE)


def test_download_follows_the_setting_unless_it_names_a_folder(hub, weights, monkeypatch):
    monkeypatch.setenv("TOKENMILL_DRAFT_MODEL", "test/single")
    download("test/sharded")
    assert draft_of() == weights / "draft"
    own = (weights / "draft").rename(weights / "own")
    monkeypatch.setenv("TOKENMILL_DRAFT_MODEL", "weights/own")
    download("test/sharded")
    assert draft_of() == own and not (weights / "draft").exists()


def test_what_cannot_be_served_is_refused_before_any_weights(hub, weights):
    config = {"peft_type": "LORA", "base_model_name_or_path": "test/single", "use_qalora": True}
    hub.models["test/qalora"] = {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": b"x",
    }
    for model, draft, complaint in (
        ("test/single", "test/none", "no such model"),
        ("test/single", "test/qalora", "cannot be a draft model"),
        ("test/qalora", None, "test/qalora sets use_qalora"),
    ):
        with pytest.raises(SetupError, match=complaint):
            download(model, draft_model=draft)
    with pytest.raises(SetupError, match="sets use_qalora"):
        draft_of(find_model("test/qalora"))
    with pytest.raises(SetupError, match=r"DRAFT_MODEL.*is a LoRA adapter"):
        draft_of(weights, draft_model="test/qalora")
    assert not weights.exists() and "model.safetensors" not in hub.sent
