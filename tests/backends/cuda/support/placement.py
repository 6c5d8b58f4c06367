"""Tracks which tensors would be on the card, though the simulated one has the host's memory."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CARD = torch.device("cpu", 1)
"""Torch forgets the index of a CPU, so tensors that are made for this one are noted here."""

_MAY_CROSS = ("copy_", "__setitem__", "__getitem__")
_FOR_THE_HOST = ("numpy", "__array__")


class Placement(TorchFunctionMode):
    """Raises where torch would: for mixed operands, and for the card's numbers in numpy."""

    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakSet()

    def is_on_card(self, tensor):
        return tensor.untyped_storage() in self._storages

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = named or {}, function.__name__
        leaves = tree_leaves((arguments, named))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        on_card = any(map(self.is_on_card, tensors))
        if function == Tensor.device.__get__ and on_card:
            return CARD
        if name in ("to", "cpu"):
            return self._move(function, arguments, named, leaves[1:] if name == "to" else ["cpu"])
        if on_card:
            assert name not in _FOR_THE_HOST, "numpy cannot read the card"
            if name in _MAY_CROSS:
                # The host's indices may pick from the card, but not the other way round.
                on_card = self.is_on_card(tensors[0])
                assert on_card or name != "__getitem__", "the card's indices pick from the host"
            else:
                mixed = [each for each in tensors if each.dim() and not self.is_on_card(each)]
                assert not mixed, f"{name} mixes the host's tensors with the card's"
        if named.get("device") is not None:
            on_card = torch.device(named["device"]) == CARD
        result = function(*arguments, **named)
        if on_card:
            made = (each for each in tree_leaves(result) if isinstance(each, Tensor))
            self._storages.update(each.untyped_storage() for each in made)
        return result

    def _move(self, function, arguments, named, targets):
        was_on_card = on_card = self.is_on_card(arguments[0])
        for each in targets:
            if isinstance(each, Tensor):
                on_card = self.is_on_card(each)
            elif isinstance(each, str | torch.device):
                on_card = torch.device(each) == CARD
        result = function(*arguments, **named)
        if on_card != was_on_card:
            result = result.clone()
        if on_card:
            self._storages.add(result.untyped_storage())
        return result
