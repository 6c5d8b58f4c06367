"""The operator's settings, read from `TOKENMILL_*` environment variables."""

import difflib
import json
import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    ByteSize,
    Field,
    FilePath,
    HttpUrl,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenmill.errors import SetupError
from tokenmill.runtime.vllm_names import advice_for

PREFIX = "TOKENMILL_"

TokenCount = Annotated[int, Field(ge=2)]
"""Room for one prompt token and one output token, at the least."""
Port = Annotated[int, Field(ge=1, le=65535)]
Origin = Annotated[str, StringConstraints(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s*]+)$")]
SERVER_SETTINGS = frozenset(
    [
        "api_key",
        "cors_origins",
        "openai_port",
        "openai_host",
        "metrics_port",
        "metrics_host",
        "shutdown_seconds",
    ]
)
"""These mean nothing to `LLM` and the other commands."""
NO_KEY = "none"
"""The value of `api_key` that opens a server to everyone on purpose."""


class Settings(BaseSettings):
    """A field's docstring is its flag's help. docs/operations.md says more."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    model: str | None = None
    served_model_name: str | None = None
    """The name in answers. By default, the model's id."""
    extra_models: Annotated[tuple[str, ...], NoDecode] = ()
    """Embedders and rerankers to serve beside the model, comma-separated."""
    chat_template: FilePath | None = None
    """A Jinja file, in place of the model's."""
    template_date: date | None = None
    """The date that chat templates see, as 2026-01-31."""
    backend: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    """What runs the model. reference is plain torch."""
    quantize: Literal["int8", "int4"] | None = None
    """Rounds the weights as they load."""
    batch_invariant: bool = False
    """Keeps a seed's bytes under any load."""
    threads: PositiveInt | None = None
    """The threads of the cpu back end. By default, one for each core."""
    tensor_parallel: PositiveInt = 1
    """The number of GPUs that share the model."""

    context_length: TokenCount | None = None
    """The most tokens of prompt and output together. By default, the model's limit."""
    max_input_tokens: PositiveInt | None = None
    """The most tokens of a prompt."""
    kv_cache_tokens: TokenCount | None = None
    """The size of the KV pool. By default, it follows from the free memory."""
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """int8 about halves the memory of the KV pool."""
    prefix_cache: Literal["on", "off", "shared"] = "on"
    """Reuses the start of a caller's earlier prompts. shared does so among strangers too."""
    prefix_cache_tokens: NonNegativeInt | None = None
    """The most that the prefix cache keeps."""
    speculation: bool = True
    """Speculative decoding, which never changes an answer."""
    draft_model: str | None = "auto"
    """What drafts for speculation: auto, none, a smaller model or an EAGLE-3 head."""

    base_model: str | None = None
    """The base, when the model is an adapter."""
    adapter: Literal["apply", "merged"] | None = None
    """What to do with an adapter beside whole weights."""
    lora_dir: Path = Field(Path("weights/loras"), validate_default=True)
    """A folder with an adapter in each subfolder."""
    max_loras: Annotated[int, Field(ge=1, le=256)] = 8
    """The most adapters in one step."""
    max_lora_rank: Annotated[int, Field(ge=1, le=1024)] = 128
    """The largest rank of an adapter."""
    allow_remote_loras: bool = False
    """Lets a request name an adapter by its id or URL."""

    max_image_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(20 * 2**20)
    """The largest image, fetched or inline."""
    allow_private_urls: bool = False
    """Lets images, adapters and webhooks name private hosts."""
    image_proxy: HttpUrl | None = Field(None, repr=False)
    """An http(s) proxy for those URLs."""
    enable_prompt_embeds: bool = False
    """Accepts the input prompt_embeds."""

    openai_port: Port | None = None
    """A further port, with every route but Cog's."""
    openai_host: str = "0.0.0.0"
    """The address of that port, if it is not the server's."""
    api_key: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    """A key that callers must send, or none. May be repeated."""
    cors_origins: Annotated[tuple[Origin, ...], NoDecode] = ()
    """Origins whose pages may call the server."""
    metrics_port: Port | None = None
    """A further port, on which /metrics needs no key."""
    metrics_host: str = "0.0.0.0"
    """The address of that port, if it is not the server's."""
    shutdown_seconds: Annotated[float, Field(ge=0, le=86400)] = 20.0
    """How long running requests may go on after a signal."""

    @property
    def caches_prefixes(self) -> bool:
        return self.prefix_cache != "off"

    @property
    def accepted_keys(self) -> list[str]:
        """A caller must send one of these, unless there are none."""
        return [key for each in self.api_key if (key := each.get_secret_value()) != NO_KEY]

    @field_validator("prefix_cache", mode="before")
    @classmethod
    def _read_switch(cls, value: object) -> str:
        if str(value).strip().lower() == "shared":
            return "shared"
        try:
            return "on" if TypeAdapter(bool).validate_python(value) else "off"
        except ValidationError:
            raise ValueError("it should be on, off or shared") from None

    @field_validator("api_key", mode="before")
    @classmethod
    def _read_keys(cls, value: Any) -> list[str]:
        """A key may hold a comma, so several are written as a JSON list."""
        if isinstance(value, str) and value.startswith('["'):
            value = json.loads(value)
        given = value if isinstance(value, list | tuple) else [value] if value else []
        keys = [
            (each.get_secret_value() if isinstance(each, SecretStr) else str(each)).strip()
            for each in given
        ]
        if not all(keys):
            raise ValueError("a key is blank")
        return [NO_KEY if key.lower() == NO_KEY else key for key in keys]

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _read_origins(cls, value: Any) -> list[str]:
        listed = ",".join(value) if isinstance(value, list | tuple) else str(value)
        origins = [each.strip().lower().removesuffix("/") for each in listed.split(",")]
        return [each for each in origins if each not in ("", "none")]

    @field_validator("backend", "quantize", "kv_cache_dtype", "adapter", mode="before")
    @classmethod
    def _read_choice(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        choice = value.strip().lower()
        return None if choice == "none" else choice

    @field_validator("extra_models", mode="before")
    @classmethod
    def _read_names(cls, value: Any) -> list[str]:
        listed = value if isinstance(value, list | tuple) else str(value).split(",")
        return [name for each in listed if (name := str(each).strip())]

    @field_validator("base_model", "draft_model", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("lora_dir", "chat_template", mode="before")
    @classmethod
    def _from_here(cls, value: object) -> object:
        """The process may change its directory later, and a worker starts in another."""
        if not isinstance(value, str | Path):
            return value
        return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (pathlib may raise)


def read_settings(**overrides: Any) -> Settings:
    """An override that is not None wins over its variable. `SetupError` names each fault."""
    _refuse_misspellings()
    given = {name: value for name, value in overrides.items() if value is not None}
    if unknown := given.keys() - Settings.model_fields.keys():
        raise SetupError(
            advice_for(min(unknown), str)
            or f"There is no setting named {min(unknown)}. "
            f"The settings are {', '.join(Settings.model_fields)}."
        )
    try:
        return Settings(**given)
    except ValidationError as error:
        faults = [(str(fault["loc"][0]), fault["msg"]) for fault in error.errors()]
        raise SetupError(
            " ".join(
                f"{name if name in given else PREFIX + name.upper()} has a bad value. {reason}."
                for name, reason in faults
            )
        ) from None


def refuse_vllm_variables() -> None:
    """Whoever set one of these relies on it. Others may be meant for a vLLM on the same machine."""
    for name in ("API_KEY", "BATCH_INVARIANT"):
        if os.environ.get(f"VLLM_{name}") and not os.environ.get(PREFIX + name):
            raise SetupError(f"VLLM_{name} is vLLM's name. Set {PREFIX}{name}, or unset it.")


def _refuse_misspellings() -> None:
    """Only near misses, since Kubernetes sets variables with the name of each service."""
    known = [name.upper() for name in Settings.model_fields]
    for variable in os.environ:
        name = variable.removeprefix(PREFIX)
        if name == variable or name in known:
            continue
        if advice := advice_for(name.lower(), lambda each: PREFIX + each.upper()):
            raise SetupError(advice)
        for meant in difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            raise SetupError(f"{variable} is not a setting. Did you mean {PREFIX}{meant}?")
