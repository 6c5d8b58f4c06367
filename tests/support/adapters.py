"""LoRA adapters with random weights that are large enough for a mistake to show."""

import json

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import load_oracle

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def save_with_peft(folder, base, seed=0, **config):
    """Gives the oracle: the adapter as peft loads it from `folder`, on `base` in float32."""
    import peft

    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(load_oracle(base), peft.LoraConfig(task_type="CAUSAL_LM", **config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                weight.copy_(_factor(weight.shape, generator))
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load_oracle(base), folder).eval()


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
