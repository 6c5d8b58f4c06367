"""One process with both doors, and the docs' examples of calls against it."""

import json
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler

import httpx2
import openai
import pytest
import replicate

from tests.openai.calls import KEY, QUESTION, WEATHER, chat
from tests.support.doc_examples import DOCS, PAGES, code_blocks, shell_examples
from tests.support.server import free_port, loopback_server, running_server

PYTHON = code_blocks("serve.md", "python")
LOCAL = "http://127.0.0.1:"
CURLS = [
    arguments
    for page in PAGES
    for _, arguments in shell_examples(page, "curl")
    if any(each.startswith(LOCAL) for each in arguments)
]


@pytest.fixture(scope="module")
def server(tiny_model):
    port = free_port()
    settings = {"openai_port": port, "openai_host": "127.0.0.1", "api_key": KEY}
    with running_server(tiny_model, context_length=1024, **settings) as server:
        server.openai_url = f"http://127.0.0.1:{port}/v1"
        yield server


@pytest.fixture
def replicate_api(server):
    """Replicate's routes over Cog's server. As there, a caller gets the output and no metrics."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            result = server.predict(**body["input"])
            self.server.prediction = {
                "id": "one",
                "model": "OWNER/NAME",
                "version": body["version"],
                "status": result.status,
                "output": result.pieces,
                "error": result.error or None,
                "urls": {"stream": f"{url}/stream"},
            }
            self.reply(json.dumps(self.server.prediction | {"status": "starting", "output": None}))

        def do_GET(self):
            if self.path == "/stream":
                events = [("output", piece) for piece in self.server.prediction["output"]]
                text = "".join(
                    f"event: {kind}\nid: {i}\ndata: " + data.replace("\n", "\ndata: ") + "\n\n"
                    for i, (kind, data) in enumerate([*events, ("done", "{}")])
                )
                self.reply(text, "text/event-stream")
            elif "/versions/" in self.path:
                version = {"id": "VERSION", "created_at": 0, "cog_version": "0.23.1"}
                self.reply(json.dumps(version | {"openapi_schema": server.get("/openapi.json")}))
            else:
                self.reply(json.dumps(self.server.prediction))

        def reply(self, text, kind="application/json"):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    with loopback_server(Handler) as url:
        client = replicate.Client("a-test-token", base_url=url)
        client.poll_interval = 0.01
        yield client


def test_the_same_seed_gives_the_same_bytes_at_both_doors(server):
    fields = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "max_tokens": 40}
    before = server.metric("predictions_total")
    with openai.OpenAI(base_url=server.openai_url, api_key=KEY) as client:
        ours = chat(client, **fields, logprobs=True, top_logprobs=2).to_dict()
    inputs = fields | {"messages": json.dumps(QUESTION)}
    assert server.predict(**inputs).text == ours["choices"][0]["message"]["content"] != ""
    cogs = json.loads(server.predict(**inputs, logprobs=2, output_format="json").text)
    assert cogs["choices"] == ours["choices"]
    assert server.metric("predictions_total") == before + 3
    assert KEY not in server.log() and "France" not in server.log()


def test_the_examples_with_the_openai_client(server, capsys):
    stream, constrained = (each for each in PYTHON if "client." in each and "replicate" not in each)
    exec(stream.replace(f"{LOCAL}5000", server.url).replace("my-key", KEY), names := {})
    assert len(capsys.readouterr().out) > 20
    exec(constrained, names)
    assert capsys.readouterr().out in ("yes\n", "no\n")


@pytest.mark.only_if(shutil.which("curl"))
@pytest.mark.parametrize("arguments", CURLS, ids=lambda arguments: " ".join(arguments)[17:50])
def test_an_example_with_curl(arguments, server):
    (url,) = (each for each in arguments if "://" in each)
    port, path = url.removeprefix(LOCAL).split("/", 1)
    ours = {"5000": server.url, "8000": server.openai_url.removesuffix("/v1")}[port]
    others = [each for each in arguments if each != url]
    key = ["-H", f"Authorization: Bearer {KEY}"]
    # A 409 from Cog is no fault of the example.
    options = ["--fail", "--silent", "--noproxy", "*", "--retry", "3", "--retry-all-errors"]
    reply = subprocess.check_output(["curl", *options, *key, *others, f"{ours}/{path}"], text=True)
    if "Accept: text/event-stream" in arguments:
        events = re.findall(r"^event: ?(\w+)", reply, re.MULTILINE)
        assert set(events[:-1]) == {"start", "output", "metric"} and events[-1] == "completed"
    elif not path.startswith("v1/"):
        assert json.loads(reply)["status"] == ("READY" if path == "health-check" else "succeeded")
    else:
        (choice,) = json.loads(reply)["choices"]
        assert choice.get("text") or choice["message"]["content"]


def test_the_examples_with_the_replicate_client(replicate_api, monkeypatch, capsys):
    monkeypatch.setattr(replicate, "run", replicate_api.run)
    monkeypatch.setattr(replicate, "stream", replicate_api.stream)
    stream, as_json = (each for each in PYTHON if "replicate." in each)
    exec(stream, names := {})
    assert len(capsys.readouterr().out) > 20
    exec(as_json, names)
    assert names["choice"]["finish_reason"] == "length"
    assert len(names["choice"]["logprobs"]["content"]) == 50


def test_the_docs_list_every_prometheus_metric(server):
    section = (DOCS / "operations.md").read_text().split("\n## Metrics\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (\w+) \|", section, re.MULTILINE)
    listed = {name: kind for names, kind in rows for name in re.findall(r"`(\w+)", names)}
    scraped = httpx2.get(f"{LOCAL}{server.metrics_port}/metrics", trust_env=False).text
    served = dict(re.findall(r"^# TYPE tokenmill_(\w+) (\w+)", scraped, re.MULTILINE))
    assert listed == {name: kind for name, kind in served.items() if not name.endswith("_created")}


def test_tool_calls_reach_the_replicate_client_in_a_stream(replicate_api):
    inputs = {"prompt": "a", "tools": json.dumps([WEATHER]), "tool_choice": "weather", "seed": 1}
    events = replicate_api.stream("OWNER/NAME:VERSION", input=inputs | {"output_format": "jsonl"})
    *chunks, last = map(json.loads, "".join(map(str, events)).splitlines())
    calls = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", [])]
    assert json.loads("".join(call["function"]["arguments"] for call in calls)).keys() == {"city"}
    assert (chunks[-1]["choices"][0]["finish_reason"], last["seed"]) == ("tool_calls", 1)
