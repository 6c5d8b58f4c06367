"""Finds the strictest grammar that llguidance takes for a request."""

import json
import re
from collections.abc import Callable
from functools import partial

from tokenmill.engine.request import Matcher
from tokenmill.errors import Code, RequestError
from tokenmill.grammar.compiler import Compiler
from tokenmill.grammar.dialects import quoted
from tokenmill.grammar.grammar import Grammar, constraint_name, grammar_of
from tokenmill.grammar.schema import Omit
from tokenmill.inputs.schema import Inputs
from tokenmill.output.call_format import CallFormat
from tokenmill.output.reasoning import ReasoningOptions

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


def fit_grammar(
    inputs: Inputs,
    call_format: CallFormat,
    reasoning: ReasoningOptions | None,
    compiler: Compiler,
    cancelled: Callable[[], bool],
    caller: str | None,
) -> tuple[Grammar, Callable[[], Matcher]] | tuple[None, None]:
    omit = Omit.NOTHING
    compile_it = partial(compiler.compile, cancelled=cancelled, caller=caller)
    while constraint_name(inputs):
        with compiler.writing.take(cancelled, caller):
            grammar = grammar_of(inputs, call_format, reasoning, omit)
        assert grammar
        try:
            return grammar, compile_it(grammar)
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
    error: RequestError, grammar: Grammar, compile_it: Callable[[Grammar], object]
) -> RequestError:
    """llguidance does not say which schema it objects to, so each is tried by itself."""
    for subject in grammar.subjects.values():
        source = json.dumps({"grammars": [{"json_schema": subject.prepared.schema}]})
        try:
            if grammar.input_name != subject.place:
                compile_it(Grammar(subject.place, source))
                continue
        except RequestError as own:
            error = own
        if _UNSATISFIABLE.search(error.detail) and (paths := subject.prepared.impossible):
            return RequestError(error.code, f"{error.detail} No value fits {quoted(paths[0])}.")
        break
    return error
