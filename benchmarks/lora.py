"""What adapters cost: in use, when none is, and to a stream while they load."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import torch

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
_KINDS = ("plain", "DoRA", "tables", "tokens")
"""The last two also adapt the embedding and the head, with factors or with trained rows."""
_PROMPT_TOKENS = 128


def lora(model: str, rounds: int, num_tokens: int = 128) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        settings = read_settings(
            backend="cpu", prefix_cache=False, speculation=False, lora_dir=folder
        )
        with closing(Service(model_folder(model), settings)) as service:
            for kind, seed in product(_KINDS, range(_ADAPTERS)):
                _write(Path(folder, f"{kind} {seed}"), kind, service, seed)
            for kind in ("plain", "DoRA"):
                yield from _loading(service, model, kind)
            yield from _rates(service, model, rounds, num_tokens)


def _write(folder: Path, kind: str, service: Service, seed: int) -> None:
    info, prefix = service.model_info, "base_model.model.model."
    shapes = {m: s for m, s in info.adapter_shapes.items() if "." in m or kind == "tables"}
    tensors = random_factors(shapes, _RANK, seed, prefix)
    if kind == "DoRA":
        tensors |= {
            f"{prefix}{m}.lora_magnitude_vector": torch.ones(s[0]) for m, s in shapes.items()
        }
    if kind == "tokens":
        rows = torch.randn(4, info.hidden_size) / 8
        tensors[f"{prefix}embed_tokens.token_adapter.trainable_tokens_delta"] = rows
    config = {"use_dora": kind == "DoRA", "trainable_token_indices": [3, 4, 5, 6]}
    write_adapter(folder, tensors, lora_alpha=1, **config)


def _load(service: Service, kind: str, seed: int) -> AdapterRequest:
    loaded = service.generator_for().loras.get(f"{kind} {seed}")
    return AdapterRequest(loaded.prepared, loaded.digest)


def _loading(service: Service, model: str, kind: str) -> Figures:
    [prompt] = passages(model, 1, _PROMPT_TOKENS)
    generation = service.generator_for().engine.submit(Request(tuple(prompt), 2000))
    with ThreadPoolExecutor(1) as reader:
        stream = reader.submit(read, generation)
        time.sleep(1)
        started = time.perf_counter()
        seconds = [seconds_of(partial(_load, service, kind, seed)) for seed in range(_ADAPTERS)]
        generation.cancel()
    gaps = [(end, end - start) for (_, start), (_, end) in pairwise(stream.result())]
    usual = median(gap for end, gap in gaps if end < started)
    longest = max(gap for end, gap in gaps if end >= started)
    yield f"Seconds to load an adapter, {kind}", spread(seconds)
    yield "A stream's longest gap meanwhile", f"{longest * 1e3:.0f} ms, against {usual * 1e3:.0f}"


def _rates(service: Service, model: str, rounds: int, num_tokens: int) -> Figures:
    prompts = list(map(tuple, passages(model, _REQUESTS, _PROMPT_TOKENS)))
    plain = [Request(prompt, num_tokens) for prompt in prompts]
    without_slots = start_engine(model_folder(model))
    works = {
        "base": partial(run, without_slots, plain),
        "No adapter in use": partial(run, service.generator_for().engine, plain),
    }
    for kind in _KINDS:
        adapted = [
            Request(prompt, num_tokens, adapter=_load(service, kind, index % _ADAPTERS))
            for index, prompt in enumerate(prompts)
        ]
        name = f"{_REQUESTS} requests over {_ADAPTERS} adapters, {kind}"
        works[name] = partial(run, service.generator_for().engine, adapted)
    for engine in (without_slots, service.generator_for().engine):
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
