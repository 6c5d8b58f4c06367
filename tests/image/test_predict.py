"""`cog predict` in a checkout, as the README gives it."""

import json
import os

import pytest
from PIL import Image

from tests.support.docker import run
from tests.support.hub import SMALLEST

pytestmark = pytest.mark.only_if(os.environ.get("TEST_COG"))

CPU = ["-f", "cog.cpu.yaml", "--use-cog-base-image=false"]
GREEDY = ["-i", "temperature=0", "-i", "max_tokens=12"]
QUESTION = "What is the capital of France?"
ASK = ["-i", f"prompt={QUESTION}", *GREEDY]
SCHEMA = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}


def predict(folder, *arguments, check=True):
    return run("cog", "predict", *arguments, cwd=folder, check=check)


def text_of(result):
    return "".join(json.loads(result.stdout))


def test_a_second_run_on_a_fresh_clone_neither_compiles_nor_downloads(new_checkout):
    folder, model = new_checkout(), ["-e", f"TOKENMILL_MODEL={SMALLEST}"]
    mirror = ["-e", f"HF_ENDPOINT={url}"] if (url := os.environ.get("HF_ENDPOINT")) else []
    first = predict(folder, *model, *mirror, *ASK)
    assert "Paris" in text_of(first)
    assert "Compiling" in first.stderr
    second = predict(folder, *model, "-e", "HF_ENDPOINT=http://127.0.0.1:1", *ASK)
    assert text_of(second) == text_of(first)
    assert "Compiling" not in second.stderr
    assert "reference" not in second.stderr


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["prompt=@question.txt"], "The capital of France is Paris."),
        ([f"messages={json.dumps([{'role': 'user', 'content': QUESTION}])}"], "France is Paris."),
        ([f"prompt={QUESTION}", 'stop_sequences=["x,y", " is"]'], "The capital of France"),
        ([f"prompt={QUESTION}", "choices=Paris", "choices=Parma"], "Paris"),
    ],
    ids=["file", "messages", "list", "repeated"],
)
def test_each_kind_of_input_is_read(checkout, inputs, expected):
    (checkout / "question.txt").write_text(QUESTION)
    flags = [word for given in inputs for word in ("-i", given)]
    assert text_of(predict(checkout, *CPU, *flags, *GREEDY)).endswith(expected)


def test_json_carries_an_object_and_a_large_seed_and_shows_the_metrics(checkout):
    inputs = {"prompt": "Is Paris big?", "json_schema": SCHEMA, "seed": 2**32, "max_tokens": 40}
    inputs["json_schema"] |= {"additionalProperties": False}
    answer = json.loads(predict(checkout, *CPU, "--json", json.dumps(inputs)).stdout)
    assert json.loads("".join(answer["output"])) in ({"big": True}, {"big": False})
    assert answer["metrics"]["seed"] == 2**32


def test_a_coded_error_fails_the_command(checkout):
    result = predict(checkout, *CPU, "-i", f"prompt={'word ' * 9000}", check=False)
    assert result.returncode == 1
    assert "E1002 PromptTooLong" in result.stderr


def test_a_picture_is_seen(new_checkout):
    folder = new_checkout("HuggingFaceTB/SmolVLM-256M-Instruct")
    Image.new("RGB", (512, 64), "red").save(folder / "red.png")
    inputs = ["-i", "prompt=What color is this?", "-i", "image=@red.png"]
    assert "red" in text_of(predict(folder, *CPU, *inputs, *GREEDY)).lower()
