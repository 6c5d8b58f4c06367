"""LoRA adapters with random weights that are large enough for a mistake to show."""

import json
import re
import warnings

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import load_oracle

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def save_with_peft(folder, base, seed=0, vocab_size=None, kind="LoraConfig", **config):
    """Gives the oracle: the adapter as peft loads it from `folder`, on `base` in float32.

    All that peft would train is moved. With `vocab_size`, the tables are resized first.
    """
    import peft

    def resized():
        model = load_oracle(base)
        if vocab_size:
            tables = model.get_input_embeddings(), model.get_output_embeddings()
            size, means = len(tables[0].weight), [each.weight.mean(dim=0) for each in tables]
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
            # As by default, but for noise that no saved file would have.
            for get, mean in zip(("input", "output"), means, strict=True):
                getattr(model, f"get_{get}_embeddings")().weight.data[size:] = mean
        return model

    if kind == "LoraConfig":
        config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    generator = torch.Generator().manual_seed(seed)
    # peft warns of tied tables, and of each that it saves.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(resized(), getattr(peft, kind)(task_type="CAUSAL_LM", **config))
        for name, weight in model.named_parameters():
            if weight.requires_grad and re.search(r"lora_(\w+_)?[AB]", name) and weight.dim() == 2:
                weight.copy_(_factor(weight.shape, generator) * (8 if "embedding_A" in name else 1))
            elif weight.requires_grad:
                spread = weight.square().mean().sqrt().clamp(min=0.2)
                weight += torch.randn(weight.shape, generator=generator) * spread / 4
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(resized(), folder).eval()


def random_factors(shapes, rank=4, seed=0, prefix="base_model.model.model."):
    """A file's tensors. `shapes` has `(out, in)` by projection, as `ModelInfo.adapter_shapes`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{prefix}{name}.lora_{factor}.weight": _factor(shape, generator)
        for name, (num_out, num_in) in shapes.items()
        for factor, shape in (("A", (rank, num_in)), ("B", (num_out, rank)))
    }


def write_adapter(folder, tensors, **config):
    """In PEFT's format, without the seconds that importing it takes. Returns `folder`."""
    rank = next((len(tensor) for key, tensor in tensors.items() if "lora_A" in key), 4)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | config
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    return folder


def _factor(shape, generator):
    return torch.randn(shape, generator=generator) * 0.6 * shape[1] ** -0.5
