"""What a schema's caller sees through Cog's real server, on real weights."""

import json

from tests.grammar.schemas import BOOLEAN, closed
from tokenmill.entrypoints.cog.image_inputs import with_schemas_in_order

PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}


def test_keys_come_in_the_caller_s_order(server):
    schema = closed(why=closed(z=BOOLEAN, a=BOOLEAN), answer=BOOLEAN)
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    as_text = json.dumps(schema | {"required": ["answer", "why"]})
    for inputs in ({"json_schema": schema}, {"response_format": wrapped}, {"json_schema": as_text}):
        answer = json.loads(server.predict(prompt="Hi", **inputs).text)
        assert (list(answer), list(answer["why"])) == (["why", "answer"], ["z", "a"])


def test_an_order_that_sorting_may_have_kept_stays():
    schema = closed(a=BOOLEAN, b=BOOLEAN, c=BOOLEAN) | {"required": ["b", "c"]}
    restored = with_schemas_in_order({"json_schema": schema})["json_schema"]
    assert list(restored["properties"]) == ["a", "b", "c"]


def test_an_output_that_breaks_an_unenforced_keyword_fails(server):
    inputs = {"prompt": "Hi", "json_schema": PAIR | {"uniqueItems": True}}
    stream = server.stream(**inputs).finish()
    assert (stream.status, stream.code) == ("failed", "E1502")
    assert json.loads(stream.text) == [1, 1]
    assert server.predict(**inputs, max_tokens=1).code == "E1503"
    cut_short = server.predict(**inputs, max_tokens=1, output_format="json")
    assert cut_short.metrics["finish_reason"] == "length"
    assert cut_short.metrics["unenforced_keywords"] == ["#/uniqueItems"]


def test_an_output_that_obeys_it_succeeds_and_the_keyword_is_named(server):
    schema = PAIR | {"contains": {"const": 1}}
    result = server.predict(prompt="Hi", json_schema=schema, output_format="json", n=2)
    assert json.loads(result.text)["unenforced_keywords"] == ["#/contains"]
    assert "unenforced_keywords" not in server.predict(prompt="Hi", json_schema=PAIR).metrics


def test_a_call_that_breaks_its_schema_fails(server):
    tools = [{"name": "f", "parameters": closed(ids=PAIR | {"uniqueItems": True})}]
    result = server.predict(prompt="Hi", tools=tools, tool_choice="f")
    assert result.code == "E1502"
    assert result.metrics["unenforced_keywords"] == ["f#/properties/ids/uniqueItems"]
