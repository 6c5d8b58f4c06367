"""The operator's settings, read from `TOKENMILL_*` environment variables."""

import difflib
import logging
import os
from typing import Annotated, Literal

from pydantic import ByteSize, Field, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tokenmill.errors import SetupError

PREFIX = "TOKENMILL_"

log = logging.getLogger(__name__)

TokenCount = Annotated[int, Field(ge=2)]
"""Room for one prompt token and one output token, at the least."""


class Settings(BaseSettings):
    """docs/operations.md describes each. An empty variable counts as unset."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    model: str | None = None
    backend: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    quantize: Literal["int8"] | None = None
    batch_invariant: bool = False
    threads: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1

    context_length: TokenCount | None = None
    max_input_tokens: PositiveInt | None = None
    kv_cache_tokens: TokenCount | None = None
    prefix_cache: bool = True
    speculation: bool = True

    max_image_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(20 * 2**20)
    allow_private_urls: bool = False
    enable_prompt_embeds: bool = False

    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    metrics_host: str = "0.0.0.0"
    shutdown_seconds: Annotated[float, Field(ge=0, le=86400)] = 20.0

    @field_validator("backend", "quantize", mode="before")
    @classmethod
    def _read_choice(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        choice = value.strip().lower()
        return None if choice == "none" else choice


def read_settings() -> Settings:
    """Raises `SetupError`, naming each bad variable."""
    _warn_of_misspellings()
    try:
        return Settings()
    except ValidationError as error:
        raise SetupError(
            " ".join(
                f"{PREFIX}{str(fault['loc'][0]).upper()} has a bad value. {fault['msg']}."
                for fault in error.errors()
            )
        ) from None


def _warn_of_misspellings() -> None:
    known = [name.upper() for name in Settings.model_fields]
    for variable in os.environ:
        name = variable.removeprefix(PREFIX)
        if name == variable or name in known:
            continue
        for meant in difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            log.warning("%s is not a setting. Did you mean %s%s?", variable, PREFIX, meant)
