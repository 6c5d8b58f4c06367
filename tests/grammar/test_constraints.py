"""Whatever a model picks among the allowed tokens, the output obeys the constraint."""

import json
import pathlib
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.grammar.schemas import BOOLEAN, SCHEMAS, STRING, closed
from tests.processing.harness import (
    allowed_ids,
    at_random,
    oracle_for,
    processor_for,
    refusal,
    spelling,
    tokenizer_in,
    write,
)
from tests.support import tokenizers as saved
from tokenmill.errors import RequestError
from tokenmill.grammar import compiler


def order_for(processor=None, /, **inputs):
    return (processor or processor_for()).validate({"prompt": "Hi", **inputs})


def finished_outputs(order, count=12):
    outputs = [write(order, at_random(order, seed)) for seed in range(count)]
    texts = [text for text, processor in outputs if processor.finish_reason == "eos"]
    assert len(texts) > count / 2
    return texts


@pytest.fixture(scope="module")
def padded_llama_2(tmp_path_factory):
    folder = saved.save_sentencepiece(tmp_path_factory.mktemp("llama_2"))
    saved.write_json(folder / "generation_config.json", {"eos_token_id": [2, 0]})
    return processor_for(folder, vocab_size=tokenizer_in(folder).vocab_size + 50)


@pytest.fixture
def trials(monkeypatch):
    grammars, run = [], compiler._try_out
    monkeypatch.setattr(compiler, "_try_out", lambda *a: grammars.append(a[1]) or run(*a))
    return grammars


@pytest.mark.parametrize("name", SCHEMAS)
def test_output_that_ends_by_itself_validates(name):
    for text in finished_outputs(order_for(json_schema=SCHEMAS[name])):
        jsonschema.validate(
            json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker()
        )


def test_sentencepiece_with_a_padded_table_and_several_end_tokens(padded_llama_2):
    schema = closed(one=STRING, 鱻=BOOLEAN)
    for text in finished_outputs(order_for(padded_llama_2, json_schema=json.dumps(schema))):
        jsonschema.validate(json.loads(text), schema)
    order = order_for(padded_llama_2, regex="(?s).*", output_special_tokens=True)
    allowed = allowed_ids(order.request.new_matcher())
    assert allowed[:2].tolist() == [0, 2]
    assert order.output.token_bytes[int(allowed[-1])]
    assert write(order, spelling(order, "one 🦩"))[0] == "one 🦩"


def test_a_model_without_an_end_token(tmp_path):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(), eos_token=None)
    order = order_for(processor_for(tmp_path), choices=["one", "two"])
    assert order.request.end_token_ids == ()
    assert set(finished_outputs(order)) == {"one", "two"}


@pytest.mark.parametrize("pattern", [r"\d{3}-\d{2}", r"^(yes|no)/[é鱻]+\n$", r"(?i)ab?\.\w"])
def test_regex(pattern):
    assert all(re.fullmatch(pattern, text) for text in finished_outputs(order_for(regex=pattern)))


def test_choices_are_taken_as_typed():
    choices = ["a", "a.b|c", ' "q"\n\\', "🦩\x7f\x00", "<|im_end|>", ""]
    order = order_for(choices=choices)
    assert [write(order, spelling(order, choice))[0] for choice in choices] == choices
    assert set(finished_outputs(order)) <= set(choices)


def test_forced_text_is_tokenized_as_the_model_expects():
    text = "The quick brown fox jumps. " * 40
    order = order_for(choices=[text])
    picks = []
    write(order, lambda allowed: picks.append(allowed[0]) or allowed[0])
    assert picks == oracle_for().encode(text)


