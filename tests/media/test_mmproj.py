"""A GGUF model sees through its mmproj file as the same model does from safetensors."""

import gc
import json
import shutil
import weakref
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from tests.media.asking import ask, serving
from tests.media.pictures import data_url, noise
from tests.media.refusals import refused
from tests.media.tiny_mmproj import KINDS, MMPROJ, save_both
from tests.support.gguf_files import quantize, write_gguf
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.checkpoint import read_text_config
from tokenmill.models.inspection import inspect_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.vision.family import NoVisionError
from tokenmill.models.vision.loader import _family_of, load_encoder, plan_mmproj
from tokenmill.tokenizer.tokenizer import load_tokenizer
from tokenmill.weights.gguf.mmproj import find_mmproj

CPU, OPTIONS = torch.device("cpu"), ModelOptions(BackendOptions("reference"))
OWN = "mmproj-F32.gguf"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda kind: save_both(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def copy(tiny, tmp_path):
    def make(kind):
        file = tiny(kind)[1]
        return shutil.copytree(file.parent, tmp_path / "copy") / file.name

    return make


def rewrite(path, changes=(), edit=lambda tensors: tensors, to=None):
    reader = gguf.GGUFReader(path)
    fields = {key: each.contents() for key, each in reader.fields.items() if "GGUF" not in key}
    tensors = edit(
        {each.name: (each.data.copy(), each.tensor_type.name) for each in reader.tensors}
    )
    kept = {key: each for key, each in (fields | dict(changes)).items() if each is not None}
    write_gguf(to or path, kept, tensors)


def about_a_picture(model, backend="reference"):
    with serving(model, backend=backend) as service:
        return ask(service, image=data_url(noise(30, 50)), prompt="What is this?", min_tokens=8)


@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_is_that_of_the_safetensors_and_inspect_counts_the_tower(tiny, kind):
    expected, found = map(about_a_picture, tiny(kind))
    assert (found.prompt_ids, found.ids) == (expected.prompt_ids, expected.ids)
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    if kind not in ("gemma4_unified", "llava"):  # Their folders also have parts that never run.
        whole, file = (inspect_model(each, OPTIONS) for each in tiny(kind))
        assert file.notes[-2:] == (f"It takes images, through {OWN}.", whole.notes[-1])
        assert file.weight_bytes == pytest.approx(whole.weight_bytes, rel=0.002)


def test_gemma_3_as_early_files_have_it(tiny, tmp_path):
    """Without the image token, with the MLP's names swapped, and in 16 bits."""

    def as_early(tensors):
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        return {
            ".".join(swap.get(part, part) for part in name.split(".")): (
                (quantize(data, "F16"), "F16") if data.ndim > 1 else (data, kind)
            )
            for name, (data, kind) in tensors.items()
        }

    whole, file = save_both(tmp_path, "gemma3", without=["<image_soft_token>"])
    rewrite(file.with_name(OWN), {"general.file_type": 1}, as_early)
    tower = load_encoder(file, CPU, BackendOptions("cpu"))
    expected = load_encoder(whole, CPU)
    pixels = torch.randint(256, (3, 30, 50), generator=torch.Generator().manual_seed(0)).byte()
    ours, theirs = (each.encode(each.cut(pixels.numpy())) for each in (tower, expected))
    tower.close()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert len(about_a_picture(file, "cpu").ids) == 8


def test_llava_s_first_files_name_no_projector(copy):
    rewrite((file := copy("llava")).with_name(OWN), {"clip.projector_type": None})
    assert plan_mmproj(file).config["model_type"] == "llava"


SMALL = {"size": {"shortest_edge": 64, "longest_edge": 640}}


@pytest.mark.parametrize(
    ("kind", "settings", "side"),
    [
        ("qwen3_5_moe", SMALL, 24),
        ("qwen3_5_moe", {"min_pixels": 64, "max_pixels": 640}, 24),
        ("gemma3", {"size": {"height": 8, "width": 8}}, 32),
    ],
)
def test_settings_beside_the_file_limit_a_picture_if_the_tower_allows(copy, kind, settings, side):
    (file := copy(kind)).with_name("preprocessor_config.json").write_text(json.dumps(settings))
    pixels = torch.zeros(3, 64, 64, dtype=torch.uint8).numpy()
    assert load_encoder(file, CPU).cut(pixels).pixels.shape == (1, 3, side, side)


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PUBLISHED = {
    "gemma3": (
        {"image_size": 896, "patch_size": 14, "projector.scale_factor": None},
        {"size": {"height": 896, "width": 896}, "resample": 2, "do_pan_and_scan": None},
    ),
    "qwen3_vl": (
        {"patch_size": 16},
        {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16},
    ),
}
"""What the mmproj files of Gemma 3 and Qwen3-VL say, and then their preprocessor_config.json."""


@pytest.mark.parametrize("kind", PUBLISHED)
def test_pictures_are_prepared_as_the_published_settings_say(copy, kind):
    stated, settings = PUBLISHED[kind]
    changes = {f"clip.vision.{key}": value for key, value in (stated | HALVES).items()}
    rewrite((file := copy(kind)).with_name(OWN), changes)
    family = _family_of(find_mmproj(file, read_text_config(file)), "meta")
    ours, theirs = family.processor, type(family.processor).from_dict(settings | HALVES)
    for key in ("size", "resample", "rescale_factor", "do_rescale", "do_normalize", *HALVES):
        assert getattr(ours, key) == getattr(theirs, key)
    for height, width in ((30, 50), (300, 1500)):
        pixels = np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)
        found, family.processor = family.cut(pixels), theirs
        expected, family.processor = family.cut(pixels), ours
        assert np.array_equal(found.pixels, expected.pixels)
        assert kind != "gemma3" or len(found.token_ids) == 258


