"""Chooses the reader that a config calls for."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.formats import awq, compressed_tensors, fp4, fp8, gptq, modelopt
from tokenmill.weights.formats.scheme import Scheme, Settings, unsupported

_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": gptq.read_auto_round_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
    "fbgemm-fp8": fp8.read_scheme,
    "fp8": fp8.read_scheme,
    "gptq": gptq.read_scheme,
    "modelopt": modelopt.read_scheme,
    "mxfp4": fp4.read_mxfp4_scheme,
}
_KEYS = ("quantization_config", "compression_config", "quantization")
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
        raise unsupported(method or "in an unnamed format")
    if step := next(filter(settings.get, _EXTRA_STEPS), None):
        raise unsupported(f"{method} with the setting {step!r}")
    try:
        return read(settings)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise SetupError(
            f"The quantization_config in config.json is not as {method} writes it "
            f"({type(error).__name__}: {error}). Use the one that was saved with these weights."
        ) from error
