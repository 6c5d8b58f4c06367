"""A prediction's inputs sent to the OpenAI API, and the answer as a `Result`."""

import http.client
import json
from contextlib import closing

from tests.support.server import TIMEOUT, Result

COG_DEFAULTS = {"temperature": 0.7, "top_p": 0.95}
_STATUSES = {"E1601": 404, "E2000": 500}


def begin(server, inputs, stream):
    """Closing the connection is a disconnect."""
    body = COG_DEFAULTS | inputs | {"stream": stream, "stream_options": {"include_usage": True}}
    if "lora" in body and body["seed"] % 2:
        body["model"] = body.pop("lora")
    if template := body.pop("prompt_template", None):
        path, body["prompt"] = "/v1/completions", template.replace("{prompt}", body["prompt"])
    elif "prompt_embeds" in body:
        path = "/v1/completions"
    else:
        path = "/v1/chat/completions"
        if "prompt" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    connection = http.client.HTTPConnection("127.0.0.1", server.openai_port, timeout=TIMEOUT)
    connection.request("POST", path, json.dumps(body))
    return connection


def predict(server, inputs, stream):
    with closing(begin(server, inputs, stream)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if stream and response.status == 200:
        events = [event.removeprefix("data: ") for event in text.split("\n\n")]
        *chunks, last = [json.loads(event) for event in events if event.startswith("{")]
    else:
        chunks, last = [], json.loads(text)
    pieces = [_text_of(choice) for chunk in [*chunks, last] for choice in chunk.get("choices", ())]
    if error := last.get("error"):
        names = {"context_length_exceeded": "E1002", "model_not_found": "E1601"}
        code = names.get(error["code"], error["code"])
        assert response.status == _STATUSES.get(code, 400) or (stream and code == "E2000"), error
        return Result("failed", pieces, {}, f"{code} Error: {error['message']}")
    metrics = {"seed": last["seed"], "output_token_count": last["usage"]["completion_tokens"]}
    return Result("succeeded", pieces, metrics, "")


def _text_of(choice):
    return choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""
