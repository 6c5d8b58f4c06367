"""`tokenmill download`, and models named by hub id."""

import io
import json
import sys
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download

from tests.hub.fake_hub import FakeHub
from tests.hub.repositories import CONFIG, SHARDED, SHARDS, SINGLE, WEIGHTS, contents
from tokenmill.errors import SetupError
from tokenmill.hub.download import download
from tokenmill.hub.locate import DEFAULT_MODEL, choose_model, find_model
from tokenmill.hub.names import served_name
from tokenmill.runtime.model_files import ModelFiles
from tokenmill.runtime.settings import Settings

RELEASED = json.loads(Path(__file__).with_name("released_downloads.json").read_bytes())
"""By version of the format: the files of weights/, as that release's own command left them."""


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
    assert contents(get("test/tekken")) == tekken and set(hub.sent) <= {"config.json"}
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


def test_a_cut_off_download_is_no_model_and_resumes_with_the_unfinished_file(hub, weights):
    hub.serve_bytes = 3 * 2**18
    with pytest.raises(SetupError, match="Run the command again, and it resumes"):
        download("test/single", None, weights)
    assert contents(weights) == {}
    with pytest.raises(SetupError, match="did not finish"):
        choose_model(str(weights))

    hub.serve_bytes, hub.sent = None, {}
    download("test/single", None, weights)
    assert set(hub.sent) == {"config.json", "model.safetensors"}
    assert contents(weights) == SINGLE
    assert choose_model(str(weights)) == weights


def test_another_model_replaces_a_downloaded_one_only_when_whole(hub, weights):
    download("test/sharded", None, weights)
    hub.damages = ""
    with pytest.raises(SetupError, match="arrived damaged"):
        download("test/single", None, weights)
    assert contents(weights) == SHARDED
    hub.damages = None
    download("test/single", None, weights)
    assert contents(weights) == SINGLE

    hub.sent = {}
    download("test/single", None, weights)
    assert (contents(weights), set(hub.sent)) == (SINGLE, {"config.json"})


def test_damaged_weights_replace_nothing_and_stay_out_of_the_cache(hub, weights):
    other = hub.models["test/other"] = SINGLE | {"model.safetensors": WEIGHTS[1:]}
    download("test/single", None, weights)
    hub.damages = ".safetensors"
    for get in (find_model, lambda model: download(model, None, weights)):
        with pytest.raises(SetupError, match=r"model\.safetensors arrived damaged"):
            get("test/other")
    assert contents(weights) == SINGLE
    hub.damages = None
    assert contents(find_model("test/other")) == other


@pytest.mark.parametrize("release", sorted(RELEASED))
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_what_earlier_releases_wrote_opens_and_is_replaced(hub, weights, release, is_cut_off):
    """Each holds test/sharded, and under .partial/ the start of test/single."""
    for name, content in RELEASED[release].items():
        if is_cut_off or not name.startswith(".partial/"):
            (weights / name).parent.mkdir(parents=True, exist_ok=True)
            (weights / name).write_bytes(content.encode("latin-1"))
    assert (choose_model(str(weights)), served_name(weights)) == (weights, "test/sharded")
    download("test/single", None, weights)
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


def test_an_adapter_beside_the_weights_is_refused_at_every_start(hub, get):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    hub.models["test/both"] = SINGLE | adapter
    for _ in range(2):
        folder = get("test/both")
        assert contents(folder) == SINGLE | adapter
        with pytest.raises(SetupError, match="TOKENMILL_ADAPTER"):
            ModelFiles.find(folder, Settings())
    assert ModelFiles.find(folder, Settings(adapter="merged")) == ModelFiles(folder)


@pytest.mark.parametrize("lacks", ["a tree", "a list on the page", "the page's commit"])
def test_a_mirror_is_served(hub, get, lacks):
    if lacks == "a tree":
        hub.refusal = (404, lambda method, path: "/tree/" in path)
    hub.has_siblings = lacks != "a list on the page"
    if lacks == "the page's commit":
        hub.commit_on_page = "d1" * 20
    assert contents(get("test/sharded")) == SHARDED


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", "c0" * 20])
def test_an_id_may_end_in_a_revision(hub, get, revision):
    folder = get(f"test/single@{revision}")
    assert (contents(folder), served_name(folder)) == (SINGLE, "test/single")
    with pytest.raises(SetupError, match="no such revision"):
        get("test/single@v9")


