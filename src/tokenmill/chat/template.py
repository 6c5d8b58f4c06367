"""A checkpoint's Jinja chat template, run in a sandbox with the helpers that templates expect."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from tokenmill.errors import RequestError, SetupError
from tokenmill.inputs.fields import invalid

PROBE = "Xq7probe"
"""Text to look for in a rendering, to learn what a template does."""
MARK = re.compile(rf"{PROBE}(\d+)x", re.IGNORECASE)

_MAX_CHARACTERS = 32_000_000
"""A template can multiply its input."""
MAX_SECONDS = 10
"""The CPU time for all of a request's renderings. Gemma 4's is quadratic in the messages."""
_BUDGET = "time budget"
"""The name under which a rendering's loops find it. No template can spell it."""
_NO_REASONING = {"reasoning_content": ""}

JsonObject = dict[str, Any]


def mark(number: int) -> str:
    return f"{PROBE}{number}x"


def probe_tool(**properties: JsonObject) -> JsonObject:
    parameters = {"type": "object", "properties": properties}
    function = {"name": "f", "description": f"{PROBE}described", "parameters": parameters}
    return {"type": "function", "function": function}


PROBE_TOOLS = [probe_tool(a={"type": "integer", "description": "a"})]


class RefusedError(Exception):
    """The template's own objection to a conversation."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _refuse(reason: str) -> NoReturn:
    raise RefusedError(reason)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class _Object(dict[str, Any]):
    """Prints as JSON where a template has no filter, which would give Python's `repr`."""

    def __repr__(self) -> str:
        return to_json(self)


class _List(list[Any]):
    def __repr__(self) -> str:
        return to_json(self)


class _Message(_Object):
    """Equal only to itself. Mistral's templates print the tools at each copy of the last turn."""

    def __eq__(self, other: object) -> bool:
        return self is other


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return _Object({key: _printable(item) for key, item in value.items()})
    return _List(map(_printable, value)) if isinstance(value, list) else value


