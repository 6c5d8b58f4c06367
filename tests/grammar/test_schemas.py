"""Schemas as people write them are taken, and what the grammar lets through is still checked."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import re
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import Field

from tests.grammar.schemas import BOOLEAN, INTEGER, MADE, STRING, Cat, Colour, Dog, closed
from tests.processing.harness import allowed_ids, processor_for, refusal, tokenizer_in
from tests.support.hub import model_folder
from tokenmill.errors import RequestError
from tokenmill.grammar import compiler
from tokenmill.grammar.dialects import standard_schema
from tokenmill.grammar.patterns import exact_pattern, regular_pattern
from tokenmill.grammar.schema import Omit, Prepared


def validated(schema=None, **inputs):
    processor = processor_for(context=32768, max_input=30000)  # The model is told the schema.
    return processor.validate({"prompt": "Hi", "json_schema": schema, **inputs})


def allows(request, value):
    """Whether the grammar lets a model write the value, and end there."""
    matcher = request.request.new_matcher()
    for token_id in tokenizer_in(model_folder()).encode(json.dumps(value, ensure_ascii=False)):
        matcher.accept(token_id)
    try:
        return request.request.end_token_ids[0] in allowed_ids(matcher)
    except RequestError:
        return False


def violation(request, value=None, calls=()):
    try:
        request.schemas.verify(None if calls else json.dumps(value), calls, lambda: False)
    except RequestError as error:
        return str(error)
    return None


def together(samples):
    """One schema for them all, since each new grammar starts a process."""
    parts = {name: schema | {"$id": f"urn:x:{i}"} for i, (name, schema) in enumerate(samples)}
    return validated(closed(**parts) | {"required": []})


def test_what_zod_emits():
    """Each line is `z.toJSONSchema` of zod 4.6.7, for one target, with a value that zod takes."""
    lines = Path(__file__).with_name("zod_schemas.jsonl").read_text("utf-8").splitlines()
    samples = list(map(json.loads, lines))
    request = together((each["name"], each["schema"]) for each in samples)
    values = [{each["name"]: each["example"]} for each in samples]
    assert [v for v in values if not allows(request, v) or violation(request, v)] == []
    in_part = {path.split("/")[2] for path in request.schemas.unenforced}
    assert in_part >= {"password", "doubled"}
    assert in_part.isdisjoint(("date", "record", "enumRecord", "never", "tagged", "xor", "int"))


class Point(NamedTuple):
    x: int
    y: int


class Lookahead(pydantic.BaseModel, regex_engine="python-re"):
    word: str = Field(pattern=r"\A(?!x)(?P<first>\w)\w{,3}(?P=first)\Z")


PYDANTIC = [
    (decimal.Decimal, "-1.50"),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2, ge=0)], "123.45"),
    (fractions.Fraction, "1/3"),
    (complex, "1+2j"),
    (datetime.date, "2024-02-29"),
    (datetime.time, "10:15:00Z"),
    (datetime.datetime, "2024-02-29T10:15:00Z"),
    (datetime.timedelta, "P1DT2H"),
    (set[int], [1, 2]),
    (frozenset[Colour], ["red"]),
    (tuple[()], []),
    (tuple[int, ...], [1, 2]),
    (Point, [1, 2]),
    (dict[Colour, int], {"green": 1}),
    (dict[Literal["a", "b"], int], {"a": 1, "b": 2}),
    (dict[uuid.UUID, int], {"123e4567-e89b-42d3-a456-426614174000": 1}),
    (dict[int, str], {"1": "a"}),
    (dict[Annotated[str, Field(pattern="^k", max_length=3)], int], {"k1": 1}),
    (Annotated[dict[str, int], Field(min_length=2, max_length=3)], {"a": 1, "b": 2}),
    (pydantic.HttpUrl, "https://example.com/"),
    (pydantic.PostgresDsn, "postgres://user@host/db"),
    (pydantic.IPvAnyAddress, "::1"),
    (ipaddress.IPv4Network, "192.0.2.0/24"),
    (pydantic.UUID1, "c232ab00-9414-11ec-b3c8-9f6bdeced846"),
    (pydantic.SecretStr, "a"),
    (pydantic.Base64Str, "YQ=="),
    (pydantic.ByteSize, "1 KB"),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, {"a": [None]}),
    (re.Pattern, "a+"),
    (Annotated[int, Field(ge=-(2**63), lt=2**63)], -(2**63)),
    (Annotated[float, Field(multiple_of=0.1, gt=0)], 0.3),
    (enum.IntEnum("Big", {"ONE": 1, "HUGE": 2**60 + 1}), 2**60 + 1),
    (Annotated[Cat | Dog, Field(discriminator="kind")] | None, {"kind": "cat", "lives": 9}),
    (Lookahead, {"word": "abca"}),
    (Any, None),
]


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_what_pydantic_emits(mode):
    adapters = [pydantic.TypeAdapter(kind) for kind in [*(row[0] for row in PYDANTIC), *MADE]]
    request = together((str(i), each.json_schema(mode=mode)) for i, each in enumerate(adapters))
    values = []
    for i, (_, example) in enumerate(PYDANTIC):
        parsed = adapters[i].validate_json(json.dumps(example))
        dumped = json.loads(adapters[i].dump_json(parsed))
        values.append({str(i): example if mode == "validation" else dumped})
    assert [v for v in values if not allows(request, v) or violation(request, v)] == []


def bounded(low, high):
    return INTEGER | {"minimum": low, "maximum": high}


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


ENFORCED = {
    "nullable": (STRING | {"nullable": True}, [None, "a"], [1]),
    "nullable enum": (STRING | {"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
    "whole float": (STRING | {"maxLength": 2.0}, ["ab"], ["abc"]),
    "positive int64": (bounded(0, 2**63 - 1), [0, 2**53 + 1, 2**63 - 1], [-1, 2**63]),
    "draft 4 bound": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 7 tuple": ({"items": [BOOLEAN], "additionalItems": False}, [[True]], [[True, 1]]),
    "draft 3 required": ({"properties": {"a": INTEGER | {"required": True}}}, [{"a": 1}], [{}]),
    "never": ({"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
    "key enum": ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1}], [{"c": 1}]),
    "key pattern": ({"propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
    "key length": ({"propertyNames": {"maxLength": 1}}, [{"a": 1}], [{"ab": 1}]),
    "tagged": ({"oneOf": [tagged("a"), tagged("b")]}, [{"kind": "b"}], [{"kind": "c"}]),
    "anchor": ({"$ref": "#flag", "x": {"y": BOOLEAN | {"$anchor": "flag"}}}, [True], [1]),
    "draft 4 anchor": ({"$ref": "#f", "definitions": {"a": BOOLEAN | {"id": "#f"}}}, [True], [1]),
    "relative id": (
        {"items": {"$id": "https://a.test/x/a", "$ref": "b#/y~1z%20"}}
        | {"$defs": {"b": {"$id": "https://a.test/x/b", "$schema": 7, "y/z ": BOOLEAN}}},
        [[True]],
        [[1]],
    ),
    "keywords as values": ({"const": {"$ref": "#/$defs/a"}}, [{"$ref": "#/$defs/a"}], [{}]),
    "escapes": (STRING | {"pattern": r"^\<\cI[^]{a}\uD83E\uDDA9$"}, ["<\t\n{a}🦩"], ["<"]),
    "stray keywords": (INTEGER | {"format": "int64", "uniqueItems": True}, [1], ["a"]),
}


def test_what_the_grammar_enforces_in_other_words():
    request = together((name, row[0]) for name, row in ENFORCED.items())
    assert request.schemas.unenforced == []
    for name, (_, valid, invalid) in ENFORCED.items():
        for value in [*valid, *invalid]:
            is_valid = any(value is each for each in valid)
            assert allows(request, {name: value}) == is_valid, (name, value)
            assert (violation(request, {name: value}) is None) == is_valid, (name, value)


TWO = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
NESTED = {"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}}
CHECKED = [
    ("#/uniqueItems", {"type": "array", "uniqueItems": True}, [[1, 2]], [1, 1]),
    ("#/not", {"not": BOOLEAN, "x-guidance": {"lenient": True}}, [1], True),
    ("#/oneOf", {"oneOf": [{"type": "number"}, INTEGER]}, [1.5], 1),
    ("#/pattern", STRING | {"pattern": r"^(?!a)\w+$"}, ["ba"], "ab"),
    ("#/format", STRING | {"format": "json-pointer"}, ["/a"], "a"),
    ("#/minimum", bounded(-(2**63), 2**63 - 1), [-(2**63), 2**63 - 1], -(2**63) - 1),
    ("#/maximum", bounded(0, 2**64 - 1), [2**64 - 1], 2**64),
    ("#/maximum", bounded(0, 10**17 + 1), [10**17 + 1], 10**17 + 2),
    ("#/dependencies", TWO | {"dependencies": {"a": ["b"]}}, [{"b": 1}], {"a": 1}),
    ("#/maxProperties", TWO | {"maxProperties": 1}, [{"b": 1}], {"a": 1, "b": 2}),
    (
        "#/patternProperties",
        {"patternProperties": {"a": INTEGER, "b": STRING}},
        [{"a": 1}],
        {"a": ""},
    ),
    ("#/properties/a/required", NESTED, [{"a": {"b": 1}}], {"a": {}}),
    ("#/x/y~1z/contains", {"$ref": "#/x/y~1z", "x": {"y/z": {"contains": STRING}}}, [[""]], [1]),
]


@pytest.mark.parametrize(
    ("path", "schema", "valid", "invalid"), CHECKED, ids=[r[0] for r in CHECKED]
)
def test_what_only_the_validator_catches_is_named_before_and_after(path, schema, valid, invalid):
    request = validated(schema)
    assert request.schemas.unenforced == [path]
    assert all(allows(request, value) for value in [*valid, invalid])
    assert not any(violation(request, value) for value in valid)
    assert re.match(f"E1502 .* json_schema .* at {re.escape(path)}", violation(request, invalid))


def test_an_unknown_format_is_named_and_takes_any_string():
    request = validated(STRING | {"format": "shoe-size"})
    assert request.schemas.unenforced == ["#/format"]
    assert allows(request, "a")
    assert violation(request, "a") is None


def test_a_call_is_checked_against_its_own_tool_and_the_error_quotes_no_output():
    tags = closed(tags={"type": "array", "uniqueItems": True})
    request = validated(tools=[{"name": "f"}, {"name": "tag", "parameters": tags}])
    assert request.schemas.unenforced == ["tag#/properties/tags/uniqueItems"]
    calls = [
        {"name": "f", "arguments": {}},
        {"name": "tag", "arguments": {"tags": ["private"] * 2}},
    ]
    assert violation(request, calls=calls[:1]) is None
    message = violation(request, calls=calls)
    assert re.search(r"tools\[1\].parameters \(of tag\) .* #/properties/tags/uniqueItems", message)
    assert "private" not in message
    assert "not offered" in violation(request, calls=[{"name": "g", "arguments": {}}])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (STRING | {"maxLength": 1.5}, "#/properties/a/maxLength"),
        (STRING | {"pattern": "(a"}, "#/properties/a/pattern"),
        ({"$ref": "other.json#/a"}, "#/properties/a/$ref"),
        ({"$dynamicRef": "#n", "anyOf": [{"$dynamicAnchor": "n"}] * 2}, "a/$dynamicRef should"),
        ({"type": "float"}, "#/properties/a/type"),
        (closed(b=bounded(3, 2)), "#/properties/a/properties/b."),
    ],
)
def test_a_refusal_names_the_tool_and_the_path(bad, words):
    tools = [{"name": "f"}, {"name": "g", "parameters": closed(a=bad)}]
    message = refusal(prompt="Hi", tools=tools)
    assert message.startswith("E1501 BadConstraint: tools[1].parameters (of g) cannot")
    assert words in message


def test_a_schema_that_was_loosened_is_not_tried_again(monkeypatch):
    schema = TWO | {"minProperties": 1}
    first = validated(schema).schemas.unenforced
    monkeypatch.delattr(compiler, "_try_out")
    assert validated(schema).schemas.unenforced == first == ["#/minProperties"]


def test_definitions_that_many_parts_share_take_bounded_work():
    names = {"enum": [str(n) for n in range(20_000)]}
    part = {"oneOf": [{"$ref": "#/names"}, INTEGER], "propertyNames": {"$ref": "#/names"}}
    schema = standard_schema({"prefixItems": [part] * 5000, "names": names})
    prepared = Prepared(schema, Omit.NOTHING)
    assert "#/prefixItems/0/oneOf" not in prepared.unenforced
    assert prepared.unenforced[-2:] == [f"#/prefixItems/4999/{keyword}" for keyword in part]


def test_a_pattern_that_backtracks_for_ever_is_given_up():
    request = validated(STRING | {"pattern": r"^(?=a)(a+)+\1$"})
    assert "too long to check" in violation(request, "a" * 60 + "b")
    assert violation(request, "aa") is None


def test_a_check_that_would_take_minutes_ends_and_holds_up_no_other():
    slow = validated({"items": {"pattern": r"^(?=a)(a+)+\1$|b"}})
    text, quick, verdicts = json.dumps(["a" * 14 + "b"] * 100_000), validated(BOOLEAN), []
    # It asks whether it is cancelled only while it waits for its process.
    with pytest.raises(RequestError, match="too long to check"):
        slow.schemas.verify(text, [], lambda: verdicts.append(violation(quick, True)))
    assert set(verdicts) == {None}
    with pytest.raises(CancelledError):
        slow.schemas.verify(text, [], lambda: True)


@pytest.mark.parametrize(
    ("pattern", "regular"),
    [
        (r"^(?!\.)(?!.*(\.\.|[)]))[a-z.]+$", "^[a-z.]+$"),
        (r"(?<=a)b(?=c)?d\b", "bd"),
        (r"(a)\1[\1b]", "(a)(?s:.*)[1b]"),
        (r"[a-z&&[^b]]\p{L}{2,}", r"[a-z&&[^b]]\p{L}{2,}"),
        (r"[[\]][\s-a]\0", r"[\[\]][\s\-a]\x00"),
    ],
)
def test_patterns(pattern, regular):
    assert regular_pattern(exact_pattern(pattern)) == regular
