"""The configs of AWQ, GPTQ and auto-round."""

import re
from typing import Any

from tokenmill.weights.formats.packings import Awq, Fp8, Gptq, Packing
from tokenmill.weights.formats.schemes.compressed_tensors import COMPRESSED_MXFP4, COMPRESSED_NVFP4
from tokenmill.weights.formats.schemes.scheme import (
    Scheme,
    Settings,
    first_match,
    is_listed,
    read_block,
    read_group_size,
    read_names,
    spellings,
    unsupported,
)

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""The first version stores each zero point less one."""
_AUTO_ROUND_VERSIONS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), "gptq"),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), "gemm"),
}
_AUTO_ROUND_FLOATS: dict[tuple[str, Any, Any], Packing] = {
    ("nv_fp", 4, 16): COMPRESSED_NVFP4,
    ("mx_fp", 4, 32): COMPRESSED_MXFP4,
    ("mx_fp", 8, 32): Fp8((1, 32)),
}


def _awq_packing(settings: Settings) -> Awq:
    bits = settings.get("bits", settings.get("w_bit", 4))
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or version != "gemm" or settings.get("backend") == "llm-awq":
        raise unsupported(f"AWQ in {bits!r} bits, packed for {settings.get('backend') or version}")
    return Awq(read_group_size(settings.get("group_size", settings.get("q_group_size", 128))))


def read_awq(settings: Settings) -> Scheme:
    packing = _awq_packing(settings)
    skipped = [*read_names(settings.get("modules_to_not_convert")), "lm_head"]
    return Scheme("AWQ", lambda module: packing, lambda module: is_listed(module, skipped))


def _gptq_packing(settings: Settings) -> Gptq:
    bits = settings.get("bits")
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        version = "marlin"
    if bits not in (2, 3, 4, 8) or version not in _ZERO_OFFSETS:
        raise unsupported(f"GPTQ in {bits!r} bits, packed as {version}")
    group_size = read_group_size(settings.get("group_size", 128))
    return Gptq(int(bits), group_size, bool(settings.get("sym")), _ZERO_OFFSETS[version])


def read_gptq(settings: Settings) -> Scheme:
    """GPTQModel's `dynamic` has other settings for some modules, and `-:` for none."""
    rules = {
        re.compile(re.sub(r"^[+-]:", "", key)): (
            None if key.startswith("-:") else _gptq_packing({**settings, **changes})
        )
        for key, changes in (settings.get("dynamic") or {}).items()
    }
    packing = first_match(rules, _gptq_packing(settings), re.Pattern.match)
    only = [name for group in settings.get("modules_in_block_to_quantize") or () for name in group]

    def skips(module: str) -> bool:
        if module.endswith("lm_head"):
            return not settings.get("lm_head")
        return packing(module) is None or bool(only and not is_listed(module, only))

    return Scheme("GPTQ", packing, skips)


def _auto_round_packing(settings: Settings) -> Packing | None:
    """Integers are in GPTQ's or AWQ's packing, and floats in compressed-tensors'."""
    own = {key: settings.get(key) for key in ("bits", "group_size", "sym")}
    kind, bits, size = settings.get("data_type", "int"), own["bits"], own["group_size"]
    stated = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if (bits or 0) >= 16:
        return None
    if kind == "int":
        if (version := _AUTO_ROUND_VERSIONS.get(stated)) is None:
            raise unsupported(f"auto-round's integers, packed as {stated}")
        return _awq_packing(own) if version == "gemm" else _gptq_packing(own | {"format": version})
    if kind in ("fp", "fp8") and bits == 8:
        in_fp8 = settings.get("act_bits") == 8
        block = size if isinstance(size, list) else (1, size) if (size or 0) > 0 else None
        return Fp8(read_block(block), has_fp8_activations=in_fp8)
    name = re.sub(r"(?<=_fp)[48]|_rceil|_with_static_gs", "", kind)
    if packing := _AUTO_ROUND_FLOATS.get((name, bits, size)):
        return packing
    raise unsupported(f"auto-round's {bits}-bit {kind} in groups of {size}")


def read_auto_round(settings: Settings) -> Scheme:
    """`extra_config` is as GPTQModel's `dynamic`."""
    extra = settings.get("extra_config") or {}
    exact = {name: _auto_round_packing({**settings, **changes}) for name, changes in extra.items()}
    patterns = {re.compile(name): each for name, each in exact.items() if re.search(r"[*\\]", name)}
    by_pattern = first_match(patterns, _auto_round_packing(settings), re.Pattern.search)

    def packing(module: str) -> Packing | None:
        named = (exact[name] for name in spellings(module) if name in exact)
        return next(named, by_pattern(module))

    def skips(module: str) -> bool:
        return packing(module) is None or (module.endswith("lm_head") and "lm_head" not in extra)

    return Scheme("auto-round", packing, skips, settings.get("act_bits", 16) < 16)
