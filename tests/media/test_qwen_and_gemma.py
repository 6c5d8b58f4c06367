"""Qwen's and Gemma's pictures, from inputs to logprobs, against transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from tests.media.asking import ask, serving
from tests.media.pictures import data_url, noise
from tests.media.refusals import refused
from tests.models.checkpoints import edit_tensors
from tests.support.adapters import save_with_peft
from tests.support.hub import model_folder
from tests.support.tiny_models import randomize, tiny_config
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.vision.loader import load_encoder, tower_bytes

CPU = torch.device("cpu")
PROMPT = "What is in the picture?"
PICTURES = [noise(90, 20, seed=1), noise(30, 50, seed=2)]
MARKS = ["<start>", "<picture>", "<end>"]
_SIZES = {"hidden_size": 32, "intermediate_size": 37, "patch_size": 4}
_QWEN_TOWER = _SIZES | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0, 1],
}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}
_SIGLIP = _SIZES | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "vision_use_head": False,
}
_GEMMA4_TOWER = _SIZES | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 256,
}
_GEMMA4_IMAGES = {"patch_size": 4, "max_soft_tokens": 70}
_QWEN = (_QWEN_TOWER, "Qwen2VL", _QWEN_IMAGES, "<start><picture><end>")

# The wrapper, its tower and its image processor, and what its template writes for a picture.
KINDS = {
    "qwen3_vl": ("qwen3_vl", *_QWEN),
    "qwen3_vl_moe": ("qwen3_vl_moe", *_QWEN),
    "qwen3_5": ("qwen3_5", *_QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", *_QWEN),
    "gemma3": ("gemma3", _SIGLIP, "Gemma3", {"size": {"height": 48, "width": 48}}, "<start>"),
    "gemma4": ("gemma4", _GEMMA4_TOWER, "Gemma4", _GEMMA4_IMAGES, "<picture>"),
    "gemma4_small": (
        "gemma4",
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        "Gemma4",
        _GEMMA4_IMAGES,
        "<picture>",
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70},
        "Gemma4",
        _GEMMA4_IMAGES,
        "<picture>",
    ),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder())
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    start, picture, end = tokenizer.convert_tokens_to_ids(MARKS)

    @cache
    def save(kind):
        wrapper, tower, name, settings, placeholder = KINDS[kind]
        folder, size = tmp_path_factory.mktemp(kind), len(tokenizer)
        sizes = {"vocab_size_per_layer_input": size} if wrapper == "gemma4" else {}
        sizes |= {"use_bidirectional_attention": None} if kind == "gemma4_small" else {}
        family = kind
        if kind == "gemma4_unified":
            family, sizes = "gemma4", {"model_type": "gemma4_unified_text"}
        ids = {"image_token_id": picture, "boi_token_id": start, "eoi_token_id": end}
        if kind == "gemma3":
            ids = {key.replace("_id", "_index"): value for key, value in ids.items()}
        config = transformers.AutoConfig.for_model(
            wrapper,
            text_config=tiny_config(family, vocab_size=size, **sizes).to_dict(),
            vision_config=dict(tower),
            mm_tokens_per_image=36,
            **ids,
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_config(
                config, attn_implementation="eager"
            )
        randomize(model).save_pretrained(folder)
        tokenizer.chat_template = (
            "{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
            "{% else %}{% for part in m.content %}{% if part.type == 'image' %}"
            + placeholder
            + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        )
        tokenizer.save_pretrained(folder)
        package = "qwen2_vl" if name == "Qwen2VL" else name.lower()
        module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        images = getattr(module, f"{name}ImageProcessorPil")(**settings)
        images.save_pretrained(folder)
        return SimpleNamespace(folder=folder, model=model, images=images, tokenizer=tokenizer)

    return save


def oracle_inputs(kind, tiny):
    """As transformers' processors lay them out. Those themselves need torchvision, for video."""
    pixels = dict(tiny.images(PICTURES, return_tensors="pt"))
    if kind == "gemma3":
        counts, margin = [36] * len(pixels.pop("num_crops")), "\n\n"
    elif kind.startswith("gemma4"):
        counts, margin = pixels.pop("num_soft_tokens_per_image"), ""
    else:
        counts, margin = pixels["image_grid_thw"].prod(-1) // 4, ""
    if kind == "gemma4_unified":
        pixels = _merged(tiny.images, pixels)
    shown = "".join(f"{margin}<start>{'<picture>' * int(n)}<end>{margin}" for n in counts)
    return tiny.tokenizer.encode(f"user\n{shown}{PROMPT}<|im_end|>"), pixels


