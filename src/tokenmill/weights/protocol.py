"""What every kind of checkpoint gives: a config, and weights under transformers' names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.side_files import DOWNLOAD_AGAIN
from tokenmill.weights.weight import AnyWeight, Weight

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}

_WIDENED_AT_ONCE = 1 << 22


@dataclass(frozen=True, slots=True)
class TensorInfo:
    shape: tuple[int, ...]
    """The unpacked shape. A quantized matrix is `[out, in]`, and a stack `[experts, out, in]`,
    even in a family whose floats are stored transposed."""
    dtype: str
    """A key of `FLOATS`, or the file's own name for anything else, such as `Q4_K` or `IQ2_XS`."""
    num_bytes: int
    """The size in the file, scales included."""
    format: QuantizedFormat | None = None
    """None if it is read as floats."""
    is_transposed: bool = False
    """Whether the 16-bit checkpoint has this stack of quantized experts as `[in, out]`."""


class Checkpoint(ABC):
    """Opening one checks that its files are whole, and reads no weight. Raises `SetupError`."""

    config: dict[str, Any]
    """The model's config, as config.json would have it."""
    tensors: Mapping[str, TensorInfo]
    """By the names of the 16-bit checkpoint. Scales and zero points are not listed. Experts may
    be stacked or apart, in any of the spellings of `models/loading/expert_names.py`."""
    notes: Sequence[str] = ()
    """Sentences for the log at set-up: what is widened, and what is stored but not applied."""
    maps_floats = True
    """If not, they are copied. A mapped file that someone overwrites kills the process."""

    @abstractmethod
    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        """A tensor of `tensors`, or that entry of its first axis. Floats keep their stored type.

        Undoes whatever the format did to it, such as permuting rows or adding to a norm.
        """

    def check_all_read(self) -> None:  # noqa: B027
        """Called after loading. Raises if the format forbids tensors that nothing read."""

    def main_dtype(self) -> torch.dtype:
        """The type of float that the model was made in."""
        return torch.bfloat16

    @property
    def num_weights(self) -> int:
        return sum(math.prod(info.shape) for info in self.tensors.values())

    def read_weight(
        self, name: str, shape: tuple[int, ...], expert: int | None = None
    ) -> AnyWeight:
        """`load`, for a tensor that must be there and have this shape, first axis included."""
        info = self.tensors.get(name)
        if info is None:
            raise SetupError(
                f"The checkpoint has no tensor {name}, which its config.json calls for. It may be "
                f"incomplete, or not made for generating text. {DOWNLOAD_AGAIN}"
            )
        if info.shape != shape:
            raise SetupError(
                f"{name} has shape {list(info.shape)}, but config.json calls for {list(shape)}. "
                "Use the config.json that was saved with these weights."
            )
        return self.load(name, expert)

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Gives floats: in their own type if they are stored so, and else widened to `dtype`."""
        info = self.tensors.get(name)
        is_stacked = len(shape) == 3 and info is not None and info.format is not None
        if not is_stacked and isinstance(weight := self.read_weight(name, shape), Weight):
            return weight.values
        result = torch.empty(shape, dtype=dtype)
        num_rows, step = shape[-2], max(1, _WIDENED_AT_ONCE // shape[-1])
        for expert, matrix in enumerate(result.view(-1, *shape[-2:])):
            if is_stacked:
                weight = self.read_weight(name, shape, expert)
            for first in range(0, num_rows, step):
                matrix[first : first + step] = weight.rows(range(first, first + step)).dequantize()
        return result