class TimeBudget:
    """The CPU time that a request has left for its prompt. It runs inside `with`."""

    def __init__(self) -> None:
        self._seconds: float = MAX_SECONDS
        self._started, self._next_look = time.thread_time(), 0.0

    def __enter__(self) -> None:
        self._started = time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._seconds -= time.thread_time() - self._started

    def watch(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            # The wall clock is much cheaper to read than the thread's.
            if (now := time.monotonic()) > self._next_look:
                self._next_look = now + 0.01
                if time.thread_time() - self._started > self._seconds:
                    raise invalid(
                        f"The model's chat template needs more than {MAX_SECONDS} s for this "
                        "conversation. Send fewer messages or tools."
                    )
            yield item


@jinja2.pass_context
def _watched(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget: TimeBudget = context[_BUDGET]
    return budget.watch(items)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str], day: date | None = None) -> None:
        """`day` is what the template takes for today."""
        self.source, self._day = source, day
        self._printed_names: dict[str, bool] = {}
        # Kimi's template appends to lists. Each rendering has its own copy of the request.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        # Jinja's own `safe` would escape HTML in whatever is added to its result.
        environment.filters |= {"tojson": to_json, "safe": lambda value: value, "watched": _watched}
        helpers = {"raise_exception": _refuse, "strftime_now": self._today}
        self._reserved = {"messages", "tools", "add_generation_prompt"}
        self._reserved |= {*named_tokens, *helpers, *environment.globals}
        try:
            tree = environment.parse(source)
            for loop in list(tree.find_all(jinja2.nodes.For)):
                loop.iter = jinja2.nodes.Filter(loop.iter, "watched", [], [], None, None)
            tree.set_environment(environment)
            names = named_tokens | helpers | {"documents": None}
            self._template = environment.from_string(tree, names)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The model's chat template has an error on line {error.lineno}: {error.message} "
                "Put a correct one in chat_template.jinja in the model's folder."
            ) from error

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None,
        opens_turn: bool,
        variables: Mapping[str, object],
        budget: TimeBudget,
    ) -> str:
        if self._needs_reasoning:
            messages = [_NO_REASONING | m if m["role"] == "assistant" else m for m in messages]
        given = {
            "messages": [_Message(_printable(message)) for message in messages],
            "tools": _printable(tools or ([] if self._needs_tools else None)),
            "add_generation_prompt": opens_turn,
            _BUDGET: budget,
        }
        if self.mentions("functions") and not self.mentions("tools"):  # FireFunction's names.
            functions = to_json([tool["function"] for tool in tools or ()], indent=2)
            today = self._today("%b %d %Y")
            variables = {"functions": functions, "datetime": today, **variables}
        pieces, length = [], 0
        for piece in self._template.generate(_printable(dict(variables)) | given):
            pieces.append(piece)
            if (length := length + len(piece)) > _MAX_CHARACTERS:
                raise RefusedError(f"it would make more than {_MAX_CHARACTERS} characters")
        return "".join(pieces)

    def probe(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None = None,
        opens_turn: bool = False,
        variables: Mapping[str, object] | None = None,
        budget: TimeBudget | None = None,
    ) -> str:
        """The rendering, or "" if the template fails."""
        try:
            return self.render(messages, tools, opens_turn, variables or {}, budget or TimeBudget())
        except RequestError:
            raise
        except Exception:  # A template can fail in any way that Python can.
            return ""

    def mentions(self, name: str) -> bool:
        return name in self._words

    def check_variables(self, names: Iterable[str]) -> None:
        """Refuses a caller's variable that would replace one of ours, or change nothing."""
        for name in names:
            shown = f"chat_template_kwargs has {name[:40]!a}"
            if name in self._reserved or name.endswith("_token"):
                raise invalid(f"{shown}, which the server sets. Leave it out.")
            if not self.mentions(name):
                raise invalid(f"{shown}, which the model's template never reads. Leave it out.")

    def _today(self, pattern: str) -> str:
        return (self._day or datetime.now()).strftime(pattern)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def _needs_tools(self) -> bool:
        """A template meant for tools alone may fail on None."""
        error = self._error_for()
        return isinstance(error, TypeError) and "NoneType" in str(error)

    @cached_property
    def _needs_reasoning(self) -> bool:
        """K2 Horizon's template refuses an answer that has no field for its thinking."""
        answer = {"role": "assistant", "content": "a"}
        return bool(self._error_for(answer)) and not self._error_for(answer | _NO_REASONING)

    def _error_for(self, *after_question: JsonObject) -> Exception | None:
        try:
            messages = [{"role": "user", "content": "a"}, *after_question]
            self._template.render({_BUDGET: TimeBudget()}, messages=messages, tools=None)
        except Exception as error:
            return error
        return None

    @cached_property
    def takes_strings(self) -> bool:
        return PROBE in self.probe([{"role": "user", "content": PROBE}])

    @cached_property
    def takes_parts(self) -> bool:
        text = self.probe([{"role": "user", "content": [{"type": "text", "text": PROBE}]}])
        prints_the_list = f'{PROBE}"}}' in text
        return PROBE in text and not prints_the_list

    @cached_property
    def takes_thinking_parts(self) -> bool:
        """Mistral's templates read an earlier turn's thinking from its content."""
        parts = [{"type": "thinking", "thinking": PROBE}, {"type": "text", "text": "a"}]
        text = self.probe([self.say("user", "a"), {"role": "assistant", "content": parts}])
        prints_the_part = re.search(rf"""["']{PROBE}["']""", text)
        return self.takes_parts and PROBE in text and not prints_the_part

    def prints_name(self, name: str) -> bool:
        """Gemma 4's template skips a parameter that is named like one of a schema's keywords."""
        if self.mentions(name) and name not in self._printed_names:
            tool = probe_tool(**{name: {"type": "string", "description": f"{PROBE}named"}})
            text = self.probe([self.say("user", "a")], [tool])
            self._printed_names[name] = f"{PROBE}named" in text
        return self._printed_names.get(name, True)

    def say(self, role: str, text: str) -> JsonObject:
        as_string = self.takes_strings or not self.takes_parts
        return {"role": role, "content": text if as_string else [{"type": "text", "text": text}]}

    def turn_markers(self) -> str:
        """A text that holds whatever the template writes around turns."""
        turns = [self.say(role, "a") for role in ("user", "assistant", "user")]
        return self.probe(turns) + self.probe([self.say("system", "a"), *turns])
