"""The stored tensors of one quantized matrix, or of one stack of experts' matrices."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import DTYPES, StoredTensor


@dataclass(slots=True)
class Parts:
    """Shows each tensor as one matrix has it, with no axis of experts and rows as outputs."""

    module: str
    stored: dict[str, StoredTensor]
    """The tensors, by what follows the module's name, such as `qweight`."""
    num_experts: int | None = None
    is_transposed: bool = False
    expert: int | None = None
    expected: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return key in self.stored

    def first_of(self, *keys: str) -> str:
        return next((key for key in keys if key in self.stored), keys[0])

    def shape(self, key: str, dtypes: Collection[str], rank: int | None = None) -> tuple[int, ...]:
        """Gives the shape of a tensor that must be there, in one of these types."""
        if key not in self.stored:
            raise self.mismatch(f"it has no {key}")
        stored = self.stored[key]
        self.expected.add(key)
        if stored.dtype not in dtypes:
            raise self.mismatch(f"its {key} is {stored.dtype}, not {' or '.join(dtypes)}")
        shape = stored.shape[1:] if self._is_stacked(key) else stored.shape
        if rank not in (None, len(shape)) or 0 in shape:
            raise self.mismatch(f"its {key} has shape {list(shape)}")
        return shape[::-1] if self.is_transposed else shape

    def expect(self, key: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> torch.dtype:
        """Any of the shapes will do. Tools differ in where they put axes of length 1."""
        found = self.shape(key, dtypes)
        if _squeezed(found) not in map(_squeezed, shapes):
            raise self.mismatch(f"its {key} has shape {list(found)}, not {list(shapes[0])}")
        return DTYPES[self.stored[key].dtype]

    def read(self, key: str) -> Tensor:
        tensor = self.stored[key].map()
        if self._is_stacked(key):
            tensor = tensor[self.expert]
        return tensor.T if self.is_transposed and tensor.dim() == 2 else tensor

    def mismatch(self, how: str) -> SetupError:
        return SetupError(
            f"{self.module} is not quantized as config.json says: {how}. Use the config.json that "
            "was saved with these weights."
        )

    def _is_stacked(self, key: str) -> bool:
        """Experts may share a scale."""
        return self.stored[key].shape[:1] == (self.num_experts,)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
