"""`tokenmill download`, and models named by hub id."""

import hashlib
import io
import json
import logging
import sys

import pytest
from huggingface_hub import constants

from tests.hub.fake_hub import FakeHub
from tests.hub.repositories import CONFIG, SHARDED, SHARDS, SINGLE, WEIGHTS, contents
from tokenmill.errors import SetupError
from tokenmill.hub.download import download
from tokenmill.hub.locate import choose_model, find_model


@pytest.fixture
def weights(tmp_path):
    return tmp_path / "weights"


@pytest.fixture(params=["download", "cache"])
def get(request, hub, weights):
    """Each way to a model's folder."""

    def get(model):
        if request.param == "cache":
            return find_model(model)
        download(model, None, weights)
        return weights

    return get


def test_the_command_fills_weights_and_writes_no_progress_to_a_log(tokenmill, weights):
    result = tokenmill("download", "test/sharded", "--revision", "main")
    assert (result.returncode, result.stderr) == (0, "")
    assert contents(weights) == SHARDED


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(get, monkeypatch, is_terminal):
    stderr = type("Stderr", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    get("test/single")
    assert ("%|" in stderr.getvalue(), "\r" in stderr.getvalue()) == (is_terminal, is_terminal)


def test_only_the_needed_files_are_fetched_and_the_index_names_the_shards(hub, get):
    index = json.dumps({"weight_map": {"a": SHARDS[0], "b": "parts/rest.safetensors"}}).encode()
    wanted = {"config.json": CONFIG, "model.safetensors.index.json": index}
    wanted |= dict.fromkeys([SHARDS[0], "parts/rest.safetensors", "tokenizer.model"], b"x")
    wanted |= {"LICENSE.txt": b"y"}
    others = [SHARDS[1], "model-00001-of-00001.safetensors", "consolidated.safetensors"]
    others += ["original/tokenizer.model", "trainer_state.json"]
    hub.models["test/two-sets"] = wanted | dict.fromkeys(others, b"z")
    assert contents(get("test/two-sets")) == wanted


def test_tekken_json_is_fetched_where_it_is_the_only_tokenizer(hub, get):
    tekken = {"config.json": CONFIG, "tekken.json": b"[3]", "model.safetensors": b"x"}
    hub.models |= {"test/tekken": tekken, "test/both": SINGLE | {"tekken.json": b"[3]"}}
    assert contents(get("test/tekken")) == tekken
    hub.sent = {}
    assert (contents(get("test/tekken")), hub.sent) == (tekken, {})
    assert contents(get("test/both")) == SINGLE


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (SINGLE | {"config.json": b'{"model_type": "homemade"}'}, "cannot be served.*homemade"),
        (SINGLE | {"config.json": b"<html>"}, "cannot be served.*config.json"),
        ({"config.json": CONFIG, "consolidated.safetensors": b"x"}, "safetensors weights"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b"x"}, "only safetensors"),
        (SHARDED | {"model.safetensors.index.json": b"[]"}, "index.json of test/bad is damaged"),
        ({k: v for k, v in SHARDED.items() if k != SHARDS[1]}, f"names {SHARDS[1]}, which"),
    ],
    ids=["family", "config", "no index", "adapter", "index", "shard"],
)
def test_a_model_that_could_not_be_served_is_refused_before_its_weights(
    hub, get, weights, files, complaint
):
    hub.models["test/bad"] = files
    with pytest.raises(SetupError, match=complaint):
        get("test/bad")
    assert set(hub.sent) <= {"config.json", "model.safetensors.index.json"}
    assert not weights.exists()


@pytest.mark.parametrize("others", [[], ["config.json"]])
def test_a_folder_with_only_a_pickled_adapter_is_explained(weights, monkeypatch, others):
    weights.mkdir()
    for name in ["adapter_config.json", "adapter_model.bin", *others]:
        (weights / name).write_text("{}")
    monkeypatch.chdir(weights.parent)
    for setting in (None, str(weights)):
        with pytest.raises(SetupError, match=r"holds an adapter.*only safetensors"):
            choose_model(setting)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_off_download_is_no_model_and_resumes(hub, weights, honours_ranges):
    hub.serve_bytes = 3 * 2**18
    with pytest.raises(SetupError, match="Run the command again, and it resumes"):
        download("test/single", None, weights)
    assert contents(weights) == {}
    with pytest.raises(SetupError, match="did not finish"):
        choose_model(str(weights))

    hub.serve_bytes, hub.sent, hub.honours_ranges = None, {}, honours_ranges
    download("test/single", None, weights)
    assert hub.sent == {"model.safetensors": 2**18 if honours_ranges else 2**20}
    assert contents(weights) == SINGLE
    assert choose_model(str(weights)) == weights


