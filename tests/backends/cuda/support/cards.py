"""The cards that are simulated and compiled for, and step sizes that the interpreter can bear."""

import os

import torch

from tokenmill.backends.cuda.card import REPLICATE_CARDS, Card, Sizes
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import StepLimits

IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
IS_SIMULATED = IS_INTERPRETING or not torch.cuda.is_available()
"""Whether `on_device/` gets the simulated card."""

_GIB = 1 << 30
CARDS = {card.capability: card for card in REPLICATE_CARDS.values()} | {
    100: Card("B200", 100, 148, 227 * 1024, 179 * _GIB),
    120: Card("RTX 5090", 120, 170, 99 * 1024, 31 * _GIB),
}

ATTENTION_8B = AttentionSpec(32, 8, 128, 128**-0.5)
MATRICES_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
"""Llama 3.1 8B's, as (width, depth)."""

TOY_SIZES = Sizes(
    StepLimits(
        max_tokens=48, max_sequences=6, max_logit_rows=16, free_rows=8, async_scheduling=True
    ),
    split_keys=32,
    longest_decode=20,
    max_partials=64,
    spare_words=1 << 14,
)
