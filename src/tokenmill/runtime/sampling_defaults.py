"""The sampling parameters that a checkpoint recommends."""

import json
from pathlib import Path

from tokenmill.errors import RequestError, SetupError
from tokenmill.intake.inputs import read_inputs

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


def read_sampling_defaults(folder: Path) -> dict[str, object]:
    """As inputs. Raises `SetupError`, since a bad value would fail every request."""
    if not (folder / _FILE).exists():
        return {}
    try:
        config = dict(json.loads((folder / _FILE).read_bytes()))
        defaults = {name: config[name] for name in _INPUTS if config.get(name) is not None}
        read_inputs(defaults)
    except (ValueError, TypeError, RequestError) as error:
        reason = error.detail.partition(". ")[0] if isinstance(error, RequestError) else error
        raise SetupError(
            f"TOKENMILL_SAMPLING_DEFAULTS is model, but {folder / _FILE} cannot be used: {reason}."
        ) from None
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
