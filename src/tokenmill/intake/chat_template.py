"""A checkpoint's Jinja chat template, run in a sandbox with the helpers that templates expect."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import SetupError

PROBE = "Xq7probe"
"""Text to look for in a rendering, to learn what a template does."""

_MAX_CHARACTERS = 32_000_000
"""A template can multiply its input: Mistral's prints the tools at each copy of the last turn."""

JsonObject = dict[str, Any]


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
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "documents": None,
        }
        try:
            self._template = environment.from_string(source, named_tokens | helpers)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The model's chat template has an error on line {error.lineno}: {error.message} "
                "Put a correct one in chat_template.jinja in the model's folder."
            ) from error

    def render(self, messages: list[JsonObject], tools: list[JsonObject] | None = None) -> str:
        pieces, length = [], 0
        for piece in self._template.generate(
            messages=messages, tools=tools, add_generation_prompt=True
        ):
            pieces.append(piece)
            if (length := length + len(piece)) > _MAX_CHARACTERS:
                raise RefusedError(f"it would make more than {_MAX_CHARACTERS} characters")
        return "".join(pieces)

    def probe(self, messages: list[JsonObject], tools: list[JsonObject] | None = None) -> str:
        """The rendering, with no turn opened after it, or "" if the template fails."""
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=False
            )
        except Exception:  # A template can fail in any way that Python can.
            return ""

    @cached_property
    def takes_strings(self) -> bool:
        return PROBE in self.probe([{"role": "user", "content": PROBE}])

    @cached_property
    def takes_parts(self) -> bool:
        text = self.probe([{"role": "user", "content": [{"type": "text", "text": PROBE}]}])
        prints_the_list = f"{PROBE}'}}" in text or f'{PROBE}"}}' in text
        return PROBE in text and not prints_the_list

    @cached_property
    def takes_system(self) -> bool:
        return PROBE in self.probe([self.say("system", PROBE), self.say("user", "a")])

    def say(self, role: str, text: str) -> JsonObject:
        as_string = self.takes_strings or not self.takes_parts
        return {"role": role, "content": text if as_string else [{"type": "text", "text": text}]}

    def turn_markers(self) -> str:
        """A text that holds whatever the template writes around turns."""
        turns = [self.say(role, "a") for role in ("user", "assistant", "user")]
        return self.probe(turns) + self.probe([self.say("system", "a"), *turns])
