"""Each feature through each entrypoint, small and large: `python -m benchmarks.entrypoints`.

A figure is the time until every stream has ended, over that of the plain requests at the head of
its group in Python. The prefix cache and speculation are off.
"""

import argparse
import http.client
import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.costly_requests import encode, random_schema
from benchmarks.inputs import MODELS, model_folder, passages, tokenizer
from benchmarks.timing import seconds_of, spread
from tests.support.adapters import random_factors, write_adapter
from tests.support.server import running_server
from tokenmill import LLM

_GROUPS = [(1, 16, 48), (16, 16, 24), (1, 64, 1), (1, 1024, 1)]
"""Requests, and the tokens of each one's prompt and answer."""
_ENDLESS = {"type": "array", "items": {"type": "string"}, "minItems": 100}
_OF_ANSWERS = {
    "plain": lambda _: {},
    "20 logprobs": lambda _: {"logprobs": 20},
    "penalties and stops": lambda _: {"frequency_penalty": 1, "stop": ["zqx", "xqz"]},
    "a known schema": lambda _: {"json_schema": _ENDLESS},
    "an adapter": lambda _: {"lora": "one"},
}
_OF_PROMPTS = {
    "plain": lambda _: {},
    "prompt_logprobs": lambda _: {"prompt_logprobs": True},
    "a new schema of 5 properties": lambda rng: {"json_schema": random_schema(rng, 5)},
    "a new schema of 1,000": lambda rng: {"json_schema": random_schema(rng, 1000)},
    "an adapter": lambda _: {"lora": "one"},
}


def _in_python(llm, inputs):
    assert list(llm.stream(**inputs))


def _over_http(port, is_cog, inputs):
    # As plain text, a constrained answer that is cut short is an error.
    shape = {"output_format": "jsonl"} if is_cog and "json_schema" in inputs else {}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", *encode(inputs | shape, is_cog, is_stream=True))
        reply = connection.getresponse().read()
    assert (b'"succeeded"' if is_cog else b'"finish_reason":"length"') in reply, reply[-500:]


def _time_group(model, doors, group, options):
    count, prompt_tokens, length = group
    features = _OF_ANSWERS if length > 1 else _OF_PROMPTS
    texts = tokenizer(model).decode_batch(passages(model, count, prompt_tokens))
    rng, lengths = random.Random(str(group)), {"min_tokens": length, "max_tokens": length}

    def seconds(name, send):
        inputs = lengths | {"seed": 0, "temperature": 0.7, "top_p": 0.95} | features[name](rng)
        requests = [inputs | {"messages": [{"role": "user", "content": text}]} for text in texts]
        return seconds_of(lambda: list(callers.map(send, requests)))

    with ThreadPoolExecutor(count) as callers:
        for name in features:
            label = f"{count} × {prompt_tokens} + {length} | {name}"
            if not re.search(options.only, label):
                continue
            plain, shares = [], {door: [] for door in doors}
            for _ in range(options.rounds):
                plain.append(seconds("plain", doors["Python"]))
                for door, send in doors.items():
                    shares[door].append(seconds(name, send) / plain[-1])
            cells = [spread(plain, ".3f"), *map(spread, shares.values())]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.entrypoints", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern that a row's start must match")
    options = parser.parse_args()
    folder = model_folder(options.model)
    with tempfile.TemporaryDirectory() as loras:
        settings = {"prefix_cache": False, "speculation": False, "lora_dir": loras}
        with LLM(folder, **settings) as llm, running_server(folder, **settings) as server:
            shapes = {m: s for m, s in llm._service.model_info.adapter_shapes.items() if "." in m}
            write_adapter(Path(loras, "one"), random_factors(shapes, 16), lora_alpha=1)
            doors = {
                "Python": partial(_in_python, llm),
                "Cog": partial(_over_http, server.port, True),
                "OpenAI": partial(_over_http, server.port, False),
            }
            first = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
            for send in doors.values():
                send(first | {"lora": "one", "json_schema": _ENDLESS})
            print(f"| Requests | Feature | Plain, s | {' | '.join(doors)} |\n{'|---' * 6}|")
            for group in _GROUPS:
                _time_group(options.model, doors, group, options)


if __name__ == "__main__":
    main()
