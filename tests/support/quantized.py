"""Random quantized weights of every kind that a reader yields."""

import torch
from torch import bfloat16, float16, float32, int8, uint8

from tokenmill.weights.gguf import blocks
from tokenmill.weights.quantized import FP4_LEVELS, Factor, QuantizedFormat, QuantizedWeight
from tokenmill.weights.quantized import FactorFormat as F

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_PER_32, _PER_256 = F(float16, 32), F(float16, 256)


def _zero_points(name, bits, scale):
    return QuantizedFormat(name, bits, 0, (scale,), (F(uint8, scale.group_size, bits), scale))


def _with_mins(name, bits, small):
    return QuantizedFormat(name, bits, 0, (small, _PER_256), (small, _PER_256))


FORMATS = {
    each.name: each
    for each in [
        QuantizedFormat("Q8_0", 8, 128, (_PER_32,)),
        QuantizedFormat("Q4_0", 4, 8, (_PER_32,)),
        QuantizedFormat("Q4_1", 4, 0, (_PER_32,), (_PER_32,)),
        QuantizedFormat("Q5_0", 5, 16, (_PER_32,)),
        QuantizedFormat("Q5_1", 5, 0, (_PER_32,), (_PER_32,)),
        _with_mins("Q2_K", 2, F(uint8, 16, 4)),
        QuantizedFormat("Q3_K", 3, 4, (F(int8, 16, 6), _PER_256)),
        _with_mins("Q4_K", 4, F(uint8, 32, 6)),
        _with_mins("Q5_K", 5, F(uint8, 32, 6)),
        QuantizedFormat("Q6_K", 6, 32, (F(int8, 16), _PER_256)),
        QuantizedFormat("IQ4_NL", 4, IQ4_LEVELS, (_PER_32,)),
        QuantizedFormat("IQ4_XS", 4, IQ4_LEVELS, (F(int8, 32, 6), _PER_256)),
        QuantizedFormat("MXFP4", 4, FP4_LEVELS, (F(E8M0, 32),)),
        QuantizedFormat("NVFP4", 4, FP4_LEVELS, (F(E4M3, 16), F(float32))),
        *(blocks.FORMATS[name] for name in ("Q1_0", "Q2_0", "IQ1_S", "IQ2_XS", "IQ3_S")),
        QuantizedFormat("floats", 4, tuple(n**3 / 500 for n in range(-7, 9)), (F(float32, 64),)),
        _zero_points("AWQ", 4, F(float16, 128)),
        QuantizedFormat("GPTQ", 4, 8, (F(float16, 128),)),
        _zero_points("GPTQ-desc_act", 4, F(float16, 64)),
        _zero_points("GPTQ-3bit", 3, F(float16, 32)),
        _zero_points("GPTQ-8bit", 8, F(float16, 128)),
        _zero_points("W4A16-channel", 4, F(float32)),
        QuantizedFormat("W4A16", 4, 8, (F(bfloat16, 128),)),
        QuantizedFormat("W8A16", 8, 128, (F(bfloat16, 128),)),
        QuantizedFormat("W8A8", 8, 128, (F(bfloat16),)),
        QuantizedFormat("FP8-channel", 8, "fp8", (F(float32),)),
        QuantizedFormat("FP8-block", 8, "fp8", (F(float32, 128),)),
    ]
}


def random_quantized(kind, num_rows, width, seed=0):
    """Of any width. Codes and integer factors span their range, and rows have a norm near 1."""
    format_ = FORMATS.get(kind) or blocks.FORMATS[kind]
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << format_.bits, (num_rows, width), generator=generator, dtype=uint8)
    if format_.levels == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    order = torch.randperm(width, generator=generator) if "desc_act" in kind else slice(None)

    def factor(stated, size=None):
        shape = (num_rows, -(-width // (stated.group_size or width)))
        if stated.dtype.is_floating_point:
            values = (size or 8) * (0.5 + torch.rand(shape, generator=generator))
            if kind in ("Q4_0", "Q5_0", "Q6_K"):  # llama.cpp's scales have either sign.
                values *= 2 * torch.randint(2, shape, generator=generator) - 1
        else:
            count = 1 << (stated.bits or 8)
            values = torch.randint(count, shape, generator=generator)
            values -= count // 2 * stated.dtype.is_signed
            values = 2 * values + 1 if stated.is_odd else values
        groups = Factor.regular(values, width, stated.group_size).groups
        return Factor(values.to(stated.dtype), groups[order])

    def product(formats, size):
        first = [factor(each) for each in formats[:-1]]
        return (*first, factor(formats[-1], size / (_rms(first[0].values) if first else 1)))

    size = width**-0.5
    scales = product(format_.scales, size / _rms(format_.level_table().nan_to_num()))
    if len(format_.mins) > len(format_.scales):
        mins = (factor(format_.mins[0]), scales[0])
    else:
        mins = product(format_.mins, 0.85 * size) if format_.mins else ()
    return QuantizedWeight(codes, format_, scales, mins)


def _rms(values):
    return float(values.float().square().mean().sqrt()) or 1.0
