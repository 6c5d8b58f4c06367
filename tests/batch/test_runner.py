import asyncio
import json
from contextlib import closing

import pytest

from tests.support.batches import openai_line, without_timings
from tokenmill.entrypoints.batch import runner
from tokenmill.entrypoints.batch.input_file import InputFile, Line
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.openai.completion import respond
from tokenmill.entrypoints.python.results import Result, result_of
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

INPUTS = {"prompt": "Hi", "seed": 4, "max_tokens": 9}
OPENAI = openai_line("c", "/v1/completions", **INPUTS)


def answers(service, *lines):
    numbered = (Line(number, json.dumps(line)) for number, line in enumerate(lines, 1))
    for answer in answer_lines(service, numbered):
        yield without_timings(answer.text)[0]


def test_a_line_gets_what_the_other_doors_give(service):
    ours, theirs = answers(service, {"id": "a", **INPUTS}, OPENAI)
    prediction = Prediction(service)
    result = result_of(prediction, prediction.validate(INPUTS))
    assert list(ours) == ["id", "input_hash", "text", "metrics"]
    assert (ours["id"], ours["text"]) == ("a", result.text)
    assert [ours["metrics"]] == without_timings(json.dumps(result.metrics))

    _, body = asyncio.run(respond(service, OPENAI["url"], OPENAI["body"]))
    assert (theirs["custom_id"], theirs["error"]) == ("c", None)
    assert theirs["response"]["status_code"] == 200
    assert [theirs["response"]["body"]] == without_timings(json.dumps(body))


def test_a_data_set_s_columns_are_carried_to_the_output(service, tmp_path):
    row = {"prompt": "Hi", "url": "a", "choices": ["x"], "score": float("nan"), "text": "é"}
    rows = [INPUTS | row, INPUTS | {"label": 1, "url": "b"}, OPENAI | {"text": "c"}]
    (path := tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    source = InputFile.scan(path, tuple(row))
    good, refused, _ = (json.loads(each.text) for each in answer_lines(service, source))
    assert good["columns"] == row | {"score": None}
    assert good["text"] == next(answers(service, INPUTS))["text"]
    assert "--keep" in refused["error"] and refused["columns"]["url"] == "b"
    *_, theirs = answer_lines(service, InputFile.scan(path, ("text",)))
    assert json.loads(theirs.text)["columns"] == {"text": "c"} and not theirs.is_error
    assert set(source.hashes).isdisjoint(InputFile.scan(path).hashes)


def test_a_bad_request_gets_an_error_line(service):
    urls = ("/v1/chat/completions", "/v1/moderations", ["a list"])
    typo, *refused, good = answers(
        service, {"promt": "Hi"}, *(openai_line("c", url) for url in urls), INPUTS
    )
    assert list(typo) == ["id", "input_hash", "error"]
    assert typo["error"].startswith("E1100 InvalidArgument: There is no input named 'promt'")
    assert [each["response"]["status_code"] for each in refused] == [400, 404, 404]
    assert (good["id"], good["metrics"]["output_token_count"]) == (5, 9)


def test_thinking_has_a_field_of_its_own(service, monkeypatch):
    monkeypatch.setattr(runner, "answer", lambda *_: asyncio.sleep(0, Result("4", "2 + 2")))
    (record,) = answers(service, INPUTS)
    assert (record["text"], record["reasoning_content"]) == ("4", "2 + 2")


@pytest.mark.parametrize("line", [INPUTS, OPENAI])
def test_a_servers_fault_is_tried_again_and_never_written(service, monkeypatch, line):
    submit_all, faults = service.generator.engine.submit_all, []

    def flaky(requests):
        if requests[0].seed == 4 and faults:
            raise RequestError(faults.pop(), "No luck.")
        return submit_all(requests)

    expected = list(answers(service, line))
    monkeypatch.setattr(service.generator.engine, "submit_all", flaky)
    faults += [Code.OUT_OF_MEMORY, Code.OVERLOADED]
    assert list(answers(service, line)) == expected

    faults += [Code.ENGINE_ERROR] * 3
    results = answers(service, INPUTS | {"seed": 5, "max_tokens": 50}, line)
    assert next(results)["metrics"]["seed"] == 5
    with pytest.raises(SetupError, match=r"stopped at line 2, which failed 3 times.*No luck"):
        next(results)


def test_a_dead_engine_stops_the_job(tiny_model, monkeypatch):
    with closing(Service(tiny_model, Settings(kv_cache_tokens=256, threads=1))) as service:
        monkeypatch.setattr(service.generator.engine._core, "step", lambda: 1 / 0)
        with pytest.raises(SetupError, match=r"stopped at line 1\. The engine has crashed"):
            next(answers(service, INPUTS, OPENAI))
