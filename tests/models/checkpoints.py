"""Ways in which these tests load and alter a checkpoint."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import randomize, tiny_config
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loader import ModelOptions, load_model

FLOAT32_ROUNDING = 2e-4
"""Between two orders of summing. A mistake in a tiny model moves logprobs by 0.01 and more."""


def load(folder, backend="reference", **options):
    return load_model(folder, ModelOptions(BackendOptions(backend), **options))


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in without
    }
    path.write_text(json.dumps(config | changes))
    return folder


def edit_tensors(folder, edit):
    """`edit` takes the tensors by name, and gives those to store in their place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, {"format": "pt"})
    return folder


def save_tiny_vision_model(folder, wrapper, name, **saving):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    if wrapper == "llava":
        tower["model_type"] = "clip_vision_model"
    if wrapper == "mistral3":
        tower["head_dim"] = 8
    if wrapper.startswith("qwen"):
        tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2}
        tower |= {"out_hidden_size": 72, "num_position_embeddings": 16, "patch_size": 2}
        tower |= {"deepstack_visual_indexes": [0, 1]} if "vl" in wrapper else {}
    if wrapper.startswith("gemma4"):
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        tower |= {"position_embedding_size": 16, "patch_size": 2}
    if wrapper == "kimi_k25":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        tower |= {"num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=tiny_config(name).to_dict(), vision_config=tower, mm_tokens_per_image=4
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, **saving)
    return folder
