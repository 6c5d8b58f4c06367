"""What a card is, and the sizes chosen for it."""

from dataclasses import dataclass

import torch

from tokenmill.backends.machine import half_dtype
from tokenmill.backends.step import StepLimits

_GIB = 1 << 30


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    capability: int
    """The compute capability, such as 90 for sm_90."""
    num_multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may use."""
    total_bytes: int

    @property
    def dtype(self) -> torch.dtype:
        return half_dtype(self.capability)

    @property
    def has_large_shared_memory(self) -> bool:
        return self.shared_bytes >= 160 * 1024

    @property
    def has_warpgroups(self) -> bool:
        """Whether products of 64 rows or more take other instructions than smaller ones."""
        return 90 <= self.capability < 120

    def uses_warpgroups(self, left_rows: int, num_warps: int) -> bool:
        return self.has_warpgroups and left_rows >= 64 and num_warps >= 4

    @property
    def headroom_bytes(self) -> int:
        """The memory kept out of the KV pool, for a vision tower's work and for the driver."""
        return max(_GIB, self.total_bytes // 12)


REPLICATE_CARDS = {
    card.name: card
    for card in (
        Card("H100", 90, 132, 227 * 1024, 80 * _GIB),
        Card("A100", 80, 108, 163 * 1024, 80 * _GIB),
        Card("L40S", 89, 142, 99 * 1024, 45 * _GIB),
        Card("T4", 75, 40, 64 * 1024, 15 * _GIB),
    )
}


@dataclass(frozen=True, slots=True)
class Sizes:
    limits: StepLimits
    split_keys: int = 128
    """Attention sums keys in splits of at most this many positions, and latents in splits of
    twice as many. Part of the arithmetic."""
    longest_decode: int = 256
    """Up to this many rows of a sequence take attention's decode tile. So few would not fill the
    card with the prefill tile, and steps that only decode need not launch it. A scan's
    chunks likewise take only longer sequences."""
    max_partials: int = 4096
    """How many (row, split) results of one step may wait in memory to be merged."""
    spare_words: int = 1 << 22
    """Room for one step's penalty histories, bans and masks."""


def sizes_for(card: Card) -> Sizes:
    is_large = card.total_bytes >= 36 * _GIB
    return Sizes(
        StepLimits(
            max_tokens=4096 if is_large else 2048,
            max_sequences=256,
            max_logit_rows=512 if is_large else 256,
            free_rows=128 if is_large else 64,
            async_scheduling=True,
        )
    )
