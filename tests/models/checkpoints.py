"""Ways in which these tests load and alter a checkpoint."""

import json

from safetensors.torch import load_file, save_file

from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loading import ModelOptions, load_model

FLOAT32_ROUNDING = 2e-4
"""Between two orders of summing. A mistake in a tiny model moves logprobs by 0.01 and more."""


def load(folder, backend="reference", quantize=None, **options):
    return load_model(folder, ModelOptions(BackendOptions(backend, quantize), **options))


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
