"""The product of some rows with one matrix, by the method that the table of choices names.

- `cublas` is torch's product. Quantized weights are first widened into scratch memory.
- `scaled_mm` is torch's FP8 product, with a scale for each row of both operands.
- The others are methods of our own kernel.
"""

import torch
from torch import Tensor

from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.fp8 import round_to_fp8
from tokenmill.backends.cuda.kernels.matmul import is_worth_its_size, matmul
from tokenmill.backends.cuda.kernels.products import can_multiply
from tokenmill.backends.cuda.kernels.widen import widen

_OUTPUTS_WIDENED = 4096
"""At once. Fewer would not fill the card, and more would take room from the KV cache."""


def linear(
    device: Device,
    out: Tensor,
    x: Tensor,
    weight: DeviceWeight,
    row_shifts: Tensor | None,
    batch_invariant: bool,
) -> None:
    """The arguments are those of `matmul`."""
    card, (num_rows, depth), width = device.card, x.shape, weight.width

    def fits(candidate: Candidate) -> bool:
        if candidate.method not in ("cublas", "scaled_mm"):
            return can_multiply(card, candidate, weight, batch_invariant) and is_worth_its_size(
                card, candidate, num_rows, width, depth
            )
        if batch_invariant or row_shifts is not None:
            return False
        if candidate.method == "cublas":
            return weight.bias is None or out.dtype == x.dtype
        # Torch's kernel for sm_89 takes rows of weights to have nothing between them.
        is_plain = out.dtype == torch.bfloat16 and out.is_contiguous() and card.has_warpgroups
        return weight.row_scales is not None and is_plain and width % 16 == depth % 16 == 0

    chosen = device.choose(f"linear {weight.kind}", num_rows, fits)
    if chosen.method == "scaled_mm":
        assert weight.row_scales is not None
        codes = weight.values[:, :depth].view(torch.float8_e4m3fn)
        device.scaled_matmul(out, *round_to_fp8(device, x), codes, weight.row_scales, weight.bias)
    elif chosen.method != "cublas":
        matmul(device, out, x, weight, row_shifts, batch_invariant, chosen)
    elif weight.values.is_floating_point():
        device.matmul(out, x, weight.values, weight.bias)
    else:
        # Even shares, each at a multiple of every tile.
        size = -(-width // (256 * max(1, width // _OUTPUTS_WIDENED))) * 256
        for rows in (slice(first, first + size) for first in range(0, width, size)):
            bias = None if weight.bias is None else weight.bias[rows]
            device.matmul(out[:, rows], x, widen(device, weight, rows, depth), bias)
