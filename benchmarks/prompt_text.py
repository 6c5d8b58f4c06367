"""Whether every text in a request reaches the prompt once, whatever the chat template.

    python -m benchmarks.prompt_text FOLDER...

Each `*.jinja` in the folders gets the same requests, in which every text is a word of its own. The
check reads only the prompt's tokens, so it shares nothing with the server's own guard.
"""

import argparse
import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.round_trip import processor_of, tokenizer_for
from tokenmill.errors import RequestError

Json = dict[str, Any]

HISTORIES = (
    *("u", "su", "du", "suau", "s", "a", "sa", "au", "ssu", "sdu", "us", "usu", "suasu", "suas"),
    *("uu", "uaau", "uuaauu", "uct", "suctau", "uCtt", "uwt", "uwtau", "uWttau", "uctct"),
    *("uwtwtau", "uctu", "ucu", "uc", "ct", "sct", "sctau", "t", "ut", "uat", "uctt", "uCt"),
    *("ucst", "uctsu", "uact", "uctaa", "ucctt"),
)
"""A letter a message. `c` calls, `w` speaks and calls, and their capitals make two calls."""
_ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
_WORD = re.compile(r"(?:said|told|name)\d{3}x|\b77\d{3}\b", re.IGNORECASE)
_REPR = re.compile(
    r"""['"]type['"]: ?['"]text|[{[]'(said|told|name|type|string)|\dx'[]:}]|<built-in|&#\d""",
    re.IGNORECASE,
)


class Words:
    """A message's texts must show once. Names may recur, and so may what a tool is told with."""

    def __init__(self) -> None:
        self._numbers = itertools.count(100)

    def said(self) -> str:
        return f"said{next(self._numbers)}x"

    def told(self) -> str:
        return f"told{next(self._numbers)}x"

    def name(self) -> str:
        return f"name{next(self._numbers)}x"

    def number(self) -> int:
        return 77000 + next(self._numbers)

    def field(self, kind: Any = "string", **keywords: Any) -> Json:
        return {"type": kind, "description": self.told(), **keywords}

    def record(self, *fields: Json) -> Json:
        return {"type": "object", "properties": {self.name(): field for field in fields}}

    def tool(self, schema: Json) -> Json:
        function = {"name": self.name(), "description": self.told(), "parameters": schema}
        return {"type": "function", "function": function}


def _defined(w: Words, *fields: Json) -> Json:
    inner = w.record(w.field(enum=[w.told(), w.told()]), w.field("integer"))
    return w.record(*fields) | {"$defs": {"Inner": inner}}


_INNER, _NULL = {"$ref": "#/$defs/Inner"}, {"type": "null"}
SCHEMAS: dict[str, Callable[[Words], Json]] = {
    "flat": lambda w: w.record(w.field(), w.field("integer")),
    "enum": lambda w: w.record(w.field(enum=[w.told(), w.told()])),
    "enum with no type": lambda w: w.record({"enum": [w.told()]}, {"const": w.told()}),
    "integer enum": lambda w: w.record(w.field("integer", enum=[1, w.number()], default=1)),
    "limits": lambda w: w.record(w.field("integer", maximum=w.number()), w.field(default=w.told())),
    "keywords as names": lambda w: {
        "type": "object",
        "properties": {key: w.field() for key in ("type", "description", "items", "properties")},
    },
    "nested": lambda w: w.record(w.record(w.field(), w.record(w.field(enum=[w.told()])))),
    "list of objects": lambda w: w.record(w.field("array", items=w.record(w.field(), w.field()))),
    "list of enums": lambda w: w.record(w.field("array", items=w.field(enum=[w.told()]))),
    "map": lambda w: w.record(w.field("object", additionalProperties=w.record(w.field()))),
    "$ref": lambda w: _defined(w, _INNER | {"description": w.told()}),
    "$ref at the root": lambda w: _INNER | {"$defs": {"Inner": w.record(w.field())}},
    "optional $ref": lambda w: _defined(w, {"anyOf": [_INNER, _NULL], "default": None}),
    "allOf": lambda w: _defined(w, {"allOf": [_INNER], "description": w.told()}),
    "recursion": lambda w: w.record(w.field(), w.field("array", items={"$ref": "#"})),
    "anyOf": lambda w: w.record({"anyOf": [w.field(enum=[w.told()]), w.record(w.field())]}),
    "oneOf": lambda w: w.record({"oneOf": [w.record(w.field()), w.record(w.field("integer"))]}),
    "several types": lambda w: w.record(w.field(["string", "null"], enum=[w.told(), None])),
    "description at the root": lambda w: w.record(w.field()) | {"description": w.told()},
}
_TYPED: dict[str, Callable[[str], Json]] = {
    "type": lambda kind: {"type": kind},
    "optional type": lambda kind: {"anyOf": [{"type": kind}, _NULL]},
    "type of items": lambda kind: {"type": "array", "items": {"type": kind}},
    "type in a union": lambda kind: {"anyOf": [{"type": kind}, {"type": "integer"}]},
}
"""A type is no word of its own. It shows if another type gives another prompt."""


def chat(history: str, in_parts: bool, has_tools: bool) -> Json:
    w, messages, ids = Words(), [], list[str]()
    tool = w.tool(w.record(w.field()))
    for letter in history:
        content: Any = [{"type": "text", "text": w.said()} for _ in "12"] if in_parts else w.said()
        message = {"role": _ROLES.get(letter, "assistant"), "content": content}
        if letter in "cCwW":
            ids = [f"call_{len(messages)}_{n}" for n in range(1 + letter.isupper())]
            calls = [_call(w, tool["function"]["name"], identity) for identity in ids]
            message |= {"tool_calls": calls, "content": content if letter in "wW" else None}
        elif letter == "t" and ids:
            message["tool_call_id"] = ids.pop(0)
        messages.append(message)
    return {"messages": messages} | ({"tools": [tool]} if has_tools else {})


