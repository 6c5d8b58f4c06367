"""Tokens and embeddings against transformers, on tiny random checkpoints."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image

from tests.media.pictures import data_url, never, noise
from tests.media.refusals import refused
from tests.media.tiny_vision import IMAGE_TOKEN_ID, KINDS
from tokenmill.errors import SetupError

SIZES = [(64, 64), (100, 37), (37, 100), (1, 1), (3, 3), (300, 10), (1, 3)]


def embeddings_of(media, picture):
    (read,) = media.read_images([data_url(picture)], never)
    return torch.cat([span.embeddings for span in media.embed(read, 0, never)])


def expected_of(tiny, picture):
    inputs = tiny.processor(
        images=[picture], text="<image>", add_special_tokens=False, return_tensors="pt"
    )
    with torch.no_grad():
        features = tiny.model.get_image_features(inputs["pixel_values"], return_dict=True)
    return inputs["input_ids"][0].tolist(), torch.cat(list(features.pooler_output))


@pytest.fixture
def llava_copy(tiny_vision, tmp_path):
    return shutil.copytree(tiny_vision("llava").folder, tmp_path / "copy")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def rename_tensors(folder, rename):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_embeddings_are_those_of_transformers(tiny_vision, open_media, kind):
    tiny = tiny_vision(kind)
    media = open_media(tiny.folder)
    assert media.image_token_id == IMAGE_TOKEN_ID
    for size in [*SIZES, (3, 3)]:  # In the last, any axis could be the colours.
        token_ids, embeddings = expected_of(tiny, noise(*size))
        (picture,) = media.read_images([data_url(noise(*size))], never)
        spans = media.embed(picture, 10, never)
        assert list(picture.token_ids) == token_ids
        assert [place for span in spans for place in range(span.start, span.end)] == [
            place for place, token in enumerate(token_ids, 10) if token == IMAGE_TOKEN_ID
        ]
        assert len({span.digest for span in spans}) == len(spans)
        ours = torch.cat([span.embeddings for span in spans])
        torch.testing.assert_close(ours, embeddings, atol=1e-4, rtol=1e-4)


def test_a_tower_saved_from_inside_training_wrappers(tiny_vision, open_media, llava_copy):
    rename_tensors(llava_copy, lambda name: "module." + name.replace("tower.", "tower._orig_mod."))
    expected = expected_of(tiny_vision("llava"), noise())[1]
    ours = embeddings_of(open_media(llava_copy), noise())
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.only_if(torch.cuda.is_available())
@pytest.mark.parametrize("kind", ["llava", "idefics3"])
def test_the_tower_runs_on_cuda(tiny_vision, open_media, kind):
    tiny = tiny_vision(kind)
    media = open_media(tiny.folder, "cuda")
    assert "cuda" in media.description
    # cuDNN runs the float32 patch convolution in TF32.
    expected = expected_of(tiny, noise())[1]
    torch.testing.assert_close(embeddings_of(media, noise()), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("kind", ["llava", "llava-padded", "llava-siglip", "idefics3"])
@pytest.mark.parametrize("size", [(1, 65_535), (65_535, 2)])
def test_a_very_thin_picture_does_not_blow_up(tiny_vision, open_media, monkeypatch, kind, size):
    media = open_media(tiny_vision(kind).folder)
    resize = Image.Image.resize

    def resize_within_bounds(image, size, *args, **kwargs):
        assert max(image.width * image.height, size[0] * size[1]) <= 2**24
        return resize(image, size, *args, **kwargs)

    monkeypatch.setattr(Image.Image, "resize", resize_within_bounds)
    assert embeddings_of(media, noise(*size)).isfinite().all()


def test_taming_a_thin_picture_keeps_what_the_tower_sees(tiny_vision, open_media):
    tiny, thin = tiny_vision("llava"), noise(8, 1000)
    ours = embeddings_of(open_media(tiny.folder), thin)
    torch.testing.assert_close(ours, expected_of(tiny, thin)[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_tensor_names_of_other_releases_load(tiny_vision, open_media, llava_copy, prefix):
    def rename(name):
        tail = name.partition("vision_tower.")[2].removeprefix("vision_model.")
        return prefix + tail if tail else name

    rename_tensors(llava_copy, rename)
    expected = embeddings_of(open_media(tiny_vision("llava").folder), noise())
    assert torch.equal(embeddings_of(open_media(llava_copy), noise()), expected)


def test_a_missing_tensor_fails_set_up(open_media, llava_copy):
    rename_tensors(llava_copy, lambda name: name.replace("linear_2", "other"))
    with pytest.raises(SetupError, match=r"no tensor multi_modal_projector\.linear_2"):
        open_media(llava_copy)


def test_missing_image_settings_fail_set_up(open_media, llava_copy):
    for file in llava_copy.glob("*processor_config.json"):
        file.unlink()
    with pytest.raises(SetupError, match="image settings"):
        open_media(llava_copy)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "qwen2_vl"}, "vision family (qwen2_vl) is not supported"),
        ({"vision_config": {"model_type": "pixtral"}}, "vision tower (pixtral) is not supported"),
    ],
)
def test_a_family_that_we_do_not_know_refuses_images(open_media, llava_copy, changes, reason):
    edit_config(llava_copy, **changes)
    media = open_media(llava_copy)
    assert reason in media.description
    with refused("E1304", reason):
        media.read_images([data_url(noise())], never)


def test_a_text_model_refuses_images_without_fetching(open_media, tmp_path, web):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    media = open_media(tmp_path, allow_private_urls=True)
    with refused("E1304", "reads only text"):
        media.read_images([web.site().url(b"")], never)
    assert media.read_images([], never) == web.connections == []


def test_a_text_model_pays_nothing_for_images(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    script = """if True:
        import pathlib, sys, threading
        from tokenmill.media.media import Media, MediaOptions
        media = Media(pathlib.Path(sys.argv[1]), 8, "cpu", MediaOptions())
        heavy = {"PIL", "requests", "urllib3", "transformers", "torch._dynamo"}
        print(sorted(heavy & set(sys.modules)), threading.active_count())
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == "[] 1"
