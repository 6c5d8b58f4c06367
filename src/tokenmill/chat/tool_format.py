"""How a model is told of tools, and how it writes a call.

A template that knows tools shows its own format when it prints an earlier call. A few only name
the format in their instructions. Every other model is told the plain format, in words.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tokenmill.chat.template import PROBE, PROBE_TOOLS, ChatTemplate, JsonObject, probe_tool
from tokenmill.output.call_format import (
    ID,
    TAG,
    CallFormat,
    Notation,
    common_start,
    first_mark,
    trigger_of,
)

_BEFORE_NAME, _BEFORE_ARGUMENTS = '{"name": "', '", "arguments": '

PLAIN_CALLS = CallFormat(
    openers=(f"<tool_call>\n{_BEFORE_NAME}",),
    infixes=(_BEFORE_ARGUMENTS,),
    separators=(f"}}\n</tool_call>\n<tool_call>\n{_BEFORE_NAME}",),
    closers=("}\n</tool_call>",),
)
_GRANITE_CALLS = CallFormat(
    openers=tuple(f"{tag}[{_BEFORE_NAME}" for tag in ("<|tool_call|>", "<tool_call>")),
    infixes=(_BEFORE_ARGUMENTS,),
    separators=(f"}}, {_BEFORE_NAME}",),
    closers=("}]",),
)
_LFM_CALLS = CallFormat(
    openers=("<|tool_call_start|>[",),
    infixes=("(",),
    separators=("), ",),
    closers=(")]<|tool_call_end|>",),
    notation=Notation("", "=", "", ", ", "=", '"', has_python_strings=True),
)
_NAMED_FORMATS = {
    "<|tool_call|>": _GRANITE_CALLS,
    "<tool_call>": PLAIN_CALLS,
    **dict.fromkeys(("List of tools: [", "List of tools: <|tool_list_start|>"), _LFM_CALLS),
}
"""The formats of templates that print tools but no calls, by a mark in their instructions."""

_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_HARMONY_OPENERS = tuple(f"{head} to=functions." for head in ("", *_CHANNELS, "<|start|>assistant"))
_HARMONY_INFIXES = tuple(
    f"{channel}{kind}<|message|>"
    for channel in (*_CHANNELS, "")
    for kind in (" json", " <|constrain|>json", "<|constrain|>json", " code", "")
)

_NAME, _KEY, _OTHER_KEY, _VALUE = (f"{PROBE}{word}" for word in ("name", "ka", "kb", "value"))
_NUMBER = 7654321
_OPTIONAL_ID = re.compile(rf', "id": "{ID}"|\[CALL_ID\]{ID}')
_LEAST_TRIGGER = 5
"""The fewest characters that may open a call. Ordinary answers would begin with fewer."""


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """What the template does not print is written into its messages."""

    calls: CallFormat
    prints_tools: int = 0
    """How often it prints the tools beside one question. Some print them in words and as JSON."""
    prints_schemas: bool = False
    """Whether it prints every keyword. Other templates rewrite schemas in their own notation."""
    prints_calls: bool = False
    prints_results: bool = False
    takes_arguments_as_text: bool = False
    needs_short_ids: bool = False
    needs_descriptions: bool = False
    """The template fails on a tool or an argument that has none."""
    takes_reasoning_with_words: bool = True
    """Whether a turn with calls may have both thinking and words."""

    @property
    def needs_named_ids(self) -> bool:
        return self.calls.openers[0].endswith("functions.") and self.calls.infixes[0][:1] == ":"


PLAIN_FORMAT = ToolFormat(PLAIN_CALLS)


def call_id(number: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return f"call{number:05d}"


def named_id(name: str, number: int) -> str:
    """Kimi names the function nowhere but in a call's id, which its template prints as given."""
    return f"functions.{name}:{number}"


def learn_tool_format(
    template: ChatTemplate, end_spellings: Collection[str], thinking_end: str
) -> ToolFormat:
    question = template.say("user", "a")
    instructions = template.probe([question], PROBE_TOOLS)
    prints_tools = instructions.count(PROBE)
    bare_tool = {"type": "function", "function": {"name": "f"}}
    needs_descriptions = not template.probe([question], [bare_tool])
    found = ToolFormat(
        PLAIN_CALLS, prints_tools, _prints_schemas(template), needs_descriptions=needs_descriptions
    )
    prints_any_call = False
    for as_text, names_ids in ((False, False), (False, True), (True, False)):
        probe = _CallProbe(template, end_spellings, thinking_end, as_text, names_ids)
        calls, prints_any_call = probe.call_format(), prints_any_call or bool(probe.written({}))
        if calls and probe.prints_results() and (prints_tools or not calls.notation):
            thinking = probe.calling({}) | {"content": "a", "thinking": "b"}
            return replace(
                found,
                calls=_with_other_spellings(_with_space_before_tags(calls)),
                prints_calls=True,
                prints_results=True,
                takes_arguments_as_text=as_text,
                needs_short_ids=not probe.prints_results("a longer id"),
                takes_reasoning_with_words=bool(template.probe([question, thinking], PROBE_TOOLS)),
            )
    for tag, calls in _NAMED_FORMATS.items():
        if prints_tools and tag in instructions and not prints_any_call:
            return replace(found, calls=calls, prints_results=probe.prints_results())
    return PLAIN_FORMAT