def _call(w: Words, name: str, identity: str) -> Json:
    arguments = {w.name(): w.said(), w.name(): [{w.name(): w.said()}], w.name(): [w.said()]}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": identity, "type": "function", "function": function}


def _changed(history: str, index: int, **fields: Any) -> Json:
    request = chat(history, False, True)
    request["messages"][index] |= fields
    return request


def _unusual() -> Iterator[tuple[str, Json]]:
    """Chats in which one message or input has something that templates may not expect."""
    for index, role in enumerate(("system", "question", "call", "result", "answer", "last turn")):
        for content in ("", []):
            yield f"{role} is {content!r}", _changed("suctau", index, content=content)
    yield "result in JSON", _changed("uct", 2, content='{"a": ["said900x", null]}')
    yield "result with a name", _changed("uct", 2, name="f")
    yield "result of no call", _changed("uct", 2, tool_call_id="other")
    yield "result from a user", _changed("u", 0, content="<tool_response>said900x</tool_response>")
    for history in ("uau", "uct", "uwt", "uWttau"):
        yield f"{history} with thinking", _changed(history, 1, reasoning_content="Hm")
    for text in ("", '{"a": 77900, "b": null, "c": {}, "d": []}', '{"a": "said900x', "said900x"):
        call = {"name": "f", "arguments": text}
        yield f"arguments {text}", _changed("uct", 1, tool_calls=[call])
    for history in ("u", "uct", "a"):
        request = chat(history, False, True)
        yield f"system_prompt, {history}", request | {"system_prompt": "said900x"}
    for history in ("ua", "sa", "ucta", "uaa"):
        yield f"{history} continued", chat(history, False, True) | {"continue_final_message": True}
    w = Words()
    tools = [w.tool(w.record(w.field())), {"name": w.name()}, w.tool(w.record({}))]
    yield "bare tools", {"prompt": w.said(), "tools": tools}


def requests(num_random: int) -> Iterator[tuple[str, Json]]:
    draw = random.Random(0)
    odd = ["".join(draw.choices("suuaacCwtt", k=draw.randint(2, 9))) for _ in range(num_random)]
    for history, in_parts in itertools.product([*HISTORIES, *odd], (False, True)):
        label = history + " in parts" * in_parts
        yield f"{label} with tools", chat(history, in_parts, True)
        yield label, chat(history, in_parts, False)
    yield from _unusual()
    for label, schema in SCHEMAS.items():
        w = Words()
        yield f"tool: {label}", {"prompt": w.said(), "tools": [w.tool(schema(w))]}
    w = Words()
    question, tool = {"role": "user", "content": "Go on"}, w.tool(w.record(w.field()))
    messages = [question, {"role": "assistant", "content": w.said()}, question]
    yield "the same words twice", {"messages": messages, "tools": [tool]}
    w = Words()
    yield "json_schema", {"prompt": w.said(), "json_schema": SCHEMAS["$ref"](w)}


def faults(source: str, num_random: int = 0) -> dict[str, str]:
    """For each request, what is wrong with its prompt, or "" if nothing is."""
    tokenizer = tokenizer_for(source)
    processor = processor_of(tokenizer)

    def prompt(request: Json) -> str:
        return tokenizer.decode(list(processor.validate(request).request.token_ids))

    def fault(request: Json, most_told: int) -> str:
        text = prompt(request)
        counts = Counter(word.lower() for word in _WORD.findall(text))
        for word in _WORD.findall(json.dumps(request)):
            most = {"said": 1, "told": most_told}.get(word[:4], counts[word])
            if not 1 <= counts[word] <= most:
                return f"{word} shows {counts[word]} times"
        return f"a repr: {found[0]}" if (found := _REPR.search(text)) else ""

    def type_fault(node: Callable[[str], Json]) -> str:
        tools = (Words().tool(Words().record(node(kind))) for kind in ("string", "boolean"))
        one, other = (prompt({"prompt": "a", "tools": [tool]}) for tool in tools)
        return "the type does not show" if one == other else ""

    def outcome(check: Callable[..., str], *arguments: Any) -> str:
        try:
            return check(*arguments)
        except RequestError as error:
            return str(error)

    # Some templates print every description twice by design: in words, and in JSON.
    w = Words()
    plainest = outcome(prompt, {"prompt": "a", "tools": [w.tool(w.record(w.field()))]})
    most_told = max(1, *map(plainest.count, ("told100x", "told103x")))
    try:
        found = {label: outcome(fault, each, most_told) for label, each in requests(num_random)}
        return found | {label: outcome(type_fault, node) for label, node in _TYPED.items()}
    finally:
        processor.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--random", type=int, default=0, help="how many random histories to add")
    options = parser.parse_args()
    paths = sorted(path for folder in options.folders for path in folder.glob("*.jinja"))
    num_whole = num_requests = num_failed = 0
    for path in paths:
        found = faults(path.read_text("utf-8"), options.random)
        failed = [f"{label}: {fault}" for label, fault in found.items() if fault]
        num_whole += not failed
        num_requests, num_failed = num_requests + len(found), num_failed + len(failed)
        if failed:
            print(f"{path.stem}: {len(failed)} fail, such as {'; '.join(failed[:3])}", flush=True)
    print(f"Templates that pass every request: {num_whole} of {len(paths)}")
    print(f"Requests that pass: {num_requests - num_failed} of {num_requests}")


if __name__ == "__main__":
    main()
