from functools import cache
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.media.tiny_vision import HIDDEN_SIZE, SMOL_VLM, save_tiny_vision
from tests.media.web import Web
from tests.support.hub import model_folder
from tokenmill.media.media import Media, MediaOptions


@pytest.fixture
def web(monkeypatch):
    web = Web(monkeypatch)
    yield web
    web.close()


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(model_folder(SMOL_VLM))

    @cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        model, processor = save_tiny_vision(folder, kind, tokenizer)
        return SimpleNamespace(folder=folder, model=model, processor=processor)

    return save


@pytest.fixture
def open_media():
    opened = []

    def open_one(folder, device="cpu", **options):
        opened.append(Media(folder, HIDDEN_SIZE, device, MediaOptions(**options)))
        return opened[-1]

    yield open_one
    for media in opened:
        media.close()
