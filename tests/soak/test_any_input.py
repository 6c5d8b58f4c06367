"""Whatever a caller sends, it gets an answer or a coded error, and nobody else notices."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.soak.traffic import CONSTRAINTS, is_cut_short
from tests.soak.witness import witnessed
from tokenmill.entrypoints.cog.schema import read_signature

SCHEMAS = read_signature().inputs
FINISH_REASONS = {"eos", "stop", "length", "context", "time_limit", "tool_call", "dry_run"}


def check(inputs, result):
    assert result.logs == ""
    if result.status != "succeeded":
        assert result.status == "failed"
        assert result.code and result.code.startswith("E1")
        assert result.pieces == [] or is_cut_short(inputs, result)
        assert len(result.error) < 2000
        assert not re.search(r"Traceback|KeyError|TypeError|AttributeError", result.error)
        return
    metrics = result.metrics
    count, reason = metrics["output_token_count"], metrics["finish_reason"]
    assert reason in FINISH_REASONS
    assert all(result.pieces)
    assert 0 < metrics["input_token_count"] <= metrics["max_input_tokens"]
    assert metrics["input_token_count"] + count <= metrics["context_length"]
    assert count <= inputs.get("max_tokens", inputs.get("max_new_tokens", 512))
    assert float(metrics["seed"]) == float(inputs["seed"])  # Cog rounds integers past 63 bits
    if "logprobs" in inputs and reason != "dry_run":
        assert len(metrics["logprobs"]) == count
    if reason == "eos":
        check_constraint(inputs, result.text)


def check_constraint(inputs, text):
    for name, known in CONSTRAINTS.items():
        if (value := inputs.get(name)) not in known:
            continue
        if name == "regex":
            assert re.fullmatch(value, text)
            continue
        value = json.loads(value) if isinstance(value, str) else value
        if name == "choices":
            assert text in value
        else:
            jsonschema.validate(json.loads(text), value)


def test_every_input_and_their_combinations(server, traffic, is_full_size):
    faults, outcomes = [], Counter()

    def attempt(number):
        inputs = traffic.odd(number, SCHEMAS)
        result = server.stream(**inputs).finish() if number % 3 else server.predict(**inputs)
        outcomes[result.code or result.status] += 1
        try:
            check(inputs, result)
        except (AssertionError, ValueError, jsonschema.ValidationError) as error:
            shown = {name: str(value)[:120] for name, value in inputs.items()}
            faults.append(f"request {number}: {shown}\n{result.error}\n{str(error)[:300]}")

    with witnessed(server), ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(4000 if is_full_size else 320)))
    print(f"\nOutcomes: {sorted(outcomes.items())}")
    assert not faults, "\n\n".join(faults[:10])
    assert outcomes["succeeded"] > outcomes.total() / 10 < outcomes["E1100"]
    server.wait_until_idle()
    assert server.health() == "READY"


@pytest.mark.parametrize(
    "name", [name for name, schema in SCHEMAS.items() if '"string"' in json.dumps(schema)]
)
def test_an_enormous_text_is_refused_wherever_it_is_put(server, is_full_size, name):
    text = "many words " * (4_500_000 if is_full_size else 300_000)
    result = server.predict(**{"prompt": "" if name == "prompt_embeds" else "Hello", name: text})
    assert (result.status, result.code[:2]) == ("failed", "E1")
    assert len(result.error) < 2000
