"""The inputs that constrain the output, as one grammar in llguidance's JSON form."""

import json
from dataclasses import dataclass, field

from tokenmill.grammar.calls import CallRules
from tokenmill.grammar.dialects import UnenforceableError
from tokenmill.grammar.lark import ANY_TEXT, Rules, Subject, either, literal
from tokenmill.grammar.matcher import bad_constraint
from tokenmill.grammar.schema import Omit
from tokenmill.inputs.schema import Inputs
from tokenmill.output.call_format import CallFormat
from tokenmill.output.reasoning import Phase, ReasoningOptions
from tokenmill.output.tool_calls import CallOptions


@dataclass(frozen=True, slots=True)
class Grammar:
    input_name: str
    source: str
    calls: CallOptions | None = None
    """How to find the tool calls in an output that obeys it."""
    subjects: dict[str, Subject] = field(default_factory=dict)
    """The schemas that it stands for: by the tool's name, and under "" the answer's."""


def grammar_of(
    inputs: Inputs,
    call_format: CallFormat,
    reasoning: ReasoningOptions | None,
    omit: Omit = Omit.NOTHING,
) -> Grammar | None:
    """With `reasoning`, the thinking is free and the constraint begins after it."""
    if (name := constraint_name(inputs)) is None:
        return None
    rules, calls = Rules(omit), None
    gap = reasoning.format.gap if reasoning else ""
    try:
        if name != "tools":
            start = _after_thinking(rules, reasoning, _answer(rules, inputs))
        elif inputs.tool_choice != "auto":
            start, calls = CallRules(rules, inputs, call_format).forced(gap)
            start = _after_thinking(rules, reasoning, None, start)
        elif inputs.json_schema is None:
            call_rules = CallRules(rules, inputs, call_format)
            start, calls = call_rules.or_words()
            start = _after_thinking(rules, reasoning, None, start)
            if reasoning and reasoning.phase is Phase.THINKING:
                start += f" | {call_rules.ending_in_a_call()}"
        else:
            start, calls = CallRules(rules, inputs, call_format).beside_json(gap)
            start = _after_thinking(rules, reasoning, _answer(rules, inputs), start)
    except UnenforceableError as reason:
        raise bad_constraint(name, str(reason)) from None
    source = json.dumps({"grammars": rules.grammars(start)})
    return Grammar(name, source, calls, rules.subjects)


def constraint_name(inputs: Inputs) -> str | None:
    return "tools" if inputs.tools and inputs.tool_choice != "none" else answer_constraint(inputs)


def answer_constraint(inputs: Inputs) -> str | None:
    """The name of the input that an answer in words has to obey."""
    names = ("json_schema", "regex", "choices")
    return next((name for name in names if getattr(inputs, name) is not None), None)


def _answer(rules: Rules, inputs: Inputs) -> str:
    if inputs.json_schema is not None:
        try:
            return rules.json(rules.begin_subject("", "json_schema", inputs.json_schema))
        except UnenforceableError as reason:
            raise bad_constraint("json_schema", str(reason)) from None
    if inputs.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(inputs.regex, 'd')}/"
    return rules.terminal(either(map(literal, inputs.choices or ())) or '""')


def _after_thinking(
    rules: Rules, reasoning: ReasoningOptions | None, answer: str | None, calls: str | None = None
) -> str:
    """An answer comes after an exact text, which the output then leaves out. Calls need none."""

    def ending(before_answer: str) -> str:
        return either(filter(None, [answer and f"{literal(before_answer)} {answer}", calls]))

    if reasoning is None or reasoning.phase is Phase.ANSWER:
        return ending("")
    form = reasoning.format
    thought = rules.lazy(f"{ANY_TEXT} {literal(form.end)}")
    if reasoning.phase is Phase.THINKING:
        return f"{thought} {ending(form.gap + form.header)}"
    opening = rules.lazy(f"{either([literal(form.lead), ''])} {literal(form.start)}")
    may_repeat = form.has_channels and not reasoning.is_constrained
    thinking = f"({opening} {thought}){'+' if may_repeat else ''}"
    return f"{ending(form.header)} | {thinking} {ending(form.gap + form.header)}"
