"""Codes that are packed end to end, lowest bits first."""

import torch
from torch import Tensor


def words_for(count: int, bits: int) -> int:
    """How many 32-bit words hold that many codes."""
    return -(-count * bits // 32)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Uint8 `[rows, count]`, from rows of integers of any width."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return data[:, :count]
    # The shortest run of whole bytes that holds whole codes.
    num_bytes, num_codes = (1, 8 // bits) if 8 % bits == 0 else (bits, 8)
    if short := -data.shape[1] % num_bytes:
        data = torch.nn.functional.pad(data, (0, short))
    runs = data.view(len(data), -1, num_bytes)
    codes = []
    for index in range(num_codes):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code.bitwise_and_((1 << bits) - 1))
    return torch.stack(codes, dim=-1).flatten(1)[:, :count]
