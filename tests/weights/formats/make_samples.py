"""Fills samples/ with one tiny model as each tool quantizes and saves it.

The tools are large, and slow transformers' imports once installed, so their files are kept. To make
them again: `pip install bitsandbytes==0.51.0 torchao==0.18.0 auto-round==0.16.1`, and run this.
Beside each model is what its matrices make of `probe`, once the tool has loaded and widened them.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import bitsandbytes as bnb
import torch
import torchao.quantization as ao
import transformers
from auto_round import AutoRound
from safetensors.torch import save_file

SAMPLES = Path(__file__).with_name("samples")
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
load = transformers.AutoModelForCausalLM.from_pretrained


def four_bits(kind, **options):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **options)


CONFIGS = {
    "bnb-nf4": four_bits("nf4"),
    "bnb-nf4-nested": four_bits(
        "nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage="bfloat16",
        llm_int8_skip_modules=["lm_head", "model.layers.0.self_attn"],
    ),
    "bnb-fp4": four_bits("fp4"),
    "bnb-int8": transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao-int8": transformers.TorchAoConfig(ao.Int8DynamicActivationInt8WeightConfig()),
    "torchao-fp8": transformers.TorchAoConfig(
        ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    ),
    "torchao-mixed": transformers.TorchAoConfig(
        ao.FqnToConfig(
            {
                "_default": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(16)),
                "re:.*up_proj": ao.Float8WeightOnlyConfig(),
                DOWN: None,
            }
        )
    ),
}
SCHEMES = {
    "auto-round-nvfp4": {"scheme": "NVFP4"},
    "auto-round-fp8": {"scheme": "FP8_STATIC"},
    "auto-round-mx": {"scheme": "MXFP4", "layer_config": {UP: "MXFP8", DOWN: "BF16"}},
}


def tiny_model(width):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": width, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() == 2:  # Rows of unlike sizes show a scale that is in the wrong place.
            weight.normal_().mul_((0.3 + torch.rand(len(weight), 1)) / weight.shape[1] ** 0.5)
    return model.bfloat16()


def widen(layer):
    if hasattr(layer, "dequant_weight_online"):
        return layer.dequant_weight_online()
    if isinstance(layer, bnb.nn.Linear4bit):
        layer.weight.quant_state.dtype = torch.float32
        data = layer.weight.data.view(torch.uint8).view(-1, 1)
        return bnb.functional.dequantize_4bit(data, layer.weight.quant_state)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    is_plain = not hasattr(layer.weight, "qdata")
    return layer.weight if is_plain else layer.weight.dequantize(torch.float32)


def make(name, scratch):
    # Nested scales come in blocks of 16,384 weights.
    tiny_model(width := 544 if "nested" in name else 96).save_pretrained(scratch)
    if name in CONFIGS:
        model = load(scratch, quantization_config=CONFIGS[name], device_map="cpu")
        model.save_pretrained(saved := scratch / "saved")
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        data = {"dataset": [torch.arange(32)[None]], "nsamples": 1, "seqlen": 32, "batch_size": 1}
        tool = AutoRound(load(scratch), tokenizer, iters=0, **data, **SCHEMES[name])
        tool.quantize_and_save(str(scratch / "saved"), format="auto_round")
        saved = next(scratch.glob("saved/**/config.json")).parent
    (folder := SAMPLES / name).mkdir(parents=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(saved / file, folder / file)
    products = {"probe": (probe := torch.randn(width, 2))}
    for module, layer in load(folder, device_map="cpu").named_modules():
        if module.endswith("_proj"):
            weight = widen(layer).float()
            products[f"{module}.weight"] = weight @ probe[: weight.shape[1]]
    save_file(products, folder / "products.safetensors")


if __name__ == "__main__":
    shutil.rmtree(SAMPLES, ignore_errors=True)
    # torchao wants a card for FP8 activations, though only to run them.
    with patch("torchao.quantization.quant_api._check_hardware_support"):
        for name in [*CONFIGS, *SCHEMES]:
            with TemporaryDirectory() as scratch:
                make(name, Path(scratch))
