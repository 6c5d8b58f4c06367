"""Why a model cannot be had, on every way to one."""

import socket
import threading
from functools import cache

import pytest

from tests.hub.repositories import SINGLE, contents
from tests.support import hub as support
from tests.support.server import free_port
from tokenmill.errors import SetupError
from tokenmill.hub import failures
from tokenmill.hub.download import download
from tokenmill.hub.locate import find_model

REFUSED = {
    "everything": lambda method, path: True,
    "the list": lambda method, path: "/api/" in path,
    "the files": lambda method, path: "/resolve/" in path,
    "the weights": lambda method, path: path.endswith(".safetensors"),
    "their bytes": lambda method, path: method == "GET" and path.endswith(".safetensors"),
}


@pytest.mark.parametrize(
    ("arguments", "model", "complaint"),
    [
        (["download", "test/missing"], None, "no such model"),
        (["download", "gated/model"], None, "is gated. Accept its terms"),
        (["download", "test/single", "--revision", "v9"], None, "no such revision"),
        (["download", "test/pickled"], None, "safetensors weights"),
        (["download", "not an id"], None, "neither a folder nor"),
        (["predict"], "test/missing", "no such model"),
        (["predict"], "gated/model", "is gated. Accept its terms"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(tokenmill, tmp_path, arguments, model, complaint):
    result = tokenmill(*arguments, model=model)
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "weights").exists()


def test_serve_says_that_a_model_is_not_to_be_had(hub, tokenmill):
    hub.refusal = (403, REFUSED["the files"])
    result = tokenmill("serve", "--port", free_port(), model="test/single")
    assert result.returncode == 1
    assert "no such model" in result.stderr


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("what", REFUSED)
def test_a_refusal_at_any_step_is_no_network_fault(hub, tmp_path, status, what):
    hub.refusal = (status, REFUSED[what])
    for get in (find_model, lambda model: download(model, None, tmp_path / "weights")):
        with pytest.raises(SetupError, match=f"no such model.*HTTP {status}.*HF_TOKEN") as raised:
            get("test/single")
        assert "network" not in str(raised.value)


def test_a_fault_of_the_hub_is_not_blamed_on_the_model(hub):
    hub.refusal = (500, REFUSED["everything"])
    with pytest.raises(SetupError, match=r"HTTP 500.*Try again later"):
        find_model("test/single")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("what", REFUSED)
def test_a_busy_hub_is_asked_again_at_any_step(hub, tmp_path, status, what):
    hub.refusal, hub.num_refusals = (status, REFUSED[what]), 2
    download("test/single", None, tmp_path / "weights")
    assert (contents(tmp_path / "weights"), hub.num_refusals) == (SINGLE, 0)
    hub.num_refusals = 2
    assert (contents(find_model("test/single")), hub.num_refusals) == (SINGLE, 0)


def test_a_look_up_that_hangs_is_not_waited_for(hub, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(failures, "getproxies", dict)
    monkeypatch.setattr(failures, "CONNECT_SECONDS", 0.05)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: released.wait())
    try:
        with pytest.raises(SetupError, match="Check the network"):
            find_model("test/single")
    finally:
        released.set()


def test_an_unreachable_hub_is_explained(hub, tokenmill):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "Check the network" in tokenmill("download", "test/single").stderr


def test_the_tests_model_is_the_setting_or_falls_back(hub, monkeypatch):
    monkeypatch.setattr(support, "model_folder", cache(support.model_folder.__wrapped__))
    monkeypatch.setattr(support, "model_name", support.model_name.__wrapped__)
    monkeypatch.delenv("TEST_MODEL", raising=False)
    with pytest.raises(SetupError, match=r"SmolLM2-360M-Instruct. Set TEST_MODEL.*no such model"):
        support.model_name()
    hub.models[support.FALLBACK] = SINGLE
    with pytest.warns(match="Testing with .*360M"):
        assert support.model_name() == support.FALLBACK
    hub.models[support.SMALLEST] = SINGLE
    assert support.model_name() == support.SMALLEST
    monkeypatch.setenv("TEST_MODEL", "test/sharded")
    assert "model.safetensors.index.json" in contents(support.model_folder())
