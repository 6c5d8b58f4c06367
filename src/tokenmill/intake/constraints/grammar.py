"""The inputs that constrain the output, as one grammar in llguidance's JSON form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import Code, RequestError
from tokenmill.intake.constraints.matcher import bad_constraint
from tokenmill.intake.constraints.schema import UnenforceableError, prepare_schema, require_keyword
from tokenmill.intake.fields import invalid
from tokenmill.intake.inputs import Inputs
from tokenmill.intake.messages import NamedChoice, Tool
from tokenmill.output.tool_calls import CallFormat

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MAY_ADD_PROPERTIES = frozenset(
    ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
)


@dataclass(frozen=True, slots=True)
class Grammar:
    input_name: str
    source: str


def offered_tools(inputs: Inputs) -> Sequence[Tool]:
    """The tools that the model is told of."""
    names = [tool.name for tool in inputs.tools]
    if len(set(names)) < len(names):
        raise invalid("Two of the tools have the same name. Give each its own.")
    choice = inputs.tool_choice
    if isinstance(choice, NamedChoice) and choice.name not in names:
        raise invalid("tool_choice should be auto, none, required or the name of one of the tools.")
    if choice == "required" and not names:
        raise invalid("tool_choice is required, but there are no tools. Send tools too.")
    return () if choice == "none" else inputs.tools


def grammar_of(inputs: Inputs, call_format: CallFormat) -> Grammar | None:
    if inputs.json_schema is not None:
        schema = _prepared("json_schema", inputs.json_schema)
        return _grammar("json_schema", {"json_schema": schema})
    if inputs.regex is not None:
        from llguidance import regex_to_lark

        pattern = regex_to_lark(inputs.regex, "d")
        return _grammar("regex", {"lark_grammar": f"start: /{pattern}/"})
    if inputs.choices is not None:
        choices = " | ".join(map(_literal, dict.fromkeys(inputs.choices)))
        return _grammar("choices", {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"})
    if inputs.tools and inputs.tool_choice != "none":
        return _tool_grammar(inputs, call_format)
    return None


def _grammar(input_name: str, *parts: dict[str, Any]) -> Grammar:
    return Grammar(input_name, json.dumps({"grammars": parts}))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _prepared(input_name: str, given: dict[str, Any], **added: Any) -> dict[str, Any]:
    try:
        require_keyword(given)
        return prepare_schema(given | added)
    except UnenforceableError as reason:
        raise bad_constraint(input_name, str(reason)) from None


def _arguments_schema(tool: Tool, position: int) -> dict[str, Any]:
    schema = tool.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise RequestError(
            Code.BAD_CONSTRAINT,
            f'tools[{position}].parameters does not describe an object. Give it "type": "object".',
        )
    # A function takes no argument that it does not declare, unless its schema says so.
    declared, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in declared for name in required)
        and _MAY_ADD_PROPERTIES.isdisjoint(schema)
    ):
        schema = schema | {"additionalProperties": False}
    return _prepared(f"tools[{position}].parameters", schema, type="object")


def _tool_grammar(inputs: Inputs, form: CallFormat) -> Grammar:
    """Each tool's schema is a grammar of its own, so that its `$ref`s keep their root."""
    choice = inputs.tool_choice
    schemas, bodies = [], []
    for position, tool in enumerate(inputs.tools):
        if isinstance(choice, NamedChoice) and tool.name != choice.name:
            continue
        schemas.append(
            {"name": f"tool{position}", "json_schema": _arguments_schema(tool, position)}
        )
        naming = f' {_literal(tool.name)}, "{form.arguments_key}": '
        bodies.append(f"{_literal(naming)} @tool{position}")

    # The first call's opening is spelled out apart, since `auto` meets a part of it in free text.
    name_key = '{"name":'
    opening = form.opener + name_key
    may_repeat = form.separator is not None and not isinstance(choice, NamedChoice)
    more = f"({_literal(f'{form.separator}{name_key}')} call)*" if may_repeat else ""
    calls = f"call {more} {_literal(form.closer)}"
    if choice == "auto":
        rules = [
            f"start: TEXT | trigger {_literal(opening.removeprefix(form.trigger))} {calls}",
            f"trigger[lazy]: {'TEXT' if form.marker else ''} {_literal(form.trigger)}",
            "TEXT: /(?s:.*)/",
        ]
    else:
        rules = [f"start: {_literal(opening)} {calls}"]
    rules.append(f'call: ({" | ".join(bodies)}) "}}"')
    return _grammar("tools", {"lark_grammar": "\n".join(rules)}, *schemas)
