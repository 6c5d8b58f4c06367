"""NVIDIA ModelOpt's FP8 and NVFP4, alone or mixed by layer."""

from fnmatch import fnmatchcase

from tokenmill.weights.formats.fp4 import Nvfp4
from tokenmill.weights.formats.fp8 import Fp8
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    read_names,
    spellings,
    unsupported,
)

_NVFP4 = Nvfp4("weight", "weight_scale_2", is_divisor=False)
_PACKINGS: dict[str, Packing] = {
    "FP8": Fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(),
    "FP8_PB_WO": Fp8((128, 128)),
    "MXFP8": Fp8((1, 32)),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_WEIGHTS_ONLY = ("FP8_PB_WO", "W4A16_NVFP4", None)


def read_scheme(settings: Settings) -> Scheme:
    nested = settings.get("quantization")
    settings = nested if isinstance(nested, dict) else settings
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    layers: Settings = settings["quantized_layers"] if is_mixed else {"": settings}
    packings = {name: _read_packing(each) for name, each in layers.items()}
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

    return Scheme(
        "ModelOpt",
        packing,
        skips,
        quantizes_activations=any(
            e.get("quant_algo") not in _WEIGHTS_ONLY for e in layers.values()
        ),
        quantizes_cache=bool(
            settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        ),
    )


def _read_packing(settings: Settings) -> Packing | None:
    """None if only the cache is quantized."""
    algorithm = settings.get("quant_algo")
    if algorithm is not None and algorithm not in _PACKINGS:
        raise unsupported(f"ModelOpt's {algorithm}")
    packing = _PACKINGS[algorithm] if algorithm else None
    if packing is _NVFP4 and settings.get("group_size") not in (None, 16):
        raise unsupported(f"NVFP4 in groups of {settings['group_size']}")
    return packing
