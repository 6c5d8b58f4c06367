"""The sampling parameters that a checkpoint recommends."""

import json
from pathlib import Path

from tokenmill.errors import RequestError, SetupError
from tokenmill.inputs.schema import read_inputs
from tokenmill.weights.gguf.header import is_gguf, read_header

_FILE = "generation_config.json"
_INPUTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def read_sampling_defaults(model: Path) -> dict[str, object]:
    """As inputs. Raises `SetupError`, since a bad value would fail every request."""
    file = model if is_gguf(model) else model / _FILE
    if not file.exists():
        return {}
    try:
        config = _from_gguf(file) if is_gguf(model) else dict(json.loads(file.read_bytes()))
        defaults = {name: config[name] for name in _INPUTS if config.get(name) is not None}
        read_inputs(defaults)
    except (ValueError, TypeError, RequestError) as error:
        reason = error.detail.partition(". ")[0] if isinstance(error, RequestError) else error
        raise SetupError(
            f"TOKENMILL_SAMPLING_DEFAULTS is model, but {file} cannot be used: {reason}."
        ) from None
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})


def _from_gguf(file: Path) -> dict[str, object]:
    metadata = read_header(file).metadata
    return {
        name: metadata.get(f"general.sampling.{_GGUF_NAMES.get(name, name)}") for name in _INPUTS
    }
