"""Faults injected behind Cog's real server."""

import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.grammar.schemas import closed
from tests.support.server import (
    TIMEOUT,
    as_in_an_image,
    is_alive,
    running_server,
    starting_server,
)
from tests.support.waiting import wait_until
from tokenmill.entrypoints.cog.schema import predictor_file
from tokenmill.inputs.json_steps import LONG_TEXT

SHORT = {"prompt": "Hello", "seed": 1, "max_tokens": 8}
ENDLESS = {"prompt": "Hello", "min_tokens": 60000, "max_tokens": 60000}


@contextmanager
def faulty_server(model, folder):
    predictor = Path(__file__).with_name("faulty_predict.py")
    with running_server(model, **as_in_an_image(folder, predictor)) as server:
        yield server


@pytest.fixture(scope="module")
def faulty(tiny_model, tmp_path_factory):
    with faulty_server(tiny_model, tmp_path_factory.mktemp("faulty")) as server:
        yield server


@pytest.mark.parametrize(
    ("inputs", "exception"),
    [({"prompt": "crash zanzibar"}, "KeyError"), ({"logprobs": 13}, "ZeroDivisionError")],
)
def test_an_unexpected_exception_is_coded_for_the_caller_and_traced_in_the_log(
    faulty, inputs, exception
):
    result = faulty.stream(**SHORT | inputs).finish()
    assert (result.status, result.code, result.logs) == ("failed", "E2000", "")
    assert exception not in result.error
    wait_until(lambda: exception in faulty.log(), "the traceback")
    assert "faulty_predict.py" in faulty.log()
    assert "zanzibar" not in faulty.log() + result.error
    assert faulty.predict(**SHORT).status == "succeeded"


@pytest.mark.parametrize("word", ["cancelled", "CancelledError"])
def test_an_error_that_quotes_the_word_cancelled_is_still_an_error(faulty, word):
    result = faulty.predict(prompt=f"quote {word}")
    assert result.status == "failed"
    assert f"E1100 InvalidArgument: quote {word} is no good." in result.error


@pytest.mark.parametrize("how", ["cancel", "disconnect"])
def test_slow_validations_hold_up_nobody_and_can_be_ended(faulty, how):
    hung, let_go = (faulty.log().count(f"validation {what}") for what in ("hangs", "let go"))
    streams = {
        f"{how}{index}": faulty.stream(f"{how}{index}", prompt="hang", regex="a")
        for index in range(60)
    }
    wait_until(lambda: faulty.log().count("validation hangs") == hung + 60, "all to start")
    assert faulty.predict(**SHORT).status == "succeeded"
    for id, stream in streams.items():
        if how == "cancel":
            assert faulty.cancel(id)
            assert stream.finish().status == "canceled"
        stream.close()
    wait_until(lambda: faulty.log().count("validation let go") == let_go + 60, "all to end")


@pytest.mark.parametrize("how", ["cancel", "disconnect"])
def test_a_cancel_before_predict_is_called_stops_it_and_is_counted(faulty, how, tmp_path):
    before, gate = faulty.metric("predictions_total", outcome="canceled"), tmp_path / "gate"
    stream = faulty.stream(how, **ENDLESS | {"prompt": f"wait for {gate}"})
    wait_until(lambda: f"coglet waits for {gate}" in faulty.log(), "the worker to take it")
    if how == "cancel":
        assert faulty.cancel(how)
    else:
        stream.close()
    passed_on = f'"Cancelling prediction","prediction_id":"{how}"'
    wait_until(lambda: faulty.log().count(passed_on) > 1, "the first cancel to be lost")
    gate.touch()
    if how == "cancel":
        result = stream.finish()
        assert (result.status, result.error) == ("canceled", "")
    wait_until(lambda: faulty.metric("predictions_total", outcome="canceled") == before + 1)
    faulty.wait_until_idle()


def test_a_reader_that_stalls_holds_up_nobody_and_keeps_no_page(faulty):
    expected = faulty.predict(**SHORT).text
    # Megabytes of metrics fill the socket, so that the server cannot write any more.
    stalled = faulty.stream(prompt="Hello", min_tokens=12, max_tokens=12, logprobs=7)
    next(stalled)
    faulty.wait_until_idle()
    assert faulty.predict(**SHORT).text == expected
    assert stalled.finish().status == "succeeded"


def test_metrics_too_large_for_one_message_arrive_whole(faulty):
    inputs = {"prompt": "Hello", "seed": 3, "min_tokens": 10, "max_tokens": 10}
    small, large = (faulty.predict(**inputs, logprobs=count).metrics for count in (6, 7))
    assert [entry["id"] for entry in large["logprobs"]] == [e["id"] for e in small["logprobs"]]
    assert len(large["logprobs"]) == 10


def test_in_an_image_a_long_input_arrives_whole_and_a_schema_in_its_order(faulty):
    message = {"role": "user", "content": 'é🦩\n"\\', "ignored": "a\n" * LONG_TEXT}
    result = faulty.predict(messages=[message], dry_run=True)
    assert message["content"] in result.metrics["rendered_prompt"]
    schema = closed(z={"const": 1}, a={"const": 2})
    assert list(json.loads(faulty.predict(prompt="Hi", json_schema=schema).text)) == ["z", "a"]


def test_set_up_fails_where_cog_can_keep_no_temporary_files(tiny_model, tmp_path):
    predictor = tmp_path / "read_only.py"
    predictor.write_text(
        "import pathlib, runpy\n"
        "from tokenmill.entrypoints.cog import worker\n"
        f"worker.PREDICTIONS_FOLDER = pathlib.Path({str(predictor / 'below-a-file')!r})\n"
        f"Predictor = runpy.run_path({str(predictor_file())!r})['Predictor']\n"
    )
    with starting_server(tiny_model, **as_in_an_image(tmp_path, predictor)) as server:
        wait_until(lambda: server.health() == "SETUP_FAILED", "set-up to fail", TIMEOUT)
        assert "temporary" in server.get("/health-check")["setup"]["logs"]


def test_the_stats_line_comes_while_busy_and_stops_when_idle(faulty):
    stream = faulty.stream(**ENDLESS)
    next(stream)
    start = len(faulty.log())  # Earlier tests have left such lines too.
    line = re.compile(r"running 1, waiting 0, pool \d+%, .* output [1-9]\d* tokens/s")
    wait_until(lambda: line.search(faulty.log(), start), "a stats line")
    stream.close()
    faulty.wait_until_idle()
    wait_until(lambda: re.findall(r"running (\d+),", faulty.log())[-1] == "0", "the last line")
    count = faulty.log().count("tokens/s")
    time.sleep(1)  # five periods, of which one may have begun while it was busy
    assert faulty.log().count("tokens/s") <= count + 1


def test_a_dead_engine_fails_its_callers_turns_health_red_and_leaves(tiny_model, tmp_path):
    with faulty_server(tiny_model, tmp_path) as server:
        processes = server.processes()
        running = server.stream(**ENDLESS)
        next(running)
        assert server.predict(prompt="lose the device").code == "E2000"
        assert running.finish().code == "E2000"
        assert server.health() == "UNHEALTHY"
        assert server.predict(**SHORT).code == "E2000"
        server.process.terminate()
        wait_until(lambda: not any(map(is_alive, processes)), "every process to end")
