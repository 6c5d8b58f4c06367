"""Reads `quantization_config`, as each tool writes it, into a packing for each matrix."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.formats.bitsandbytes import LEVELS, Bnb4, Bnb8
from tokenmill.weights.formats.packings import Awq, Fp8, Gptq, Integers, Mxfp4, Nvfp4, Packing

Settings = Mapping[str, Any]
"""A config's `quantization_config`."""

_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "",
)
_PREFIX = re.compile(r"^(?:(?:model|language_model|backbone)\.)*")
_KEYS = ("quantization_config", "compression_config", "quantization")
_OUTER_KEYS = ("transformers_version", "expert_dtype")
_EXTRA_STEPS = ("adapter", "rotation", "rotation_config", "spinquant_config")
"""GPTQModel and auto-round run these beside the matmul, whatever the packing."""


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    packing: Callable[[str], Packing | None]
    """Gives the packing of a module whose tensors are quantized, by its name."""
    skips: Callable[[str], bool]
    """Whether the config leaves a module in floats. Once there are files, those decide."""
    quantizes_activations: bool = False
    quantizes_cache: bool = False

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.quantizes_activations:
            notes.append(
                f"This {self.name} checkpoint also describes how to round activations. Its "
                "scales for them are not applied. They keep the back end's own precision, except "
                "where a GPU multiplies FP8 weights by FP8 activations."
            )
        if self.quantizes_cache:
            notes.append(
                "The checkpoint's scales for the KV cache are not applied. The cache has 16 bits, "
                "or 8 with TOKENMILL_KV_CACHE_DTYPE=int8."
            )
        return notes


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None if the model is not quantized."""
    tables = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    stated = (each.get(key) for each in tables for key in _KEYS)
    if (settings := next(filter(None, stated), None)) is None:
        return None
    if not isinstance(settings, dict):
        raise unsupported(str(settings))
    method = settings.get("quant_method") or ("quant_algo" in settings and "modelopt")
    read = _METHODS.get(str(method).lower().replace("_", "-"))
    if read is None:
        raise unsupported(method or "in an unnamed format", f"GGUF, {', '.join(_METHODS)}")
    if step := next(filter(settings.get, _EXTRA_STEPS), None):
        raise unsupported(f"{method} with the setting {step!r}")
    try:
        return read({key: config.get(key) for key in _OUTER_KEYS} | settings)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise SetupError(
            f"The quantization_config in config.json is not as {method} writes it "
            f"({type(error).__name__}: {error}). Use the one that was saved with these weights."
        ) from error


def unsupported(how: str, others: str = "docs/quantization.md lists them") -> SetupError:
    return SetupError(
        f"The checkpoint is quantized ({how}), which Tokenmill does not read. Use a format that it "
        f"reads ({others}), or the 16-bit checkpoint, which TOKENMILL_QUANTIZE=int8 or int4 "
        "shrinks at load."
    )


# AWQ, GPTQ and auto-round

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""The first version stores each zero point less one."""
_AUTO_ROUND_VERSIONS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), "gptq"),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), "gemm"),
}
_COMPRESSED_NVFP4 = Nvfp4("weight_packed", "weight_global_scale", is_divisor=True)
_COMPRESSED_MXFP4 = Mxfp4("weight_packed", "weight_scale")
_AUTO_ROUND_FLOATS: dict[tuple[str, Any, Any], Packing] = {
    ("nv_fp", 4, 16): _COMPRESSED_NVFP4,
    ("mx_fp", 4, 32): _COMPRESSED_MXFP4,
    ("mx_fp", 8, 32): Fp8((1, 32)),
}


def _awq_packing(settings: Settings) -> Awq:
    bits = settings.get("bits", settings.get("w_bit", 4))
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or version != "gemm" or settings.get("backend") == "llm-awq":
        raise unsupported(f"AWQ in {bits!r} bits, packed for {settings.get('backend') or version}")
    return Awq(_read_group_size(settings.get("group_size", settings.get("q_group_size", 128))))


