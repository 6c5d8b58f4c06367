"""Reads a model's weights, one at a time, into a back end's layers or into torch's tensors."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Conv1D

from tokenmill.backends.machine import free_device_bytes, return_freed_memory
from tokenmill.backends.protocol import Backend, Eager, Linear, Stack
from tokenmill.backends.reference.rows import activate
from tokenmill.backends.specs import Activation
from tokenmill.errors import SetupError
from tokenmill.models.fallback.experts import find_stacks
from tokenmill.models.fallback.matrices import Formats, Matrix, is_plain_linear, text_layers
from tokenmill.models.fallback.stored import Stored
from tokenmill.models.memory import size_text
from tokenmill.weights.int4 import quantize_int4
from tokenmill.weights.quantized import QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Quantization, Weight, join_runs

logger = logging.getLogger(__name__)

_CASTS = (Tensor.float, Tensor.to, Tensor.type)
_ROWS_AT_ONCE = 512


class Packed(Tensor):
    """A weight that a back end holds. Layers may read its shape and type, and multiply by it.

    For any other use the back end gives it back in floats, which are then kept.
    """

    floats: Callable[[], Tensor]
    layer: Linear
    product: Linear | None = None
    kernel: Stack | None = None
    lookup: Linear | None = None

    @classmethod
    def make(cls, like: Tensor, device: torch.device, dtype: torch.dtype, **fields: Any) -> Self:
        self: Self = cls._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=device)
        vars(self).update(fields)
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if len(given) > 1 and isinstance(weight := given[1], Packed):
                if op is nn.functional.linear and weight.product:
                    bias = given[2] if given[2:] else (named or {}).get("bias")
                    out = weight.product(given[0])
                    return out if bias is None else out + bias
                if op is nn.functional.embedding and weight.lookup and not named["max_norm"]:
                    rows = weight.lookup(given[0].flatten())
                    return rows.view(*given[0].shape, -1).to(weight.dtype)
            if op in _CASTS and isinstance(weight := given[0], Packed):
                dtype = op(torch.empty(0, dtype=weight.dtype), *given[1:], **named or {}).dtype
                return cls.make(weight, weight.device, dtype, **vars(weight))
            return op(*given, **named or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        if op.overloadpacket is torch.ops.aten.detach:
            return cls.make(given[0], given[0].device, given[0].dtype, **vars(given[0]))
        if op is torch.ops.aten.select.int and given[1] == 0 and (lookup := given[0].lookup):
            table, _, row = given  # Gemma's models with towers take the padding token's row.
            return lookup(torch.tensor([row % len(table)], device=table.device))[0].to(table.dtype)
        if op._schema.is_mutable and isinstance(given[0], Packed):
            raise TypeError(f"the model changes a weight as it runs, with {op}")
        given, named = tree_map_only(Packed, lambda e: e.floats().to(e.dtype), (given, named))
        return op(*given, **named or {})


def pack(
    module: Any, formats: Formats, backend: Backend, eager: Eager, quantize: Quantization | None
) -> None:
    """Replaces every stand-in of `module`."""
    device = backend.device
    placed: dict[int, Tensor] = {}
    originals = [*module.parameters(), *module.buffers()]  # Their ids must not be used again.
    for matrix in formats:
        stored = module.get_parameter(matrix.name)
        fields = _kernels(matrix, None if matrix.role == "router" else quantize, backend, eager)
        is_turned = isinstance(module.get_submodule(matrix.name.rpartition(".")[0]), Conv1D)
        unpack = partial(_unpack, fields, matrix.weight.shape, is_turned, device)
        placed[id(stored)] = _packed(matrix.name, stored, unpack, device, **fields)
        return_freed_memory()
    if formats and hasattr(module.config, "rescale_every"):
        module.config.rescale_every = 0  # RWKV would halve weights in place, to spare float16.
    used = {id(layer) for _, layer in text_layers(module)}
    for path, layer in module.named_modules():
        for table in (layer._parameters, layer._buffers):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in placed:
                    if not isinstance(tensor, Stored):
                        placed[id(tensor)] = tensor.detach().to(device)
                    elif id(layer) in used:
                        placed[id(tensor)] = _copied(tensor.read(), device, tensor.dtype)
                    else:
                        placed[id(tensor)] = _packed(f"{path}.{name}", tensor, tensor.read, device)
                table[name] = None if tensor is None else placed[id(tensor)]
        if id(layer) in used:
            _reroute(layer)
    del originals


def _packed(
    name: str, like: Tensor, read: Callable[[], Tensor], device: torch.device, **fields: Any
) -> Packed:
    dtype, size = like.dtype, like.numel() * like.element_size()

    @cache
    def floats() -> Tensor:
        copy = f"a copy of it in floats ({size_text(size)})"
        if 2 * size > free_device_bytes(device):
            raise MemoryError(f"there is no room to use {name}, which needs {copy}")
        logger.info("The model uses %s in a way that needs %s.", name, copy)
        return _copied(read(), device, dtype)

    return Packed.make(like, device, dtype, floats=floats, **fields)


def _copied(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A mapped file that someone overwrites would kill the process."""
    return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _unpack(
    fields: dict[str, Any], shape: torch.Size, is_turned: bool, device: torch.device
) -> Tensor:
    """Asks the kernels, since the files may have changed by now."""
    if "kernel" in fields:
        raise TypeError("the model uses its experts' weights outside their layer")
    rows, columns = (torch.arange(size, device=device) for size in shape)
    if "lookup" in fields:
        return torch.cat([*map(fields["lookup"], rows.split(_ROWS_AT_ONCE))])
    units = ((each[:, None] == columns).float() for each in columns.split(_ROWS_AT_ONCE))
    turned = torch.cat([*map(fields["product"], units)])
    return turned if is_turned else turned.T


