"""`tokenmill serve`: its arguments, its log, early cancels, and the ways that it ends."""

import json
import os
import re
import shutil
import signal

import openai
import pytest

from tests.support.server import (
    TIMEOUT,
    free_port,
    is_alive,
    run_tokenmill,
    running_server,
    starting_server,
    webhook_receiver,
)
from tests.support.waiting import wait_until

ENDLESS = {"prompt": "Hello", "min_tokens": 7000, "max_tokens": 7000}


def wait_for_the_end_of(processes):
    wait_until(lambda: not any(map(is_alive, processes)), "every process to end")


def log_of_set_up(server):
    wait_until(lambda: "Tokenmill is ready at" in server.log(), "the greeting")
    return server.log().partition("Tokenmill is ready at")[0]


def test_the_log_is_plain_and_has_no_warning(server):
    log = log_of_set_up(server)
    assert re.search(r"^\S+ \S+ Set-up took [\d.]+ s\.$", log, re.MULTILINE)
    assert not re.search("deprecat|warn|source=|coglet", log, re.IGNORECASE)


def test_a_misspelt_input_is_an_error(server):
    inputs = {"prompt": "Hi", "max_token": 1}
    for result in (server.predict(**inputs), server.stream(**inputs).finish()):
        assert (result.status, result.code) == ("failed", "E1100")
        assert "max_token" in result.error


@pytest.mark.parametrize("how", ["cancel", "disconnect"])
def test_no_cancel_is_lost_however_soon_it_comes(server, how):
    before = server.metric("predictions_total", outcome="canceled")
    for index in range(40):
        id = f"soon-{how}-{index}"
        if how == "cancel":
            server.send({"id": id, "input": ENDLESS}, {"Prefer": "respond-async"})
            assert server.cancel(id)
        else:
            server.stream(id, **ENDLESS).close()
    wait_until(lambda: server.metric("predictions_total", outcome="canceled") == before + 40)
    server.wait_until_idle()


def test_a_repeated_cancel_spares_the_next_prediction_with_that_id(server):
    for _ in range(5):
        stream = server.stream("again", **ENDLESS)
        assert server.cancel("again")
        assert stream.finish().status == "canceled"
        result = server.stream("again", prompt="Hello", min_tokens=8, max_tokens=8).finish()
        assert result.status == "succeeded"


def test_an_input_that_is_sent_wins_over_the_models_default(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with running_server(None, arguments=[model]) as server:

        def answers(**inputs):
            inputs |= {"prompt": "Hello", "min_tokens": 8, "max_tokens": 8, "temperature": 2}
            return {server.predict(seed=seed, **inputs).text for seed in range(3)}

        assert len(answers()) == 1
        assert len(answers(top_k=0)) == 3  # 0 is also predict.py's own default


def test_on_a_signal_predictions_finish_or_get_a_code_and_no_process_stays(tiny_model):
    endless, port = ENDLESS | {"min_tokens": 60000, "max_tokens": 60000}, free_port()
    flags = ["--openai-port", port, "--shutdown-seconds", 3, "--allow-private-urls"]
    with (
        running_server(tiny_model, arguments=flags) as server,
        webhook_receiver() as (start, results),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client,
    ):
        assert f"The OpenAI API is at http://127.0.0.1:{port}/v1" in log_of_set_up(server)
        processes = server.processes()
        start(server, **endless)
        chat = [{"role": "user", "content": "Hello"}]
        limits = {"min_tokens": 60000, "time_limit": 1.5}
        chunks = client.chat.completions.create(
            model="any", messages=chat, max_tokens=60000, stream=True, extra_body=limits
        )
        long, short = server.stream(**endless), server.stream(**endless, time_limit=1.5)
        assert next(long) and next(short) and next(chunks)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.health() == "UNHEALTHY", "the health check to turn")
        assert short.finish().metrics["finish_reason"] == "time_limit"
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert "shutting down" in long.finish().error
        assert results.get(timeout=TIMEOUT).code == "E2000"
        assert server.process.wait(TIMEOUT) == 0
        assert not any(map(is_alive, processes))


def test_a_killed_command_lets_predictions_end_and_leaves_no_process(tiny_model):
    with running_server(tiny_model, env={"LOG_FORMAT": "json"}) as server:
        assert all(json.loads(line)["target"] for line in log_of_set_up(server).splitlines())
        processes = server.processes()
        stream = server.stream(prompt="Hello", min_tokens=60000, max_tokens=60000, time_limit=1)
        next(stream)
        server.process.kill()
        assert stream.finish().status == "succeeded"
        wait_for_the_end_of(processes)


@pytest.mark.parametrize(
    ("victim", "reason"), [("worker", "worker process died"), ("server", "ended with status -9")]
)
def test_the_death_of_a_process_ends_the_command_with_an_error(tiny_model, victim, reason):
    with (
        running_server(tiny_model, allow_private_urls=True) as server,
        webhook_receiver() as (start, results),
    ):
        processes, worker = server.processes(), server.worker()
        start(server, **ENDLESS)
        wait_until(lambda: server.metric("requests_running"))
        (worker if victim == "worker" else worker.parent()).kill()
        if victim == "worker":
            assert results.get(timeout=TIMEOUT).status == "failed"
        assert server.process.wait(TIMEOUT) == 1
        assert reason in server.log().splitlines()[-1]
        wait_for_the_end_of(processes)


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("command", signal.SIGKILL, -signal.SIGKILL),
        ("command", signal.SIGTERM, 0),
        ("worker", signal.SIGKILL, 1),
    ],
)
def test_an_end_during_set_up_leaves_no_process(tiny_model, tmp_path, victim, number, status):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")  # a set-up with no end
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with starting_server(tiny_model, env={"PYTHONPATH": path}) as server:
        wait_until(lambda: "Loading" in server.log(), "set-up to begin", TIMEOUT)
        processes = server.processes()
        (server.worker() if victim == "worker" else server.process).send_signal(number)
        assert server.process.wait(TIMEOUT) == status
        wait_for_the_end_of(processes)


def test_a_port_that_is_asked_for_twice_or_busy_is_refused_before_loading(server, tmp_path):
    port = free_port()
    for openai_port, complaint in ((port, "must differ"), (server.port, "--openai-port")):
        result = run_tokenmill("serve", "--port", port, "--openai-port", openai_port, cwd=tmp_path)
        assert result.returncode == 1
        assert complaint in result.stderr and "Loading" not in result.stderr
