"""AWQ, as AutoAWQ's `gemm` packs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.weights.formats.parts import SCALE_TYPES, Parts
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    count_groups,
    integer_format,
    listed,
    read_group_size,
    read_names,
    unsupported,
)
from tokenmill.weights.quantized import Factor, QuantizedFormat, QuantizedWeight

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True)
class Awq(Packing):
    group_size: int | None

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return integer_format("AWQ", 4, self.group_size, scale_type, is_symmetric=False)

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        width, num_words = parts.shape("qweight", ["I32"], rank=2)
        num_rows, num_groups = 8 * num_words, count_groups(width, self.group_size)
        scale_type = parts.expect("scales", SCALE_TYPES, (num_groups, num_rows))
        parts.expect("qzeros", ["I32"], (num_groups, num_words))
        return (num_rows, width), self.format(scale_type)

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        num_rows, width = shape
        scales = Factor.regular(parts.read("scales").view(-1, num_rows).T, width, self.group_size)
        zeros = Factor(_unpack(parts.read("qzeros").view(-1, num_rows // 8)), scales.groups)
        return QuantizedWeight(_unpack(parts.read("qweight")), format, (scales,), (zeros, scales))


def _unpack(packed: Tensor) -> Tensor:
    """From `[columns, rows / 8]` words to `[rows, columns]` codes."""
    words = packed.T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
        codes[:, output] = (words >> 4 * nibble) & 15
    return codes.flatten(0, 1)


def read_packing(settings: Settings) -> Awq:
    bits = settings.get("bits", settings.get("w_bit", 4))
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or version != "gemm" or settings.get("backend") == "llm-awq":
        raise unsupported(f"AWQ in {bits} bits, packed for {settings.get('backend') or version}")
    return Awq(read_group_size(settings.get("group_size", settings.get("q_group_size", 128))))


def read_scheme(settings: Settings) -> Scheme:
    packing = read_packing(settings)
    skipped = [*read_names(settings.get("modules_to_not_convert")), "lm_head"]
    return Scheme("AWQ", lambda module: packing, lambda module: listed(module, skipped))
