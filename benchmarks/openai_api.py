"""The OpenAI API from outside: 16 streams against the engine alone, and 1,000 clients at once."""

import argparse
import asyncio
import json
import resource
import time
from collections import Counter

from benchmarks.engines.tokenmill import run, start_engine
from benchmarks.inputs import MODELS, model_folder, passages, tokenizer
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tests.support.server import free_port, running_server
from tokenmill.engine.request import Request

_STREAMS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 16, 128, 64
_CLIENTS = 1000


async def _stream(port: int, prompt: str, num_tokens: int) -> str:
    """`whole`, or what went wrong. A bare socket, since the client shares the server's cores."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": num_tokens, "ignore_eos": True}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\nConnection: close\r\n\r\n{content}".encode())
        lines = (await reader.read()).splitlines()
        writer.close()
    except OSError as error:
        return type(error).__name__
    events = [line[6:] for line in lines if line.startswith(b"data: ")]
    if events[-1:] != [b"[DONE]"]:
        return lines[0].decode() if lines else "no reply"
    usage = json.loads(events[-2]).get("usage", {})
    return "whole" if usage.get("completion_tokens") == num_tokens else "cut short"


async def _at_once(port: int, prompts: list[str], num_tokens: int) -> Counter[str]:
    return Counter(await asyncio.gather(*(_stream(port, each, num_tokens) for each in prompts)))


def openai_api(model: str, rounds: int) -> Figures:
    folder, port = model_folder(model), free_port()
    engine = start_engine(folder)

    def texts(count: int, length: int, seed: int) -> list[str]:
        return tokenizer(model).decode_batch(passages(model, count, length, seed))

    def in_process(seed: int) -> float:
        prompts = tokenizer(model).encode_batch(texts(_STREAMS, _PROMPT_TOKENS, seed))
        requests = [Request(tuple(each.ids), _OUTPUT_TOKENS) for each in prompts]
        return 1 / seconds_of(lambda: run(engine, requests))

    def over_http(seed: int) -> float:
        prompts, start = texts(_STREAMS, _PROMPT_TOKENS, seed), time.perf_counter()
        if (ends := asyncio.run(_at_once(port, prompts, _OUTPUT_TOKENS)))["whole"] != _STREAMS:
            raise RuntimeError(f"A stream went wrong: {ends}")
        return 1 / (time.perf_counter() - start)

    with running_server(folder, speculation=False, openai_port=port, openai_host="127.0.0.1"):
        over_http(-1), in_process(-1)
        yield "16 streams ÷ in process (target 0.9)", spread(ratios(over_http, in_process, rounds))

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * _CLIENTS), hard))
        prompts, start = texts(_CLIENTS, 8, 0), time.perf_counter()
        ends = asyncio.run(_at_once(port, prompts, 4))
        seconds, lost = time.perf_counter() - start, _CLIENTS - ends.pop("whole", 0)
        yield "Lost of 1,000 clients at once (target 0)", f"{lost} {dict(ends) or ''}".strip()
        yield "Seconds for them, with 8 tokens in and 4 out each", f"{seconds:.1f}"
    engine.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.openai_api", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name, value in openai_api(options.model, options.rounds):
        print(f"| {options.model} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
