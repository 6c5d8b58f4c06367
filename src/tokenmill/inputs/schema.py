"""Every input of a prediction, with its type, default and limits, each checked on its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tokenmill.backends.step import MAX_TOP_LOGPROBS
from tokenmill.inputs.fields import Integer, Strict, Text, explain
from tokenmill.inputs.json_values import read_json
from tokenmill.inputs.messages import Message
from tokenmill.inputs.tools import MAX_SCHEMA_CHARACTERS, MAX_TOOLS, NamedChoice, Tool, read_tools

MAX_MESSAGES = 10_000
MAX_IMAGE_URLS = 1024
MAX_STOPS = 128
MAX_STOP_CHARACTERS = 1024
MAX_REGEX_CHARACTERS = 100_000
MAX_CHOICES = 10_000
MAX_TIME_LIMIT = 1_000_000
MAX_ANSWERS = 16
MAX_BIASES = 1024
MAX_LORA_CHARACTERS = 16_384
MAX_SALT_CHARACTERS = 1024

ToolMode = Literal["auto", "none", "required"]

_Schema = BeforeValidator(lambda value: read_json(value, MAX_SCHEMA_CHARACTERS))
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_TokenId = Annotated[Integer, Field(ge=0)]
_TokenIds = Annotated[list[_TokenId], BeforeValidator(lambda value: read_json(value))]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_LIST_OF_STRINGS = re.compile(r'\ufeff?\s{0,100}\[\s{0,100}"')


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
    prompt_token_ids: _TokenIds = Field(default_factory=list, fail_fast=True)
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Any], _Schema] = Field(default_factory=dict)
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    max_reasoning_tokens: Integer | None = Field(None, ge=0, lt=2**64)

    lora: Text | None = Field(None, max_length=MAX_LORA_CHARACTERS)
    lora_scale: float = Field(1.0, ge=-100, le=100)

    max_tokens: Integer | None = Field(None, ge=0, lt=2**64)
    max_new_tokens: Integer | None = Field(None, ge=0, lt=2**64)
    max_completion_tokens: Integer | None = Field(None, ge=0, lt=2**64)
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
    logit_bias: dict[int, _Bias] = Field(default_factory=dict)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    n: Integer = Field(1, ge=1, le=MAX_ANSWERS)

    stop_sequences: list[_Stop] = Field(default_factory=list, max_length=MAX_STOPS, fail_fast=True)
    stop: list[_Stop] = Field(default_factory=list, max_length=MAX_STOPS, fail_fast=True)
    include_stop_sequence: bool = False
    stop_token_ids: _TokenIds = Field(default_factory=list, max_length=MAX_BIASES, fail_fast=True)
    output_special_tokens: bool = False
    truncate: Literal["off", "left"] = "off"
    time_limit: float | None = Field(None, gt=0, le=MAX_TIME_LIMIT)

    json_schema: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    """The schema that it asks for."""
    regex: Text | None = Field(None, max_length=MAX_REGEX_CHARACTERS)
    choices: Annotated[list[str] | None, _Schema] = Field(
        None, min_length=1, max_length=MAX_CHOICES
    )
    tools: Annotated[list[Tool], BeforeValidator(read_tools)] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolMode | NamedChoice = "auto"
    parallel_tool_calls: bool = True

    output_format: Literal["text", "json", "jsonl"] = "text"
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = False
    dry_run: bool = False
    cache_salt: Text | None = Field(None, max_length=MAX_SALT_CHARACTERS)

    @model_validator(mode="before")
    @classmethod
    def _one_call_by_tool_choice(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Anthropic's API has this switch inside `tool_choice`."""
        choice = given.get("tool_choice")
        with suppress(ValueError):  # The field's own validator says what is wrong.
            match choice and read_json(choice, MAX_SCHEMA_CHARACTERS):
                case {"disable_parallel_tool_use": True}:
                    return given | {"parallel_tool_calls": False}
        return given

    @field_validator("image", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return _strings_in_json(value) or [value] if isinstance(value, str) else value

    @field_validator("stop_sequences", "stop", mode="before")
    @classmethod
    def _split_stops(cls, value: Any, info: ValidationInfo) -> Any:
        max_characters = MAX_STOPS * (MAX_STOP_CHARACTERS + 1)
        if isinstance(value, str):
            text = read_json([value], max_characters)[0]
            value = _strings_in_json(text) or (
                [text] if info.field_name == "stop" else text.split(",")
            )
        if isinstance(value, list):
            return [stop for stop in read_json(value, max_characters) if stop != ""]
        return value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _keys_as_token_ids(cls, value: Any) -> Any:
        biases = read_json(value, MAX_SCHEMA_CHARACTERS) if isinstance(value, str) else value
        if not isinstance(biases, dict) or len(biases) > MAX_BIASES:
            raise ValueError(f"should be an object with at most {MAX_BIASES} token ids as keys")
        if not all(re.fullmatch("0|[1-9][0-9]{0,9}", str(key)) for key in biases):
            raise ValueError('should have token ids as its keys, such as "1024"')
        return {int(key): bias for key, bias in biases.items()}

    @field_validator("response_format", mode="before")
    @classmethod
    def _schema_asked_for(cls, value: Any) -> Any:
        match read_json(value, MAX_SCHEMA_CHARACTERS):
            case {"type": "text"}:
                return None
            case {"type": "json_schema" | "json_object" | "json"} as given:
                schema = _out_of_response_format(given)
                if isinstance(schema, dict) and schema != given and not _is_bare_wrapper(schema):
                    return schema
                raise ValueError("should have its schema in json_schema.schema")
        raise ValueError('should be an object whose "type" is text, json_object or json_schema')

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
        match named:
            case {"type": "auto" | "none" | "any" as mode} if "name" not in named:  # Anthropic's
                return "required" if mode == "any" else mode
        try:
            return NamedChoice.model_validate(named)
        except ValidationError:
            raise ValueError("should be auto, none, required or the name of a tool") from None


def _strings_in_json(text: str) -> list[str] | None:
    """For an input that takes a string too, so that any other text keeps its meaning."""
    if _LIST_OF_STRINGS.match(text):
        with suppress(ValueError):
            items = read_json(text)
            if all(isinstance(item, str) for item in items):
                return list(items)
    return None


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


def _is_bare_wrapper(given: dict[str, Any]) -> bool:
    return "name" in given and given.keys() <= {"name", "description", "strict"}


def read_inputs(raw: Mapping[str, object]) -> Inputs:
    """None takes the default. So does "", which is what web forms send for an empty field."""
    given = {name: value for name, value in raw.items() if value is not None and value != ""}
    try:
        return Inputs.model_validate(given)
    except ValidationError as error:
        raise explain(error) from None
