"""Reads `quantization_config`, as each tool writes it, into a packing for each matrix."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.formats.schemes.compressed_tensors import read_compressed_tensors
from tokenmill.weights.formats.schemes.floats import read_fp8, read_modelopt, read_mxfp4
from tokenmill.weights.formats.schemes.gptq import read_auto_round, read_awq, read_gptq
from tokenmill.weights.formats.schemes.on_the_fly import read_bitsandbytes, read_torchao
from tokenmill.weights.formats.schemes.scheme import (
    Scheme,
    Settings,
    unsupported,
)

_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "bitsandbytes": read_bitsandbytes,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm-fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
    "torchao": read_torchao,
}
_KEYS = ("quantization_config", "compression_config", "quantization")
_OUTER_KEYS = ("transformers_version", "expert_dtype")
_EXTRA_STEPS = ("adapter", "rotation", "rotation_config", "spinquant_config")
"""GPTQModel and auto-round run these beside the matmul, whatever the packing."""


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
