"""Quantizes a saved tiny model in place, as each format's tools lay it out.

compressed-tensors writes its own. The others are written here from random codes, with plain loops
that share nothing with the readers.
"""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized import random_quantized
from tokenmill.weights.quantized import FP4_LEVELS

PROJECTIONS = r".*(_proj|_proj_qkv|_proj_z|\.w[123]|query_key_value|dense\w*)\.weight"


def quantize_folder(folder, pack, settings, pattern=PROJECTIONS):
    """Returns a folder beside it with the same weights in float32, for the oracle.

    `pack(weight, seed)` gives the tensors by suffix, and the matrix that they stand for.
    """
    widened = shutil.copytree(folder, folder.with_name(folder.name + "-widened"))
    floats = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    packed = dict(floats)
    for seed, name in enumerate(sorted(floats)):
        if re.fullmatch(pattern, name):
            tensors, floats[name] = pack(packed.pop(name), seed)
            stem = name.removesuffix("weight")
            packed |= {stem + key: each.contiguous() for key, each in tensors.items()}
    save_file(packed, folder / "model.safetensors")
    save_file({k: v.contiguous() for k, v in floats.items()}, widened / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return widened


def to_words(codes, bits):
    """Each row's codes as one stream of bits, lowest first, in int32."""
    stream = (codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").copy().view(np.int32))


def _integers(shape, seed, bits, group_size, symmetric=False, shuffled=False):
    generator, (num_rows, width) = torch.Generator().manual_seed(seed), shape
    groups = torch.arange(width) // (width if group_size == -1 else group_size)
    grid = (num_rows, int(groups[-1]) + 1)
    if shuffled:
        groups = groups[torch.randperm(width, generator=generator)]
    codes = torch.randint(1 << bits, shape, generator=generator)
    zeros = torch.randint(1 << bits, grid, generator=generator)
    if symmetric:
        zeros.fill_(1 << (bits - 1))
    scales = ((0.5 + torch.rand(grid, generator=generator)) * 2.5 / 2**bits / width**0.5).half()
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(group_size=32):
    def words(codes):
        interleaved = codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
        return to_words(interleaved, 4).view(codes.shape[1], -1)

    def pack(weight, seed):
        codes, zeros, scales, _, values = _integers(weight.shape, seed, 4, group_size)
        return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, values

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}


def gptq(bits=4, group_size=32, sym=False, desc_act=False, version="gptq"):
    def pack(weight, seed):
        codes, zeros, scales, groups, values = _integers(
            weight.shape, seed, bits, group_size, sym, desc_act
        )
        words = to_words(zeros.T, bits)
        if version == "gptq" and bits == 3:
            words = to_words((zeros.T - 1) % 8, bits)
        elif version == "gptq":  # As GPTQModel does it, with a borrow where a zero point is 0.
            words -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
        tensors = {"qweight": to_words(codes, bits).T, "qzeros": words}
        return tensors | {"scales": scales.T, "g_idx": groups.int()}, values

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return pack, settings | {"quant_method": "gptq", "checkpoint_format": version}


def fp8(block=None, by_row=False, key="weight_scale_inv", extra="input_scale"):
    def pack(weight, seed):
        num_rows, width = weight.shape[-2:]
        rows, columns = block or (1 if by_row else num_rows, width)
        grid = (*weight.shape[:-2], -(-num_rows // rows), -(-width // columns))
        scales = 0.01 * (0.5 + torch.rand(grid, generator=torch.Generator().manual_seed(seed)))
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        spread = spread[..., :num_rows, :width]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, key: scales if block or by_row else scales.view(())}
        return tensors | {extra: torch.tensor(3.0)}, codes.float() * spread

    return pack, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}


def modelopt_nvfp4():
    def pack(weight, seed):
        made = random_quantized("NVFP4", *weight.shape, seed)
        scales, whole = made.scales[0].values, made.scales[1].values[0, 0].clone()
        spread = scales.float().repeat_interleave(16, 1)[:, : weight.shape[1]] * whole
        codes = made.codes[:, ::2] | made.codes[:, 1::2] << 4
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}
        return tensors, torch.tensor(FP4_LEVELS)[made.codes.int()] * spread

    return pack, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def gpt_oss_mxfp4():
    """For `pattern=GPT_OSS_EXPERTS`. transformers' own function gives the floats."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(stack, seed):
        generator, (count, width, num_rows) = torch.Generator().manual_seed(seed), stack.shape
        shape = (count, num_rows, width // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, values

    return pack, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


GPT_OSS_EXPERTS = r".*experts\.(gate_up|down)_proj"


def compressed_tensors(preset, **changes):
    """One of the library's presets, with some of its weights' arguments changed."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import (
        QuantizationConfig,
        initialize_module_for_quantization,
        preset_name_to_scheme,
    )

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)

    def pack(weight, seed):
        generator = torch.Generator().manual_seed(seed)
        module = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
        module.weight.copy_(weight)
        initialize_module_for_quantization(module, scheme)
        bits, is_float = scheme.weights.num_bits, scheme.weights.type == "float"
        scale = 3 * weight.std() / ({4: 6, 8: 448}[bits] if is_float else 2 ** (bits - 1))
        scales = scale * 2.0 ** torch.randint(2, module.weight_scale.shape, generator=generator)
        if hasattr(module, "weight_global_scale"):
            # Exact in the bfloat16 that the library widens FP4 to.
            module.weight_global_scale.fill_(2.0 ** (4 + seed % 3))
            scales *= module.weight_global_scale
        module.weight_scale.data = 2 ** scales.log2().round() if bits == 4 and is_float else scales
        if not scheme.weights.symmetric:
            module.weight_zero_point.random_(-2, 2, generator=generator)
        compress_module(module)
        tensors = {key: each.clone() for key, each in module.state_dict().items()}
        decompress_module(module)
        return tensors, module.weight.detach().float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    return pack, config.model_dump(mode="json")
