"""Messages to the model's own text and tokens: by a chat template, a caller's, or none."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tokenmill.chat.conversation import image_urls
from tokenmill.chat.infill import Infill
from tokenmill.chat.reasoning import ReasoningModel, Thinking
from tokenmill.chat.reshaping import reshaped
from tokenmill.chat.template import (
    PROBE,
    PROBE_TOOLS,
    ChatTemplate,
    JsonObject,
    RefusedError,
    TimeBudget,
    to_json,
)
from tokenmill.chat.tool_format import (
    PLAIN_CALLS,
    PLAIN_FORMAT,
    ToolFormat,
    call_id,
    learn_tool_format,
)
from tokenmill.chat.tool_schemas import shown_whole, with_descriptions
from tokenmill.chat.tool_turns import CallFields, ToolTurns, describe_tools, readable_part
from tokenmill.chat.turns import Call, Turn, content_of, paragraphs
from tokenmill.errors import RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.messages import Message
from tokenmill.inputs.schema import Inputs
from tokenmill.inputs.tools import Tool
from tokenmill.output.call_format import CallFormat
from tokenmill.output.reasoning import split_text
from tokenmill.tokenizer.tokenizer import Tokenizer

_SLOT = re.compile(r"\{(prompt|system_prompt)\}")
_MAX_REASON = 300
_CONTINUE_HERE = f"{PROBE}continue "
_LEAK = f"{PROBE}leak"
"""A key of the parts in a sample. It shows where a template prints a part in place of its text."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True, slots=True)
class PromptPlan:
    """How one request's messages become tokens."""

    render: Callable[[Sequence[Message]], str]
    encode: Callable[[str], list[int]]
    system_prompt: str
    """The part of the caller's text that `render` adds by itself."""
    thinking: Thinking
    raw_template: str = ""
    call_format: CallFormat = PLAIN_CALLS
    end_ids: Sequence[int] = ()
    """Tokens that end this kind of answer, beside the model's own."""


@dataclass(frozen=True, slots=True)
class _Chat:
    """All that a rendering needs besides the messages. The caller's text in it is quoted."""

    template: ChatTemplate
    tool_format: ToolFormat
    system: str
    instructions: str
    """What we add to the system's text: the answer's schema, and tools that are not printed."""
    tool_turns: ToolTurns
    definitions: list[JsonObject]
    """The tools that the template prints."""
    variables: JsonObject
    continues: bool
    budget: TimeBudget