def _kernels(
    matrix: Matrix, quantize: Quantization | None, backend: Backend, eager: Eager
) -> dict[str, Any]:
    def at_load(weight: AnyWeight) -> AnyWeight:
        if not isinstance(weight, Weight):
            return weight
        if quantize == "int4":
            return quantize_int4(weight.values, matrix.role == "table")
        is_bf16 = weight.values.dtype == torch.bfloat16 and matrix.role != "router"
        return Weight(weight.values, quantize or ("bf16" if is_bf16 else "float"))

    def read(stored: Stored) -> Iterator[list[AnyWeight]]:
        return ([*map(at_load, runs)] for runs in stored.matrices())

    stored = matrix.weight
    assert isinstance(stored, Stored)
    if matrix.role == "stack":
        return {"kernel": _stack(matrix, read, eager)}
    runs, width = join_runs(next(read(stored))), stored.shape[1]
    if matrix.role == "table" and len(runs) == 1:
        head = backend.head(runs[0])
        lookup = eager.lookup(backend.embedding(head, given_part=None))
        return {"product": eager.function(head, width), "lookup": lookup}
    layer = backend.linear(runs)
    return {"product": eager.function(layer, width), "layer": layer}


def _stack(matrix: Matrix, read: Callable[[Any], Iterator[list[AnyWeight]]], eager: Eager) -> Stack:
    """Gate and up are two stacks if they differ in format, or may in their columns' order."""
    stored = matrix.weight
    first = next(read(stored))
    if len(first) > 1 and (len(join_runs(first)) > 1 or _is_shuffled(first[0])):
        parts = torch.split(stored, [each.shape[0] for each in first], dim=1)
        stacks = [_stack(replace(matrix, weight=each), read, eager) for each in parts]

        def side_by_side(
            x: Tensor, ids: Tensor, weights: Tensor | None = None, gate: Activation | None = None
        ) -> Tensor:
            out = torch.cat([each(x, ids, weights) for each in stacks], dim=1)
            return activate(gate, *out.chunk(2, dim=1)) if gate else out

        return side_by_side

    def joined(runs: list[AnyWeight]) -> AnyWeight:
        weight, *others = join_runs(runs)
        if others or weight.format != first[0].format:
            raise SetupError(
                f"The experts of {matrix.name} are not all in one format, and Tokenmill keeps "
                "them as one stack. Use a checkpoint that quantizes all of them alike."
            )
        return weight

    return eager.stack(map(joined, read(stored)), len(stored))


def _is_shuffled(weight: AnyWeight) -> bool:
    return isinstance(weight, QuantizedWeight) and bool((weight.scales[0].groups.diff() < 0).any())


def _reroute(layer: Any) -> None:
    """Gives a layer a forward pass that calls the kernels itself, which is far quicker."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    if stacks := find_stacks(layer):
        layer.forward = MethodType(stacks.forward, layer)
    elif isinstance(weight, Packed) and is_plain_linear(layer) and (product := weight.product):
        layer.forward = product if bias is None else lambda x: product(x).add_(bias)