def drop(name):
    return lambda tensors: {key: each for key, each in tensors.items() if key != name}


def add(name):
    return lambda tensors: tensors | {name: tensors["v.post_ln.bias"]}


@pytest.mark.parametrize(
    ("kind", "spoil", "phrase"),
    [
        ("gemma3", lambda file: file.write_bytes(file.read_bytes()[:9000]), "is truncated"),
        ("gemma3", lambda file: shutil.copy(MMPROJ / "idefics3.gguf", file), "it is for idefics3"),
        ("gemma3", lambda file: rewrite(file, {"clip.projector_type": "ldp"}), "projector 'ldp'"),
        ("llava", lambda file: rewrite(file, {"clip.vision.image_grid_pinpoints": [16]}), "1.6"),
        ("gemma3", lambda file: rewrite(file, {"clip.vision.projection_dim": 96}), "width is 96"),
        ("gemma3", lambda file: rewrite(file, {"clip.vision.patch_size": 0}), "does not fit"),
        ("gemma3", lambda file: rewrite(file, {"clip.vision.block_count": 1}), "layers.1"),
        ("gemma3", lambda file: rewrite(file, edit=drop("v.post_ln.bias")), "post_layernorm"),
        ("gemma3", lambda file: rewrite(file, edit=add("v.pre_ln.bias")), "has no place"),
        ("qwen3_5_moe", lambda file: shutil.copy(MMPROJ / "qwen3_vl.gguf", file), "for Qwen3-VL"),
    ],
)
def test_a_file_that_cannot_be_run_leaves_the_model_its_text(copy, kind, spoil, phrase, caplog):
    spoil((file := copy(kind)).with_name(OWN))
    with serving(file, backend="reference") as service:
        assert len(ask(service, prompt="Hi", min_tokens=8).ids) == 8
        with refused("E1304", phrase):
            ask(service, image=data_url(noise(30, 50)), prompt="Hi")
    assert phrase in caplog.text
    assert str(file.parent) not in caplog.text
    found = inspect_model(file, OPTIONS)
    assert (found.served, phrase in found.notes[-1]) == ("tuned", True)


def test_a_tower_that_runs_out_of_memory_gives_it_back(copy, monkeypatch):
    made = []

    def fail(encoder):
        made.append(weakref.ref(encoder.family))
        encoder.itself = encoder  # As its hooks have it on a GPU, where it fails later.
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tokenmill.models.vision.encoder.Encoder._normalization", fail)
    file = copy("gemma3")
    gc.disable()
    try:
        with pytest.raises(NoVisionError, match=r"not used \(MemoryError"):
            load_encoder(file, CPU)
        assert made[0]() is None
    finally:
        gc.enable()


