"""What adapters cost: in use, when none is, and to a stream while they load."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.engines.tokenmill import read, run, start_engine
from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import Figures, seconds_of, spread
from tests.support.adapters import random_factors, write_adapter
from tokenmill.engine.request import AdapterRequest, Request
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings

_REQUESTS = 16
_ADAPTERS = 8
_RANK = 16
_PROMPT_TOKENS = 128


def lora(model: str, rounds: int, num_tokens: int = 128) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        settings = read_settings(
            backend="cpu", prefix_cache=False, speculation=False, lora_dir=folder
        )
        with closing(Service(model_folder(model), settings)) as service:
            for seed in range(_ADAPTERS):
                factors = random_factors(service.model_info.adapter_shapes, _RANK, seed)
                write_adapter(Path(folder, str(seed)), factors, lora_alpha=1)
            yield from _loading(service, model)
            yield from _rates(service, model, rounds, num_tokens)


def _loading(service: Service, model: str) -> Figures:
    [prompt] = passages(model, 1, _PROMPT_TOKENS)
    generation = service.engine.submit(Request(tuple(prompt), 2000))
    with ThreadPoolExecutor(1) as reader:
        stream = reader.submit(read, generation)
        time.sleep(1.5)
        started = time.perf_counter()
        seconds = [seconds_of(partial(service.loras.get, name)) for name in service.loras.names()]
        generation.cancel()
    gaps = [(end, end - start) for (_, start), (_, end) in pairwise(stream.result())]
    usual = median(gap for end, gap in gaps if end < started)
    longest = max(gap for end, gap in gaps if end >= started)
    yield "Seconds to load an adapter", spread(seconds)
    yield "A stream's longest gap meanwhile", f"{longest * 1e3:.0f} ms, against {usual * 1e3:.0f}"


def _rates(service: Service, model: str, rounds: int, num_tokens: int) -> Figures:
    loaded = map(service.loras.get, service.loras.names())
    adapters = [AdapterRequest(each.prepared, each.digest) for each in loaded]
    prompts = list(map(tuple, passages(model, _REQUESTS, _PROMPT_TOKENS)))
    plain = [Request(prompt, num_tokens) for prompt in prompts]
    adapted = [
        Request(prompt, num_tokens, adapter=adapters[i % _ADAPTERS])
        for i, prompt in enumerate(prompts)
    ]
    without_slots = start_engine(model_folder(model))
    works = {
        "base": partial(run, without_slots, plain),
        f"{_REQUESTS} requests over {_ADAPTERS} adapters": partial(run, service.engine, adapted),
        "No adapter in use": partial(run, service.engine, plain),
    }
    for engine in (without_slots, service.engine):
        run(engine, [Request(prompt[:8], 2) for prompt in prompts])
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for round_ in range(rounds):
        for name in reversed(works) if round_ % 2 else works:
            seconds[name].append(seconds_of(works[name]))
    without_slots.shutdown()
    base = seconds.pop("base")
    for name, own in seconds.items():
        shares = [theirs / ours for theirs, ours in zip(base, own, strict=True)]
        yield f"{name} ÷ an engine without slots", spread(shares)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    options = parser.parse_args()
    for name, value in lora(options.model, options.rounds, options.tokens):
        print(f"| {options.model} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