class PromptFormat:
    def __init__(
        self, tokenizer: Tokenizer, image_token_id: int | None, image_margin: str = ""
    ) -> None:
        self._image_margin = image_margin
        self._tokenizer = tokenizer
        self._templates = {
            name: ChatTemplate(source, tokenizer.named_tokens, tokenizer.template_date)
            for name, source in tokenizer.chat_templates.items()
            if name in ("default", "tool_use")
        }
        self.image_spelling = (
            "" if image_token_id is None else tokenizer.token_bytes[image_token_id].decode()
        )
        markers = "".join(template.turn_markers() for template in self._templates.values())
        self._controls = tokenizer.control_tokens(markers + self.image_spelling)
        self._reasoning = ReasoningModel(
            self._templates.get("default"), set(tokenizer.added_tokens.values())
        )

    def plan(self, inputs: Inputs, tools: Sequence[Tool]) -> PromptPlan:
        if suffix := inputs.suffix:
            infill, thinking = self._infill, self._reasoning.without_template(inputs)
            render = partial(infill.render, suffix)
            return PromptPlan(render, infill.encode, suffix, thinking, end_ids=infill.end_ids)
        is_given_whole = inputs.prompt_token_ids or inputs.prompt_embeds is not None
        if inputs.prompt_template is None and "default" in self._templates and not is_given_whole:
            return self._chat_plan(inputs, tools)
        system, raw = inputs.system_prompt, inputs.prompt_template
        thinking = self._reasoning.without_template(inputs)
        definitions = [tool.definition for tool in tools]
        instructions = describe_tools(definitions, PLAIN_CALLS) if tools else ""
        if raw is None:
            if inputs.messages:
                raise invalid(
                    "messages needs a chat template, and this model has none. Use prompt."
                )
            render = partial(self._join, system, instructions)
            return PromptPlan(render, self._encode_plain, system, thinking)
        if tools and "{system_prompt}" not in raw:
            raise invalid("tools are described in {system_prompt}. Add it to prompt_template.")
        render = partial(_fill, raw, system, instructions)
        return PromptPlan(render, self._encode_raw, system, thinking, raw)

    def markup_ids(self) -> frozenset[int]:
        """The special tokens with which the model marks its calls and its thinking."""
        own = () if self._tool_format is PLAIN_FORMAT else self._tool_format.calls.spellings
        return self.reasoning_ids | self._special_ids_in(own)

    @cached_property
    def reasoning_ids(self) -> frozenset[int]:
        return self._special_ids_in(self._reasoning.format.markers)

    def _special_ids_in(self, texts: Sequence[str]) -> frozenset[int]:
        spellings, text = self._tokenizer.added_tokens, "\0".join(texts)
        candidates = self._tokenizer.special_ids - set(self._tokenizer.end_ids)
        return frozenset(i for i in candidates if spellings[i] in text)

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self._tokenizer)

    @property
    def _tool_template(self) -> ChatTemplate:
        return self._templates.get("tool_use") or self._templates["default"]

    @cached_property
    def _tool_format(self) -> ToolFormat:
        if "default" not in self._templates:
            return PLAIN_FORMAT
        added = self._tokenizer.added_tokens
        end_spellings = [added[i] for i in self._tokenizer.end_ids if i in added]
        return learn_tool_format(self._tool_template, end_spellings, self._reasoning.format.end)

    def _chat_plan(self, inputs: Inputs, tools: Sequence[Tool]) -> PromptPlan:
        uses_tools = tools or any(m.tool_calls or m.role == "tool" for m in inputs.messages)
        form = self._tool_format if uses_tools else PLAIN_FORMAT
        template = self._templates["default"] if form is PLAIN_FORMAT else self._tool_template
        thinking = self._reasoning.with_template(inputs, template)
        variables, budget = self._quote(thinking.variables), TimeBudget()
        # The plain format's tags are words, even where the tokenizer has special tokens for them.
        quote = self._controls.quote if form is PLAIN_FORMAT else str
        definitions, instructions = [tool.definition for tool in tools], ""
        if form.prints_tools and not form.prints_schemas:
            question = [template.say("user", "a")]

            def with_tool(tool: JsonObject) -> str:
                return template.probe(question, [tool], True, variables, budget)

            with budget:
                definitions = [shown_whole(each, template, with_tool) for each in definitions]
        if tools and not form.prints_tools:
            instructions = quote(describe_tools(self._quote(definitions), form.calls))
            definitions = []
        if form.needs_descriptions:
            definitions = list(map(with_descriptions, definitions))
        chat = _Chat(
            template,
            form,
            self._controls.quote(inputs.system_prompt),
            paragraphs(instructions, self._quote(_describe_answer(inputs))),
            ToolTurns(form, bool(tools), quote),
            self._quote(definitions),
            variables,
            inputs.continue_final_message,
            budget,
        )

        def render(messages: Sequence[Message]) -> str:
            with budget:
                return self._chat(chat, messages)

        return PromptPlan(render, self._encode_chat, inputs.system_prompt, thinking, "", form.calls)

    def _encode_raw(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(self._with_margins(text))
        return self._tokenizer.with_start(ids) if text else []

    def _encode_plain(self, text: str) -> list[int]:
        return self._tokenizer.with_start(self._controls.encode(self._with_margins(text)))

    def _encode_chat(self, text: str) -> list[int]:
        ids = self._controls.encode(self._with_margins(text))
        return self._tokenizer.with_start(ids) if self._tokenizer.starts_chats else ids

    def _with_margins(self, text: str) -> str:
        image, margin = self.image_spelling, self._image_margin
        return text.replace(image, margin + image + margin) if margin else text

    def _join(self, system: str, instructions: str, messages: Sequence[Message]) -> str:
        images = f"{self.image_spelling}\n" * len(image_urls(messages))
        return images + self._controls.quote(paragraphs(system, instructions, messages[-1].text))

    def _chat(self, chat: _Chat, messages: Sequence[Message]) -> str:
        turns, tools = self._turns(messages, chat.tool_format), chat.tool_turns
        if chat.system:
            turns.insert(0, Turn("system", [chat.system], source="system_prompt"))
        if chat.instructions:
            first = turns.pop(0) if turns[0].role == "system" else Turn("system", [])
            images = [part for part in first.parts if part is None]
            text = paragraphs(first.text, chat.instructions)
            turns.insert(0, replace(first, parts=[*images, text], has_parts=False))
        in_words = (tools.stray_results_in_words, tools.results_in_words, tools.calls_in_words)
        turns = reshaped(tools.for_template(turns), partial(self._sample, chat), in_words)
        if chat.continues:
            *parts, last = turns[-1].parts or [""]
            turns[-1].parts = [*parts, (last or "") + _CONTINUE_HERE]
        calls = CallFields(chat.tool_format)
        rendered = self._render(chat, [self._fields(chat, t, calls) for t in turns], messages)
        return calls.fill(_up_to_continuation(rendered) if chat.continues else rendered)

    def _sample(self, chat: _Chat, turns: list[Turn]) -> str:
        """The rendering, or "" if the template fails, prints a part whole or loses the tools."""
        fields = [self._fields(chat, turn, CallFields(chat.tool_format)) for turn in turns]
        for each in fields:
            if isinstance(each["content"], list):
                each["content"] = [part | {_LEAK: 0} for part in each["content"]]
        tools = PROBE_TOOLS if chat.definitions else None
        text = chat.template.probe(fields, tools, not chat.continues, chat.variables, chat.budget)
        num_copies = text.count(PROBE_TOOLS[0]["function"]["description"])
        if _LEAK in text or (tools and not num_copies):
            return ""
        # Apriel's template repeats the tools at each system turn, which counts as repeating all.
        return text * 2 if num_copies > chat.tool_format.prints_tools else text

    def _render(self, chat: _Chat, turns: list[JsonObject], messages: Sequence[Message]) -> str:
        tools, opens_turn = chat.definitions, not chat.continues
        try:
            return chat.template.render(turns, tools, opens_turn, chat.variables, chat.budget)
        except RefusedError as refusal:
            reason = self._controls.unquote(str(refusal))[:_MAX_REASON].rstrip(". ")
            if any(len(text) > 7 and text[:40] in reason for m in messages for text in m.texts):
                reason = "its reason quotes a message"
        except (MemoryError, RequestError):
            raise
        except Exception as error:  # Such as a field that the template needs and does not check.
            reason = f"it failed with {type(error).__name__}"
        given = {"messages": True, "tools": tools, "chat_template_kwargs": chat.variables}
        raise invalid(
            f"The model's chat template refuses this conversation: {reason}. "
            f"Change {' or '.join(name for name in given if given[name])}."
        )

    def _turns(self, messages: Sequence[Message], form: ToolFormat) -> list[Turn]:
        """Results that name no call answer the last calls in order."""
        quote, turns = self._quote, []
        unanswered: deque[Call] = deque()
        num_calls = 0
        for index, message in enumerate(messages):
            turn = Turn(message.role, [], message.has_parts, quote(message.reasoning_content))
            turn.source = f"messages[{index}]"
            turn.name, turn.call_id = quote(message.name), quote(message.tool_call_id)
            for part in message.content:
                turn.parts.append(None if part.is_image else self._quote_part(part.text, turn))
            for call in message.tool_calls:
                arguments = call.arguments
                if isinstance(arguments, str) and form.calls.notation:
                    arguments = readable_part(arguments)
                identity, num_calls = call.id or call_id(num_calls), num_calls + 1
                turn.calls.append(Call(quote(identity), quote(call.name), quote(arguments)))
            if turn.calls:
                unanswered = deque(turn.calls)
            if turn.role == "tool" and unanswered and not turn.call_id:
                answered = unanswered.popleft()
                turn.call_id, turn.name = answered.id, turn.name or answered.name
            turns.append(turn)
        return turns

    def _quote_part(self, text: str, turn: Turn) -> str:
        """An assistant's text may be our plain output, sent back with the thinking in it."""
        form, quote = self._reasoning.format, self._controls.quote
        if turn.role != "assistant" or not any(marker in text for marker in form.markers):
            return quote(text)
        if form.has_channels and form.header:  # These markers could end a turn too.
            reasoning, answer = split_text(text, form)
            turn.reasoning = turn.reasoning or quote(reasoning)
            return quote(answer)
        pieces = re.split(f"({re.escape(form.start)}|{re.escape(form.end)})", text)
        return "".join(piece if index % 2 else quote(piece) for index, piece in enumerate(pieces))

    def _fields(self, chat: _Chat, turn: Turn, calls: CallFields) -> JsonObject:
        if turn.calls and turn.reasoning and not chat.tool_format.takes_reasoning_with_words:
            turn = replace(turn, parts=[], reasoning=paragraphs(turn.reasoning, turn.text))
        optional = {"name": turn.name} | calls.of(turn)
        optional |= dict.fromkeys(_REASONING_KEYS, turn.reasoning)
        fields = {
            "role": turn.role,
            "content": content_of(chat.template, turn, self.image_spelling),
        }
        return fields | {key: value for key, value in optional.items() if value}

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return value and self._controls.quote(value)
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return value


def _describe_answer(inputs: Inputs) -> str:
    """The grammar makes an answer fit its schema, but only this tells what the fields mean."""
    if inputs.json_schema is None or inputs.tool_choice not in ("auto", "none"):
        return ""
    schema = to_json(inputs.json_schema)
    is_openai_s = inputs.response_format not in (None, {"type": "object"})
    if is_openai_s or '"description": "' in schema:
        return f"Give your answer as JSON that fits this schema:\n{schema}"
    return ""


def _up_to_continuation(rendered: str) -> str:
    """A template that trims the mark's space would have trimmed the message's too."""
    before, mark, after = rendered.rpartition(_CONTINUE_HERE.strip())
    if not mark:
        raise invalid(
            "The model's chat template does not print the last message, so it cannot be "
            "continued. Leave out continue_final_message."
        )
    return before if after.startswith(" ") else before.rstrip()


def _fill(template: str, system: str, instructions: str, messages: Sequence[Message]) -> str:
    values = {"prompt": messages[-1].text, "system_prompt": paragraphs(system, instructions)}
    return _SLOT.sub(lambda slot: values[slot[1]], template)
