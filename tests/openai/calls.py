"""What the tests of the OpenAI API share."""

import json
import socket
from contextlib import closing, contextmanager

import httpx2
import openai

from tokenmill.entrypoints.http.app import create_app
from tokenmill.entrypoints.http.server import HttpServer
from tokenmill.entrypoints.http.sockets import listen

KEY = "sk-a-test-key"
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"messages": QUESTION, "min_tokens": 8000}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Zürich", "Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


@contextmanager
def serving(service, settings, **options):
    """Gives a client and its server."""
    app = create_app(service, settings, **options)
    with (
        closing(HttpServer(listen("127.0.0.1", 0, "the test"), app)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client,
    ):
        yield client, server


def chat(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def complete(client, prompt, **fields):
    return client.completions.create(model="any", prompt=prompt, **fields)


def send(client, path, body=None, method="POST", headers=None):
    """Plain HTTP. A dictionary goes as JSON, and anything else as it is."""
    return httpx2.request(
        method,
        f"http://127.0.0.1:{client.base_url.port}{path}",
        content=json.dumps(body) if isinstance(body, dict) else body,
        headers={"Authorization": f"Bearer {KEY}"} if headers is None else headers,
        timeout=120,
        verify=False,  # There is no TLS, and loading the certificates is slow.
    )


def begin(client, body, length=None, path=CHAT):
    """Sends a chat request and reads nothing. Closing the socket is the client's leaving."""
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Length: {length or len(content)}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)
    connection.sendall(head.encode() + content)
    return connection


def events_of(response):
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def is_idle(service):
    stats = service.generator.engine.stats()
    return not (stats.num_running or stats.num_waiting or stats.num_pages_in_use)
