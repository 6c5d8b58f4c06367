"""The one port of `tokenmill serve`, and its guard, on Cog's real server."""

import json
import os
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from queue import Queue

import openai
import psutil
import pytest
import requests

from tests.support.server import (
    TIMEOUT,
    Result,
    as_in_an_image,
    free_port,
    loopback_server,
    run_tokenmill,
    running_server,
    starting_server,
)
from tests.support.waiting import wait_until
from tokenmill.entrypoints.cog.schema import predictor_file

ANN, BOB, PAGE = "key-of-ann", "key,of,bob", "https://app.test"
SHORT = {"prompt": "Hello", "seed": 1, "min_tokens": 4, "max_tokens": 4}
ENDLESS = {"prompt": "Hello", "min_tokens": 60000, "max_tokens": 60000}
ASYNC = {"Prefer": "respond-async"}
GUARDED = [
    ("GET", "/"),
    ("GET", "/openapi.json"),
    ("POST", "/predictions"),
    ("POST", "/predictions/"),
    ("PUT", "/predictions/a"),
    ("POST", "/predictions/a/cancel"),
    ("POST", "/trainings"),
    ("POST", "/shutdown"),
    ("GET", "/shutdown"),
    ("GET", "/metrics"),
    ("GET", "/v1/models"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/tokenize"),
]


@pytest.fixture(scope="module")
def keyed(tiny_model):
    flags = ["--api-key", ANN, "--api-key", BOB, "--cors-origins", PAGE, "--allow-private-urls"]
    with running_server(tiny_model, arguments=flags) as server:
        server.headers = {"x-api-key": ANN}
        yield server


def call(server, method, path, key=ANN, body=None, headers=(), **options):
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | dict(headers)
    url = getattr(server, "url", server) + path
    return requests.request(method, url, json=body, headers=headers, timeout=TIMEOUT, **options)


@contextmanager
def receiver(*answers):
    """Answers with each status and headers in turn, and then with 200."""
    received, left = Queue(), list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, headers = left.pop(0) if left else (200, {})
            received.put((self.path, payload))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    with loopback_server(Handler) as url:
        yield url, received


def by_webhook(server, url, **fields):
    body = {"input": SHORT, "webhook": url, "webhook_events_filter": ["completed"]} | fields
    return server.send(body, ASYNC)


def cogs_own_url(server):
    (address,) = (
        each.laddr
        for each in server.worker().parent().net_connections()
        if each.status == psutil.CONN_LISTEN and each.laddr.port != server.port
    )
    return f"http://{address.ip}:{address.port}"


def test_the_last_line_of_set_up_names_the_port_on_which_every_api_answers(tiny_model):
    with running_server(tiny_model) as server:
        wait_until(lambda: server.log().endswith(f"Tokenmill is ready at {server.url}\n"))
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any") as client:
            chat = [{"role": "user", "content": "Hello"}]
            fields = {"messages": chat, "temperature": 0, "max_tokens": 4}
            answer = client.chat.completions.create(model="a", **fields)
        ours = server.predict(**fields)
        assert answer.choices[0].message.content == ours.text
        assert server.get("/health") == {"status": "ok"}
        assert "tokenmill_predictions_total" in call(server, "GET", "/metrics").text

        for host, status in (("rebound.test", 403), ("localhost:1", 200), ("[::1]", 200)):
            assert call(server, "GET", "/v1/models", headers={"Host": host}).status_code == status
            scraped = call(
                f"http://127.0.0.1:{server.metrics_port}", "GET", "/metrics", headers={"Host": host}
            )
            assert scraped.status_code == status
        with receiver() as (url, received):
            for hook in (url, url.replace("127.0.0.1", "localhost"), f"{server.url}/shutdown"):
                refused = by_webhook(server, hook)
                assert (refused.status, refused.code) == ("http 400", "E1100")
                assert "TOKENMILL_ALLOW_PRIVATE_URLS" in refused.error
            assert received.empty()

        running = server.stream(**ENDLESS, time_limit=3)
        next(running)  # Until the engine has it, it counts as new, and a stop refuses it.
        assert call(server, "POST", "/shutdown").status_code == 200
        assert running.finish().status == "succeeded"
        assert server.process.wait(TIMEOUT) == 0
        assert "asked for /shutdown" in server.log()


@pytest.mark.parametrize(("method", "path"), GUARDED)
def test_every_route_wants_the_key_and_refuses_a_foreign_page(keyed, method, path):
    for key in (None, "wrong", ANN[:-1], "key"):
        assert call(keyed, method, path, key).status_code == 401
    for origin in ("https://other.test", "null", f"{PAGE}.other.test", keyed.url):
        for verb in (method, "OPTIONS"):
            reply = call(keyed, verb, path, headers={"Origin": origin})
            assert reply.status_code == 403
            assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize("path", ["/predictions", "/v1/completions"])
def test_a_listed_page_passes_its_preflight_and_may_read_the_answer(keyed, path):
    asked = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization"}
    preflight = call(keyed, "OPTIONS", path, None, headers=asked)
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    body = {"input": SHORT} if path == "/predictions" else SHORT
    for key, status in ((BOB, 200), ("wrong", 401)):
        reply = call(keyed, "POST", path, key, body, {"Origin": PAGE})
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


def test_health_needs_no_key_and_tells_a_stranger_nothing_more(keyed):
    assert call(keyed, "GET", "/health", None).status_code == 200
    health = call(keyed, "GET", "/health-check", None).json()
    assert health["status"] == "READY" and "logs" not in health["setup"]
    logs = keyed.get("/health-check")["setup"]["logs"]
    assert "Served context" in logs and cogs_own_url(keyed).removeprefix("http://") not in logs


@pytest.mark.parametrize("id", ["job-1", 'a "b"/../é'])
def test_ids_are_scoped_to_the_key(keyed, id):
    path = f"/predictions/{requests.utils.quote(id, safe='')}"
    first = call(keyed, "PUT", path, ANN, {"input": ENDLESS | {"prompt": "Ann's"}}, ASYNC)
    assert (first.status_code, first.json()["id"]) == (202, id)
    assert call(keyed, "POST", f"{path}/cancel", BOB).status_code == 404
    bobs = call(keyed, "PUT", path, BOB, {"input": SHORT}).json()
    assert (bobs["id"], bobs["status"], bobs["metrics"]["seed"]) == (id, "succeeded", 1)

    again = call(keyed, "PUT", path, ANN, {"input": SHORT}).json()
    assert (again["id"], again["status"], again["input"]["prompt"]) == (id, "processing", "Ann's")
    assert call(keyed, "POST", "/predictions", ANN, {"id": id, "input": SHORT}).status_code == 409
    events = {"Accept": "text/event-stream"}
    with call(keyed, "PUT", path, ANN, headers=events, stream=True) as joined:
        assert call(keyed, "POST", f"{path}/cancel", ANN).status_code == 200
        last = json.loads(joined.content.rpartition(b"\ndata:")[2])
    assert last["status"] == "canceled" or "dropped" in last["error"]
    keyed.wait_until_idle()
    assert call(keyed, "PUT", path, ANN, {"input": SHORT}).json()["status"] == "succeeded"


def test_one_key_cannot_take_every_slot(keyed):
    paths = [f"/predictions/slot-{number}" for number in range(64)]
    replies = [call(keyed, "PUT", path, ANN, {"input": ENDLESS}, ASYNC) for path in paths]
    bobs = call(keyed, "POST", "/predictions", BOB, {"input": SHORT})
    for path in paths:
        call(keyed, "POST", f"{path}/cancel", ANN)
    keyed.wait_until_idle()
    assert [reply.status_code for reply in replies] == [202] * 57 + [409] * 7
    assert "E2001" in replies[-1].json()["error"] and bobs.json()["status"] == "succeeded"


def test_the_server_makes_ids_that_cannot_be_guessed(keyed):
    ids = {call(keyed, "POST", "/predictions", body={"input": SHORT}).json()["id"] for _ in "abc"}
    assert len(ids) == 3 and all(re.fullmatch("pred_[0-9a-f]{32}", id) for id in ids)


def test_the_key_decides_who_shares_a_cached_prompt_on_both_apis(keyed):
    inputs = {"prompt": "A secret. " * 30, "prompt_template": "{prompt}", "max_tokens": 1}

    def by_cog(key):
        body = {"input": inputs, "context": {"caller": ANN, "ticket": ANN}}
        return call(keyed, "POST", "/predictions", key, body).json()["metrics"][
            "cached_token_count"
        ]

    def by_openai(key):
        body = {"prompt": inputs["prompt"], "max_tokens": 1}
        usage = call(keyed, "POST", "/v1/completions", key, body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert by_cog(ANN) == by_cog(BOB) == 0 < by_cog(ANN)
    inputs["prompt"] = "Another. " * 30
    assert by_openai(ANN) == by_openai(BOB) == 0 < by_openai(ANN)


def test_an_object_keeps_the_order_of_its_keys(keyed):
    schema = {"properties": {"z": {"const": 1}, "a": {"const": 2}}, "required": ["a", "z"]}
    schema |= {"type": "object", "additionalProperties": False}
    assert list(json.loads(keyed.predict(prompt="Hi", json_schema=schema).text)) == ["z", "a"]


@pytest.mark.only_if(psutil.LINUX)
def test_a_huge_input_reaches_the_worker_without_passing_through_cog(keyed):
    cog = keyed.worker().parent()
    before = cog.memory_info().rss
    message = {"role": "user", "content": "Zanzibar", "ignored": "a" * 40 * 2**20}
    result = keyed.predict(messages=[message], dry_run=True)
    assert "Zanzibar" in result.metrics["rendered_prompt"]
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{cog.pid}/status").read_text())
    assert int(peak[1]) * 1024 - before < 20 * 2**20


@pytest.mark.parametrize(
    "body", [[], {"input": 1}, {"id": 1}, {"webhook": "file:///a"}, {"webhook_events_filter": 1}]
)
def test_a_malformed_body_gets_a_code(keyed, body):
    result = keyed.send(body)
    assert result.status in ("http 400", "http 422") and result.code == "E1100"


def test_a_webhook_has_the_callers_id_and_is_retried_and_redirected(keyed):
    with receiver((503, {}), (307, {"Location": "/moved"})) as (url, received):
        by_webhook(keyed, f"{url}/hook?token=a", id="hooked", output_file_prefix=f"{url}/upload")
        calls = [received.get(timeout=TIMEOUT) for _ in range(3)]
    assert [path for path, _ in calls] == ["/hook?token=a", "/hook?token=a", "/moved"]
    assert {(payload["id"], payload["status"]) for _, payload in calls} == {("hooked", "succeeded")}


def test_a_failed_prediction_is_logged_by_its_id(keyed):
    result = keyed.stream(id="too-hot", prompt="Hi", temperature=101).finish()
    assert (result.code, result.logs) == ("E1100", "")
    wait_until(lambda: "Prediction 'too-hot' failed: E1100." in keyed.log(), "the line")


def test_a_webhook_cannot_have_the_server_call_itself(keyed):
    mark = len(keyed.log())
    by_webhook(keyed, f"{keyed.url}/shutdown")
    wait_until(lambda: "status=403" in keyed.log()[mark:], "the refusal")
    assert keyed.health() == "READY"


def test_cogs_private_address_runs_no_prediction_and_no_stop_there_is_clean(tiny_model):
    with running_server(tiny_model) as server:
        url = cogs_own_url(server)
        body = {"input": SHORT, "context": {"ticket": ""}}
        result = Result.of(call(url, "POST", "/predictions", None, body).json())
        assert (result.status, result.text, result.code) == ("failed", "", "E1100")
        call(url, "POST", "/shutdown", None)
        assert server.process.wait(TIMEOUT) == 1
        assert "stopped Cog's private server" in server.log().splitlines()[-1]


def test_the_token_of_a_webhook_that_fails_stays_out_of_the_log(keyed, tiny_model, tmp_path):
    hook = f"http://user:zanzibar@127.0.0.1:{free_port()}/zanzibar/(a)?token=zanzibar"
    with running_server(tiny_model, **as_in_an_image(tmp_path, predictor_file())) as image:
        for server in (keyed, image):
            mark = len(server.log())
            by_webhook(server, hook, webhook_events_filter=["start", "completed"])
            wait_until(lambda: server.log()[mark:].count("retrying") > 1)  # noqa: B023
            assert "zanzibar" not in server.log()
        # There, callers may be strangers, and `context` does not make them one caller.
        body = {"input": SHORT | {"prompt": "A secret. " * 30}, "context": {"ticket": "a"}}
        assert [image.send(body).metrics["cached_token_count"] for _ in "ab"] == [0, 0]


def test_an_open_address_needs_a_key(tiny_model, tmp_path):
    port = ["--port", free_port()]
    for flags in (["--host", "0.0.0.0"], ["--openai-host", "::", "--openai-port", free_port()]):
        result = run_tokenmill("serve", *port, *flags, cwd=tmp_path)
        assert result.returncode == 1
        assert "TOKENMILL_API_KEY" in result.stderr and "Loading" not in result.stderr
    start = as_in_an_image(tmp_path, predictor_file())
    with starting_server(tiny_model, openai_port=free_port(), **start) as image:
        wait_until(lambda: image.health() == "SETUP_FAILED", "set-up to fail", TIMEOUT)
        assert "TOKENMILL_API_KEY" in image.get("/health-check")["setup"]["logs"]


def test_the_health_check_answers_during_set_up(tiny_model, tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with starting_server(tiny_model, env={"PYTHONPATH": path}) as server:
        wait_until(lambda: server.health() == "STARTING", "the port to open", TIMEOUT)
        assert server.predict(**SHORT).status == "http 503"
        assert [call(server, "GET", p).status_code for p in ("/health", "/v1/models")] == [503] * 2
