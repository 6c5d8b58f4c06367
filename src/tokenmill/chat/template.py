"""A checkpoint's Jinja chat template, run in a sandbox with the helpers that templates expect."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import SetupError
from tokenmill.inputs.fields import invalid

PROBE = "Xq7probe"
"""Text to look for in a rendering, to learn what a template does."""

_MAX_CHARACTERS = 32_000_000
"""A template can multiply its input: Mistral's prints the tools at each copy of the last turn."""

JsonObject = dict[str, Any]

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}
_FUNCTION = {"name": "f", "description": f"{PROBE}described", "parameters": _PARAMETERS}
PROBE_TOOLS: list[JsonObject] = [{"type": "function", "function": _FUNCTION}]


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


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        self._reserved = {"messages", "tools", "add_generation_prompt"}
        self._reserved |= {*named_tokens, *helpers, *environment.globals}
        try:
            self._template = environment.from_string(
                source, named_tokens | helpers | {"documents": None}
            )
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
    ) -> str:
        tools = tools or ([] if self._needs_tools else None)
        pieces, length = [], 0
        for piece in self._template.generate(
            variables, messages=messages, tools=tools, add_generation_prompt=opens_turn
        ):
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
    ) -> str:
        """The rendering, or "" if the template fails."""
        try:
            return self.render(messages, tools, opens_turn, variables or {})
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

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def _needs_tools(self) -> bool:
        """A template meant for tools alone may fail on None."""
        try:
            self._template.render(messages=[{"role": "user", "content": "a"}], tools=None)
        except Exception as error:
            return isinstance(error, TypeError) and "NoneType" in str(error)
        return False

    @cached_property
    def takes_strings(self) -> bool:
        return PROBE in self.probe([{"role": "user", "content": PROBE}])

    @cached_property
    def takes_parts(self) -> bool:
        text = self.probe([{"role": "user", "content": [{"type": "text", "text": PROBE}]}])
        prints_the_list = f"{PROBE}'}}" in text or f'{PROBE}"}}' in text
        return PROBE in text and not prints_the_list

    @cached_property
    def takes_thinking_parts(self) -> bool:
        """Mistral's templates read an earlier turn's thinking from its content."""
        parts = [{"type": "thinking", "thinking": PROBE}, {"type": "text", "text": "a"}]
        text = self.probe([self.say("user", "a"), {"role": "assistant", "content": parts}])
        prints_the_part = re.search(rf"""["']{PROBE}["']""", text)
        return self.takes_parts and PROBE in text and not prints_the_part

    def takes_system(self, is_before_user: bool) -> bool:
        """Mistral's older templates print it only if the last turn is the user's."""
        return self._takes_first_system if is_before_user else self._takes_system_before_any

    @cached_property
    def _takes_first_system(self) -> bool:
        return self._prints_all("system", "user")

    @cached_property
    def _takes_system_before_any(self) -> bool:
        return self._prints_all("system", "user", "assistant")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._prints_all("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def demands_alternation(self) -> bool:
        alternates = self._prints_all("user", "assistant", "user")
        return alternates and not self._prints_all("user", "user", "assistant", "assistant", "user")

    @cached_property
    def empty_answer(self) -> str:
        """The least that the template takes as an assistant's text."""
        turns = [self.say("user", "a"), self.say("assistant", ""), self.say("user", "a")]
        return "" if self.probe(turns) else " "

    def _prints_all(self, *roles: str) -> bool:
        texts = [f"{PROBE}{index}" for index in range(len(roles))]
        rendered = self.probe(list(map(self.say, roles, texts)))
        return all(text in rendered for text in texts)

    def say(self, role: str, text: str) -> JsonObject:
        as_string = self.takes_strings or not self.takes_parts
        return {"role": role, "content": text if as_string else [{"type": "text", "text": text}]}

    def turn_markers(self) -> str:
        """A text that holds whatever the template writes around turns."""
        turns = [self.say(role, "a") for role in ("user", "assistant", "user")]
        return self.probe(turns) + self.probe([self.say("system", "a"), *turns])
