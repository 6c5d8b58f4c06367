"""Reads a pickle as a description. Nothing that it names is imported, called or hashed.

`torch.load(weights_only=True)` also runs no foreign code, but it allocates whatever sizes a file
declares. Here they can be checked first.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class NotPlainError(ValueError):
    """The pickle builds something that no saved tensor needs."""


@dataclass(frozen=True, eq=False)
class Name:
    dotted: str


@dataclass(frozen=True, eq=False)
class Call:
    function: object
    arguments: object


@dataclass(frozen=True, eq=False)
class Reference:
    """To data outside the pickle."""

    target: object


def read_inert(pickled: bytes) -> object:
    """Gives literals, tuples and the classes above.

    A malformed pickle raises `ValueError` or `LookupError`.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                start = marks.pop()
                stack[start:] = [tuple(stack[start:])]
            case name if name in _TUPLE_SIZES:
                stack[-_TUPLE_SIZES[name] :] = [tuple(stack[-_TUPLE_SIZES[name] :])]
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(Name(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL" if [type(part) for part in stack[-2:]] == [str, str]:
                stack[-2:] = [Name(".".join(stack[-2:]))]
            case "REDUCE":
                stack[-2:] = [Call(stack[-2], stack[-1])]
            case "BINPERSID":
                stack[-1] = Reference(stack[-1])
            case _:
                raise NotPlainError
    return stack[-1]
