"""The cards that are simulated and compiled for, and step sizes that the interpreter can bear."""

import os

from tokenmill.backends.cuda.card import Card, Sizes
from tokenmill.backends.step import StepLimits

IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

_GIB = 1 << 30
CARDS = {
    75: Card("T4", 75, 40, 64 * 1024, 15 * _GIB),
    80: Card("A100", 80, 108, 163 * 1024, 80 * _GIB),
    89: Card("L40S", 89, 142, 99 * 1024, 45 * _GIB),
    90: Card("H100", 90, 132, 227 * 1024, 80 * _GIB),
}

TOY_SIZES = Sizes(
    StepLimits(max_tokens=48, max_sequences=6, max_logit_rows=16, free_rows=8, runs_ahead=True),
    split_keys=64,
    max_partials=64,
    spare_words=1 << 14,
)
