"""Stand-ins for a checkpoint's tensors, which go through transformers' loader without being read.

That loader renames, stacks, joins, splits and transposes. A stand-in takes the same steps on a
tensor of its rows' numbers, and so knows which stored rows it is made of, in whatever format.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import ne
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenmill.weights.protocol import FLOATS, Checkpoint
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.weight import AnyWeight, Weight

_aten = torch.ops.aten
_COPIES = (_aten.alias, _aten.detach, _aten.clone, _aten._to_copy)
_VIEWS = (_aten.view, _aten._unsafe_view)
_MOVES = (
    *(_aten.cat, _aten.stack, _aten.split, _aten.split_with_sizes, _aten.slice, _aten.select),
    *(_aten.unbind, _aten.transpose, _aten.t, _aten.permute, _aten.squeeze, _aten.unsqueeze),
    *_VIEWS,
)
_CPU = torch.device("cpu")
_ROW_BITS = 32
"""A row's number is that of its stored matrix, and then so many bits for its place in that."""

_GGUF_EXPERTS = re.compile(r"(.*\.experts)\.(\w+_proj\.weight)")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")

_Matrices = list[tuple[str, int | None]]
"""Each stored matrix's name, and its place in a stack."""


class Stored(Tensor):
    """Has a shape and a type, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    read: Callable[[], Tensor]
    """Gives the numbers, in the type that they are stored in, or in float32."""
    rows: Tensor | None
    """Its shape, but 1 along the stored rows. None once a step has cut or joined such rows."""
    axis: int
    origin: tuple[Checkpoint, _Matrices]

    @classmethod
    def make(cls, like: Tensor, origin: Any, read: Any, rows: Tensor | None, axis: int) -> Self:
        self: Self = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=_CPU)
        self.origin, self.read, self.rows, self.axis = origin, read, rows, axis
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        def apply(form: Callable[[Stored], Any]) -> Any:
            return op(*tree_map_only(Stored, form, given), **named or {})

        inputs = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        first: Any = inputs[0]
        if op.overloadpacket in _COPIES:
            like = _meta(first.shape, (named or {}).get("dtype", first.dtype))
            return cls.make(like, first.origin, first.read, first.rows, first.axis)
        if op.overloadpacket is _aten.equal:
            return torch.equal(*(e.read() if isinstance(e, Stored) else e for e in inputs))
        if op.overloadpacket not in _MOVES or not all(isinstance(e, Stored) for e in inputs):
            if op._schema.is_mutable and isinstance(first, Stored):
                raise TypeError(f"the model changes a weight as it is loaded, with {op}")
            return apply(lambda each: each.read().to(each.dtype))

        def part(index: int) -> Stored:
            def read() -> Any:
                return tree_leaves(apply(lambda each: each.read().contiguous()))[index]

            return cls.make(likes[index], first.origin, read, *followed[index])

        results = apply(lambda each: _meta(each.shape, each.dtype))
        likes = tree_leaves(results)
        followed = _follow_rows(op, given, [each.shape for each in likes])
        return part(0) if isinstance(results, Tensor) else [*map(part, range(len(likes)))]

    @property
    def format(self) -> QuantizedFormat | None:
        """That of its first row, if `matrices` gives it packed."""
        if self.rows is None or self.axis != self.dim() - 1:
            return None
        checkpoint, matrices = self.origin
        return checkpoint.tensors[matrices[int(self.rows.flatten()[0]) >> _ROW_BITS][0]].format

    def matrices(self) -> Iterator[list[AnyWeight]]:
        """Reads each matrix of the last two axes, as runs of rows that are stored together."""
        if self.rows is None or self.axis < self.dim() - 2:
            for each in self.read().reshape(-1, *self.shape[-2:]):
                yield [Weight(each)]
            return
        for rows in self.rows.reshape(math.prod(self.shape[:-2]), -1):
            counts = (rows >> _ROW_BITS).unique_consecutive(return_counts=True)[1]
            runs = [*map(self._read_run, rows.split(counts.tolist()))]
            if self.axis == self.dim() - 2:
                floats = [e.values if isinstance(e, Weight) else e.dequantize() for e in runs]
                runs = [Weight((torch.cat(floats) if floats[1:] else floats[0]).T)]
            yield runs

    def _read_run(self, rows: Tensor) -> AnyWeight:
        checkpoint, matrices = self.origin
        weight = checkpoint.load(*matrices[int(rows[0]) >> _ROW_BITS])
        places = rows % (1 << _ROW_BITS)
        span = range(int(places[0]), int(places[0]) + len(places))
        return weight.rows(span if bool((places.diff() == 1).all()) else places)


def _meta(shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _follow_rows(op: Any, given: Any, shapes: list[torch.Size]) -> list[tuple[Tensor | None, int]]:
    """Gives each result's `rows` and `axis`."""
    inputs = [each for each in tree_leaves(given) if isinstance(each, Stored)]
    first, is_view = inputs[0], op.overloadpacket in _VIEWS
    width, numbers = first.shape[first.axis :][:1], tree_map_only(Stored, lambda e: e.rows, given)

    def follow(rows: Tensor, shape: torch.Size) -> tuple[Tensor, int]:
        (axis,) = (at for at, pair in enumerate(zip(rows.shape, shape, strict=True)) if ne(*pair))
        if (rows.shape[axis], shape[axis]) != (1, *width):
            raise ValueError("The stored rows are not whole.")
        return rows, axis

    is_alike = all(each.rows is not None and each.axis == first.axis for each in inputs)
    if is_alike and not (is_view and first.axis < first.dim() - 1):
        with suppress(IndexError, RuntimeError, ValueError):
            moved = numbers[0].reshape(*shapes[0][:-1], 1) if is_view else op(*numbers)
            return [follow(*each) for each in zip(tree_leaves(moved), shapes, strict=True)]
    return [(None, 0)] * len(shapes)


