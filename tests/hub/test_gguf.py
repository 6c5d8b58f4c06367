"""GGUF models in folders and on the hub."""

import itertools

import numpy as np
import pytest

from tests.hub.fake_hub import COMMIT
from tests.hub.repositories import CONFIG, SINGLE, contents
from tests.media.tiny_mmproj import MMPROJ, save_both
from tests.support.gguf_files import convert, tokenizer_metadata, write_gguf
from tokenmill.errors import SetupError
from tokenmill.hub.download import download
from tokenmill.hub.gguf_files import choose_gguf
from tokenmill.hub.locate import choose_model, find_model, model_without_weights
from tokenmill.hub.names import served_name
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.vision.loader import plan_mmproj
from tokenmill.runtime.model_files import ModelFiles
from tokenmill.runtime.settings import Settings
from tokenmill.weights.gguf.companions import Companions

SPLIT = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m.f16.gguf", "m-BF16.gguf"]
NAMES += ["mmproj-F16.gguf", "a-Q4_0.gguf", "b-Q4_0.gguf", "m-Q6_K-00001-of-00002.gguf", *SPLIT]
NAMES += ["m-iq4_xs-imat.gguf", "m-Q4_K_M-imat.gguf", "m-Imatrix-Q5_K_M.gguf", "m-imatrix.gguf"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    metadata, tensors, _ = convert("llama2")
    # A header that takes several requests, and weights that are much larger.
    metadata |= tokenizer_metadata() | {"general.description": "a" * 100_000}
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = (np.ones((8000, 64), np.float32), "F32")
    (folder / "Q8_0").mkdir()
    write_gguf(folder / "m-Q4_K_M.gguf", metadata, tensors)
    write_gguf(folder / "Q8_0" / "m-Q8_0.gguf", metadata, tensors, split_max_tensors=12)
    write_gguf(folder / "m-Q2_K.gguf", metadata | {"tokenizer.ggml.pre": "homemade"}, tensors)
    return contents(folder) | {"config.json": CONFIG, "mmproj-Q8_0.gguf": b"x", "LICENSE": b"x"}


@pytest.fixture
def hub(hub, files):
    hub.models["test/gguf"] = files
    return hub


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("IQ4_XS", ["m-iq4_xs-imat.gguf"]),
        ("Q5_K_M", ["m-Imatrix-Q5_K_M.gguf"]),
        ("m-imatrix.gguf", "no GGUF file"),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
        ("b-Q4_0.gguf", ["b-Q4_0.gguf"]),
        ("Q2_K", "no GGUF file for Q2_K.*m-BF16.gguf"),
        ("Q4_0", "2 GGUF files for Q4_0.*among a-Q4_0.gguf, b-Q4_0.gguf"),
        ("Q6_K", "lacks m-Q6_K-00002-of-00002.gguf"),
    ],
)
def test_a_tag_names_one_model(tag, expected):
    if isinstance(expected, list):
        assert choose_gguf(NAMES, tag, "org/repo") == expected
    else:
        with pytest.raises(SetupError, match=expected):
            choose_gguf(NAMES, tag, "org/repo")


def test_a_file_or_a_folder_names_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = tmp_path / "weights"
    (weights / "Q8_0").mkdir(parents=True)
    for name in [*SPLIT, "mmproj-F16.gguf", "config.json", "sha256-0a"]:
        (weights / name).write_bytes(b"GGUF")
    for setting in (None, "weights", f"weights/{SPLIT[1]}", "weights:q8_0"):
        assert choose_model(setting) == weights / SPLIT[0]
    assert choose_model("weights/sha256-0a") == weights / "sha256-0a"
    with pytest.raises(SetupError, match=r"names the file .*typo\.gguf, which does not exist"):
        choose_model("weights/typo.gguf")
    (weights / "model.safetensors").touch()
    assert choose_model(None) == weights


def test_download_fetches_only_the_model_asked_for_and_replaces_the_last(hub, files, tmp_path):
    weights = tmp_path / "weights"
    for model, names in (("test/gguf:Q8_0", SPLIT), ("test/gguf", ["m-Q4_K_M.gguf"])):
        download("test/single", None, weights)
        hub.sent = {}
        download(model, None, weights)
        download(model, None, weights)
        assert contents(weights) == {name: files[name] for name in names}
        assert set(hub.sent) == {*names, "mmproj-Q8_0.gguf"}  # Its header shows the damage.
        assert choose_model(str(weights)) == weights / names[0]
    download("test/single", None, weights)
    assert contents(weights) == SINGLE


