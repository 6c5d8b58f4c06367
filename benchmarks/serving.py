"""The whole product from outside: Cog's server under load, its memory, and the time to start."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.engines.tokenmill import run, start_engine
from benchmarks.first_token import PREDICT, first_byte
from benchmarks.inputs import model_folder, passages, tokenizer
from benchmarks.limits import cache_bytes_per_token
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tests.support.server import running_server
from tokenmill.engine.request import Request

_CALLERS = 16
_TRANSFORMERS_FIRST_TOKEN = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
chat = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def serving(model: str, rounds: int) -> Figures:
    yield from _over_http(model, rounds)
    folder = model_folder(model)
    theirs = [sys.executable, "-c", _TRANSFORMERS_FIRST_TOKEN, str(folder)]
    shares = ratios(
        lambda _: first_byte(PREDICT, folder), lambda _: first_byte(theirs, folder), rounds
    )
    yield "Process start to first token ÷ transformers'", spread(shares)


def _over_http(model: str, rounds: int) -> Figures:
    folder = model_folder(model)
    engine = start_engine(folder)
    options = {"prompt_template": "{prompt}", "temperature": 0, "min_tokens": 64, "max_tokens": 64}

    def texts(seed: int) -> list[str]:
        return tokenizer(model).decode_batch(passages(model, _CALLERS, 128, seed))

    def in_process(seed: int) -> float:
        requests = [
            Request(tuple(each.ids), 64) for each in tokenizer(model).encode_batch(texts(seed))
        ]
        return 1 / seconds_of(lambda: run(engine, requests))

    with (
        running_server(folder, speculation=False) as server,
        ThreadPoolExecutor(_CALLERS) as callers,
    ):

        def call(text: str) -> None:
            result = server.stream(prompt=text, **options).finish()
            if result.metrics.get("output_token_count") != 64:
                raise RuntimeError(f"A prediction went wrong: {result.error}")

        def over_http(seed: int) -> float:
            prompts = texts(seed)
            return 1 / seconds_of(lambda: list(callers.map(call, prompts)))

        over_http(-1), in_process(-1)
        yield "16 callers with SSE ÷ in process", spread(ratios(over_http, in_process, rounds))

        resident = sum(process.memory_info().rss for process in server.processes())
        weights = (folder / "model.safetensors").stat().st_size
        # The prefix cache has kept the pages of every round, and of the warm-up.
        held = (rounds + 1) * _CALLERS * (128 + 64) * cache_bytes_per_token(model)
        rest = (resident - weights - held) / 1e6
        yield "Server's memory, less weights and pages, MB", f"{rest:.0f}"
        before = _cpu_seconds(server)
        time.sleep(3)
        yield "CPU seconds in 3 idle seconds", f"{_cpu_seconds(server) - before:.2f}"
    engine.shutdown()


def _cpu_seconds(server: object) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.processes())