def stand_ins(checkpoint: Checkpoint, reads_vectors: bool) -> dict[str, Tensor]:
    """By name, and shaped as the 16-bit checkpoint has them. Some models alter a loaded vector."""
    matrices: _Matrices = []

    def stand_in(name: str, shape: tuple[int, ...]) -> Tensor:
        rows = None
        if len(shape) in (2, 3):
            first = len(matrices)
            matrices.extend((name, e) for e in (range(shape[0]) if shape[2:] else [None]))
            starts = torch.arange(first, len(matrices))[:, None] << _ROW_BITS
            rows = (starts + torch.arange(shape[-2])).view(*shape[:-1], 1)
        origin = checkpoint, matrices
        return Stored.make(
            _meta(shape), origin, lambda: checkpoint.read(name, shape), rows, len(shape) - 1
        )

    tensors: dict[str, Tensor] = {}
    has_conv1d = checkpoint.config.get("model_type") in _CONV1D_FAMILIES
    for name, info in checkpoint.tensors.items():
        whole = stand_in(name, info.shape)
        if reads_vectors and whole.dim() < 2 and info.dtype in FLOATS:
            tensors[name] = checkpoint.read(name, info.shape).clone()
        elif (stack := _GGUF_EXPERTS.fullmatch(name)) and whole.dim() == 3:
            tensors |= {f"{stack[1]}.{at}.{stack[2]}": each for at, each in enumerate(whole)}
        else:
            is_conv1d = has_conv1d and info.format is not None and ".c_" in name
            tensors[name] = whole.mT if info.is_transposed or is_conv1d else whole
    if str(checkpoint.config.get("model_type")).startswith("llama4"):
        _stack_llama4_experts(tensors)
    return tensors


def _stack_llama4_experts(tensors: dict[str, Tensor]) -> None:
    """Tools store them apart to quantize them, and transformers then wants other layers."""

    def stack(parent: str, projection: str) -> Tensor:
        experts: list[Tensor] = []
        while (name := f"{parent}.{len(experts)}.{projection}_proj.weight") in tensors:
            experts.append(tensors.pop(name))
        return torch.stack(experts)

    for name in [each for each in tensors if each.endswith(".experts.0.down_proj.weight")]:
        parent = name.removesuffix(".0.down_proj.weight")
        both = [stack(parent, "gate"), stack(parent, "up")]
        tensors[f"{parent}.gate_up_proj"] = torch.cat(both, dim=1).mT
        tensors[f"{parent}.down_proj"] = stack(parent, "down").mT