def _awq(settings: Settings) -> Scheme:
    packing = _awq_packing(settings)
    skipped = [*_read_names(settings.get("modules_to_not_convert")), "lm_head"]
    return Scheme("AWQ", lambda module: packing, lambda module: _listed(module, skipped))


def _gptq_packing(settings: Settings) -> Gptq:
    bits = settings.get("bits")
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        version = "marlin"
    if bits not in (2, 3, 4, 8) or version not in _ZERO_OFFSETS:
        raise unsupported(f"GPTQ in {bits!r} bits, packed as {version}")
    group_size = _read_group_size(settings.get("group_size", 128))
    return Gptq(int(bits), group_size, bool(settings.get("sym")), _ZERO_OFFSETS[version])


def _gptq(settings: Settings) -> Scheme:
    """GPTQModel's `dynamic` has other settings for some modules, and `-:` for none."""
    rules = {
        re.compile(re.sub(r"^[+-]:", "", key)): (
            None if key.startswith("-:") else _gptq_packing({**settings, **changes})
        )
        for key, changes in (settings.get("dynamic") or {}).items()
    }
    packing = _first_match(rules, _gptq_packing(settings), re.Pattern.match)
    only = [name for group in settings.get("modules_in_block_to_quantize") or () for name in group]

    def skips(module: str) -> bool:
        if module.endswith("lm_head"):
            return not settings.get("lm_head")
        return packing(module) is None or bool(only and not _listed(module, only))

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
        return Fp8(_read_block(block), has_fp8_activations=in_fp8)
    name = re.sub(r"(?<=_fp)[48]|_rceil|_with_static_gs", "", kind)
    if packing := _AUTO_ROUND_FLOATS.get((name, bits, size)):
        return packing
    raise unsupported(f"auto-round's {bits}-bit {kind} in groups of {size}")


def _auto_round(settings: Settings) -> Scheme:
    """`extra_config` is as GPTQModel's `dynamic`."""
    extra = settings.get("extra_config") or {}
    exact = {name: _auto_round_packing({**settings, **changes}) for name, changes in extra.items()}
    patterns = {re.compile(name): each for name, each in exact.items() if re.search(r"[*\\]", name)}
    by_pattern = _first_match(patterns, _auto_round_packing(settings), re.Pattern.search)

    def packing(module: str) -> Packing | None:
        named = (exact[name] for name in _spellings(module) if name in exact)
        return next(named, by_pattern(module))

    def skips(module: str) -> bool:
        return packing(module) is None or (module.endswith("lm_head") and "lm_head" not in extra)

    return Scheme("auto-round", packing, skips, settings.get("act_bits", 16) < 16)


def _first_match(
    rules: Mapping[re.Pattern[str], Packing | None],
    default: Packing | None,
    matches: Callable[[re.Pattern[str], str], object],
) -> Callable[[str], Packing | None]:
    def packing(module: str) -> Packing | None:
        names = _spellings(module)
        return next((rules[key] for name in names for key in rules if matches(key, name)), default)

    return packing


# compressed-tensors, as llm-compressor writes it

_UNREAD_FORMATS = ("marlin-24", "sparse-bitmask", "sparse-24-bitmask", "lut-b")
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
"""These are in the weights already. The others would have to run on the activations."""


def _compressed_packing(weights: Settings, activations: Settings) -> Packing:
    in_fp8 = (activations.get("type"), activations.get("num_bits", 8)) == ("float", 8)
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    group_size = _read_group_size(weights.get("group_size")) if "group" in strategy else None
    is_symmetric = weights.get("symmetric", True)
    if kind == "int" and bits in range(2, 9) and strategy in ("tensor", "channel", "group"):
        return Integers(int(bits), group_size, bool(is_symmetric))
    if kind == "float" and is_symmetric:
        if bits == 8 and strategy == "block":
            return Fp8(_read_block(weights["block_structure"]), has_fp8_activations=in_fp8)
        if bits == 8 and strategy in ("tensor", "channel", "group"):
            return Fp8((1, group_size) if group_size else None, has_fp8_activations=in_fp8)
        if (bits, strategy, group_size) == (4, "tensor_group", 16):
            return _COMPRESSED_NVFP4
        if (bits, strategy, group_size) == (4, "group", 32):
            return _COMPRESSED_MXFP4
    raise unsupported(f"compressed-tensors' {bits}-bit {kind} by {strategy}")


