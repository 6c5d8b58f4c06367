"""Runs the text of inline PTX on arrays, by the definitions in NVIDIA's PTX ISA.

It knows only the instructions that the kernels use, and refuses any other.
"""

import itertools
import re

import numpy as np
import torch


def _prmt(a, b, selector):
    source, result = a.astype(np.uint64) | b.astype(np.uint64) << 32, 0
    for nth in range(4):
        nibble = selector >> 4 * nth & 15
        byte = (source >> 8 * (nibble & 7) & 255).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * nth
    return result


def _lop3(a, b, c, table):
    """Bit `4a + 2b + c` of the table is the result for those three bits."""
    rows = itertools.product((~a, a), (~b, b), (~c, c))
    return sum(x & y & z for nth, (x, y, z) in enumerate(rows) if table.flat[0] >> nth & 1)


def _fma_bf16x2(*words):
    result = 0
    for shift in (0, 16):
        a, b, c = ((each >> shift << 16).view(np.float32).astype(np.float64) for each in words)
        rounded = torch.from_numpy(a * b + c).bfloat16().view(torch.uint16).numpy()
        result |= rounded.astype(np.uint32) << shift
    return result


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def run_ptx(text, constraints, inputs):
    """Gives the 32-bit results. Writing one spoils the inputs, which may share its register."""
    kinds = constraints.split(",")
    num_results = kinds.count("=r")
    registers = {}
    for nth, (kind, each) in enumerate(zip(kinds[num_results:], inputs, strict=True), num_results):
        assert each.dtype == {"r": np.uint32, "h": np.uint16}[kind]
        registers[f"${nth}"] = each.astype(np.uint32)

    def read(operand):
        if operand.startswith("{"):
            low, high = map(read, operand.strip("{}").split(", "))
            return low | high << 16
        if operand[0].isdigit():
            return np.full(inputs[0].shape, int(operand, 0), np.uint32)
        return registers[operand]

    for statement in filter(None, map(str.strip, text.strip("{}").split(";"))):
        name, operands = statement.split(" ", 1)
        if name != ".reg":
            target, *sources = re.findall(r"{.*?}|[^, ]+", operands)
            result = _INSTRUCTIONS[name](*map(read, sources))
            if target.startswith("$"):
                for nth in range(num_results, len(kinds)):
                    registers.pop(f"${nth}", None)
            registers[target] = result
    return [registers[f"${nth}"] for nth in range(num_results)]
