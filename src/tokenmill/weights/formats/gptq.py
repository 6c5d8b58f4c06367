"""GPTQ, as AutoGPTQ, GPTQModel and auto-round pack it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.weights.formats import awq
from tokenmill.weights.formats.bits import unpack, words_for
from tokenmill.weights.formats.parts import SCALE_TYPES, Parts
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    count_groups,
    integer_format,
    listed,
    read_group_size,
    spellings,
    unsupported,
)
from tokenmill.weights.quantized import Factor, QuantizedFormat, QuantizedWeight

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""The first version stores each zero point less one."""
_AUTO_ROUND_VERSIONS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), "gptq"),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), "gemm"),
}


@dataclass(frozen=True)
class Gptq(Packing):
    bits: int
    group_size: int | None
    is_symmetric: bool
    zero_offset: int

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return integer_format("GPTQ", self.bits, self.group_size, scale_type, self.is_symmetric)

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        num_words, num_rows = parts.shape("qweight", ["I32"], rank=2)
        width = num_words * 32 // self.bits
        if "g_idx" in parts:
            (width,) = parts.shape("g_idx", ["I32", "I64"], rank=1)
            parts.expect("qweight", ["I32"], (words_for(width, self.bits), num_rows))
        num_groups = count_groups(width, self.group_size)
        scale_type = parts.expect("scales", SCALE_TYPES, (num_groups, num_rows))
        parts.expect("qzeros", ["I32"], (num_groups, words_for(num_rows, self.bits)))
        return (num_rows, width), self.format(scale_type)

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        num_rows, width = shape
        codes = unpack(parts.read("qweight").T, self.bits, width)
        values = parts.read("scales").view(-1, num_rows).T
        scales = grouped(parts, "g_idx", values, width, self.group_size)
        words = parts.read("qzeros").view(values.shape[1], -1)
        if not self.is_symmetric:
            zeros = self._zero_points(words, num_rows).T
            return QuantizedWeight(codes, format, (scales,), (Factor(zeros, scales.groups), scales))
        # Either version's middle will do, since tools have mislabelled them and kernels read none.
        stored, middle = unpack(words, self.bits, num_rows), 1 << (self.bits - 1)
        if int(stored[0, 0]) not in (middle - 1, middle) or (stored != stored[0, 0]).any():
            raise parts.mismatch("sym is true, but its zero points are not in the middle")
        return QuantizedWeight(codes, format, (scales,))

    def _zero_points(self, words: Tensor, count: int) -> Tensor:
        if self.bits == 3:
            return (unpack(words, 3, count) + self.zero_offset) & 7
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
        ones = sum(self.zero_offset << shift for shift in range(0, 32, self.bits))
        return unpack((words.long() + ones).int(), self.bits, count)


def grouped(parts: Parts, key: str, values: Tensor, width: int, group_size: int | None) -> Factor:
    """With each column's group from the tensor `key`, if there is one."""
    groups = parts.read(key).long().flatten() if key in parts else None
    if groups is None or (groups == -1).all():  # compressed-tensors leaves it so when unused.
        return Factor.regular(values, width, group_size)
    if groups.min() < 0 or groups.max() >= values.shape[1]:
        raise parts.mismatch(f"its {key} names groups that it has no scales for")
    return Factor(values, groups)


def _read_packing(settings: Settings) -> Gptq:
    bits = settings.get("bits")
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        version = "marlin"
    if bits not in (2, 3, 4, 8) or version not in _ZERO_OFFSETS:
        raise unsupported(f"GPTQ in {bits} bits, packed as {version}")
    group_size = read_group_size(settings.get("group_size", 128))
    return Gptq(int(bits), group_size, bool(settings.get("sym")), _ZERO_OFFSETS[version])


def read_scheme(settings: Settings) -> Scheme:
    """GPTQModel's `dynamic` has other settings for some modules, and `-:` for none."""
    rules = {
        re.compile(re.sub(r"^[+-]:", "", key)): (
            None if key.startswith("-:") else _read_packing({**settings, **changes})
        )
        for key, changes in (settings.get("dynamic") or {}).items()
    }
    packing = _first_match(rules, _read_packing(settings), re.Pattern.match)
    only = [name for group in settings.get("modules_in_block_to_quantize") or () for name in group]

    def skips(module: str) -> bool:
        if module.endswith("lm_head"):
            return not settings.get("lm_head")
        return packing(module) is None or bool(only and not listed(module, only))

    return Scheme("GPTQ", packing, skips)


def read_auto_round_scheme(settings: Settings) -> Scheme:
    """auto-round's own label, on GPTQ's or AWQ's packing. `extra_config` is as `dynamic`."""
    stated = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if stated not in _AUTO_ROUND_VERSIONS or settings.get("data_type", "int") != "int":
        raise unsupported(f"auto-round's {settings.get('data_type')} in {stated}")
    version = _AUTO_ROUND_VERSIONS[stated]

    def read(changes: Settings) -> Packing | None:
        own = {key: changes.get(key, settings.get(key)) for key in ("bits", "group_size", "sym")}
        if (own["bits"] or 0) >= 16:
            return None
        return (
            awq.read_packing(own) if version == "gemm" else _read_packing(own | {"format": version})
        )

    extra = settings.get("extra_config") or {}
    exact = {name: read(changes) for name, changes in extra.items()}
    patterns = {re.compile(name): each for name, each in exact.items() if re.search(r"[*\\]", name)}
    by_pattern = _first_match(patterns, read({}), re.Pattern.search)

    def packing(module: str) -> Packing | None:
        return next(
            (exact[name] for name in spellings(module) if name in exact), by_pattern(module)
        )

    def skips(module: str) -> bool:
        return packing(module) is None or (module.endswith("lm_head") and "lm_head" not in extra)

    return Scheme("auto-round", packing, skips, settings.get("act_bits", 16) < 16)


def _first_match(
    rules: Mapping[re.Pattern[str], Packing | None],
    default: Packing | None,
    matches: Callable[[re.Pattern[str], str], object],
) -> Callable[[str], Packing | None]:
    def packing(module: str) -> Packing | None:
        found = (rules[rule] for name in spellings(module) for rule in rules if matches(rule, name))
        return next(found, default)

    return packing
