"""Every input of a prediction, with its type, default and limits, each checked on its own."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from tokenmill.backends.step import MAX_TOP_LOGPROBS
from tokenmill.intake.fields import Integer, Strict, Text, explain
from tokenmill.intake.json_values import read_json
from tokenmill.intake.messages import MAX_SCHEMA_CHARACTERS, MAX_TOOLS, Message, NamedChoice, Tool

MAX_MESSAGES = 10_000
MAX_IMAGE_URLS = 1024
MAX_STOPS = 128
MAX_STOP_CHARACTERS = 1024
MAX_REGEX_CHARACTERS = 100_000
MAX_CHOICES = 10_000
MAX_TIME_LIMIT = 1_000_000

ToolMode = Literal["auto", "none", "required"]

_Schema = BeforeValidator(lambda value: read_json(value, MAX_SCHEMA_CHARACTERS))
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class Inputs(Strict):
    model_config = ConfigDict(extra="forbid")

    prompt: Text = ""
    system_prompt: Text = ""
    prompt_template: Text | None = None
    messages: Annotated[list[Message], BeforeValidator(lambda value: read_json(value))] = Field(
        default_factory=list, max_length=MAX_MESSAGES, fail_fast=True
    )
    image: list[str] = Field(default_factory=list, max_length=MAX_IMAGE_URLS, fail_fast=True)
    prompt_embeds: str | None = None

    max_tokens: Integer | None = Field(None, ge=1, lt=2**64)
    max_new_tokens: Integer | None = Field(None, ge=1, lt=2**64)
    min_tokens: Integer | None = Field(None, ge=-1, lt=2**64)
    min_new_tokens: Integer | None = Field(None, ge=-1, lt=2**64)

    # These ranges keep penalised and scaled logits far inside float32.
    temperature: float = Field(0.7, ge=0, le=100)
    top_p: float = Field(0.95, ge=0, le=1)
    top_k: Integer = Field(0, ge=-1, lt=2**64)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)

    stop_sequences: list[_Stop] = Field(default_factory=list, max_length=MAX_STOPS, fail_fast=True)
    include_stop_sequence: bool = False
    output_special_tokens: bool = False
    truncate: Literal["off", "left"] = "off"
    time_limit: float | None = Field(None, gt=0, le=MAX_TIME_LIMIT)

    json_schema: dict[str, Any] | None = None
    regex: Text | None = Field(None, max_length=MAX_REGEX_CHARACTERS)
    choices: Annotated[list[str] | None, _Schema] = Field(
        None, min_length=1, max_length=MAX_CHOICES
    )
    tools: Annotated[list[Tool], _Schema] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolMode | NamedChoice = "auto"

    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = False
    dry_run: bool = False

    @field_validator("image", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("stop_sequences", mode="before")
    @classmethod
    def _split_stops(cls, value: Any) -> Any:
        max_characters = MAX_STOPS * (MAX_STOP_CHARACTERS + 1)
        if isinstance(value, str):
            value = read_json([value], max_characters)[0].split(",")
        if isinstance(value, list):
            return [stop for stop in read_json(value, max_characters) if stop != ""]
        return value

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_as_object(cls, value: Any) -> Any:
        schema = read_json(value, MAX_SCHEMA_CHARACTERS)
        if not isinstance(schema, dict):
            raise ValueError("should be a JSON object")
        return _out_of_response_format(schema)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _mode_or_function(cls, value: Any) -> Any:
        if value in ("auto", "none", "required"):
            return value
        is_bare_name = isinstance(value, str) and not value[:100].lstrip().startswith("{")
        named = read_json({"name": value} if is_bare_name else value, MAX_SCHEMA_CHARACTERS)
        try:
            return NamedChoice.model_validate(named)
        except ValidationError:
            raise ValueError("should be auto, none, required or the name of a tool") from None


def _out_of_response_format(given: dict[str, Any]) -> Any:
    """The schema inside OpenAI's `response_format` or TGI's `grammar`, whole or in part."""
    kind = given.get("type")
    if kind in ("json_schema", "json_object", "json"):
        inner = given.get("json_schema") or given.get("value") or given.get("schema")
        if inner is None and kind == "json_object":
            return {"type": "object"}
        return _out_of_response_format(inner) if isinstance(inner, dict) else given
    is_named = "schema" in given and given.keys() <= {"name", "description", "strict", "schema"}
    return given["schema"] if is_named else given


def read_inputs(raw: Mapping[str, object]) -> Inputs:
    """None takes the default. So does "", which is what web forms send for an empty field."""
    given = {name: value for name, value in raw.items() if value is not None and value != ""}
    try:
        return Inputs.model_validate(given)
    except ValidationError as error:
        raise explain(error) from None
