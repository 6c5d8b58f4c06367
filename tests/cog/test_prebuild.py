"""Which GPU kernels `make push` compiles into an image."""

import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml

from tests.support.tiny_models import save_tiny_model
from tokenmill.entrypoints.cog import prebuild
from tokenmill.hub.files import DRAFT, RECEIPT
from tokenmill.models import gpu_kernels
from tokenmill.runtime.draft import draft_options
from tokenmill.runtime.options import model_options
from tokenmill.runtime.settings import read_settings


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Gives each model's path and options, for an image with these settings."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prebuild, "PATHS", [])
    monkeypatch.setattr(gpu_kernels, "prebuild", lambda *call: calls.append(call))

    def compile_for(*settings, gpu=True):
        environment = [f"TOKENMILL_{each}" for each in settings] or None
        config = tmp_path / "cog.yaml"
        config.write_text(yaml.dump({"build": {"gpu": gpu}, "environment": environment}))
        prebuild.prebuild(config)
        return calls

    with mock.patch.dict(os.environ):
        yield compile_for


@pytest.mark.parametrize("has_adapters", [False, True])
def test_the_model_and_its_draft_get_the_options_of_a_start_on_a_card(
    compiled, tmp_path, monkeypatch, has_adapters
):
    model = save_tiny_model(tmp_path / "weights")
    draft = save_tiny_model(model / DRAFT)
    (draft / RECEIPT).write_text(json.dumps({"model": "org/small", "commit": "0", "files": []}))
    if has_adapters:
        (model / "loras").mkdir()
    calls = compiled("QUANTIZE=int4", "BATCH_INVARIANT=1")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    start = model_options(read_settings())
    start = replace(start, backend=replace(start.backend, name="cuda"))
    assert calls == [(model, start), (draft, draft_options(start))]
    assert (start.quantize, start.backend.max_loras) == ("int4", 8 if has_adapters else 0)


@pytest.mark.parametrize(("settings", "gpu"), [([], False), (["BACKEND=reference"], True)])
def test_an_image_that_launches_no_kernel_gets_none(compiled, tmp_path, settings, gpu):
    save_tiny_model(tmp_path / "weights")
    assert compiled(*settings, gpu=gpu) == []


@pytest.mark.parametrize("settings", [[], ["MODEL=org/name"], ["MODEL=/mounted/later"]])
def test_an_image_without_its_model_is_still_pushed_and_says_so(compiled, monkeypatch, settings):
    monkeypatch.setattr(prebuild, "log", log := mock.Mock())
    assert compiled(*settings) == []
    assert "will compile" in log.warning.call_args.args[0]