def test_a_cached_revision_needs_no_hub_and_two_revisions_are_refused(hub, weights):
    folder = find_model("test/single@v1")
    hub.num_requests = 0
    assert (find_model("test/single@v1"), hub.num_requests) == (folder, 0)
    with pytest.raises(SetupError, match="leave out --revision"):
        download("test/single@v1", "main", weights)


@pytest.mark.parametrize("left_out", SHARDED)
def test_a_cache_that_was_filled_file_by_file_is_completed(hub, left_out):
    for name in SHARDED.keys() - {left_out}:
        hf_hub_download("test/sharded", name)
    hub.sent = {}
    assert contents(find_model("test/sharded")) == SHARDED
    assert set(hub.sent) <= {left_out, "config.json", "model.safetensors.index.json"}
    hub.num_requests = 0
    find_model("test/sharded")
    assert hub.num_requests == 0


def test_a_snapshot_of_the_librarys_needs_no_hub(hub):
    folder = Path(snapshot_download("test/sharded", allow_patterns=list(SHARDED)))
    hub.num_requests = 0
    assert (find_model("test/sharded"), hub.num_requests) == (folder, 0)


def test_a_cache_that_seems_whole_does_not_wait_for_a_hub_that_hangs(hub, monkeypatch):
    files = SINGLE | {"generation_config.json": b"{}", "tokenizer_config.json": b"{}"}
    hub.models["test/chat"] = files = files | {"chat_template.jinja": b"chat"}
    for name in files:
        hf_hub_download("test/chat", name)
    released = threading.Event()
    hub.refusal = (404, lambda *_: released.wait())
    monkeypatch.setattr("tokenmill.hub.cache._PATIENCE_SECONDS", 0.05)
    try:
        assert contents(find_model("test/chat")) == files
    finally:
        released.set()


def test_with_no_hub_a_cache_is_served_only_if_nothing_usual_is_missing(hub, monkeypatch):
    files = SINGLE | {"generation_config.json": b"{}", "tokenizer_config.json": b"{}"}
    hub.models["test/chat"] = files | {"chat_template.jinja": b"chat"}
    hub.models["test/plain"] = files
    for model in ("test/chat", "test/plain"):
        for name in files:
            hf_hub_download(model, name)
    with pytest.raises(Exception, match="Entry Not Found"):  # As transformers would ask.
        hf_hub_download("test/plain", "chat_template.jinja")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(find_model("test/plain")) == files
    with pytest.raises(SetupError, match="only a part of that model"):
        find_model("test/chat")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([".gitkeep", "README.md", "loras/a/adapter_config.json"], DEFAULT_MODEL),
        ([".gitkeep", "my-model/config.json", "loras/a/x"], "weights/my-model"),
        (["org/model/config.json"], "weights/org/model"),
        (["mine/adapter_config.json", "mine/adapter_model.safetensors"], "weights/mine"),
        (["mine/a.gguf"], "weights/mine/a.gguf"),
        (["a/config.json", "b/config.json"], None),
        (["a/config.json", "b/b.gguf"], None),
        (["a/config.json", "model.safetensors"], None),
        (["pytorch_model.bin"], None),
        (["model.tar.gz"], None),
        (["mine/consolidated.00.pth"], None),
        ([".cache/huggingface/download/x.incomplete"], None),
        ([".download.json"], None),
        ([""], None),
    ],
)
def test_what_weights_holds_is_served_or_refused(tmp_path, monkeypatch, names, expected):
    monkeypatch.chdir(tmp_path)
    for name in names:
        (path := tmp_path / "weights" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if expected is None:
        with pytest.raises(SetupError, match=r"holds no model|more than one"):
            choose_model(None)
    else:
        assert choose_model(None) in (expected, tmp_path / expected)


def test_a_model_that_the_device_cannot_run_is_refused_before_its_weights(hub, monkeypatch):
    monkeypatch.setattr("tokenmill.models.family.Family.overflows_float16", True)
    monkeypatch.setattr("tokenmill.models.loader.compute_dtype", lambda *_: torch.float16)
    with pytest.raises(SetupError, match=r"not fetched.*overflow float16"):
        find_model("test/single", backend="cpu")
    assert "model.safetensors" not in hub.sent
    assert contents(find_model("test/single")) == SINGLE


def test_a_receipt_names_only_the_model_that_it_lists(hub, weights):
    download("test/sharded", None, weights)
    (weights / SHARDS[0]).unlink()
    assert served_name(weights) == "weights"
    receipt = {"model": "test/sharded", "commit": "", "files": ["../mine"]}
    (weights / ".download.json").write_text(json.dumps(receipt))
    with pytest.raises(SetupError, match="is damaged"):
        download("test/single", None, weights)
