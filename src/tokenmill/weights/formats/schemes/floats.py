"""The configs of FP8, gpt-oss's MXFP4, and NVIDIA's ModelOpt."""

from fnmatch import fnmatchcase

from tokenmill.weights.formats.packings import Fp8, Mxfp4, Nvfp4, Packing
from tokenmill.weights.formats.schemes.scheme import (
    Scheme,
    Settings,
    is_listed,
    read_block,
    read_names,
    spellings,
    unsupported,
)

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


def read_fp8(settings: Settings) -> Scheme:
    for key, known in _FP8_SETTINGS.items():
        if settings.get(key) not in (None, *known):
            raise unsupported(f"FP8 whose {key} is {settings[key]}")
    is_divisor = settings.get("weight_scale_semantics") == "inverse"
    in_fp8 = bool(settings.get("activation_scheme") or settings.get("activation_scale_ub"))
    packing = Fp8(read_block(settings.get("weight_block_size")), is_divisor, in_fp8)
    skipped = read_names(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))

    def packing_of(module: str) -> Packing:
        """DeepSeek V4's routed experts are in FP4. NVIDIA converts all but those that draft."""
        if settings.get("expert_dtype") != "fp4" or ".experts." not in module:
            return packing
        is_converted = settings.get("moe_quant_algo") and not module.startswith("mtp.")
        return _NVFP4 if is_converted else Mxfp4("weight", "scale")

    return Scheme(
        "FP8",
        packing_of,
        lambda module: is_listed(module, [*skipped, "lm_head"]),
        quantizes_activations=True,
        quantizes_cache=bool(settings.get("kv_cache_scheme")),
    )


def read_mxfp4(settings: Settings) -> Scheme:
    """Only the experts are quantized."""
    packing = Mxfp4("blocks", "scales")
    skipped = read_names(settings.get("modules_to_not_convert"))
    return Scheme(
        "MXFP4",
        lambda module: packing,
        lambda module: ".experts" not in module or is_listed(module, skipped),
    )


def read_modelopt(settings: Settings) -> Scheme:
    nested = settings.get("quantization")
    settings = nested if isinstance(nested, dict) else settings
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    layers: Settings = settings["quantized_layers"] if is_mixed else {"": settings}
    packings = {name: _modelopt_packing(each) for name, each in layers.items()}
    skipped = read_names(settings.get("exclude_modules") or settings.get("ignore"))

    def packing(module: str) -> Packing | None:
        """A layer's entry also holds for what is inside it, such as its experts."""
        for steps in (name.split(".") for name in spellings(module)):
            for length in range(len(steps), -1, -1):
                if (parent := ".".join(steps[:length])) in packings:
                    return packings[parent]
        return None

    def skips(module: str) -> bool:
        names = list(spellings(module))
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
