"""Other servers' names for our inputs, and the fields that ask for nothing we could do."""

from collections.abc import Set

from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.inputs.hints import ignore_hint
from tokenmill.runtime.completions import Json

IGNORED = frozenset(
    {
        *("metadata", "client_metadata", "safety_identifier", "store", "user", "request_id"),
        *("priority", "service_tier", "speed", "keep_alive", "prediction", "max_tool_calls"),
        *("cache_control", "cache_prompt", "id_slot", "context_management"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("verbosity", "reasoning.summary", "reasoning.exclude", "thinking.display"),
    }
)
"""An answer that pays no heed to these is still a right one."""
RENAMED = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.choice": "choices",
    "output_config.format": "response_format",
    "include_stop_str_in_output": "include_stop_sequence",
    "n_predict": "max_tokens",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "reasoning.effort": "reasoning_effort",
    "output_config.effort": "reasoning_effort",
    "reasoning.max_tokens": "max_reasoning_tokens",
    "thinking.budget_tokens": "max_reasoning_tokens",
    "thinking_token_budget": "max_reasoning_tokens",
}
_GROUPS = ("structured_outputs", "output_config", "reasoning", "thinking")
"""Objects whose keys are read as fields, under dotted names."""
_THINKING_SWITCHES = ("enable_thinking", "think", "reasoning.enabled")
_THINKING_TYPES = ("enabled", "adaptive", "disabled")

_WITHOUT_EFFECT: Json = {
    "add_generation_prompt": True,
    "background": False,
    "best_of": 1,
    "echo": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "n": 1,
    "suffix": "",
    "use_beam_search": False,
}
"""Fields that a route may not support, each with the value at which it asks for nothing."""
_ADVICE = {
    "best_of": "Use n.",
    "conversation": "Use previous_response_id, on /v1/responses.",
    "function_call": "Use tool_choice.",
    "functions": "Use tools.",
    "messages": "Send it to /v1/chat/completions.",
    "output_format": "Use stream.",
    "prompt": "Use messages, or send it to /v1/completions.",
    "suffix": "Send it to /v1/completions.",
}
_MAX_QUOTED_NAME = 40
_MAX_NAMED = 10


def fields_of(body: object) -> Json:
    """The body's fields, without `model` and those that are null or ignored."""
    fields = given_fields(body)
    if not isinstance(fields.pop("model", ""), str):
        raise bad_field("model", "model should be a string.")
    for group in _GROUPS:
        if isinstance(fields.get(group), dict):
            fields |= {f"{group}.{k}": v for k, v in fields.pop(group).items() if v is not None}
    for name in IGNORED & fields.keys():
        del fields[name]
        ignore_hint(f"the field {name}")
    return fields


def given_fields(body: object) -> Json:
    """A copy of the body, in which null counts as unset."""
    if not isinstance(body, dict):
        raise bad_field(None, "The body should be a JSON object.")
    return {name: value for name, value in body.items() if value is not None}


def take_flag(fields: Json, name: str, default: bool = False) -> bool:
    value = fields.pop(name, None)
    if not isinstance(value, bool | None):
        raise bad_field(name, f"{name} should be true or false.")
    return default if value is None else value


def set_once(fields: Json, name: str, value: object, theirs: str, other: str | None = None) -> None:
    """`value` came as `theirs`, and one that is already there as `other`, or else as `name`."""
    if fields.setdefault(name, value) != value:
        raise bad_field(theirs, f"{theirs} and {other or name} disagree. Send only one of them.")


def refuse_others(fields: Json, supported: Set[str]) -> None:
    """Names them all in one error, so that the caller need not find them one by one."""
    others = [name for name in fields if name not in supported]
    refused = [n[:_MAX_QUOTED_NAME] for n in others if fields.pop(n) != _WITHOUT_EFFECT.get(n)]
    if len(refused) == 1:
        advice = _ADVICE.get(refused[0], "Leave it out, or check its spelling.")
        raise bad_field(refused[0], f"The field {refused[0]!a} is not supported here. {advice}")
    if refused:
        named = ", ".join(map(ascii, refused[:_MAX_NAMED]))
        rest = f" and {len(refused) - _MAX_NAMED} more" if len(refused) > _MAX_NAMED else ""
        raise bad_field(
            refused[0],
            f"The fields {named}{rest} are not supported here. "
            "Leave them out, or check their spelling.",
        )


def read_other_names(fields: Json) -> dict[str, str]:
    """Rewrites `fields` in our names, and gives the caller's name for each that it has renamed."""
    names: dict[str, str] = {}
    for theirs, ours in RENAMED.items():
        if theirs in fields:
            set_once(fields, ours, fields.pop(theirs), theirs, names.get(ours))
            names[ours] = theirs
    if fields.get("max_tokens") == -1:  # llama.cpp's and Ollama's way to set no limit.
        del fields["max_tokens"]
    if take_flag(fields, "structured_outputs.json_object"):
        fields.setdefault("json_schema", {"type": "object"})
    if not take_flag(fields, "skip_special_tokens", default=True):
        fields["output_special_tokens"] = True
    if fields.get("continue_final_message") and fields.get("add_generation_prompt") is False:
        del fields["add_generation_prompt"]
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    _read_thinking_switch(fields)
    _read_allowed_tools(fields, names)
    return names


def _read_thinking_switch(fields: Json) -> None:
    wishes = {take_flag(fields, name) for name in _THINKING_SWITCHES if name in fields}
    if "thinking.type" in fields:
        if (kind := fields.pop("thinking.type")) not in _THINKING_TYPES:
            raise bad_field("thinking", "thinking.type should be enabled, adaptive or disabled.")
        wishes.add(kind != "disabled")
    if False in wishes:
        fields["reasoning_effort"] = "none"  # Anthropic's clients send an effort even then.
    elif wishes and isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = {"enable_thinking": True} | variables


def _read_allowed_tools(fields: Json, names: dict[str, str]) -> None:
    """The model is told only of those, since it would else be forced from one tool to another."""
    match fields.get("tool_choice"), fields.get("tools"):
        case {"type": "allowed_tools", **choice}, list(tools):
            inner = choice.get("allowed_tools")  # Chat has this wrapper, and Responses has not.
            listed, mode = map(
                (inner if isinstance(inner, dict) else choice).get, ("tools", "mode")
            )
        case _:
            return
    if not isinstance(listed, list) or not {*map(_name_of, listed)} <= {*map(_name_of, tools)}:
        raise bad_field("tool_choice", "tool_choice should list only functions that are in tools.")
    wanted = set(map(_name_of, listed))
    kept = [index for index, tool in enumerate(tools) if _name_of(tool) in wanted]
    names |= {f"tools[{new}]": f"tools[{old}]" for new, old in enumerate(kept)}
    fields |= {"tools": [tools[index] for index in kept], "tool_choice": mode}


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
