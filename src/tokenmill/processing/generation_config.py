"""What a checkpoint says about generation. Each key that changes an answer is applied or refused.

The keys and their meanings are those of transformers' `GenerationConfig`.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from tokenmill.errors import RequestError, SetupError
from tokenmill.inputs.schema import read_inputs
from tokenmill.weights.gguf.header import is_gguf, read_header
from tokenmill.weights.side_files import GENERATION_CONFIG, read_json

_SAME_AS_INPUTS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_REFUSED: dict[str, object] = {
    "constraints": [],
    "dola_layers": [],
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
"""Keys that cannot be applied, each with the value at which it asks for nothing."""
_REFUSED_IN_SAMPLING: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "typical_p": 1,
}
_REFUSED_IN_GGUF: dict[str, object] = {"mirostat": 0, "sequence": "", "xtc_probability": 0}
_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_UNSET_MAX_LENGTH = 20
"""Old releases of transformers saved their own default."""

_Words = Annotated[tuple[int, ...], Field(min_length=1)]


class GenerationConfig(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    inputs: dict[str, Any] = {}
    """Defaults for the inputs that a request leaves out."""
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    max_length: PositiveInt | None = None
    """Like `min_length`, it counts the prompt too."""
    min_length: NonNegativeInt = 0
    eos_token_id: tuple[int, ...] = ()
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[_Words, ...] = ()
    sequence_bias: tuple[tuple[_Words, Annotated[float, Field(ge=-math.inf)]], ...] = ()
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    """With no encoder, it bans the prompt's n-grams."""
    forced_bos_token_id: int | None = None
    """Follows a prompt of one token."""
    forced_eos_token_id: int | tuple[int, ...] | None = None
    """Takes the last place that the answer has."""


def read_generation_config(weights: Path, adapter: Path | None = None) -> GenerationConfig:
    """An adapter's own file stands in for its base's. Raises `SetupError`."""
    # Without its own file, transformers reads these keys from config.json.
    files = (
        [weights] if is_gguf(weights) else [weights / GENERATION_CONFIG, weights / "config.json"]
    )
    if adapter:
        files.insert(0, adapter / GENERATION_CONFIG)
    if (file := next(filter(Path.exists, files), None)) is None:
        return GenerationConfig()
    with _naming_faults(file):
        return _parse(_from_gguf(file) if file == weights else read_json(file))


def parse_generation_config(text: str) -> GenerationConfig:
    """Raises `SetupError`."""
    with _naming_faults(GENERATION_CONFIG):
        return _parse(dict(json.loads(text)))


@contextmanager
def _naming_faults(file: Path | str) -> Iterator[None]:
    try:
        yield
        return
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{first['loc'][0]} has a bad value. {first['msg']}"
    except RequestError as error:
        reason = error.detail.partition(". ")[0]
    except (ValueError, TypeError) as error:
        reason = str(error)
    raise SetupError(f"{file} cannot be used: {reason}. Serve a copy with that changed or removed.")


def _parse(config: dict[str, Any]) -> GenerationConfig:
    config = {key: value for key, value in config.items() if value is not None}
    is_greedy = config.get("do_sample") is False
    _refuse(config, _REFUSED | ({} if is_greedy else _REFUSED_IN_SAMPLING))
    given = {name: config.get(name) for name in _SAME_AS_INPUTS}
    given |= {"time_limit": config.get("max_time")} | ({"temperature": 0} if is_greedy else {})
    config["inputs"] = read_inputs(given).model_dump(exclude_unset=True)
    for key in ("eos_token_id", "stop_strings"):
        if not isinstance(config.get(key, []), list):
            config[key] = [config[key]]
    if config.get("max_length") == _UNSET_MAX_LENGTH or "max_new_tokens" in config:
        config.pop("max_length", None)
    if "min_new_tokens" in config:
        config.pop("min_length", None)
    return GenerationConfig.model_validate(config)


def _from_gguf(file: Path) -> dict[str, Any]:
    header = read_header(file)
    config = {
        _GGUF_NAMES.get(name, name): value
        for key, value in header.metadata.items()
        if (name := key.removeprefix(_GGUF_PREFIX)) != key
    }
    _refuse(config, _REFUSED_IN_GGUF)
    if config.get("penalty_last_n") == 0:
        config["repetition_penalty"] = 1
    if config.get("repetition_penalty", 1) != 1:
        _refuse(config, {"penalty_last_n": -1})
    return config | {"suppress_tokens": header.array("tokenizer.ggml.suppress_tokens")}


def _refuse(config: Mapping[str, Any], harmless: Mapping[str, object]) -> None:
    for key, value in harmless.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} changes the answers, and Tokenmill cannot apply it")
