"""The Responses and Messages routes against chat, on one server and the same prompts."""

import argparse
import asyncio
import json
import statistics
from contextlib import closing
from functools import partial

from benchmarks.inputs import MODELS, model_folder, passages, tokenizer
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tokenmill.entrypoints.http.app import create_app
from tokenmill.entrypoints.http.server import HttpServer
from tokenmill.entrypoints.http.sockets import listen
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

_CHAT = "/v1/chat/completions"
_ROUTES = {
    _CHAT: ("messages", "max_tokens", b'"finish_reason":"length"'),
    "/v1/responses": ("input", "max_output_tokens", b"event: response.incomplete"),
    "/v1/messages": ("messages", "max_tokens", b'"stop_reason":"max_tokens"'),
}
"""Each one's names for the chat and its limit, and what it says on reaching that."""
_STREAMS, _OUTPUT_TOKENS, _TURNS, _REPEATS = 16, 32, 21, 9


async def _stream(port: int, path: str, texts: list[str], num_tokens: int) -> None:
    """A bare socket, since the client shares the server's cores."""
    chat, limit, end = _ROUTES[path]
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    body = {chat: turns, limit: num_tokens, "min_tokens": num_tokens, "seed": 0, "stream": True}
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{content}".encode())
    reply = await reader.read()
    writer.close()
    if end not in reply:
        raise RuntimeError(f"A stream went wrong: {reply[-300:]!r}")


def routes(model: str, rounds: int) -> Figures:
    """The prompts are cached, so that the routes' own work weighs as much as it ever does."""
    texts = tokenizer(model).decode_batch(passages(model, _TURNS, 24, 0))
    settings = Settings(speculation=False, kv_cache_tokens=8192)
    with (
        closing(Service(model_folder(model), settings)) as service,
        closing(
            HttpServer(listen("127.0.0.1", 0, "the benchmark"), create_app(service, settings))
        ) as server,
    ):

        def many(path: str, _: int) -> float:
            async def at_once() -> None:
                streams = (
                    _stream(server.port, path, [t], _OUTPUT_TOKENS) for t in texts[:_STREAMS]
                )
                await asyncio.gather(*streams)

            return 1 / seconds_of(lambda: asyncio.run(at_once()))

        def one(path: str, _: int) -> float:
            def ask() -> None:
                asyncio.run(_stream(server.port, path, texts, 1))

            return statistics.median(seconds_of(ask) for _ in range(_REPEATS))

        for what, measure in {
            "Speed of 16 streams (target 0.95)": many,
            f"Time to the first token after {_TURNS} cached turns": one,
        }.items():
            measure(_CHAT, -1)
            for path in list(_ROUTES)[1:]:
                shares = ratios(partial(measure, path), partial(measure, _CHAT), rounds)
                yield f"{what}, {path} ÷ chat", spread(shares)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routes", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name, value in routes(options.model, options.rounds):
        print(f"| {options.model} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
