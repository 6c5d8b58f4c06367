"""Tiny random vision checkpoints, saved by transformers, around SmolVLM's tokenizer."""

import json
from importlib import import_module

import torch
import transformers

from tests.support.hub import model_folder
from tests.support.tiny_models import randomize, tiny_config

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN_ID = 49190
HIDDEN_SIZE = 72

_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_SQUARE = {"height": 32, "width": 32}
_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
_TILED = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
_LLAVA = {"model_type": "llava", "vision_config": _TOWER | {"model_type": "clip_vision_model"}}
_IDEFICS3 = {"model_type": "idefics3", "vision_config": _TOWER, "scale_factor": 2}

KINDS = {
    "llava": (_LLAVA, "CLIP", _CROPPED),
    "llava-padded": (
        _LLAVA | {"vision_feature_layer": [1, -1]},
        "Llava",
        _CROPPED | {"do_pad": True},
    ),
    "llava-siglip": (
        _LLAVA
        | {
            "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
        },
        "Siglip",
        {"size": _SQUARE},
    ),
    "idefics3": (_IDEFICS3, "Idefics3", _TILED),
    "idefics3-whole": (_IDEFICS3, "Idefics3", _TILED | {"do_image_splitting": False}),
    "smolvlm": (_IDEFICS3 | {"model_type": "smolvlm"}, "SmolVLM", _TILED),
}


def save_tiny_vision(folder, kind, tokenizer):
    """Gives transformers' model and processor for the checkpoint."""
    settings, name, processor_settings = KINDS[kind]
    text = tiny_config("llama", vocab_size=len(tokenizer), hidden_size=HIDDEN_SIZE).to_dict()
    config = transformers.AutoConfig.for_model(
        **json.loads(json.dumps(settings)),
        text_config=text,
        image_token_id=IMAGE_TOKEN_ID,
        pad_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    # By module: transformers 5.17 takes some of these to need torchvision, and hides them.
    module = import_module("transformers.models.{0}.image_processing_pil_{0}".format(name.lower()))
    images = getattr(module, f"{name}ImageProcessorPil")(**processor_settings)
    template = json.loads((model_folder(SMOL_VLM) / "chat_template.json").read_text())
    if settings["model_type"] == "llava":
        processor = transformers.LlavaProcessor(
            images,
            tokenizer,
            patch_size=_TOWER["patch_size"],
            vision_feature_select_strategy=config.vision_feature_select_strategy,
            num_additional_image_tokens=int(name != "Siglip"),
            **template,
        )
    else:
        # SmolVLM's own processor lays out images in the same way, but needs torchvision for video.
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **template)
    processor.save_pretrained(folder)
    return model, processor