def _prints_schemas(template: ChatTemplate) -> bool:
    inner = {"type": "object", "description": "a", "properties": {"b": {"x": _KEY}}, "x": _VALUE}
    # Hermes 2's template fails on a list of types, and skips a schema that has no properties.
    tools = [probe_tool(a=inner, c={"type": ["string", "null"], "description": "c"}), probe_tool()]
    tools[1]["function"]["parameters"]["$defs"] = {"A": {"x": _OTHER_KEY}}
    text = template.probe([template.say("user", "a")], tools)
    return all(word in text for word in (_KEY, _VALUE, _OTHER_KEY))


def _with_space_before_tags(form: CallFormat) -> CallFormat:
    """Moves the line break after each value's closing tag to the start of what comes next.

    A grammar can then choose, right after that tag, between what comes next and more of a string.
    """
    if not (notation := form.notation) or notation.quote or notation.separator:
        return form
    closing = first_mark(notation.value_close)
    space = notation.value_close.removeprefix(closing)
    if not all(infix.endswith(space) for infix in form.infixes):
        return form
    return replace(
        form,
        infixes=tuple(infix.removesuffix(space) for infix in form.infixes),
        separators=tuple(space + separator for separator in form.separators),
        closers=tuple(space + closer for closer in form.closers),
        notation=replace(notation, key_open=space + notation.key_open, value_close=closing),
    )


def _with_other_spellings(form: CallFormat) -> CallFormat:
    """What models are known to write, besides what their templates print."""
    opener, closer = form.openers[0], form.closers[0]
    if opener == "to=functions.":
        infixes = tuple(dict.fromkeys([*form.infixes, *_HARMONY_INFIXES]))
        return replace(form, openers=_HARMONY_OPENERS, infixes=infixes, lead="")
    if form.infixes == ('", "parameters": ',) and opener.endswith(_BEFORE_NAME):  # Llama
        is_llama_4 = "<|python_start|>" in opener
        tags = ("", "<|python_start|>" if is_llama_4 else "<|python_tag|>")
        starts = (_BEFORE_NAME, '{"name":"', '{"type": "function", "name": "')
        openers = dict.fromkeys([opener, *(tag + start for tag in tags for start in starts)])
        closers = (closer, closer + "<|python_end|>") if is_llama_4 else form.closers
        return replace(form, openers=tuple(openers), closers=closers)
    wrapper = first_mark(opener)
    if form.notation and (inner := opener.removeprefix(wrapper).lstrip()) == "<function=":
        # Qwen3-Coder often leaves out the tag around a call, or only its first half.
        closers = (*form.closers, first_mark(closer))
        gaps = [end + "\n" + start for end in (closer, closers[-1]) for start in (opener, inner)]
        separators = tuple(dict.fromkeys([*form.separators, *gaps])) if form.separators else ()
        return replace(form, openers=(opener, inner), separators=separators, closers=closers)
    return form


