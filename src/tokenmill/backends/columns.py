"""Evens out the columns of a table of tokens before it is quantized.

GPT-2's has nearly constant columns that meet huge activations. In int8 as they are, those alone
cost several percent of perplexity.
"""

import torch
from torch import Tensor

_SAMPLED_ROWS = 4096


def measure_columns(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and spread. `(table - means) / spreads` is what should be quantized."""
    sample = table[:: max(1, len(table) // _SAMPLED_ROWS)].float()
    spreads, means = torch.std_mean(sample, dim=0, correction=0)
    # A column that is constant in the sample may not be so in the rest.
    return means, spreads.clamp(min=spreads.mean().item() / 16 or 1.0)