def _compressed_tensors(settings: Settings) -> Scheme:
    groups: list[Settings] = list((settings.get("config_groups") or {}).values())
    _refuse_extras(settings, groups)
    packings = {
        target: _compressed_packing(group["weights"], group.get("input_activations") or {})
        for group in groups
        if group.get("weights")
        for target in _read_names(group.get("targets"))
    }
    targets, ignored = _Targets(list(packings)), _Targets(_read_names(settings.get("ignore")))

    def packing(module: str) -> Packing | None:
        kind = "Embedding" if module.endswith(("embed_tokens", "wte")) else "Linear"
        return packings.get(targets.find(module) or kind)

    return Scheme(
        "compressed-tensors",
        packing,
        lambda module: not packing(module) or bool(ignored.find(module)),
        quantizes_activations=any(group.get("input_activations") for group in groups),
        quantizes_cache=bool(settings.get("kv_cache_scheme")),
    )


class _Targets:
    """Names, which come first, and patterns that begin with `re:`."""

    def __init__(self, targets: list[str]) -> None:
        self._names = set(targets)
        self._patterns = {t: re.compile(t[3:]) for t in sorted(targets) if t.startswith("re:")}

    def find(self, module: str) -> str | None:
        for name in _spellings(module):
            if name in self._names:
                return name
            if found := next((t for t, each in self._patterns.items() if each.match(name)), None):
                return found
        return None


def _refuse_extras(settings: Settings, groups: list[Settings]) -> None:
    for part in (settings, settings.get("sparsity_config") or {}, *groups):
        if part.get("format") in _UNREAD_FORMATS:
            raise unsupported(f"compressed-tensors' {part['format']}")
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(each.get("location") not in _FUSED_TRANSFORMS for each in group["apply"]):
            raise unsupported("compressed-tensors with transforms of the activations")


# FP8, gpt-oss's MXFP4, and NVIDIA's ModelOpt

