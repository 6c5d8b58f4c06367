"""The longest gap in one stream, while the server reads another caller's costly request.

python -m benchmarks.pauses

The other request is a dry run or is refused, so the engine has no work but the stream. Its body is
encoded beforehand. The first row is the gap with no other request, which the others include.
"""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.hub import model_folder
from tests.support.server import free_port, running_server

_ROUNDS = 3
_STREAM = {"prompt": "Count.", "min_tokens": 7000, "max_tokens": 7000, "seed": 0}
_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def _chat(count, content):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i in range(count)]


_CHATS = {
    "9,999 messages": _chat(9999, "A few words. " * 8),
    "59,000 parts": _chat(59, [{"type": "text", "text": "a"}] * 1000),
    "20 MB of escapes": _chat(1, "wörd\n" * 2_000_000),
}


def _post(port, path, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()[-2000:]
    if response.status != 200 and b"context_length_exceeded" not in answer:
        raise RuntimeError(f"{response.status}: {answer}")


def _longest_gap(server, disturb, *arguments):
    with closing(server.stream(**_STREAM)) as stream, ThreadPoolExecutor(1) as threads:
        next(stream)
        other = threads.submit(disturb, *arguments)
        longest, last = 0.0, time.perf_counter()
        while not other.done():
            next(stream)
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
        other.result()
    server.wait_until_idle()
    return longest


def main():
    port = free_port()
    with running_server(model_folder(), openai_port=port, openai_host="127.0.0.1") as server:

        def report(name, rounds, *disturbance):
            gaps = sorted(_longest_gap(server, *disturbance) * 1000 for _ in range(rounds))
            print(f"| {name} | {gaps[rounds // 2]:.0f} ms | {gaps[-1]:.0f} ms |", flush=True)

        def to_cog(**inputs):
            body = json.dumps({"input": inputs | {"dry_run": True}}).encode()
            return _post, server.port, "/predictions", body

        print("| Other request | Longest gap, median | Worst |\n|---|---|---|")
        report("None", _ROUNDS, time.sleep, 1)
        report("The first constraint", 1, *to_cog(prompt="Hi", json_schema=_SCHEMA))
        for name, chat in _CHATS.items():
            report(f"{name}, to Cog", _ROUNDS, *to_cog(messages=chat))
            report(f"{name}, to Cog as text", _ROUNDS, *to_cog(messages=json.dumps(chat)))
            body = json.dumps({"model": "any", "messages": chat}).encode()
            report(f"{name}, to OpenAI's API", _ROUNDS, _post, port, "/v1/chat/completions", body)


if __name__ == "__main__":
    main()
