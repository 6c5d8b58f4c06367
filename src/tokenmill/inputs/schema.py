"""Every input of a prediction, with its type, default and limits, each checked on its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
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

ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop": "stop_sequences",
    "response_format": "json_schema",
}

TEXT_INPUTS = frozenset(["texts", "query", "dimensions", "prompt_name"])
"""These are for embedders and rerankers alone."""

ToolMode = Literal["auto", "none", "required"]

_Json = BeforeValidator(lambda value: read_json(value))
_Schema = BeforeValidator(lambda value: read_json(value, MAX_SCHEMA_CHARACTERS))
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_TokenId = Annotated[Integer, Field(ge=0)]
_Count = Annotated[Integer, Field(ge=0, lt=2**64)]
_CountOrOff = Annotated[Integer, Field(ge=-1, lt=2**64), AfterValidator(lambda n: max(n, 0))]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_NEAREST_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_LIST_OF_STRINGS = re.compile(r'\ufeff?\s{0,100}\[\s{0,100}"')


def _list_of_at_most(length: int | None) -> Any:
    return Field(default_factory=list, max_length=length, fail_fast=True)


class Inputs(Strict):
    """`python -m scripts.write_signatures` makes predict.py's and `LLM`'s from this."""

    model_config = ConfigDict(extra="forbid")

    prompt: Text = ""
    """The text to answer or continue."""
    system_prompt: Text = ""
    """Instructions that go before the prompt."""
    prompt_template: Text | None = None
    """Replaces the model's chat template. {prompt} and {system_prompt} are filled in, and control
    tokens in the template are real."""
    messages: Annotated[list[Message], _Json] = _list_of_at_most(MAX_MESSAGES)
    """An OpenAI-style chat, with text and image_url parts. Use it instead of prompt."""
    image: list[str] = _list_of_at_most(MAX_IMAGE_URLS)
    """One or several http(s) or data: URLs, for a vision model."""
    prompt_embeds: str | None = None
    """Base64 of one (tokens, hidden_size) tensor, from torch.save or safetensors. Use it instead
    of prompt, where the server allows it."""
    max_tokens: _Count | None = None
    """The most tokens to generate. Unset, it is the model's own default or 512, with more room
    for thinking. Shrinks to fit the context."""
    min_tokens: _CountOrOff | None = None
    """The fewest tokens to generate. 0 or -1 is off."""

    # These ranges keep penalised and scaled logits far inside float32.
    temperature: float = Field(0.7, ge=0, le=100)
    """Higher is more random. 0 always takes the best token. As with the next six inputs, the
    model's own value replaces this default."""
    top_p: float = Field(0.95, ge=0, le=1)
    """Samples from the best tokens that together have this probability, from 0 to 1."""
    top_k: _CountOrOff = 0
    """Samples from this many of the best tokens. 0 or -1 is off."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Drops tokens less probable than this share of the best token, from 0 to 1."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Lowers the logit of each token that is already in the output."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Lowers a token's logit for each time it is in the output."""
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    """Above 1, discourages tokens that are in the prompt or the output. 1 is off."""

    stop_sequences: list[_Stop] = _list_of_at_most(MAX_STOPS)
    """Ends the output before any of these: comma-separated text, or a list of exact strings."""
    include_stop_sequence: bool = False
    """Keeps the stop sequence in the output."""
    output_special_tokens: bool = False
    """Keeps control tokens in the output."""
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    """Makes sampling repeatable: exactly so on the CPU kernels and in batch-invariant mode. If
    unset, one is drawn and reported in the metrics."""
    truncate: Literal["off", "left", "right"] = "off"
    """off refuses a prompt that is too long. left drops its oldest text, or a chat's oldest
    turns. For texts, right drops the end."""
    time_limit: float | None = Field(None, gt=0, le=MAX_TIME_LIMIT)
    """Ends the output after this many seconds, and keeps it."""

    json_schema: dict[str, Any] | None = None
    """A JSON Schema that the output obeys."""
    regex: Text | None = Field(None, max_length=MAX_REGEX_CHARACTERS)
    """A regular expression that the whole output matches."""
    choices: Annotated[list[str] | None, _Schema] = Field(
        None, min_length=1, max_length=MAX_CHOICES
    )
    """A list of strings. The output is exactly one of them."""
    tools: Annotated[list[Tool], BeforeValidator(read_tools)] = _list_of_at_most(MAX_TOOLS)
    """OpenAI-style functions that the model may call. As text, calls end the output in one line
    of JSON."""
    tool_choice: ToolMode | NamedChoice = "auto"
    """auto, none, required, or the function that must be called."""

    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    """Reports each output token's log probability in the metrics, with 0 to 20 alternatives."""
    prompt_logprobs: bool = False
    """Reports each prompt token's log probability in the metrics."""
    dry_run: bool = False
    """Validates and counts the prompt, and generates nothing."""
    output_format: Literal["text", "json", "jsonl"] = "text"
    """text is the answer alone. json is one OpenAI completion object, with tool calls, reasoning,
    logprobs and usage. jsonl is a line for each chunk of its stream."""
    n: Integer = Field(1, ge=1, le=MAX_ANSWERS)
    """How many answers, up to 16. Needs the output_format json or jsonl."""
    logit_bias: dict[int, _Bias] = Field(default_factory=dict)
    """From token id to a number from -100 to 100 that is added to its logit."""
    stop_token_ids: Annotated[list[_TokenId], _Json] = _list_of_at_most(MAX_BIASES)
    """Ends the output before any of these tokens."""
    prompt_token_ids: Annotated[list[_TokenId], _Json] = _list_of_at_most(None)
    """The prompt's token ids. Use it instead of prompt."""
    continue_final_message: bool = False
    """Goes on from the last message, which is the assistant's."""
    parallel_tool_calls: bool = True
    """Lets the model call several tools in one answer."""
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    """How much a reasoning model thinks: none, low, medium or high. Other models ignore it."""
    max_reasoning_tokens: _Count | None = None
    """Closes the thinking after this many tokens, and the answer follows."""
    chat_template_kwargs: Annotated[dict[str, Any], _Schema] = Field(default_factory=dict)
    """Variables for the chat template, such as enable_thinking."""
    lora: Text | None = Field(None, max_length=MAX_LORA_CHARACTERS)
    """The name of an installed LoRA adapter or, where the server allows it, a Hugging Face id or
    an https URL."""
    lora_scale: float = Field(1.0, ge=-100, le=100)
    """Multiplies the adapter's effect. 0 is the base model."""
    suffix: Text = ""
    """The text after the answer, for a code model that can fill in the middle."""
    cache_salt: Text | None = Field(None, max_length=MAX_SALT_CHARACTERS)
    """A secret of yours. Requests share cached prompts and pictures only if theirs are equal."""

    texts: list[Text] = _list_of_at_most(None)
    """For an embedding model or a reranker: one text or a list. Use it instead of prompt."""
    query: Text | None = None
    """For a reranker: what the texts are ranked for."""
    dimensions: Integer | None = Field(None, ge=1)
    """Keeps only this many of an embedding's first numbers."""
    prompt_name: Text | None = None
    """Which of an embedding model's own prompts goes before each text, such as query."""

    max_new_tokens: _Count | None = None
    """Another name for max_tokens."""
    max_completion_tokens: _Count | None = None
    """OpenAI's name for max_tokens."""
    min_new_tokens: _CountOrOff | None = None
    """Another name for min_tokens."""
    stop: list[_Stop] = _list_of_at_most(MAX_STOPS)
    """OpenAI's name for stop_sequences: one exact string, or a list of them."""
    response_format: dict[str, Any] | None = None
    """OpenAI's way to give json_schema."""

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

    @field_validator("reasoning_effort", mode="before")
    @classmethod
    def _nearest_effort(cls, value: Any) -> Any:
        return _NEAREST_EFFORTS.get(value, value) if isinstance(value, str) else value

    @field_validator("image", "texts", mode="before")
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
    if not is_named:
        return given
    schema, about = given["schema"], given.get("description")
    if isinstance(schema, dict) and about and isinstance(about, str):  # The model is to see it.
        return schema | {"description": f"{about}\n{schema.get('description', '')}".strip()}
    return schema


def _is_bare_wrapper(given: dict[str, Any]) -> bool:
    return "name" in given and given.keys() <= {"name", "description", "strict"}


def read_inputs(raw: Mapping[str, object]) -> Inputs:
    """None takes the default. So does "", which is what web forms send for an empty field."""
    given = {name: value for name, value in raw.items() if value is not None and value != ""}
    try:
        return Inputs.model_validate(given)
    except ValidationError as error:
        raise explain(error) from None
