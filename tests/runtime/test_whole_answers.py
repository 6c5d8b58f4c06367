"""A caller who gets only the output can tell a whole answer from a part of one."""

import json
import shutil

import pytest

from tests.support.adapters import random_factors, write_adapter
from tokenmill import LLM, RequestError
from tokenmill.runtime.prediction import Prediction

NAME = {"enum": ["John"]}
PERSON = {"type": "object", "properties": {"a": NAME, "b": NAME}, "required": ["a", "b"]}
PERSON |= {"additionalProperties": False}
FORCED = {"tools": [{"name": "greet", "parameters": PERSON}], "tool_choice": "greet"}
THINKING = "{% for m in messages %}{{ m.content }}{% endfor %}<think>\n"


def output_of(llm, **inputs):
    prediction = Prediction(llm._service)
    return "".join(prediction.stream(prediction.validate({"prompt": "Hi", "seed": 0} | inputs)))


def test_a_call_is_in_the_text(tiny):
    calls = [{"name": "greet", "arguments": {"a": "John", "b": "John"}}]
    assert json.loads(output_of(tiny, **FORCED)) == {"tool_calls": calls}


@pytest.mark.parametrize(
    "inputs",
    [
        {"json_schema": PERSON, "max_tokens": 3},
        {"json_schema": PERSON, "time_limit": 1e-9},
        {"json_schema": PERSON, "stop_token_ids": [28], "logit_bias": {28: 100}},
        {"choices": ["one two three four five"], "max_tokens": 2},
        {"regex": "a,b", "stop": ","},
        {"choices": ["a,b"], "stop": ","},
        FORCED | {"max_tokens": 3},
    ],
    ids=lambda inputs: "-".join(inputs),
)
def test_a_part_of_a_shaped_answer_is_never_reported_as_whole(tiny, inputs):
    with pytest.raises(RequestError, match="E1503 IncompleteAnswer"):
        output_of(tiny, **inputs)
    [choice] = json.loads(output_of(tiny, **inputs, output_format="json"))["choices"]
    assert choice["finish_reason"] == "length"
    assert tiny.generate(prompt="Hi", seed=0, **inputs).finish_reason not in ("eos", "tool_call")


def test_a_stop_does_not_break_a_schema(tiny):
    assert json.loads(output_of(tiny, json_schema=PERSON, stop=[","])) == {"a": "John", "b": "John"}


def test_a_model_that_would_think_for_ever_still_answers(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(THINKING + "{# </think> #}")
    endless = {"prompt": "Hi", "temperature": 0, "logit_bias": {81: 100}}
    with LLM(folder, kv_cache_tokens=16384, threads=1) as llm:
        unset = llm._service.generator.processor.validate(endless).request
        assert (unset.max_tokens, unset.free_tokens) == (8192 + 512, 8192)
        budgeted = llm.generate(**endless, max_reasoning_tokens=600)
        assert (len(budgeted.reasoning), budgeted.metrics["output_token_count"]) == (600, 1112)
        assert llm.generate(**endless, max_tokens=9).metrics["reasoning_token_count"] == 9
    with LLM(folder, context_length=256, kv_cache_tokens=256, threads=1) as llm:
        assert len(llm.generate(**endless).text) > 100


def test_thinking_that_no_file_announces_is_never_passed_off_as_an_answer(
    tiny, tiny_model, tmp_path
):
    """As fine-tunes do, this model begins with a think tag under an ordinary template."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = tiny._service.tokenizer
    prompt = tiny.generate(prompt="Hi", dry_run=True).metrics["prompt_token_ids"]
    opening = tokenizer.encode("<think>")
    biases = [[[*prompt[-2:], *opening[: i + 1]], 1000.0] for i in range(len(opening))]
    config = {"do_sample": False, "sequence_bias": [*biases, [[81], 100.0]]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with LLM(folder, kv_cache_tokens=1024, threads=1) as llm:
        [unset, limited] = llm.batch([{"prompt": "Hi"}, {"prompt": "Hi", "max_tokens": 9}])
    assert unset.error.code == "E1503"
    assert (limited.text, limited.finish_reason, limited.reasoning[0]) == ("", "length", "a")


def test_an_adapter_gets_its_own_template(tiny, tiny_model, tmp_path):
    factors = random_factors(tiny._service.model_info.adapter_shapes)
    for name, template in {
        "own": "Own {{ messages[0].content }}",
        "bad": "{% if",
        "bare": "",
    }.items():
        folder = write_adapter(tmp_path / name, factors)
        if template:
            (folder / "chat_template.jinja").write_text(template)

    def prompt(**inputs):
        return llm.generate(prompt="Hi", dry_run=True, **inputs).metrics["rendered_prompt"]

    with LLM(tiny_model, lora_dir=tmp_path, kv_cache_tokens=256, threads=1) as llm:
        assert prompt(lora="own") == "Own Hi"
        assert prompt(lora="bare") == prompt(lora="own", lora_scale=0) == prompt() != "Own Hi"
        assert llm.generate(prompt="Hi", lora="own", choices=["a"]).text == "a"
        with pytest.raises(RequestError, match="E1602"):
            prompt(lora="bad")


def test_an_adapter_gets_its_own_generation_config(tiny, tiny_model, tmp_path):
    factors = random_factors(tiny._service.model_info.adapter_shapes)
    own = write_adapter(tmp_path / "own", factors) / "generation_config.json"

    def answer(**inputs):
        metrics = llm.generate(prompt="Hi", logprobs=0, **inputs).metrics
        return [entry["id"] for entry in metrics["logprobs"]]

    with LLM(tiny_model, lora_dir=tmp_path, kv_cache_tokens=256, threads=1) as llm:
        plain = answer(lora="own", temperature=0, max_tokens=6)
        own.write_text(json.dumps({"do_sample": False, "max_new_tokens": 4}), "utf-16")
        assert answer(lora="own") == plain[:4]
        assert len(answer(min_tokens=9, max_tokens=9)) == 9
        own.write_text(json.dumps({"do_sample": False, "eos_token_id": plain[0]}))
        assert answer(lora="own") == plain[:1]
        own.write_text(json.dumps({"num_beams": 2}))
        with pytest.raises(RequestError, match=r"E1602 .* its num_beams changes"):
            answer(lora="own")
