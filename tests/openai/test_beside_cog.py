"""One process with both doors, and the examples of docs/openai.md against it."""

import json
import re
from http.server import BaseHTTPRequestHandler

import openai
import pytest
import replicate

from tests.openai.calls import KEY, QUESTION, WEATHER, chat
from tests.support.doc_examples import DOCS
from tests.support.server import free_port, loopback_server, running_server

EXAMPLES = re.findall(r"^```python\n(.*?)^```", (DOCS / "openai.md").read_text(), re.M | re.S)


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


def test_the_example_with_the_openai_client(server, capsys):
    (code,) = (each for each in EXAMPLES if "import OpenAI" in each)
    code = code.replace("http://127.0.0.1:8000/v1", server.openai_url).replace("my-key", KEY)
    exec(code, {})
    assert len(capsys.readouterr().out) > 20


def test_the_example_with_the_replicate_client(replicate_api, monkeypatch):
    monkeypatch.setattr(replicate, "run", replicate_api.run)
    (code,) = (each for each in EXAMPLES if "import replicate" in each)
    exec(code, names := {})
    assert names["choice"]["finish_reason"] == "length"
    assert len(names["choice"]["logprobs"]["content"]) == 50


def test_tool_calls_reach_the_replicate_client_in_a_stream(replicate_api):
    inputs = {"prompt": "a", "tools": json.dumps([WEATHER]), "tool_choice": "weather", "seed": 1}
    events = replicate_api.stream("OWNER/NAME:VERSION", input=inputs | {"output_format": "jsonl"})
    *chunks, last = map(json.loads, "".join(map(str, events)).splitlines())
    calls = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", [])]
    assert json.loads("".join(call["function"]["arguments"] for call in calls)).keys() == {"city"}
    assert (chunks[-1]["choices"][0]["finish_reason"], last["seed"]) == ("tool_calls", 1)