def test_a_model_without_the_image_token_or_the_memory_takes_no_images(copy, tmp_path, monkeypatch):
    file = save_both(tmp_path, "idefics3", without=["<image>"])[1]
    with pytest.raises(NoVisionError, match="has no token <image>"):
        load_encoder(file, CPU)
    monkeypatch.setattr("tokenmill.backends.machine.free_host_bytes", lambda: 50_000)
    with pytest.raises(NoVisionError, match="over half of the memory"):
        load_encoder(copy("gemma3"), CPU)


@pytest.mark.parametrize(
    ("towers", "neighbour", "chosen", "is_doubted"),
    [
        ({"mmproj-Q8_0": "Ours 4B", "mmproj-BF16": "ours-4b"}, None, "mmproj-BF16", False),
        ({"mmproj-BF16": "Theirs 4B", "mmproj-F32": "Ours 4B"}, "theirs", "mmproj-F32", False),
        (
            {"mmproj-theirs": "Ours 4B", "tiny.mmproj-Q8_0": "X"},
            "theirs",
            "tiny.mmproj-Q8_0",
            False,
        ),
        ({"mmproj-model-f16": "Its Base 4B"}, "tiny-UD-Q2_K_XL", "mmproj-model-f16", True),
        ({"mmproj-model-f16": "Theirs 4B"}, "theirs", None, True),
        ({"mmproj-theirs-f16": "Theirs 4B"}, None, None, True),
        ({"mmproj-F16": "Ours 30B A3B"}, None, None, True),
    ],
)
def test_whose_tower_it_is(copy, towers, neighbour, chosen, is_doubted):
    rewrite(file := copy("gemma3"), {"general.name": "Ours 4B"})
    file.with_name(OWN).unlink()
    for name, model in towers.items():
        rewrite(MMPROJ / "gemma3.gguf", {"general.name": model}, to=file.with_name(f"{name}.gguf"))
    if neighbour:
        file.with_name(f"{neighbour}.gguf").touch()
    if chosen:
        found = plan_mmproj(file)
        assert (found.path.stem, bool(found.notes)) == (chosen, is_doubted)
        return
    with pytest.raises(NoVisionError, match=r"made for .* rename it to mmproj-tiny-Q4_K_M.gguf"):
        plan_mmproj(file)
    file.with_name(f"{name}.gguf").rename(file.with_name("mmproj-tiny-Q4_K_M.gguf"))
    assert not plan_mmproj(file).notes


def test_only_a_folder_for_one_type_shares_the_files_above_it(copy):
    file = copy("gemma3")
    file.with_name("chat_template.jinja").write_text("{{ 1 }}")
    for name in ("UD-Q4_K_XL", "tiny-Q8_0", "other"):
        (folder := file.with_name(name)).mkdir()
        shutil.copy(file, inner := folder / file.name)
        assert ("It takes images" in str(inspect_model(inner, OPTIONS).notes)) == (name != "other")
        assert (load_tokenizer(inner).chat_templates["default"] == "{{ 1 }}") == (name != "other")


@pytest.mark.parametrize("other", ["other-Q8_0.gguf", "other-Q8_0/other-Q8_0.gguf"])
def test_a_template_among_several_models_does_not_replace_a_file_s_own(copy, caplog, other):
    file = copy("gemma3")
    file.with_name("chat_template.jinja").write_text("{{ 1 }}")
    (file.parent / other).parent.mkdir(exist_ok=True)
    (file.parent / other).touch()
    assert "m.role" in load_tokenizer(file).chat_templates["default"]
    assert "chat_template.jinja is not used" in caplog.text


def test_ollama_s_manifest_names_the_tower(tiny, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (tags := tmp_path / "manifests" / "hf.co" / "org" / "repo").mkdir(parents=True)
    shutil.copy(tiny("gemma3")[1], blobs / "sha256-0a")
    shutil.copy(MMPROJ / "gemma3.gguf", blobs / "sha256-0b")
    (tags / "damaged").write_text("[")
    for tag, model, tower in (("another", "0c", "0d"), ("latest", "0a", "0b")):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            for kind, digest in (("model", model), ("projector", tower))
        ]
        (tags / tag).write_text(json.dumps({"layers": layers}))
    assert plan_mmproj(blobs / "sha256-0a").path == blobs / "sha256-0b"
