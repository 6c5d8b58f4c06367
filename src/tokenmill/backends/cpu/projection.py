"""A linear layer of one or more matrices: parts that differ in format are multiplied apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.linear import PackedLinear
from tokenmill.backends.cpu.tape import Value


def side_by_side(left: Value, right: Value) -> Value:
    joined = left.like(left.width + right.width)
    return left.tape.record(Kind.JOIN, None, left, joined, second=right)


@dataclass(frozen=True, slots=True)
class Projection:
    matrices: dict[int, PackedLinear]
    """By the column at which each one's share starts, in a row of what adapters add."""
    up_start: int | None = None
    """In a gated layer, that column for the second half."""
    combine: Callable[[Value, Value], Value] = side_by_side

    @property
    def num_inputs(self) -> int:
        return self.matrices[0].num_inputs

    def __call__(self, x: Any, add_adapters: Callable[[], Value] | None = None) -> Any:
        """`add_adapters` records its op after the encodings, which can then join the op before."""
        x.check_width(self.num_inputs)
        tape, operands = x.tape, []
        for matrix in self.matrices.values():
            operand = Value(tape, x.width, x.is_on_logit_rows, encoded_for=matrix.address)
            operands.append(tape.record(Kind.ENCODE, matrix.address, x, operand))
        deltas = add_adapters() if add_adapters else None
        results = []
        for (start, matrix), operand in zip(self.matrices.items(), operands, strict=True):
            result = x.like(matrix.num_outputs)
            tape.record(Kind.MATMUL, matrix.address, operand, result, None, deltas, start)
            results.append(result)
        return reduce(self.combine, results)