@pytest.mark.parametrize("schema", [BOOLEAN, closed(ok=BOOLEAN)])
def test_a_model_that_favours_white_space_still_ends_promptly(schema):
    order = order_for(json_schema=schema)
    bytes_of = order.output.token_bytes
    text, processor = write(
        order, lambda ids: min(ids, key=lambda i: len(bytes_of[int(i)].strip()))
    )
    jsonschema.validate(json.loads(text), schema)
    assert processor.num_output_tokens <= 12


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.01", "0"),
        (STRING | {"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"patternProperties": {"^a": BOOLEAN}}, '{"b": 1}', '{"a\\u0a1a": 1}'),
    ],
)
def test_gaps_in_llguidance_are_closed(schema, valid, invalid):
    order = order_for(json_schema=schema)
    assert write(order, spelling(order, valid))[0] == valid
    with pytest.raises(AssertionError, match="forbids"):
        write(order, spelling(order, invalid))


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): BOOLEAN}}


UNENFORCEABLE = [
    ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
    ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
    ({"json_schema": {"const": "\x00"}}, "no text"),
    ({"json_schema": {"type": "text"}}, "#/type should be"),
    ({"json_schema": chain_of_references(9000)}, "too much memory"),
    ({"regex": "(private"}, "unclosed group"),
    ({"regex": "(?=private)a"}, "look-around"),
    ({"regex": r"[^\s\S]"}, "no text can satisfy it"),
]


@pytest.mark.parametrize(("inputs", "words"), UNENFORCEABLE, ids=[row[1] for row in UNENFORCEABLE])
def test_what_cannot_be_enforced_is_refused(inputs, words):
    message = refusal(prompt="Hi", **inputs)
    assert message.startswith(f"E1501 BadConstraint: {next(iter(inputs))} cannot be enforced")
    assert words in message
    assert "private" not in message


def test_a_grammar_is_compiled_once_and_each_output_has_its_own_progress(trials):
    order_for(regex="[ab]c")
    with ThreadPoolExecutor(4) as threads:
        orders = list(threads.map(lambda _: order_for(regex="[ab]c"), range(8)))
    assert len(trials) == 1
    first, second = (order.request.new_matcher() for order in orders[:2])
    before = allowed_ids(second).tolist()
    first.accept(oracle_for().encode("a")[0])
    assert allowed_ids(second).tolist() == before != allowed_ids(first).tolist()


def test_a_matcher_that_fails_on_the_way_says_so_and_quotes_no_output():
    matcher = order_for(regex="[ab]c").request.new_matcher()
    matcher.accept(oracle_for().encode(" private")[0])
    with pytest.raises(RequestError, match="E1501") as caught:
        matcher.allowed()
    assert "private" not in str(caught.value)


@pytest.mark.parametrize(
    "wrapped",
    [
        {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": BOOLEAN}},
        {"type": "json_schema", "name": "a", "schema": BOOLEAN},
        {"name": "a", "strict": True, "schema": BOOLEAN},
        {"type": "json", "value": BOOLEAN},
    ],
)
def test_a_schema_inside_a_response_format(wrapped):
    assert set(finished_outputs(order_for(json_schema=wrapped))) == {"true", "false"}


def test_json_mode_gives_an_object():
    order = order_for(json_schema={"type": "json_object"})
    first_ids = allowed_ids(order.request.new_matcher())
    assert {order.output.token_bytes[int(i)][:1] for i in first_ids} == {b"{"}


def test_an_example_is_not_taken_for_a_schema_that_allows_anything():
    example = {"name": "string", "description": "string"}
    for inputs in ({"json_schema": example}, {"tools": [{"name": "f", "parameters": example}]}):
        assert re.match("E1501 .* no JSON Schema keyword", refusal(prompt="Hi", **inputs))
    order = order_for(json_schema={"description": "anything"})
    assert write(order, spelling(order, "[1]"))[0] == "[1]"


@pytest.mark.parametrize("kind", [pydantic.UUID4, pathlib.Path, bytes])
def test_pydantic_s_own_formats(kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in finished_outputs(order_for(json_schema=adapter.json_schema()), count=4):
        adapter.validate_json(text)
