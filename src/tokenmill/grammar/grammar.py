"""The inputs that constrain the output, as the strictest grammar that llguidance takes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenmill.engine.request import Matcher
from tokenmill.errors import Code, RequestError
from tokenmill.grammar.calls import CallRules
from tokenmill.grammar.compiler import Compiler
from tokenmill.grammar.dialects import UnenforceableError, quoted
from tokenmill.grammar.lark import ANY_TEXT, Rules, Subject, either, literal
from tokenmill.grammar.matcher import bad_constraint
from tokenmill.grammar.schema import Omit
from tokenmill.inputs.schema import Inputs
from tokenmill.output.call_format import CallFormat
from tokenmill.output.reasoning import Phase, ReasoningOptions
from tokenmill.output.tool_calls import CallOptions

_UNSATISFIABLE = re.compile("Unsatisfiable|no text can satisfy|no value can satisfy")
_REMEDIES = (
    ("min/maxProperties", Omit.KEY_COUNTS),
    ("patternProperty", Omit.KEY_PATTERNS),
    ("multipleOf|[Dd]ecimal", Omit.MULTIPLES),
    ("circular", Omit.BESIDE_REFERENCES),
    ("circular|circle|stack level", Omit.RECURSION),
    ("regex is empty", Omit.LENGTHS),
    ("[Rr]egex|lookaround|look-around", Omit.PATTERNS),
    ("", Omit.LENGTHS | Omit.MULTIPLES),
    ("", Omit.DEPTH | Omit.RECURSION | Omit.PATTERNS | Omit.KEY_COUNTS),
)
"""For words in llguidance's objection, what to leave to the validator, the least first."""


@dataclass(frozen=True, slots=True)
class Grammar:
    input_name: str
    source: str
    """The grammar in llguidance's JSON form."""
    calls: CallOptions | None
    """How to find the tool calls in an output that obeys it."""
    subjects: dict[str, Subject]
    """The schemas that it stands for: by the tool's name, and under "" the answer's."""


def fit_grammar(
    inputs: Inputs,
    call_format: CallFormat,
    reasoning: ReasoningOptions | None,
    compiler: Compiler,
    cancelled: Callable[[], bool],
    caller: str | None,
    scope: bytes,
) -> tuple[Grammar, Callable[[], Matcher]] | tuple[None, None]:
    name = "tools" if inputs.tools and inputs.tool_choice != "none" else answer_constraint(inputs)
    omit = Omit.NOTHING
    compile_it = partial(compiler.compile, cancelled=cancelled, caller=caller, scope=scope)
    while name:
        with compiler.writing.take(cancelled, caller):
            grammar = _grammar_of(name, inputs, call_format, reasoning, omit)
        try:
            return grammar, compile_it(name, grammar.source)
        except RequestError as error:
            if error.code is not Code.BAD_CONSTRAINT or not grammar.subjects:
                raise
            untried = (more for words, more in _REMEDIES if re.search(words, error.detail))
            remedy = next((more for more in untried if more not in omit), None)
            if remedy and not _UNSATISFIABLE.search(error.detail):
                omit |= remedy
                continue
            raise _with_its_place(error, grammar, compile_it) from None
    return None, None


def _with_its_place(
    error: RequestError, grammar: Grammar, compile_it: Callable[[str, str], object]
) -> RequestError:
    """llguidance does not say which schema it objects to, so each is tried by itself."""
    for subject in grammar.subjects.values():
        source = json.dumps({"grammars": [{"json_schema": json.loads(subject.prepared)}]})
        try:
            if grammar.input_name != subject.place:
                compile_it(subject.place, source)
                continue
        except RequestError as own:
            error = own
        if _UNSATISFIABLE.search(error.detail) and (paths := subject.impossible):
            return RequestError(error.code, f"{error.detail} No value fits {quoted(paths[0])}.")
        break
    return error


def _grammar_of(
    name: str, inputs: Inputs, form: CallFormat, reasoning: ReasoningOptions | None, omit: Omit
) -> Grammar:
    """With `reasoning`, the thinking is free and the constraint begins after it."""
    rules, calls = Rules(omit), None
    gap = reasoning.format.gap if reasoning else ""
    try:
        if name != "tools":
            start = _after_thinking(rules, reasoning, _answer(rules, inputs))
        elif inputs.tool_choice != "auto":
            start, calls = CallRules(rules, inputs, form).forced(gap)
            start = _after_thinking(rules, reasoning, None, start)
        elif inputs.json_schema is None:
            call_rules = CallRules(rules, inputs, form)
            start, calls = call_rules.or_words()
            start = _after_thinking(rules, reasoning, None, start)
            if reasoning and reasoning.phase is Phase.THINKING:
                start += f" | {call_rules.ending_in_a_call()}"
        else:
            start, calls = CallRules(rules, inputs, form).beside_json(gap)
            start = _after_thinking(rules, reasoning, _answer(rules, inputs), start)
    except UnenforceableError as reason:
        raise bad_constraint(name, str(reason)) from None
    source = json.dumps({"grammars": rules.grammars(start)})
    return Grammar(name, source, calls, rules.subjects)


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
        from llguidance import regex_to_lark  # Set-up does not wait for it.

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
