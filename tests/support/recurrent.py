"""Recurrent layers with random weights."""

import torch

from tokenmill.backends.specs import GatedDeltaSpec, Mamba2Spec, NormWeights, ShortConvSpec


def random_spec(rule, key_heads, value_heads, key_dim, value_dim, taps=4, decay=0.1, seed=0):
    """`rule` is "delta", "mamba" or "short". The last has only the channels of the others."""
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape, generator=generator)

    channels = 2 * key_heads * key_dim + value_heads * value_dim
    convolution, bias = randn(channels, taps) / 2, randn(channels) / 2
    if rule == "short":
        return ShortConvSpec(convolution, bias if taps > 1 else None)
    norm = NormWeights(1 + randn(value_dim * (1 if rule == "delta" else value_heads)) / 4, 1e-6)
    vectors = -randn(value_heads).abs() * decay, randn(value_heads)
    common = key_heads, value_heads, key_dim, value_dim, convolution, *vectors, norm
    if rule == "delta":
        return GatedDeltaSpec(*common)
    return Mamba2Spec(*common, randn(value_heads), convolution_bias=bias)
