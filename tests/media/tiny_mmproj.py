"""Tiny vision models whose towers llama.cpp's converter has written to mmproj/.

`python -m benchmarks.converter --mmproj` writes those files again.
"""

import shutil
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.models.checkpoints import edit_tensors
from tests.support.gguf_files import convert, tokenizer_metadata, write_gguf
from tests.support.tokenizers import byte_level_pipeline

MMPROJ = Path(__file__).with_name("mmproj")

_VOCAB_SIZE = 448
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
)
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.6]}
_QWEN = _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_QWEN |= {"hidden_size": 8}
_QWEN_IMAGES = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 4096, "longest_edge": 2**20}}
_GEMMA4 = _LAYERS | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 96}
_GEMMA4_TOKENS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>"}
_GEMMA4_TOKENS |= {"eoi_token_id": "<image|>"}

KINDS = {
    "llava": (
        "llama2",
        {
            "vision_config": _LAYERS
            | {"model_type": "clip_vision_model", "image_size": 16, "num_hidden_layers": 3}
        },
        "Llava",
        _HALVES | {"size": {"shortest_edge": 16}, "crop_size": 16, "do_pad": True},
        {"image_token_index": "<unk>"},
    ),
    "idefics3": (
        "llama2",
        {"vision_config": _LAYERS | {"image_size": 16}, "scale_factor": 2},
        "Idefics3",
        _HALVES | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        {"image_token_id": "<image>"},
    ),
    "gemma3": (
        "gemma3",
        {
            "vision_config": _LAYERS | {"image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "Gemma3",
        _HALVES | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        {
            "boi_token_index": "<start_of_image>",
            "image_token_index": "<image_soft_token>",
            "eoi_token_index": "<end_of_image>",
        },
    ),
    "gemma4": (
        "gemma4_moe",
        {"vision_config": _GEMMA4 | {"standardize": True}},
        "Gemma4",
        {"patch_size": 4},
        _GEMMA4_TOKENS,
    ),
    "gemma4-small": (
        "gemma4",
        {"vision_config": _GEMMA4 | {"use_clipped_linears": True}},
        "Gemma4",
        {"patch_size": 4},
        _GEMMA4_TOKENS,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
            | {"mm_posemb_size": 40},
            "audio_config": {"audio_embed_dim": 8},
        },
        "Gemma4",
        {"patch_size": 2},
        _GEMMA4_TOKENS,
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"vision_config": _QWEN | {"deepstack_visual_indexes": [1]}},
        "Qwen2VL",
        _QWEN_IMAGES,
        {"image_token_id": "<|image_pad|>"},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {"vision_config": _QWEN | {"deepstack_visual_indexes": []}},
        "Qwen2VL",
        _QWEN_IMAGES,
        {"image_token_id": "<|image_pad|>"},
    ),
}
"""Each has its language model, config keys, image processor and its settings, and tokens. What an
mmproj file does not say is as in the published models."""


def save_tiny_vision(folder, kind, language_model, token_id=lambda token: 0):
    """Saves the whole model in safetensors. The tower's weights depend on their names alone."""
    _, keys, name, settings, tokens = KINDS[kind]
    text = language_model.config.to_dict()
    if kind == "qwen3_vl":  # Its language model has no class of its own that generates.
        text["model_type"] = "qwen3_vl_text"
    if kind in ("gemma4", "gemma4_unified"):
        text["use_bidirectional_attention"] = "vision"
    config = transformers.AutoConfig.for_model(
        kind.removesuffix("-small"),
        text_config=text,
        tie_word_embeddings=text["tie_word_embeddings"],
        pad_token_id=0,
        **{key: dict(each) if isinstance(each, dict) else each for key, each in keys.items()},
        **{key: token_id(token) or 0 for key, token in tokens.items()},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, values in model.state_dict().items():
        noise = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(values.shape)
        if key.endswith(("_min", "_max")):
            values.fill_((1.5 + 0.1 * noise) * (-1 if key.endswith("_min") else 1))
        elif values.ndim == 1:
            values.copy_(torch.tensor(0.2 * noise + (not key.endswith("bias"))))
        else:
            values.copy_(torch.tensor(noise * values[0].numel() ** -0.5))
        if kind == "llava":  # Its converter always rounds the matrices of the ends to float16.
            values.copy_(values.half())
    body = model.model.text_model if kind == "idefics3" else model.model.language_model
    body.load_state_dict(language_model.model.state_dict())
    model.lm_head.load_state_dict(language_model.lm_head.state_dict())
    model.save_pretrained(folder)
    if kind == "gemma3":  # The converter knows only the names of the published files.
        short, long = "vision_tower.", "vision_tower.vision_model."
        edit_tensors(folder, lambda old: {k.replace(short, long): v for k, v in old.items()})
    package = "qwen2_vl" if name == "Qwen2VL" else name.lower()
    module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    getattr(module, f"{name}ImageProcessorPil")(**settings).save_pretrained(folder)
    return model


def save_both(folder, kind, without=()):
    """Gives the model's folder in safetensors, and its GGUF file, with the mmproj beside it."""
    name, *_, tokens = KINDS[kind]
    spellings = list(tokens.values())
    pipeline = byte_level_pipeline(["<pad>", *(each for each in spellings if each not in without)])
    sizes = {"vocab_size": _VOCAB_SIZE, "max_position_embeddings": 2048}
    sizes |= {"vocab_size_per_layer_input": _VOCAB_SIZE} if name == "gemma4" else {}
    metadata, tensors, language_model = convert(name, **sizes)
    placeholder = spellings[0 if kind == "gemma3" else len(spellings) // 2]
    template = _TEMPLATE.replace("PICTURE", placeholder)

    save_tiny_vision(whole := folder / "whole", kind, language_model, pipeline.token_to_id)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<|end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(whole)

    (folder / "gguf").mkdir()
    metadata |= tokenizer_metadata(pipeline, size=_VOCAB_SIZE)
    metadata |= {"general.name": f"Tiny {kind}", "tokenizer.chat_template": template}
    shutil.copy(MMPROJ / f"{kind}.gguf", folder / "gguf" / "mmproj-F32.gguf")
    return whole, write_gguf(folder / "gguf" / "tiny-Q4_K_M.gguf", metadata, tensors)
