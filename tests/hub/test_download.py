"""`tokenmill download`, and models named by hub id."""

import hashlib
import json
import random
import sys

import pytest

from tests.hub.fake_hub import FakeHub
from tests.support.server import free_port, run_tokenmill
from tokenmill.errors import SetupError
from tokenmill.hub.locate import choose_model
from tokenmill.hub.repository import needed_files

WEIGHTS = random.Random(0).randbytes(2**20)
SINGLE = {"config.json": b"{}", "tokenizer.json": b"[1]", "model.safetensors": WEIGHTS}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
SHARDED = {"config.json": b"{ }", "tokenizer.json": b"[2]", "chat_template.jinja": b"chat"}
SHARDED |= {"additional_chat_templates/tool_use.jinja": b"tools"}
SHARDED |= {"model.safetensors.index.json": INDEX, SHARDS[0]: b"one", SHARDS[1]: b"two"}
UNNEEDED = {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "modeling.py": b"x"}
FIND = "import sys, tokenmill.hub.locate as l; print(l.find_model(sys.argv[1]))"


@pytest.fixture
def hub():
    models = {
        "test/single": SINGLE | UNNEEDED,
        "test/sharded": SHARDED | UNNEEDED,
        "test/pickled": {"config.json": b"{}"} | UNNEEDED,
        "gated/model": SINGLE,
    }
    with FakeHub(models).running() as hub:
        yield hub


@pytest.fixture
def tokenmill(hub, tmp_path):
    def run(*arguments, **options):
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_TOKEN": ""}
        return run_tokenmill(*arguments, cwd=tmp_path, env=env, **options)

    return run


def contents(folder):
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def test_only_the_needed_files_are_chosen():
    shards = ["model.safetensors.index.json", *SHARDS]
    others = ["consolidated.safetensors", "original/tokenizer.model", "trainer_state.json"]
    wanted = ["config.json", "tokenizer.model", "LICENSE.txt", *shards]
    assert needed_files(wanted + others + list(UNNEEDED)) == wanted


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_off_download_is_no_model_and_resumes(hub, tokenmill, tmp_path, honours_ranges):
    hub.serve_bytes = 3 * 2**18
    cut_off = tokenmill("download", "test/single")
    assert cut_off.returncode == 1
    assert "Run the command again, and it resumes." in cut_off.stderr
    assert contents(tmp_path / "weights") == {}
    with pytest.raises(SetupError, match="did not finish"):
        choose_model(str(tmp_path / "weights"))

    hub.serve_bytes, hub.sent, hub.honours_ranges = None, {}, honours_ranges
    assert tokenmill("download", "test/single").returncode == 0
    assert hub.sent == {"model.safetensors": 2**18 if honours_ranges else 2**20}
    assert contents(tmp_path / "weights") == SINGLE
    assert choose_model(str(tmp_path / "weights")) == tmp_path / "weights"


def test_another_model_replaces_a_downloaded_one_only_when_whole(hub, tokenmill, tmp_path):
    weights = tmp_path / "weights"
    assert tokenmill("download", "test/sharded", "--revision", "main").returncode == 0
    hub.damages = True
    assert "arrived damaged" in tokenmill("download", "test/single").stderr
    assert contents(weights) == SHARDED
    hub.damages = False
    assert tokenmill("download", "test/single").returncode == 0
    assert contents(weights) == SINGLE

    hub.sent = {}
    assert tokenmill("download", "test/single").returncode == 0
    assert (contents(weights), hub.sent) == (SINGLE, {})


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
def test_the_released_format_opens_resumes_and_is_replaced(hub, tokenmill, tmp_path, is_cut_off):
    weights = tmp_path / "weights"
    fill_as_format_1(weights, is_cut_off)
    assert choose_model(str(weights)) == weights
    assert tokenmill("download", "test/single").returncode == 0
    assert hub.sent["model.safetensors"] == len(WEIGHTS) - 1000 * is_cut_off
    assert ("tokenizer.json" in hub.sent) != is_cut_off
    assert contents(weights) == SINGLE
    assert not (weights / ".partial").exists()
    receipt = json.loads((weights / ".download.json").read_bytes())
    assert receipt == {"model": "test/single", "commit": "c0" * 20, "files": list(SINGLE)}


def test_a_model_that_came_another_way_is_never_overwritten(tokenmill, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model.safetensors").write_bytes(b"a month of training")
    assert "Move them away first" in tokenmill("download", "test/single").stderr
    assert contents(tmp_path / "weights") == {"model.safetensors": b"a month of training"}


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


def test_an_unreachable_hub_is_explained(hub, tokenmill):
    hub.url = f"http://127.0.0.1:{free_port()}"
    assert "Check the network" in tokenmill("download", "test/single").stderr


def test_a_hub_model_is_fetched_once_and_completed_if_a_file_is_missing(hub, tokenmill, tmp_path):
    def find():
        result = tokenmill("test/sharded", command=[sys.executable, "-c", FIND])
        assert result.returncode == 0, result.stderr
        return tmp_path / result.stdout.strip()

    folder = find()
    assert contents(folder) == SHARDED
    hub.num_requests = 0
    assert (find(), hub.num_requests) == (folder, 0)
    (folder / SHARDS[1]).unlink()
    assert contents(find()) == SHARDED