def _merged(images, pixels):
    """As the unified model's processor: a token's nine patches become one square of pixels."""
    side, group = images.patch_size, images.pooling_kernel_size
    values = torch.zeros(len(PICTURES), images.max_soft_tokens, group, side, group, side, 3)
    places = torch.full((*values.shape[:2], 2), -1)
    for index, positions in enumerate(pixels["image_position_ids"]):
        num_columns = (int(positions[:, 0].max()) + 1) // group
        for patch, (x, y) in zip(pixels["pixel_values"][index], positions.tolist(), strict=True):
            if x >= 0:
                token = y // group * num_columns + x // group
                values[index, token, y % group, :, x % group] = patch.view(side, side, 3)
                places[index, token] = torch.tensor([x // group, y // group])
    return {"pixel_values": values.flatten(2), "image_position_ids": places}


def oracle_scores(tiny, prompt_ids, pixels, output_ids):
    token_ids = torch.tensor([prompt_ids + output_ids[:-1]])
    is_picture = (token_ids == tiny.tokenizer.convert_tokens_to_ids("<picture>")).long()
    is_gemma3 = tiny.model.config.model_type == "gemma3"
    types = {"token_type_ids" if is_gemma3 else "mm_token_type_ids": is_picture}
    if tiny.model.config.model_type == "gemma4_unified":
        # Its forward pass alone lets an image see ahead in full layers too, unlike Gemma 4's.
        embedded = tiny.model.get_input_embeddings()(token_ids)
        types["attention_mask"] = tiny.model.create_masks_for_generate(
            tiny.model.config, embedded, None, None, None, **types
        )
    with torch.no_grad():
        logits = tiny.model(input_ids=token_ids, use_cache=False, **types, **pixels).logits
    return logits[0, -len(output_ids) :].log_softmax(-1)


def about_pictures(service, pictures=PICTURES, **inputs):
    return ask(service, image=[data_url(each) for each in pictures], prompt=PROMPT, **inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_prompt_and_answer_are_those_of_transformers(tiny, kind):
    with serving(tiny(kind).folder, backend="reference") as service:
        answer = about_pictures(service)
    prompt_ids, pixels = oracle_inputs(kind, tiny(kind))
    assert answer.prompt_ids == prompt_ids
    expected = oracle_scores(tiny(kind), prompt_ids, pixels, answer.ids).max(dim=-1)
    assert answer.ids == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(answer.logprobs), expected.values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_an_adapter_that_trained_the_tower_too_is_served_as_the_model(tiny, kind, tmp_path):
    targets = r".*\.(q_proj|qkv|fc1|linear_fc2|embed_tokens)"
    oracle = save_with_peft(tmp_path, tiny(kind).folder, target_modules=targets)
    with serving(tmp_path, backend="reference") as service:
        answer = about_pictures(service)
    adapted = SimpleNamespace(**vars(tiny(kind)) | {"model": oracle})
    scores = oracle_scores(adapted, *oracle_inputs(kind, adapted), answer.ids)
    expected = scores[range(len(answer.ids)), answer.ids]
    torch.testing.assert_close(torch.tensor(answer.logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_the_kernels_agree_and_give_the_same_bytes_in_a_crowd_and_from_the_cache(tiny, kind):
    with serving(tiny(kind).folder, backend="cpu") as service, ThreadPoolExecutor(4) as callers:
        alone = about_pictures(service)
        crowd = [PICTURES[:1], PICTURES, PICTURES[::-1], [PICTURES[0], noise(30, 50, seed=3)]]
        _, again, _, other = callers.map(lambda each: about_pictures(service, each), crowd)
    assert (again.ids, again.logprobs) == (alone.ids, alone.logprobs) != (other.ids, other.logprobs)
    assert again.num_cached > 0
    scores = oracle_scores(tiny(kind), *oracle_inputs(kind, tiny(kind)), alone.ids)
    expected = scores[range(len(alone.ids)), alone.ids]
    torch.testing.assert_close(torch.tensor(alone.logprobs), expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4_small", "gemma4_unified"])
def test_a_tower_in_bfloat16_as_published_ones_run_on_a_gpu(tiny, kind, monkeypatch):
    exact = load_encoder(tiny(kind).folder, CPU)
    monkeypatch.setattr("tokenmill.models.vision.encoder.tower_dtype", lambda *_: torch.bfloat16)
    rounded = load_encoder(tiny(kind).folder, CPU)
    pixels = np.array(PICTURES[0]).transpose(2, 0, 1)
    expected, found = (each.encode(each.cut(pixels)) for each in (exact, rounded))
    assert found.dtype == torch.bfloat16
    assert (found - expected).norm() < 0.05 * expected.norm()
    with serving(tiny(kind).folder, backend="cpu") as service:
        assert len(about_pictures(service, min_tokens=8).ids) == 8


def test_gemma_3_s_tower_on_our_kernels_agrees_with_torch_and_can_be_stopped(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cpu.encoder._SLICE_SECONDS", 0)
    folder, pixels = tiny("gemma3").folder, np.array(PICTURES[0]).transpose(2, 0, 1)
    towers = load_encoder(folder, CPU), load_encoder(folder, CPU, BackendOptions("cpu"))
    assert "C kernels" in towers[1].description
    with pytest.raises(ZeroDivisionError):
        towers[1].encode(towers[1].cut(pixels), lambda: 1 / 0)
    expected, found = (each.encode(each.cut(pixels)) for each in towers)
    assert 0 < (found - expected).norm() < 2e-3 * expected.norm()


def test_qwen_refuses_a_picture_that_is_too_thin(tiny):
    with serving(tiny("qwen3_vl").folder) as service, refused("E1301", "200 times"):
        about_pictures(service, [noise(1, 201)])


def test_qwen_as_some_releases_of_transformers_saved_it(tiny, tmp_path):
    def rename(name):
        name = name.replace("language_model.", "language_model." * 3)
        return name.replace("model.visual.", "model.language_model.visual.")

    folder = shutil.copytree(tiny("qwen3_5").folder, tmp_path / "copy")
    edit_tensors(folder, lambda tensors: {rename(name): each for name, each in tensors.items()})
    with serving(folder, backend="reference") as service:
        answer = about_pictures(service)
    scores = oracle_scores(tiny("qwen3_5"), *oracle_inputs("qwen3_5", tiny("qwen3_5")), answer.ids)
    assert answer.logprobs == pytest.approx(scores.amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_inspection_counts_the_tower_that_is_loaded(tiny, kind):
    parts = load_encoder(tiny(kind).folder, CPU).family.parts.values()
    loaded = sum(each.nbytes for part in parts for each in part.parameters())
    assert tower_bytes(tiny(kind).folder, torch.float32, CPU) == loaded


@pytest.mark.parametrize("fault", ["image settings", "no tensor", "max_soft_tokens"])
def test_a_text_fine_tune_without_its_tower_is_served_for_text(tiny, tmp_path, fault):
    folder = shutil.copytree(tiny("gemma4").folder, tmp_path / "copy")
    if fault == "image settings":
        (folder / "preprocessor_config.json").unlink()
    elif fault == "max_soft_tokens":
        (folder / "preprocessor_config.json").write_text('{"max_soft_tokens": 1}')
    else:
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["num_hidden_layers"] += 1
        (folder / "config.json").write_text(json.dumps(config))
    with serving(folder) as service:
        assert len(ask(service, prompt=PROMPT, min_tokens=8).ids) == 8
        with refused("E1304", fault):
            about_pictures(service)
