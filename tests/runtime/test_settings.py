"""Settings, and finding the model that they name."""

import os
from datetime import date
from pathlib import Path

import pytest

from tokenmill.errors import SetupError
from tokenmill.hub.locate import DEFAULT_MODEL, choose_model
from tokenmill.runtime.settings import Settings, read_settings
from tokenmill.runtime.vllm_names import RENAMED


@pytest.fixture(autouse=True)
def empty_place(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith("TOKENMILL_"):
            monkeypatch.delenv(name)


def make(*files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("backend", "CPU", "cpu"),
        ("quantize", "none", None),
        ("quantize", "INT4", "int4"),
        ("kv_cache_dtype", "Int8", "int8"),
        ("context_length", "", None),
        ("prefix_cache", "off", "off"),
        ("prefix_cache", "0", "off"),
        ("prefix_cache", "True", "on"),
        ("prefix_cache", "Shared", "shared"),
        ("adapter", "Merged", "merged"),
        ("template_date", "2026-01-31", date(2026, 1, 31)),
        ("cors_origins", "https://A.test/, http://b.test:3", ("https://a.test", "http://b.test:3")),
        ("batch_invariant", "1", True),
        ("max_image_bytes", "5MiB", 5 * 2**20),
        ("max_image_bytes", "1000", 1000),
    ],
)
def test_settings_are_read_as_people_write_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"TOKENMILL_{name.upper()}", text)
    assert getattr(read_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("BACKEND", "tpu"),
        ("QUANTIZE", "int3"),
        ("PREFIX_CACHE", "maybe"),
        ("CHAT_TEMPLATE", "missing.jinja"),
        ("CORS_ORIGINS", "a.test"),
        ("API_KEY", " "),
        ("KV_CACHE_DTYPE", "fp8"),
        ("MAX_LORAS", "0"),
        ("CONTEXT_LENGTH", "4k"),
        ("KV_CACHE_TOKENS", "0"),
        ("THREADS", "-1"),
        ("SPECULATION", "maybe"),
        ("MAX_IMAGE_BYTES", "0"),
        ("METRICS_PORT", "70000"),
        ("SHUTDOWN_SECONDS", "nan"),
    ],
)
def test_a_bad_value_names_its_setting(monkeypatch, name, text):
    monkeypatch.setenv(f"TOKENMILL_{name}", text)
    with pytest.raises(SetupError, match=f"^TOKENMILL_{name} has a bad value"):
        read_settings()


@pytest.mark.parametrize(
    ("text", "keys"), [("a,b ", ["a,b"]), ('["a", "b"]', ["a", "b"]), ("None", [])]
)
def test_a_variable_holds_one_key_or_a_list(monkeypatch, text, keys):
    monkeypatch.setenv("TOKENMILL_API_KEY", text)
    assert read_settings().accepted_keys == keys


def test_a_misspelt_setting_is_refused_and_what_kubernetes_sets_is_not(monkeypatch):
    for service in ("TOKENMILL", "TOKENMILL_OPENAI", "TOKENMILL_METRICS"):
        for name in ("SERVICE_HOST", "SERVICE_PORT", "PORT_80_TCP"):
            monkeypatch.setenv(f"{service}_{name}", "80")
    read_settings()
    monkeypatch.setenv("TOKENMILL_APIKEY", "secret")
    with pytest.raises(SetupError, match="Did you mean TOKENMILL_API_KEY"):
        read_settings()


def test_vllm_s_name_for_a_setting_gets_ours(monkeypatch):
    assert set(RENAMED.values()) <= Settings.model_fields.keys()
    with pytest.raises(SetupError, match="Use context_length"):
        read_settings(max_model_len=100)
    monkeypatch.setenv("TOKENMILL_MAX_MODEL_LEN", "100")
    with pytest.raises(SetupError, match="Use TOKENMILL_CONTEXT_LENGTH"):
        read_settings()


def test_the_setting_goes_before_cogs_argument_before_weights_before_the_default(tmp_path):
    make("weights/.gitkeep", "set/config.json", "given/config.json")
    assert choose_model(None) == DEFAULT_MODEL
    make("weights/config.json")
    assert choose_model(None) == tmp_path / "weights"
    assert choose_model(None, "given") == tmp_path / "given"
    assert choose_model("set", "given") == tmp_path / "set"
    assert choose_model("owner/name", "given") == "owner/name"


@pytest.mark.parametrize(
    ("files", "setting", "complaint"),
    [
        ([], "./nowhere", "does not exist"),
        (["model.bin"], "model.bin", "Give the folder"),
        (["empty/readme"], "empty", "has no config.json"),
        (["weights/model.safetensors"], None, "has no config.json"),
        (["weights/.partial/config.json"], None, "did not finish"),
        ([], "https://user:secret@127.0.0.1/weights.tar", "is a URL"),
    ],
)
def test_a_model_that_is_not_there_is_explained(files, setting, complaint):
    make(*files)
    with pytest.raises(SetupError, match=complaint) as raised:
        choose_model(setting)
    assert "secret" not in str(raised.value)