def test_a_cut_off_download_resumes_and_no_other_file_is_replaced(hub, files, tmp_path):
    hub.serve_bytes = 2**20
    with pytest.raises(SetupError, match="it resumes"):
        download("test/gguf:Q4_K_M", None, tmp_path)
    with pytest.raises(SetupError, match="did not finish"):
        choose_model(str(tmp_path))
    hub.serve_bytes, hub.sent = None, {}
    (tmp_path / "mine.gguf").write_bytes(b"mine")
    with pytest.raises(SetupError, match=r"mine\.gguf.*Move them away"):
        download("test/gguf:Q4_K_M", None, tmp_path)
    (tmp_path / "mine.gguf").unlink()
    download("test/gguf:Q4_K_M", None, tmp_path)
    assert served_name(tmp_path / "m-Q4_K_M.gguf") == "test/gguf:Q4_K_M"
    assert contents(tmp_path) == {"m-Q4_K_M.gguf": files["m-Q4_K_M.gguf"]}


def test_a_cached_model_needs_no_hub(hub, files):
    path = find_model("test/gguf:Q8_0")
    assert contents(path.parents[1]) == {name: files[name] for name in SPLIT}
    hub.num_requests = 0
    assert (find_model("test/gguf:Q8_0"), hub.num_requests) == (path, 0)
    assert find_model("test/gguf:Q4_K_M").read_bytes() == files["m-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("test/gguf:Q2_K", "not fetched. test/gguf/m-Q2_K.gguf has the pre-tokenizer 'homemade'"),
        ("test/gguf:Q5_0", "no GGUF file for Q5_0"),
        ("test/single:Q4_0", "has no GGUF file"),
        ("test/missing:Q4_0", "no such model"),
    ],
)
def test_a_model_that_could_not_be_served_is_refused_early(hub, tmp_path, model, complaint):
    with pytest.raises(SetupError, match=complaint):
        download(model, None, tmp_path / "weights")
    assert sum(size for name, size in hub.sent.items() if "mmproj" not in name) <= 2**18
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_model_is_described_without_its_weights(hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    with model_without_weights("test/gguf:Q8_0") as path:
        assert open_checkpoint(path).tensors["lm_head.weight"].shape == (8000, 64)
        assert not path.read_bytes()[2**20 :].strip(b"\0")
    with model_without_weights("test/single") as path:
        assert contents(path) == {"config.json": CONFIG}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A repository whose best-named mmproj file is another model's."""
    file = save_both(tmp_path_factory.mktemp("seeing"), "gemma3")[1]
    tower = (MMPROJ / "gemma3.gguf").read_bytes()
    return {
        f"Q4_K_M/{file.name}": file.read_bytes(),
        "mmproj-F16.gguf": tower,
        "chat_template.jinja": b"{{ messages[0].content }}",
        "mmproj-BF16.gguf": (MMPROJ / "idefics3.gguf").read_bytes(),
        "mmproj-Q8_0.gguf": tower,
    }


def test_a_model_comes_with_its_template_and_the_best_mmproj_that_fits(hub, seeing, tmp_path):
    hub.models["test/seeing"], wanted = seeing, dict(list(seeing.items())[:3])
    with model_without_weights("test/seeing") as path:
        assert plan_mmproj(path).path.name == "mmproj-F16.gguf"
    download("test/seeing", None, weights := tmp_path / "weights")
    assert contents(weights) == wanted
    assert plan_mmproj(choose_model(str(weights))).path == weights / "mmproj-F16.gguf"
    assert contents((path := find_model("test/seeing")).parents[1]) == wanted
    hub.num_requests = 0
    assert (find_model("test/seeing"), hub.num_requests) == (path, 0)
    download("test/single", None, weights)
    assert contents(weights) == SINGLE


def test_an_mmproj_that_cannot_be_run_is_not_fetched_or_asked_for_again(hub, seeing, caplog):
    hub.models["test/blind"] = {name: each for name, each in seeing.items() if "Q4" in name}
    hub.models["test/blind"]["mmproj-BF16.gguf"] = seeing["mmproj-BF16.gguf"]
    assert len(contents((path := find_model("test/blind")).parents[1])) == 1
    assert "will take no images" in caplog.text
    hub.num_requests = 0
    assert (find_model("test/blind"), hub.num_requests) == (path, 0)


@pytest.mark.parametrize("refused", ["", "mmproj"])
def test_a_cached_model_is_served_while_its_mmproj_cannot_be_had(hub, seeing, refused):
    hub.models["test/seeing"] = seeing
    tower = (path := find_model("test/seeing")).parents[1] / "mmproj-F16.gguf"
    tower.resolve().unlink()
    tower.unlink()
    hub.refusal = 403, lambda method, url: refused in url
    assert (find_model("test/seeing"), tower.exists()) == (path, False)
    with model_without_weights("test/seeing") as described:
        assert described.name == path.name
    hub.refusal = None
    assert (find_model("test/seeing"), tower.exists()) == (path, True)


@pytest.fixture(params=["download", "cache"])
def get(request, hub, seeing, tmp_path):
    """Each way to get a model. It gives the names of the files that go with it."""
    hub.models["test/seeing"] = seeing

    def get():
        if request.param == "cache":
            folder = find_model(f"test/seeing:Q4_K_M@{COMMIT}").parents[1]
        else:
            download("test/seeing", None, folder := tmp_path / "weights")
        return sorted(name for name in contents(folder) if "/" not in name)

    return get


WHOLE = ["chat_template.jinja", "mmproj-F16.gguf"]


@pytest.mark.parametrize(("refused", "left"), [("mmproj", WHOLE[:1]), ("jinja", WHOLE[1:])])
def test_a_refused_companion_is_left_out_until_it_can_be_had(hub, get, refused, left, caplog):
    hub.refusal = 403, lambda method, url: refused in url
    assert get() == left
    assert "which is refused (HTTP 403)" in caplog.text
    hub.refusal = None
    assert get() == WHOLE


def test_the_next_best_mmproj_stands_in_for_a_refused_one(hub, get):
    hub.refusal = 404, lambda method, url: method == "GET" and "-F16" in url
    assert get() == [WHOLE[0], "mmproj-Q8_0.gguf"]


@pytest.mark.parametrize("good_requests", [0, 3])
def test_a_passing_fault_leaves_no_blind_model(hub, get, good_requests):
    """The first three requests are for the headers."""
    count = itertools.count()
    hub.refusal = (
        503,
        lambda verb, url: verb == "GET" and "mmproj" in url and next(count) >= good_requests,
    )
    with pytest.raises(SetupError, match="HTTP 503"):
        get()
    hub.refusal = None
    assert get() == WHOLE


def test_a_draft_model_comes_alone(hub, seeing, tmp_path):
    hub.models["test/seeing"] = seeing
    download("test/single", None, tmp_path / "weights", draft_model="test/seeing")
    draft = ModelFiles.find(find_model("test/single"), Settings(draft_model="test/seeing")).draft
    assert set(hub.sent) & set(seeing) == {f"Q4_K_M/{draft.name}"}
    assert plan_mmproj(find_model("test/seeing")).path.name == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("models", "towers"),
    [
        (
            "g-4b-it-UD-Q4_K_XL g-4b-it-UD-TQ1_0 BF16/g-4b-it-BF16-00001-of-00002 imatrix_unsloth",
            "mmproj-BF16 mmproj-F16 mmproj-F32",
        ),
        (
            "o_g-4b-Q8_0/o_g-4b-Q8_0-00001-of-00002 o_g-4b-Q4_K_L o_g-4b-Q4_0_4_4 o_g-4b-imatrix",
            "mmproj-o_g-4b-bf16 mmproj-o_g-4b-f16",
        ),
        ("g-4b-it-Q4_K_M g-4b-it-f16", "mmproj-model-f16"),
        ("G-4B-Q4_K_M G-4B-MXFP4_MOE", "mmproj-G-4B-BF16 mmproj-G-4B-Q8_0"),
        ("g-4b.Q4_K_S g-4b.i1-IQ3_XXS", "g-4b.mmproj-f16 g-4b.mmproj-Q8_0"),
    ],
    ids=["unsloth", "bartowski", "ggml-org", "lmstudio-community", "mradermacher"],
)
def test_the_publishers_layouts(models, towers):
    models, towers = ([f"{name}.gguf" for name in each.split()] for each in (models, towers))
    for model in (name for name in models if "imatrix" not in name):
        found = Companions(towers + models, model)
        assert (found.is_alone, found.mmprojs) == (True, towers)
