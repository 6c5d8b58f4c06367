"""predict.py against the rules by which `cog build` reads it."""

import ast
import json

import pytest
from cog.predictor import load_predictor_from_ref

from tokenmill.entrypoints.cog.schema import predictor_file, read_signature
from tokenmill.inputs.schema import Inputs, read_inputs

SOURCE = predictor_file().read_text()
TEMPLATE = """
class Predictor(BaseRunner):
    async def run(self, {}) -> ConcatenateIterator[str]: ...
"""


def test_prompt_comes_first_and_streaming_and_concurrency_are_declared():
    signature = read_signature()
    assert signature.inputs["prompt"]["x-order"] == 0
    assert (signature.streaming, signature.concurrency) == (True, 64)


def test_predict_declares_the_inputs_and_the_defaults_that_the_schema_has():
    defaults = {name: schema["default"] for name, schema in read_signature().inputs.items()}
    assert set(defaults) == set(Inputs.model_fields)
    assert read_inputs(defaults).model_dump() == read_inputs({}).model_dump()


def test_predict_has_no_yield():
    assert not any(isinstance(node, ast.Yield) for node in ast.walk(ast.parse(SOURCE)))


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_the_parsed_defaults_are_the_ones_that_python_sees():
    predictor = load_predictor_from_ref(f"{predictor_file()}:Predictor")
    parsed = [schema["default"] for schema in read_signature().inputs.values()]
    assert parsed == [field.default for field in predictor.run.__defaults__]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ("int | None", {"type": "integer"}),
        ("dict[str, Any] | None", {"type": "object"}),
        (
            "str | list[dict[str, Any]] | None",
            {
                "anyOf": [
                    {"type": "string", "nullable": True},
                    {"type": "array", "items": {"type": "object"}, "nullable": True},
                ]
            },
        ),
    ],
)
def test_types_become_what_cog_makes_of_them(annotation, expected):
    source = TEMPLATE.format(f'top_k: {annotation} = Input(default=None, description="Text.")')
    common = {"title": "Top K", "nullable": True, "default": None, "description": "Text."}
    assert read_signature(source).inputs == {"top_k": expected | common | {"x-order": 0}}


@pytest.mark.parametrize(
    ("parameter", "complaint"),
    [
        ('x: int = Input(default=None, description="a")', "required"),
        ('x: int = Input(default=2**3, description="a")', "only literals"),
        ('x: int = Input(default=1, description="a" "b")', "one plain string"),
        ('x: int = Input(default=1, description="a\\n")', "no escapes"),
        ('x: int = Input(default=1, description="a", ge=0)', "nothing else"),
        ('x: Literal["a"] = Input(default="a", description="a")', "not supported"),
        ('x: list[list[str]] | None = Input(default=None, description="a")', "not supported"),
        ('x: Path | None = Input(default=None, description="a")', "not supported"),
    ],
)
def test_a_form_that_cog_would_refuse_or_misread_is_refused(parameter, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_signature(TEMPLATE.format(parameter))


def test_the_server_checks_the_type_of_every_input(server):
    for name in Inputs.model_fields:
        refusal = server.predict(**{name: [[]]})
        assert refusal.status == "http 422"
        assert {fault["loc"][-1] for fault in json.loads(refusal.error)["detail"]} == {name}


def test_the_server_tells_clients_to_join_the_pieces(server):
    output = server.get("/openapi.json")["components"]["schemas"]["Output"]
    assert output["x-cog-array-display"] == "concatenate"


def test_the_server_refuses_an_unknown_input(server):
    assert server.predict(prompt="Hi", dry_run=True, unknown=1).code == "E1100"
