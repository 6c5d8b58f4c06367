"""Messages to the model's own text and tokens: by a chat template, a caller's, or none."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tokenmill.intake.chat_template import ChatTemplate, JsonObject, RefusedError
from tokenmill.intake.conversation import image_urls, with_text_before
from tokenmill.intake.fields import invalid
from tokenmill.intake.inputs import Inputs
from tokenmill.intake.messages import Message, Tool, text_message
from tokenmill.intake.tool_format import (
    PLAIN_FORMAT,
    call_id,
    calls_and_results_as_text,
    describe_tools,
    learn_call_format,
)
from tokenmill.output.tool_calls import CallFormat
from tokenmill.tokenizer.tokenizer import Tokenizer

_SLOT = re.compile(r"\{(prompt|system_prompt)\}")
_MAX_REASON = 300


@dataclass(frozen=True, slots=True)
class Layout:
    """How one request's messages become tokens."""

    render: Callable[[Sequence[Message]], str]
    encode: Callable[[str], list[int]]
    system_prompt: str
    """The part of the caller's text that `render` adds by itself."""
    raw_template: str = ""
    call_format: CallFormat = PLAIN_FORMAT


class PromptFormat:
    def __init__(self, tokenizer: Tokenizer, image_token_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._templates = {
            name: ChatTemplate(source, tokenizer.named_tokens)
            for name, source in tokenizer.chat_templates.items()
            if name in ("default", "tool_use")
        }
        self.image_spelling = (
            "" if image_token_id is None else tokenizer.token_bytes[image_token_id].decode()
        )
        markers = "".join(template.turn_markers() for template in self._templates.values())
        self._controls = tokenizer.control_tokens(markers + self.image_spelling)

    def layout(self, inputs: Inputs, tools: Sequence[Tool]) -> Layout:
        system, raw = inputs.system_prompt, inputs.prompt_template
        instructions = describe_tools(tools) if tools else ""
        if raw is not None:
            if "{system_prompt}" not in raw:
                system = ""
                if tools:
                    raise invalid(
                        "tools are described in {system_prompt}. Add it to prompt_template."
                    )
            return Layout(partial(_fill, raw, system, instructions), self._encode_raw, system, raw)
        if "default" not in self._templates:
            if inputs.messages:
                raise invalid(
                    "messages needs a chat template, and this model has none. Use prompt."
                )
            return Layout(partial(self._join, system, instructions), self._encode_plain, system)

        uses_tools = tools or any(m.tool_calls or m.role == "tool" for m in inputs.messages)
        if uses_tools and self._own_call_format:
            render = partial(self._chat, self._tool_template, system, tools, "")
            return Layout(render, self._encode_chat, system, call_format=self._own_call_format)

        def render_without_tools(messages: Sequence[Message]) -> str:
            messages = calls_and_results_as_text(messages)
            return self._chat(self._templates["default"], system, (), instructions, messages)

        return Layout(render_without_tools, self._encode_chat, system)

    def call_token_ids(self) -> frozenset[int]:
        """The special tokens that are part of the model's way to write a call."""
        if not (own := self._own_call_format):
            return frozenset()
        text = own.opener + (own.separator or "") + own.closer
        spellings = self._tokenizer.added_tokens
        return frozenset(i for i in self._tokenizer.special_ids if spellings[i] in text)

    @property
    def _tool_template(self) -> ChatTemplate:
        return self._templates.get("tool_use") or self._templates["default"]

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        if "default" not in self._templates:
            return None
        added = self._tokenizer.added_tokens
        end_spellings = [added[i] for i in self._tokenizer.end_ids if i in added]
        return learn_call_format(self._tool_template, end_spellings)

    def _encode_raw(self, text: str) -> list[int]:
        return self._tokenizer.with_start(self._tokenizer.encode(text)) if text else []

    def _encode_plain(self, text: str) -> list[int]:
        return self._tokenizer.with_start(self._controls.encode(text))

    def _encode_chat(self, text: str) -> list[int]:
        ids = self._controls.encode(text)
        return self._tokenizer.with_start(ids) if self._tokenizer.starts_chats else ids

    def _join(self, system: str, instructions: str, messages: Sequence[Message]) -> str:
        images = f"{self.image_spelling}\n" * len(image_urls(messages))
        return images + self._controls.quote(_paragraphs(system, instructions, messages[-1].text))

    def _chat(
        self,
        template: ChatTemplate,
        system: str,
        tools: Sequence[Tool],
        instructions: str,
        messages: Sequence[Message],
    ) -> str:
        messages = list(messages)
        if instructions and messages[0].role == "system":
            system = messages.pop(0).text
        if preamble := _paragraphs(system, instructions):
            if template.takes_system or not messages:
                messages.insert(0, text_message("system", preamble))
            else:
                messages[0] = with_text_before(messages[0], preamble)
        turns = self._turns(template, messages)
        definitions = [self._quote(tool.definition) for tool in tools]
        try:
            return template.render(turns, definitions or None)
        except RefusedError as refusal:
            reason = self._controls.unquote(str(refusal))[:_MAX_REASON].rstrip(". ")
            if any(len(text) > 7 and text[:40] in reason for m in messages for text in m.texts):
                reason = "its reason quotes a message"
        except MemoryError:
            raise
        except Exception as error:  # Such as a field that the template needs and does not check.
            reason = f"it failed with {type(error).__name__}"
        raise invalid(
            f"The model's chat template refuses this conversation: {reason}. "
            f"Change {'messages or tools' if tools else 'messages'}."
        )

    def _turns(self, template: ChatTemplate, messages: Sequence[Message]) -> list[JsonObject]:
        """Results that name no call answer the last calls in order."""
        turns = []
        unanswered: deque[tuple[str, str]] = deque()
        num_calls = 0
        for message in messages:
            turn = {"role": message.role, "content": self._content(template, message)}
            fields: JsonObject = {"name": message.name, "tool_call_id": message.tool_call_id}
            if message.tool_calls:
                unanswered.clear()
                fields["tool_calls"] = []
            for call in message.tool_calls:
                identity, num_calls = call.id or call_id(num_calls), num_calls + 1
                unanswered.append((identity, call.name))
                function = {"name": call.name, "arguments": call.arguments}
                fields["tool_calls"].append(
                    {"id": identity, "type": "function", "function": function}
                )
            if message.role == "tool" and unanswered and not message.tool_call_id:
                fields["tool_call_id"], name = unanswered.popleft()
                fields["name"] = message.name or name
            turns.append(turn | {key: self._quote(value) for key, value in fields.items() if value})
        return turns

    def _content(self, template: ChatTemplate, message: Message) -> str | list[JsonObject]:
        quote = self._controls.quote
        wants_parts = message.has_parts or message.image_urls or not template.takes_strings
        if wants_parts and template.takes_parts:
            return [
                {"type": "image"} if part.is_image else {"type": "text", "text": quote(part.text)}
                for part in message.content
            ] or [{"type": "text", "text": ""}]
        return "\n".join(
            self.image_spelling if part.is_image else quote(part.text) for part in message.content
        )

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.quote(value)
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return value


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _fill(template: str, system: str, instructions: str, messages: Sequence[Message]) -> str:
    values = {"prompt": messages[-1].text, "system_prompt": _paragraphs(system, instructions)}
    return _SLOT.sub(lambda slot: values[slot[1]], template)
