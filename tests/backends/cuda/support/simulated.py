"""The back end's own `Device`, on a simulated card whose memory is the host's."""

import random
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from tests.backends.cuda.support import interpreter
from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.runtime import Runtime
from tokenmill.backends.cuda import device as device_module

_MOST_POISONED = 1 << 24
"""Larger tensors stay untouched, and so take no memory."""


class SimulatedDevice(device_module.Device):
    """Replaces `torch.cuda` for the `device` module, so only the newest one works."""

    def __init__(self, card):
        self.runtime = device_module.cuda = Runtime(card)
        self.copies = []
        self.num_launches = 0
        self._orders = random.Random(0)
        super().__init__(0)
        self.where = torch.device("cpu")

    def empty(self, *shape, dtype=None):
        """Holds NaN, or in an integer a wild value, afresh for every replay."""
        tensor = super().empty(*shape, dtype=dtype)
        if self.runtime.recording is None:
            self.runtime.allocate(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self.runtime.release, tensor.nbytes)
        if tensor.numel() <= _MOST_POISONED:
            poison = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
            tensor.fill_(poison)
            if self.runtime.recording is not None:
                self.runtime.enqueue(lambda: tensor.fill_(poison), is_kernel=True)
        return tensor

    def pinned(self, num_words):
        return torch.full((num_words,), 0x7FFFFFFF, dtype=torch.int32)

    def copy(self, target, source):
        self.copies.append(source.numel())
        self.runtime.enqueue(lambda: target.copy_(source))

    def launch(self, kernel, grid, *arguments, **settings):
        assert all(
            0 < size <= most for size, most in zip(grid, (2**31, 65535, 65535), strict=False)
        )
        self.num_launches += 1

        def run():
            # Where two runs must give the same bits, they may well differ in this.
            interpreter.order.is_reversed = self._orders.random() < 0.5
            # Lanes that are masked off compute with anything, as on a card.
            with np.errstate(all="ignore"):
                kernel[grid](*arguments, **settings)

        self.runtime.enqueue(run, is_kernel=True)

    def matmul(self, out, x, weight, bias):
        # Torch checks the real call's arguments, though only a card can compute it.
        super().matmul(*map(_without_memory, (out, x, weight, bias)))
        shift = 0 if bias is None else bias.double()
        self.runtime.enqueue(
            lambda: out.copy_(x.double() @ weight.double().T + shift), is_kernel=True
        )

    def scaled_matmul(self, *arguments):
        """As `matmul`. Torch 2.11 has no kernel for this on the CPU."""
        check = torch._scaled_mm

        def multiply(*operands, out_dtype, out):
            check(*map(_without_memory, operands), out_dtype=out_dtype)
            left, right, left_scales, right_scales, bias = operands
            shift = 0 if bias is None else bias.double()

            def run():
                out.copy_(left.double() @ right.double() * left_scales * right_scales + shift)

            self.runtime.enqueue(run, is_kernel=True)

        with mock.patch.object(torch, "_scaled_mm", multiply):
            super().scaled_matmul(*arguments)

    def exchange(self, exchange, x, width):
        out, real = self.empty(len(x), width, dtype=x.dtype), super().exchange
        self.runtime.enqueue(lambda: out.copy_(real(exchange, x, width)), is_kernel=True)
        return out


def _without_memory(x):
    if x is None:
        return None
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def interpreted_device(capability=90):
    """Has few multiprocessors, so that toy steps are cut into tasks as large ones are."""
    interpreter.mend()
    device = SimulatedDevice(replace(CARDS[capability], name="simulated", num_multiprocessors=3))
    device.runtime.skips_set_up_kernels = True
    return device