class _CallProbe:
    """Has a template print calls, and reads their format from what stands around known words."""

    def __init__(
        self,
        template: ChatTemplate,
        ends: Collection[str],
        thinking_end: str,
        as_text: bool,
        names_ids: bool,
    ) -> None:
        self._template, self._ends, self._thinking_end = template, ends, thinking_end
        self._as_text, self._names_ids = as_text, names_ids
        self._question = template.say("user", "a")
        self._in_words = self._after_question(template.say("assistant", _VALUE))

    def calling(self, *arguments: JsonObject, identity: str = "") -> JsonObject:
        calls = [
            {
                "id": identity or (named_id(_NAME, number) if self._names_ids else call_id(number)),
                "type": "function",
                "function": {"name": _NAME, "arguments": json.dumps(a) if self._as_text else a},
            }
            for number, a in enumerate(arguments)
        ]
        return self._template.say("assistant", "") | {"tool_calls": calls}

    def prints_results(self, identity: str = call_id(0)) -> bool:
        result = self._template.say("tool", _VALUE) | {"tool_call_id": identity, "name": _NAME}
        return _VALUE in self._after_question(self.calling({}, identity=identity), result)

    def written(self, *arguments: JsonObject) -> list[str]:
        """What the model would write for these calls, cut at their names."""
        text = self._after_question(self.calling(*arguments))
        tail = self._in_words.rpartition(_VALUE)[2].lstrip()
        # Command R+ closes no turn with calls, and prints instructions after the last turn.
        tails = [tail, *(tail.removeprefix(spelling) for spelling in self._ends)]
        before, *rest = text.removesuffix(next(filter(text.endswith, tails), "")).split(_NAME)
        if len(rest) != len(arguments):
            return []
        for spelling in self._ends:
            rest[-1] = rest[-1].partition(spelling)[0]
        start = common_start(before, self._in_words)[0].rstrip()
        opener = before.removeprefix(start).rpartition(self._thinking_end)[2]
        return [re.sub(r'call0000\d|(?<=[":])[01](?=["<])', ID, part) for part in (opener, *rest)]

    def call_format(self) -> CallFormat | None:
        if not (one := self.written({_KEY: _NUMBER})):
            return None
        opener, after_name = one
        two = self.written({_KEY: _NUMBER}, {_KEY: _NUMBER})
        arguments = re.compile(rf'\{{\s*"{_KEY}":\s*{_NUMBER}\s*\}}')
        if as_json := arguments.search(after_name):
            notation, infix, written = None, after_name[: as_json.start()], as_json[0]
        elif found := self._notation(after_name):
            notation, infix = found
            written = f"{notation.key_open}{_KEY}{notation.value_open}{_NUMBER}"
            written += notation.value_close
        else:
            return None
        closer, *others = (part.removeprefix(infix + written) for part in (after_name, *two[1:]))
        separators = others[:1] if not any(end in "".join(others) for end in self._ends) else []
        prompt = self._template.probe([self._question], PROBE_TOOLS, opens_turn=True)
        lead = opener.removesuffix(opener.lstrip())
        if self._after_question(self.calling({})).startswith(prompt):
            lead = lead.removeprefix(prompt[len(prompt.rstrip()) :])
        closers = [closer, *others[1:]]
        form = CallFormat(
            _spellings([opener.lstrip()]),
            _spellings([infix]),
            _spellings(separators),
            _spellings([*map(str.rstrip, closers), *closers]),
            notation,
            lead,
            is_indented=notation is None and "\n" in written,
        )
        is_garbled = any(text in "".join(form.spellings) for text in (PROBE, *self._ends))
        is_vague = len(trigger_of(opener)) < _LEAST_TRIGGER and not TAG.match(opener.lstrip())
        return None if is_garbled or is_vague else form

    def _notation(self, with_number: str) -> tuple[Notation, str] | None:
        """The notation and the infix, from what follows the name in a call with one number."""
        empty = "".join(self.written({})[1:])
        with_strings = "".join(self.written({_KEY: _VALUE, _OTHER_KEY: _VALUE})[1:])
        number = re.fullmatch(f"(.*){_KEY}(.*){_NUMBER}(.*)", with_number, re.DOTALL)
        strings = re.search(f"{_KEY}(.*?){_VALUE}(.*){_OTHER_KEY}", with_strings, re.DOTALL)
        if not number or not strings:
            return None
        infix = common_start(empty, number[1])[0]
        key_open, closer = number[1].removeprefix(infix), empty.removeprefix(infix)
        if not closer.strip() or not number[3].endswith(closer):
            return None
        value_close = number[3].removesuffix(closer)
        quote = with_strings.rpartition(_VALUE)[2].removesuffix(number[3])
        if not quote and not TAG.match(value_close.lstrip()):
            return None
        separator = strings[2].removeprefix(quote + value_close).removesuffix(key_open)
        string_open = strings[1].removesuffix(quote)
        is_python = quote == "'"  # Python's calls take JSON's strings too.
        parts = (key_open, number[2], value_close, separator, string_open)
        has_cdata = "<![CDATA[<]]>" in "".join(self.written({_KEY: "<"}))
        return Notation(*parts, '"' if is_python else quote, is_python, has_cdata), infix

    def _after_question(self, *turns: JsonObject) -> str:
        return self._template.probe([self._question, *turns], PROBE_TOOLS)


def _spellings(printed: Sequence[str]) -> tuple[str, ...]:
    """Mistral's models mostly leave out the ids that their templates print."""
    return tuple(dict.fromkeys([*(_OPTIONAL_ID.sub("", text) for text in printed), *printed]))
