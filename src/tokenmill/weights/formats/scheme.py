"""What a reader is made of: a scheme from the config, and a packing for each matrix."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tokenmill.errors import SetupError
from tokenmill.weights.formats.parts import Parts
from tokenmill.weights.quantized import FactorFormat, QuantizedFormat, QuantizedWeight

Settings = Mapping[str, Any]
"""A config's `quantization_config`."""

_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_PREFIX = re.compile(r"^(?:(?:model|language_model)\.)*")


class Packing(ABC):
    """How one matrix is stored. Shapes are checked against this, and decide nothing."""

    @abstractmethod
    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        """`scale_type` is that of the scales, unless the format fixes it."""

    @abstractmethod
    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        """Expects every tensor that `read` will take, and gives `[out, in]` and the format."""

    @abstractmethod
    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        """Unpacks the matrix."""


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    packing: Callable[[str], Packing | None]
    """Of a module whose tensors are quantized, by its name."""
    skips: Callable[[str], bool]
    """Whether the config leaves a module in floats. Once there are files, those decide."""
    quantizes_activations: bool = False
    quantizes_cache: bool = False


def spellings(module: str) -> Iterator[str]:
    """Tools name a module as their transformers did, which need not be how the files do."""
    yield module
    tail = _PREFIX.sub("", module)
    yield from (prefix + tail for prefix in _PREFIXES)


def listed(module: str, patterns: list[str]) -> bool:
    """For lists that hold whole names, parts of names and wildcards."""
    parts = "|".join(re.escape(each).replace(r"\*", ".*") for each in patterns)
    pattern = re.compile(rf"(?:^|\.)(?:{parts})(?:$|\.)")
    return bool(patterns) and any(map(pattern.search, spellings(module)))


def integer_format(
    name: str, bits: int, group_size: int | None, scale_type: torch.dtype, is_symmetric: bool
) -> QuantizedFormat:
    scale = FactorFormat(scale_type, group_size)
    name = f"{name} int{bits}"
    if is_symmetric:
        return QuantizedFormat(name, bits, 1 << (bits - 1), (scale,))
    zero = FactorFormat(torch.uint8, group_size, bits if bits < 8 else None)
    return QuantizedFormat(name, bits, 0, (scale,), (zero, scale))


def read_group_size(value: Any) -> int | None:
    """-1 and null stand for the whole row."""
    if value is None or value == -1:
        return None
    if not isinstance(value, int) or value < 1:
        raise unsupported(f"with a group size of {value!r}")
    return value


def read_names(value: Any) -> list[str]:
    return [str(each) for each in value or ()]


def count_groups(width: int, group_size: int | None) -> int:
    return -(-width // group_size) if group_size else 1


def unsupported(how: str) -> SetupError:
    return SetupError(
        f"The checkpoint is quantized ({how}), which Tokenmill does not read. It reads GGUF, AWQ, "
        "GPTQ, compressed-tensors, FP8, NVFP4 and MXFP4. Use one of those, or the 16-bit "
        "checkpoint, which TOKENMILL_QUANTIZE=int8 or int4 shrinks at load."
    )
