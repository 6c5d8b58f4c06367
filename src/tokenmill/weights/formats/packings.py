"""The ways that safetensors checkpoints store one quantized matrix. Several tools may share one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.quantized import (
    FP4_LEVELS,
    Factor,
    FactorFormat,
    QuantizedFormat,
    QuantizedWeight,
)
from tokenmill.weights.safetensors import DTYPES, StoredTensor

Shape = tuple[int, int]

_SCALE_TYPES = ("F16", "BF16", "F32")
_EXPONENT_TYPES = ("U8", "F8_E8M0")
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale")
"""Scales of any name are multipliers, except in GPTQModel's checkpoints."""
_AWQ_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_NVFP4 = QuantizedFormat(
    "NVFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e4m3fn, 16), FactorFormat(torch.float32))
)
_MXFP4 = QuantizedFormat("MXFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e8m0fnu, 32),))


@dataclass(slots=True)
class Parts:
    """The stored tensors of one matrix. Of a stack it shows one expert's, with rows as outputs."""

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


class Packing(ABC):
    """How one matrix is stored. Shapes are checked against this, and decide nothing."""

    @abstractmethod
    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        """`scale_type` is that of the scales, unless the format fixes it."""

    @abstractmethod
    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        """Expects every tensor that `read` will take, and gives `[out, in]` and the format."""

    @abstractmethod
    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        """Unpacks the matrix."""


@dataclass(frozen=True)
class Awq(Packing):
    """As AutoAWQ packs for `gemm`."""

    group_size: int | None

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _integer_format("AWQ", 4, self.group_size, scale_type, is_symmetric=False)

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        width, num_words = parts.shape("qweight", ["I32"], rank=2)
        num_rows, num_groups = 8 * num_words, _count_groups(width, self.group_size)
        scale_type = parts.expect("scales", _SCALE_TYPES, (num_groups, num_rows))
        parts.expect("qzeros", ["I32"], (num_groups, num_words))
        return (num_rows, width), self.format(scale_type)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        num_rows, width = shape
        scales = Factor.regular(parts.read("scales").view(-1, num_rows).T, width, self.group_size)
        zeros = Factor(_unpack_awq(parts.read("qzeros").view(-1, num_rows // 8)), scales.groups)
        codes = _unpack_awq(parts.read("qweight"))
        return QuantizedWeight(codes, format, (scales,), (zeros, scales))


def _unpack_awq(packed: Tensor) -> Tensor:
    """From `[columns, rows / 8]` words to `[rows, columns]` codes."""
    words = packed.T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for nibble, output in enumerate(_AWQ_OUTPUT_OF_NIBBLE):
        codes[:, output] = (words >> 4 * nibble) & 15
    return codes.flatten(0, 1)


@dataclass(frozen=True)
class Gptq(Packing):
    """As AutoGPTQ, GPTQModel and auto-round pack."""

    bits: int
    group_size: int | None
    is_symmetric: bool
    zero_offset: int

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _integer_format("GPTQ", self.bits, self.group_size, scale_type, self.is_symmetric)

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        num_words, num_rows = parts.shape("qweight", ["I32"], rank=2)
        width = num_words * 32 // self.bits
        if "g_idx" in parts:
            (width,) = parts.shape("g_idx", ["I32", "I64"], rank=1)
            parts.expect("qweight", ["I32"], (_words_for(width, self.bits), num_rows))
        num_groups = _count_groups(width, self.group_size)
        scale_type = parts.expect("scales", _SCALE_TYPES, (num_groups, num_rows))
        parts.expect("qzeros", ["I32"], (num_groups, _words_for(num_rows, self.bits)))
        return (num_rows, width), self.format(scale_type)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        num_rows, width = shape
        codes = _unpack(parts.read("qweight").T, self.bits, width)
        values = parts.read("scales").view(-1, num_rows).T
        scales = _grouped(parts, "g_idx", values, width, self.group_size)
        words = parts.read("qzeros").view(values.shape[1], -1)
        if not self.is_symmetric:
            zeros = self._zero_points(words, num_rows).T
            return QuantizedWeight(codes, format, (scales,), (Factor(zeros, scales.groups), scales))
        # Either version's middle will do, since tools have mislabelled them and kernels read none.
        stored, middle = _unpack(words, self.bits, num_rows), 1 << (self.bits - 1)
        if int(stored[0, 0]) not in (middle - 1, middle) or (stored != stored[0, 0]).any():
            raise parts.mismatch("sym is true, but its zero points are not in the middle")
        return QuantizedWeight(codes, format, (scales,))

    def _zero_points(self, words: Tensor, count: int) -> Tensor:
        if self.bits == 3:
            return (_unpack(words, 3, count) + self.zero_offset) & 7
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
        ones = sum(self.zero_offset << shift for shift in range(0, 32, self.bits))
        return _unpack((words.long() + ones).int(), self.bits, count)


@dataclass(frozen=True)
class Integers(Packing):
    """Signed integers: one to a byte, or packed with half their range added."""

    bits: int
    group_size: int | None
    is_symmetric: bool
    tool: str = "compressed-tensors"

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _integer_format(self.tool, self.bits, self.group_size, scale_type, self.is_symmetric)

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        if "weight_packed" in parts:
            parts.expect("weight_shape", ["I32", "I64"], (2,), (3,))
            num_rows, width = parts.stored["weight_shape"].map().flatten()[-2:].tolist()
            parts.expect("weight_packed", ["I32"], (num_rows, _words_for(width, self.bits)))
        else:
            num_rows, width = parts.shape("weight", ["I8"], rank=2)
        num_groups = _count_groups(width, self.group_size)
        shapes = [(num_rows, num_groups)] + ([] if self.group_size else [(1, 1)])
        scale_type = parts.expect("weight_scale", _SCALE_TYPES, *shapes)
        if "weight_zero_point" in parts or not self.is_symmetric:
            if parts.shape("weight_zero_point", ["I8", "I32"]) and _has_packed_zeros(parts):
                shapes = [(_words_for(num_rows, self.bits), num_groups)]
            parts.expect("weight_zero_point", ["I8", "I32"], *shapes)
        if "weight_g_idx" in parts:
            parts.expect("weight_g_idx", ["I32", "I64"], (width,))
        return (num_rows, width), self.format(scale_type)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        num_rows, width = shape
        num_groups = _count_groups(width, self.group_size)

        def by_row(key: str) -> Tensor:
            return parts.read(key).reshape(-1, num_groups).expand(num_rows, num_groups)

        if "weight_packed" in parts:
            codes = _unpack(parts.read("weight_packed"), self.bits, width)
        else:
            codes = self._unsigned(parts.read("weight"))
        scales = _grouped(parts, "weight_g_idx", by_row("weight_scale"), width, self.group_size)
        if self.is_symmetric:
            has_zeros = "weight_zero_point" in parts and not _has_packed_zeros(parts)
            if has_zeros and parts.read("weight_zero_point").any():
                raise parts.mismatch("it is called symmetric, but its zero points are not 0")
            return QuantizedWeight(codes, format, (scales,))
        if _has_packed_zeros(parts):
            packed = parts.read("weight_zero_point").reshape(-1, num_groups)
            zeros = _unpack(packed.T, self.bits, num_rows).T
        else:
            zeros = self._unsigned(by_row("weight_zero_point"))
        return QuantizedWeight(codes, format, (scales,), (Factor(zeros, scales.groups), scales))

    def _unsigned(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8) + (1 << (self.bits - 1))


def _has_packed_zeros(parts: Parts) -> bool:
    return parts.stored["weight_zero_point"].dtype == "I32"


@dataclass(frozen=True)
class Fp8(Packing):
    """E4M3, with a scale for the tensor, for each row or for each block."""

    block: tuple[int, int] | None = None
    """The rows and columns that share a scale."""
    is_divisor: bool = False
    has_fp8_activations: bool = False

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        scale_type = torch.float32 if self.is_divisor else scale_type
        scale = FactorFormat(scale_type, self.block[1] if self.block else None)
        return QuantizedFormat("FP8", 8, "fp8", (scale,), (), self.has_fp8_activations)

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        num_rows, width = parts.shape("weight", ["F8_E4M3"], rank=2)
        shapes: list[tuple[int, ...]] = [(1,), (num_rows,)]
        if self.block:
            shapes = [(_count_groups(num_rows, self.block[0]), _count_groups(width, self.block[1]))]
        stored = parts.expect(parts.first_of(*_FP8_SCALES), _SCALE_TYPES + _EXPONENT_TYPES, *shapes)
        # bfloat16 holds every power of two exactly.
        return (num_rows, width), self.format(torch.bfloat16 if stored.itemsize == 1 else stored)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        (num_rows, width), values = shape, parts.read(parts.first_of(*_FP8_SCALES))
        if values.itemsize == 1:
            values = values.view(torch.float8_e8m0fnu).bfloat16()
        if self.is_divisor:
            values = 1 / values.float()
        if self.block:
            grid = values.reshape(_count_groups(num_rows, self.block[0]), -1)
            values = grid[torch.arange(num_rows) // self.block[0]]
        else:
            values = values.reshape(-1, 1).expand(num_rows, 1)
        scales = Factor.regular(values, width, format.group_size)
        return QuantizedWeight(parts.read("weight").view(torch.uint8), format, (scales,))


@dataclass(frozen=True)
class Nvfp4(Packing):
    """As in MXFP4, a byte holds column 2j in its low half, and 2j + 1 in its high half."""

    codes: str
    global_scale: str
    is_divisor: bool

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _NVFP4

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        num_rows, num_bytes = parts.shape(self.codes, ["U8"], rank=2)
        parts.expect("weight_scale", ["F8_E4M3"], (num_rows, _count_groups(2 * num_bytes, 16)))
        parts.expect(self.global_scale, _SCALE_TYPES, (1,))
        return (num_rows, 2 * num_bytes), _NVFP4

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        num_rows, width = shape
        whole = parts.read(self.global_scale).float().view(1, 1)
        by_row = (1 / whole if self.is_divisor else whole).expand(num_rows, 1)
        by_group = parts.read("weight_scale").reshape(num_rows, -1)
        scales = (Factor.regular(by_group, width, 16), Factor.regular(by_row, width, None))
        return QuantizedWeight(_unpack(parts.read(self.codes), 4, width), format, scales)


@dataclass(frozen=True)
class Mxfp4(Packing):
    codes: str
    scales: str

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _MXFP4

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        shape = parts.shape(self.codes, ["U8", "I8"])  # gpt-oss's has an axis for the blocks.
        if len(shape) < 2:
            raise parts.mismatch(f"its {self.codes} has shape {list(shape)}")
        num_rows, width = shape[0], 2 * math.prod(shape[1:])
        parts.expect(self.scales, _EXPONENT_TYPES, (num_rows, _count_groups(width, 32)))
        return (num_rows, width), _MXFP4

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        num_rows, width = shape
        exponents = parts.read(self.scales).view(torch.float8_e8m0fnu).reshape(num_rows, -1)
        codes = _unpack(parts.read(self.codes), 4, width)
        return QuantizedWeight(codes, format, (Factor.regular(exponents, width, 32),))


def _grouped(parts: Parts, key: str, values: Tensor, width: int, group_size: int | None) -> Factor:
    """Gives `values` with each column's group from the tensor `key`, if there is one."""
    groups = parts.read(key).long().flatten() if key in parts else None
    if groups is None or (groups == -1).all():  # compressed-tensors leaves it so when unused.
        return Factor.regular(values, width, group_size)
    if groups.min() < 0 or groups.max() >= values.shape[1]:
        raise parts.mismatch(f"its {key} names groups that it has no scales for")
    return Factor(values, groups)


def _integer_format(
    name: str, bits: int, group_size: int | None, scale_type: torch.dtype, is_symmetric: bool
) -> QuantizedFormat:
    scale = FactorFormat(scale_type, group_size)
    name = f"{name} int{bits}"
    if is_symmetric:
        return QuantizedFormat(name, bits, 1 << (bits - 1), (scale,))
    zero = FactorFormat(torch.uint8, group_size, bits if bits < 8 else None)
    return QuantizedFormat(name, bits, 0, (scale,), (zero, scale))


def _count_groups(width: int, group_size: int | None) -> int:
    return -(-width // group_size) if group_size else 1


def _words_for(count: int, bits: int) -> int:
    """How many 32-bit words hold that many codes."""
    return -(-count * bits // 32)


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Gives uint8 `[rows, count]`, from codes that lie end to end, lowest bits first."""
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
