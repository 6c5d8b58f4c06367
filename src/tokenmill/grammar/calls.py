"""The rules for tool calls, and what the parser has to know of them."""

import re
from collections.abc import Sequence
from typing import Any

from tokenmill.errors import Code, RequestError
from tokenmill.grammar.arguments import ArgumentRules
from tokenmill.grammar.dialects import UnenforceableError, require_keyword
from tokenmill.grammar.lark import ANY_TEXT, Rules, either, literal, spelled
from tokenmill.grammar.matcher import bad_constraint
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import Inputs
from tokenmill.inputs.tools import NamedChoice, Tool
from tokenmill.output.call_format import CallFormat, common_start, counts_anywhere, trigger_of
from tokenmill.output.tool_calls import MAX_LEAD, CallOptions

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MAY_ADD_PROPERTIES = {
    *("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"),
    *("if", "dependencies", "dependentSchemas"),
}
_SHORT_TAG = 3
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)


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


class CallRules:
    def __init__(self, rules: Rules, inputs: Inputs, form: CallFormat) -> None:
        self._rules, self._format = rules, form
        self._arguments: dict[str, str] = {}
        self._types: dict[str, dict[str | None, frozenset[str]]] = {}
        choice = inputs.tool_choice
        for position, tool in enumerate(inputs.tools):
            if isinstance(choice, NamedChoice) and tool.name != choice.name:
                continue
            place = f"tools[{position}].parameters (of {tool.name})"
            try:
                schema = rules.begin_subject(tool.name, place, _arguments_schema(tool, place))
                arguments = ArgumentRules(rules, schema, form)
                self._arguments[tool.name] = arguments.build()
                has_bare_strings = form.notation and not form.notation.quote
                self._types[tool.name] = arguments.types() if has_bare_strings else {}
            except UnenforceableError as reason:
                raise bad_constraint(place, str(reason)) from None

        infix = rules.terminal(spelled(form.infixes))
        self._call = rules.rule(
            either(f"{literal(name)} {infix} {rule}" for name, rule in self._arguments.items())
        )
        self._may_repeat = inputs.parallel_tool_calls and not isinstance(choice, NamedChoice)
        separator = rules.terminal(spelled(form.separators if self._may_repeat else ()))
        # llguidance would spell out what two long tags begin with, and so rule out their tokens.
        if separator and len(common_start(form.separators[0], form.closers[0])[1]) > _SHORT_TAG:
            rules.force_no_tokens()
        more = f"({separator} {self._call})*" if separator else ""
        self._ending = f"{more} {rules.terminal(spelled(form.closers))}"

    def forced(self, gap: str) -> tuple[str, CallOptions]:
        """Calls and nothing else. `gap` is the white space that the model writes after thinking."""
        openers = self._format.openers
        return self._calls(openers, gap), self._options([*dict.fromkeys(map(trigger_of, openers))])

    def or_words(self) -> tuple[str, CallOptions]:
        """Any text, and from a trigger on, calls."""
        rules, form = self._rules, self._format
        openers = [opener.lstrip() for opener in form.openers]
        marked = [opener for opener in openers if not opener.startswith("{")]
        after: dict[str, str] = {}
        for trigger in map(trigger_of, marked):
            rests = (o.removeprefix(trigger) for o in marked if trigger_of(o) == trigger)
            after[trigger] = f"{rules.terminal(spelled(rests))} {self._call}"
        # An answer may be JSON too, so bare JSON is a call only once it has named a tool.
        for opener in (opener for opener in openers if opener not in marked):
            for name, arguments in self._arguments.items():
                quote, rest = form.infixes[0][:1], form.infixes[0][1:]
                after[opener + name + quote] = f"{literal(rest)} {arguments}"
        ways = [rules.terminal(ANY_TEXT)]
        for trigger, call in after.items():
            before = ANY_TEXT if counts_anywhere(trigger) else rf"/\s{{0,{MAX_LEAD}}}/"
            ways.append(f"{rules.lazy(f'{before} {literal(trigger)}')} {call} {self._ending}")
        return rules.rule(either(ways)), self._options(list(after))

    def ending_in_a_call(self) -> str:
        """Thinking that is never closed, since the model has ended its turn with a call in it."""
        form = self._format
        closers = spelled(closer.rstrip() for closer in form.closers)
        opener = spelled(form.openers[:1])
        return self._rules.terminal(rf"{ANY_TEXT} {opener} {ANY_TEXT} {closers} /\s*/")

    def beside_json(self, gap: str) -> tuple[str, CallOptions]:
        """Calls, as the alternative to an answer in JSON.

        A call that is bare JSON differs from such an answer only by the tool's name. It is cut into
        JSON's own lexemes, so that the lexer follows both.
        """
        form = self._format
        marked = [opener for opener in form.openers if not opener.startswith("{")]
        ways, triggers = [self._calls(marked, gap)] if marked else [], [*map(trigger_of, marked)]
        for opener in (opener for opener in form.openers if opener not in marked):
            for name, arguments in self._arguments.items():
                head = opener + name + form.infixes[0]
                lexemes = " ".join(map(literal, _JSON_LEXEME.findall(head)))
                ways.append(f"{either([literal(gap), ''])} {lexemes} {arguments} {self._ending}")
                triggers.append(head + "{")
        return either(ways), self._options(triggers, is_only_at_start=True)

    def _calls(self, openers: Sequence[str], gap: str) -> str:
        space = gap + self._format.lead  # In MiniMax's template the two overlap.
        lead = either(literal(s) for n in range(len(space) + 1) for s in (space[:n], space[n:]))
        return f"{self._rules.terminal(f'{lead} {spelled(openers)}')} {self._call} {self._ending}"

    def _options(self, triggers: Sequence[str], is_only_at_start: bool = False) -> CallOptions:
        return CallOptions(
            self._format, tuple(triggers), is_only_at_start, self._types, self._may_repeat
        )


def _arguments_schema(tool: Tool, place: str) -> dict[str, Any]:
    schema = tool.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise RequestError(
            Code.BAD_CONSTRAINT, f'{place} does not describe an object. Give it "type": "object".'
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
    require_keyword(schema)
    return schema | {"type": "object", "nullable": False}