def test_another_model_replaces_a_downloaded_one_only_when_whole(hub, weights):
    download("test/sharded", None, weights)
    hub.damages = True
    with pytest.raises(SetupError, match="arrived damaged"):
        download("test/single", None, weights)
    assert contents(weights) == SHARDED
    hub.damages = False
    download("test/single", None, weights)
    assert contents(weights) == SINGLE

    hub.sent = {}
    download("test/single", None, weights)
    assert (contents(weights), hub.sent) == (SINGLE, {})


def test_damaged_weights_replace_nothing(hub, weights):
    hub.models["test/other"] = SINGLE | {"model.safetensors": WEIGHTS[1:]}
    download("test/single", None, weights)
    hub.damages = True
    with pytest.raises(SetupError, match=r"model\.safetensors arrived damaged"):
        download("test/other", None, weights)
    assert contents(weights) == SINGLE


def fill_as_format_1(weights, is_cut_off):
    """What release 0.1.0 leaves: test/sharded, and perhaps a part of test/single after it."""
    receipt = {"model": "test/sharded", "commit": "c0" * 20, "files": list(SHARDED)}
    files = SHARDED | {".download.json": json.dumps(receipt, indent=2).encode()}
    if is_cut_off:
        blob = hashlib.sha1(b"blob 1048576\0" + WEIGHTS).hexdigest()
        files[f".partial/{blob}.model.safetensors"] = WEIGHTS[:1000]
        files[".partial/tokenizer.json"] = SINGLE["tokenizer.json"]
    for name, content in files.items():
        (weights / name).parent.mkdir(parents=True, exist_ok=True)
        (weights / name).write_bytes(content)


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_the_released_format_opens_resumes_and_is_replaced(hub, weights, is_cut_off):
    fill_as_format_1(weights, is_cut_off)
    assert choose_model(str(weights)) == weights
    download("test/single", None, weights)
    assert hub.sent["model.safetensors"] == len(WEIGHTS) - 1000 * is_cut_off
    assert ("tokenizer.json" in hub.sent) != is_cut_off
    assert contents(weights) == SINGLE
    assert {path.name for path in weights.iterdir()} == {*SINGLE, ".download.json"}
    receipt = json.loads((weights / ".download.json").read_bytes())
    assert receipt == {"model": "test/single", "commit": "c0" * 20, "files": list(SINGLE)}


@pytest.mark.parametrize("name", ["model.safetensors", SHARDS[0]])
def test_a_model_that_came_another_way_is_never_overwritten(hub, weights, name):
    weights.mkdir()
    (weights / name).write_bytes(b"a month of training")
    with pytest.raises(SetupError, match="Move them away first"):
        download("test/single", None, weights)
    assert contents(weights) == {name: b"a month of training"}


def test_a_hub_model_is_fetched_once_and_completed_if_a_file_is_missing(hub):
    folder = find_model("test/sharded")
    assert contents(folder) == SHARDED
    hub.num_requests = 0
    assert (find_model("test/sharded"), hub.num_requests) == (folder, 0)
    (folder / SHARDS[1]).unlink()
    assert contents(find_model("test/sharded")) == SHARDED


def test_a_redirect_is_followed_without_the_token(hub, weights, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with FakeHub(hub.models).running() as hub.cdn:
        download("test/single", None, weights)
    assert contents(weights) == SINGLE
    assert (hub.tokens, hub.cdn.tokens) == ({"Bearer made-up"}, {None})


def test_an_adapter_beside_the_weights_is_left_out_with_a_warning(hub, get, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenmill"), "propagate", True)
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    hub.models["test/both"] = SINGLE | adapter
    assert contents(get("test/both")) == SINGLE
    assert "has an adapter beside its weights" in caplog.text
