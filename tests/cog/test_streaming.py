"""What a caller sees, through Cog's real server and on real weights."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tokenizers

from examples import client
from tests.support.hub import model_folder
from tests.support.server import TIMEOUT, webhook_receiver
from tests.support.waiting import wait_until

ENDLESS = {"prompt": "Count.", "min_tokens": 7000, "max_tokens": 7000}
QUESTION = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}


def test_the_first_piece_arrives_while_the_engine_is_generating(server):
    stream = server.stream(**ENDLESS)
    assert next(stream)
    assert server.metric("requests_running") == 1
    assert server.metric("kv_pages_in_use") > 0
    stream.close()
    server.wait_until_idle()


def test_json_sse_and_webhook_callers_get_the_same_text(server):
    inputs = {"prompt": "Write a line about 🦩 birds.", "seed": 0, "max_tokens": 24}
    with webhook_receiver() as (start, results):
        start(server, **inputs)
        by_webhook = results.get(timeout=TIMEOUT)
    answers = [server.predict(**inputs), server.stream(**inputs).finish(), by_webhook]
    assert [answer.status for answer in answers] == ["succeeded"] * 3
    assert [answer.metrics["seed"] for answer in answers] == [0] * 3
    assert answers[0].text == answers[1].text == answers[2].text != ""
    assert all(piece for answer in answers for piece in answer.pieces)


def test_a_prediction_reports_its_metrics_and_logs_nothing(server):
    result = server.predict(**QUESTION | {"max_tokens": 40}, logprobs=2, prompt_logprobs=True)
    metrics = result.metrics
    assert "Paris" in result.text
    assert result.logs == ""
    assert metrics["finish_reason"] == "eos"
    assert (metrics["max_input_tokens"], metrics["context_length"]) == (1024, 8192)
    assert len(metrics["logprobs"]) == metrics["output_token_count"]
    assert len(metrics["prompt_logprobs"]) == metrics["input_token_count"] - 1
    assert 0 <= metrics["seed"] < 2**53
    assert server.predict(**QUESTION).metrics["cached_token_count"] > 0


@pytest.mark.parametrize("count", [1, 16])
def test_the_rate_is_taken_over_the_whole_prediction(server, count):
    metrics = server.predict(prompt="Count.", min_tokens=count, max_tokens=count).metrics
    seconds = count / metrics["tokens_per_second"]
    assert 0 < metrics["time_to_first_token"] < seconds < metrics["predict_time"]


def test_a_dry_run_counts_and_generates_nothing(server):
    before = server.metric("prompt_tokens_total")
    result = server.predict(prompt="one two three", prompt_template="{prompt}", dry_run=True)
    assert (result.status, result.text) == ("succeeded", "")
    assert (result.metrics["input_token_count"], result.metrics["output_token_count"]) == (3, 0)
    assert result.metrics["finish_reason"] == "dry_run"
    assert server.metric("prompt_tokens_total") == before


def test_a_prompt_of_1251_tokens_is_refused_with_both_numbers(server):
    around = server.predict(prompt="a", dry_run=True).metrics["input_token_count"] - 1
    prompt = "a" + " a" * (1251 - around - 1)
    for result in (server.predict(prompt=prompt), server.stream(prompt=prompt).finish()):
        assert result.status == "failed"
        assert (
            "E1002 PromptTooLong: Prompt length (1251) exceeds maximum input length (1024)"
            in result.error
        )
        assert result.metrics["max_input_tokens"] == 1024
    assert server.predict(prompt=prompt, truncate="left", dry_run=True).status == "succeeded"


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"prompt": ""}, "E1001"),
        ({"prompt_template": "no slot"}, "E1003"),
        ({"top_p": 2}, "E1100"),
        ({"logprobs": 21}, "E1100"),
        ({"truncate": "middle"}, "E1100"),
        ({"min_tokens": 9, "max_tokens": 4}, "E1101"),
        ({"max_new_tokens": 2, "max_tokens": 512}, "E1102"),
        ({"image": "data:image/png;base64,AAAA"}, "E1304"),
        ({"prompt": "", "prompt_embeds": "AAAA"}, "E1401"),
        ({"regex": "("}, "E1501"),
    ],
)
def test_a_bad_value_gets_its_code_and_not_a_422(server, inputs, code):
    result = server.predict(**{"prompt": "Hi"} | inputs)
    assert (result.status, result.code) == ("failed", code)


def test_an_alias_works_alone_and_a_whole_float_is_an_integer(server):
    assert server.predict(prompt="Count.", max_new_tokens=2.0).metrics["output_token_count"] == 2


def test_a_file_from_the_cog_command_is_read_as_text(server):
    url = "data:text/plain;charset=utf-8;base64,77u/b25lIHR3bw=="  # a byte-order mark, "one two"
    result = server.predict(prompt=url, prompt_template="{prompt}", dry_run=True)
    assert result.metrics["input_token_count"] == 2


def test_cancel_ends_only_its_prediction_and_frees_its_pages(server):
    first, second = (server.stream(id=id, **ENDLESS) for id in ("first", "second"))
    assert next(first) and next(second)
    assert server.cancel("first")
    assert first.finish().status == "canceled"
    wait_until(lambda: server.metric("requests_running") == 1, "the first to leave")
    generated = server.metric("output_tokens_total")
    wait_until(lambda: server.metric("output_tokens_total") > generated + 3, "the second to go on")
    assert server.cancel("second")
    assert second.finish().metrics["output_token_count"] < 7000
    server.wait_until_idle()


@pytest.mark.parametrize("start", ["stream", "abandon"])
def test_a_disconnect_frees_the_pages(server, start):
    canceled = server.metric("predictions_total", outcome="canceled")
    connection = getattr(server, start)(**ENDLESS)
    wait_until(lambda: server.metric("kv_pages_in_use") > 0, "the prediction to start")
    connection.close()
    wait_until(
        lambda: server.metric("predictions_total", outcome="canceled") == canceled + 1, "the cancel"
    )
    server.wait_until_idle()


def test_64_streams_are_live_at_once_and_the_example_client_waits_for_a_slot(server):
    streams = [server.stream(id=f"crowd-{index}", **ENDLESS) for index in range(64)]
    assert all(next(stream) for stream in streams)
    assert server.health() == "BUSY"

    def make_room(_seconds):
        while streams:
            streams.pop().close()

    # The client sleeps only after a refusal.
    with mock.patch.object(client, "time", wraps=time, **{"sleep.side_effect": make_room}):
        assert "Paris" in "".join(client.stream(server.url, QUESTION))
    assert not streams
    server.wait_until_idle()


def test_64_predictions_at_once_each_get_their_own_metrics(server):
    tokenizer = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json"))

    def predict(index):
        length = 2 + index % 7
        inputs = {"prompt": " a" * (index % 9 + 1), "prompt_template": "{prompt}", "seed": index}
        inputs |= {"min_tokens": length, "max_tokens": length, "logprobs": 0}
        return server.stream(**inputs).finish() if index % 2 else server.predict(**inputs)

    with ThreadPoolExecutor(64) as pool:
        results = list(pool.map(predict, range(64)))
    for index, result in enumerate(results):
        metrics = result.metrics
        assert metrics["seed"] == index
        assert metrics["input_token_count"] == index % 9 + 1
        assert metrics["output_token_count"] == 2 + index % 7
        assert result.text == tokenizer.decode([entry["id"] for entry in metrics["logprobs"]])


@pytest.mark.parametrize(("prompt", "status"), [("Hello", 0), ("", 1)])
def test_the_example_client_prints_the_answer_or_a_coded_error(server, prompt, status):
    command = [sys.executable, client.__file__, prompt, "--url", server.url, "--max-tokens", "4"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == status
    assert "E1001 PromptRequired" in result.stderr if status else result.stdout.strip()


def test_prometheus_counts_tokens_errors_and_first_tokens(server):
    names = ("prompt_tokens_total", "output_tokens_total", "time_to_first_token_seconds_count")

    def read():
        return [*map(server.metric, names), server.metric("errors_total", code="E1001")]

    before = read()
    metrics = server.predict(prompt="Count.", min_tokens=3, max_tokens=3).metrics
    server.predict(prompt="")
    growth = [now - then for now, then in zip(read(), before, strict=True)]
    assert growth == [metrics["input_token_count"], 3, 1, 1]


def test_the_log_has_the_limits_and_no_text(server):
    answer = server.predict(prompt="Say zanzibar.", max_tokens=12, min_tokens=12).text
    server.predict(prompt="zanzibar", image="http://user:zanzibar@127.0.0.1:1/a.png")
    server.predict(prompt="zanzibar", regex="(zanzibar")
    setup_log = server.get("/health-check")["setup"]["logs"]
    assert "Served context: 8192 tokens, of which a prompt may take 1024" in setup_log
    assert "zanzibar" not in server.log()
    assert answer not in server.log()


def test_an_idle_server_uses_no_cpu(server):
    server.wait_until_idle()
    processes = server.processes()

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def num_threads():
        return sum(process.num_threads() for process in processes)

    time.sleep(0.3)
    # Cog's spare threads end some seconds after their last work. Only then is a window taken again.
    for _ in range(3):
        threads, before = num_threads(), cpu_seconds()
        time.sleep(1.5)
        spent = cpu_seconds() - before
        if spent < 0.04 or num_threads() >= threads:
            break
    assert spent < 0.04  # the clock counts in ticks of 0.01