_FP8_SETTINGS = {
    "fmt": ("e4m3", "float8_e4m3fn"),
    "expert_dtype": ("fp8", "fp4"),
    "moe_quant_algo": ("NVFP4",),
    "weight_scale_semantics": ("inverse",),
}
_NVFP4 = Nvfp4("weight", "weight_scale_2", is_divisor=False)
_MODELOPT_PACKINGS: dict[str, Packing] = {
    "FP8": Fp8(has_fp8_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(has_fp8_activations=True),
    "FP8_PB_WO": Fp8((128, 128)),
    "MXFP8": Fp8((1, 32)),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_WEIGHTS_ONLY = ("FP8_PB_WO", "W4A16_NVFP4", None)


def _read_block(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    num_rows, width = map(_read_group_size, value)
    if not (num_rows and width):
        raise unsupported(f"FP8 in blocks of {value}")
    return num_rows, width


def _fp8(settings: Settings) -> Scheme:
    for key, known in _FP8_SETTINGS.items():
        if settings.get(key) not in (None, *known):
            raise unsupported(f"FP8 whose {key} is {settings[key]}")
    is_divisor = settings.get("weight_scale_semantics") == "inverse"
    in_fp8 = bool(settings.get("activation_scheme") or settings.get("activation_scale_ub"))
    packing = Fp8(_read_block(settings.get("weight_block_size")), is_divisor, in_fp8)
    skipped = _read_names(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))

    def packing_of(module: str) -> Packing:
        """DeepSeek V4's routed experts are in FP4. NVIDIA converts all but those that draft."""
        if settings.get("expert_dtype") != "fp4" or ".experts." not in module:
            return packing
        is_converted = settings.get("moe_quant_algo") and not module.startswith("mtp.")
        return _NVFP4 if is_converted else Mxfp4("weight", "scale")

    return Scheme(
        "FP8",
        packing_of,
        lambda module: _listed(module, [*skipped, "lm_head"]),
        quantizes_activations=True,
        quantizes_cache=bool(settings.get("kv_cache_scheme")),
    )


def _mxfp4(settings: Settings) -> Scheme:
    """Only the experts are quantized."""
    packing = Mxfp4("blocks", "scales")
    skipped = _read_names(settings.get("modules_to_not_convert"))
    return Scheme(
        "MXFP4",
        lambda module: packing,
        lambda module: ".experts" not in module or _listed(module, skipped),
    )


def _modelopt(settings: Settings) -> Scheme:
    nested = settings.get("quantization")
    settings = nested if isinstance(nested, dict) else settings
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    layers: Settings = settings["quantized_layers"] if is_mixed else {"": settings}
    packings = {name: _modelopt_packing(each) for name, each in layers.items()}
    skipped = _read_names(settings.get("exclude_modules") or settings.get("ignore"))

    def packing(module: str) -> Packing | None:
        """A layer's entry also holds for what is inside it, such as its experts."""
        for steps in (name.split(".") for name in _spellings(module)):
            for length in range(len(steps), -1, -1):
                if (parent := ".".join(steps[:length])) in packings:
                    return packings[parent]
        return None

    def skips(module: str) -> bool:
        names = list(_spellings(module))
        return not packing(module) or any(fnmatchcase(n, each) for each in skipped for n in names)

    rounds_activations = any(e.get("quant_algo") not in _WEIGHTS_ONLY for e in layers.values())
    rounds_cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    return Scheme("ModelOpt", packing, skips, rounds_activations, rounds_cache)


def _modelopt_packing(settings: Settings) -> Packing | None:
    """None if only the cache is quantized."""
    algorithm = settings.get("quant_algo")
    if algorithm is not None and algorithm not in _MODELOPT_PACKINGS:
        raise unsupported(f"ModelOpt's {algorithm}")
    packing = _MODELOPT_PACKINGS[algorithm] if algorithm else None
    if packing is _NVFP4 and settings.get("group_size") not in (None, 16):
        raise unsupported(f"NVFP4 in groups of {settings['group_size']}")
    return packing


# bitsandbytes and torchao, as transformers saves them


def _bitsandbytes(settings: Settings) -> Scheme:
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
    group_size = _read_group_size(sizes.get("group_size") or options.get("group_size"))
    if match[1] == "Int8":
        return Integers(8, group_size, is_symmetric=True, tool="torchao")
    block = sizes.get("block_size") or (group_size and (1, group_size))
    return Fp8(_read_block(block), has_fp8_activations=bool(match[2]))


def _torchao(settings: Settings) -> Scheme:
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
    packing = _first_match(rules, packings.get("_default"), re.Pattern.fullmatch)
    skips = _skipped_by_transformers(settings, "modules_to_not_convert")
    rounds = "Activation" in str(stated)
    return Scheme("torchao", packing, lambda module: not packing(module) or skips(module), rounds)


def _skipped_by_transformers(settings: Settings, key: str) -> Callable[[str], bool]:
    """It quantizes linear layers, which experts have not been since its version 5."""
    skipped = _read_names(settings.get(key)) or ["lm_head"]
    if not str(settings["transformers_version"]).startswith("4."):
        skipped.append("experts")
    return lambda module: _listed(module, skipped)


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm-fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "torchao": _torchao,
}


def _spellings(module: str) -> Iterator[str]:
    """Tools name a module as their transformers did, which need not be how the files do."""
    yield module
    tail = _PREFIX.sub("", module)
    yield from (prefix + tail for prefix in _PREFIXES)


def _listed(module: str, patterns: list[str]) -> bool:
    """Whether a list of whole names, parts of names and wildcards names the module."""
    parts = "|".join(re.escape(each).replace(r"\*", ".*") for each in patterns)
    pattern = re.compile(rf"(?:^|\.)(?:{parts})(?:$|\.)")
    return bool(patterns) and any(map(pattern.search, _spellings(module)))


def _read_group_size(value: Any) -> int | None:
    """-1 and null stand for the whole row."""
    if value is None or value == -1:
        return None
    if not isinstance(value, int) or value < 1:
        raise unsupported(f"with a group size of {value!r}")
    return value


def _read_names(value: Any) -> list[str]:
    return [str(each) for each in value or ()]
