from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from tests.hub.fake_hub import FakeHub
from tests.hub.repositories import CONFIG, SHARDED, SINGLE, UNNEEDED
from tests.support.server import run_tokenmill
from tokenmill.hub import failures


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The hub of this process too, with an empty cache and no token."""
    models = {
        "test/single": SINGLE | UNNEEDED,
        "test/sharded": SHARDED | UNNEEDED,
        "test/pickled": {"config.json": CONFIG} | UNNEEDED,
        "gated/model": SINGLE,
    }
    with FakeHub(models).running() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in (file_download, _http, failures):
            monkeypatch.setattr(module, "time", SimpleNamespace(sleep=lambda _: None))
        yield hub


@pytest.fixture
def tokenmill(hub, tmp_path):
    def run(*arguments, **options):
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_TOKEN": ""}
        return run_tokenmill(*arguments, cwd=tmp_path, env=env, **options)

    return run
