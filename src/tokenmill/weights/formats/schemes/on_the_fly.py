"""The configs of bitsandbytes and torchao, with which transformers quantizes as it loads."""

import re
from collections.abc import Callable

from tokenmill.weights.formats.bitsandbytes import LEVELS, Bnb4, Bnb8
from tokenmill.weights.formats.packings import Fp8, Integers, Packing
from tokenmill.weights.formats.schemes.scheme import (
    Scheme,
    Settings,
    first_match,
    is_listed,
    read_block,
    read_group_size,
    read_names,
    unsupported,
)


def read_bitsandbytes(settings: Settings) -> Scheme:
    kind = settings.get("bnb_4bit_quant_type", "fp4")
    if kind not in LEVELS:
        raise unsupported(f"bitsandbytes' {kind}")
    is_nested = bool(settings.get("bnb_4bit_use_double_quant"))
    packing = Bnb8() if settings.get("load_in_8bit") else Bnb4(kind, is_nested)
    skips = _skipped_by_transformers(settings, "llm_int8_skip_modules")
    return Scheme("bitsandbytes", lambda module: packing, skips)


def _torchao_packing(config: Settings | None) -> Packing | None:
    if config is None:
        return None
    name, options = config["_type"], config["_data"]
    if not (match := re.fullmatch(r"(Int8|Float8)(\w+Activation\1)?Weight(?:Only)?Config", name)):
        raise unsupported(f"torchao's {name}")
    if "e4m3fn" not in (dtype := options.get("weight_dtype", {}).get("_data", "e4m3fn")).split("_"):
        raise unsupported(f"torchao's {dtype}")
    grain = options.get("granularity") or {}
    if isinstance(grain, list):  # That of the activations comes first.
        grain = grain[1]
    sizes = grain.get("_data") or {}
    if sizes.get("dim", -1) not in (-1, 1) or grain.get("_type") == "PerAxis":
        raise unsupported(f"torchao's {name} with {grain['_type']}{sizes}")
    group_size = read_group_size(sizes.get("group_size") or options.get("group_size"))
    if match[1] == "Int8":
        return Integers(8, group_size, is_symmetric=True, tool="torchao")
    block = sizes.get("block_size") or (group_size and (1, group_size))
    return Fp8(read_block(block), has_fp8_activations=bool(match[2]))


def read_torchao(settings: Settings) -> Scheme:
    """A config may hold another for each module, by its name or by a pattern after `re:`."""
    if isinstance(stated := settings["quant_type"], str):
        raise unsupported(f"torchao's {stated}, from before it saved safetensors")
    options = stated["default"]["_data"]
    configs = options.get("fqn_to_config") or options.get("module_fqn_to_config")
    packings = {
        name.removesuffix(".weight"): _torchao_packing(each)
        for name, each in (configs or {"_default": stated["default"]}).items()
    }
    rules = {
        re.compile(name[3:] if name.startswith("re:") else re.escape(name)): packings[name]
        for name in sorted(packings, key=lambda name: name.startswith("re:"))
    }
    packing = first_match(rules, packings.get("_default"), re.Pattern.fullmatch)
    skips = _skipped_by_transformers(settings, "modules_to_not_convert")
    rounds = "Activation" in str(stated)
    return Scheme("torchao", packing, lambda module: not packing(module) or skips(module), rounds)


def _skipped_by_transformers(settings: Settings, key: str) -> Callable[[str], bool]:
    """It quantizes linear layers, which experts have not been since its version 5."""
    skipped = read_names(settings.get(key)) or ["lm_head"]
    if not str(settings["transformers_version"]).startswith("4."):
        skipped.append("experts")
    return lambda module: is_listed(module, skipped)
