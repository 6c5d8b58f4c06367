"""What sampling, the prefix cache, speculation and constraints cost or save, in process."""

import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from benchmarks.engines.tokenmill import read, run, start_engine
from benchmarks.inputs import model_folder, passages, tokenizer
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

_QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before adopting a dog?",
    "Explain how vaccines work.",
    "Describe the city of Lisbon to a visitor.",
]
_SCHEMA = {
    "type": "object",
    "properties": {
        "sentences": {"type": "array", "items": {"type": "string"}, "minItems": 30},
    },
    "required": ["sentences"],
}


def features(model: str, rounds: int) -> Figures:
    folder = model_folder(model)
    engine = start_engine(folder, prefix_cache=True)
    yield from _prefix(engine, model, rounds)
    engine.shutdown()
    engine = start_engine(folder)
    yield from _sampling(engine, model, rounds)
    yield from _long_prompt_joins(engine, model, rounds)
    engine.shutdown()

    plain, guessing = (
        Service(folder, Settings(prefix_cache=False, speculation=each)) for each in (False, True)
    )
    with closing(plain), closing(guessing):
        yield from _speculation(plain, guessing, model, rounds)
        yield from _constraint(plain, rounds)


def _sampling(engine: Engine, model: str, rounds: int) -> Figures:
    def rate(count: int, sampling: SamplingParams, seed: int) -> float:
        prompts = passages(model, count, 128, seed)
        requests = [Request(tuple(each), 64, sampling=sampling, seed=seed) for each in prompts]
        return 1 / seconds_of(lambda: run(engine, requests))

    for count in (1, 16):
        sampled, greedy = (
            partial(rate, count, each) for each in (SamplingParams(0.7, 0.95), SamplingParams())
        )
        yield f"Default sampling ÷ greedy, {count} at once", spread(ratios(sampled, greedy, rounds))


def _long_prompt_joins(engine: Engine, model: str, rounds: int) -> Figures:
    waits = []
    for seed in range(min(rounds, 3)):
        generations = [
            engine.submit(Request(tuple(p), 4000)) for p in passages(model, 8, 128, seed)
        ]
        streams = [iter(each) for each in generations]
        for stream in streams:
            next(stream)
        joiner = engine.submit(Request(tuple(passages(model, 1, 4096, seed)[0]), 1))
        times = [time.perf_counter()]
        while joiner.first_token_at is None:
            for stream in streams:
                next(stream)
            times.append(time.perf_counter())
        for generation in generations:
            generation.cancel()
        waits.append(1000 * np.diff(times).max())
    yield "Longest wait of 8 streams while 4096 tokens join, ms", spread(waits, ".0f")


def _prefix(engine: Engine, model: str, rounds: int) -> Figures:
    def first_token(prompt: list[int]) -> float:
        return seconds_of(lambda: read(engine.submit(Request(tuple(prompt), 1))))

    gains = []
    for seed in range(min(rounds, 3)):
        (system,) = passages(model, 1, 2000, seed)
        cold, warm = (first_token(system + each) for each in passages(model, 2, 24, seed))
        gains.append(cold / warm)
    yield "First token, new ÷ seen system prompt of 2000 tokens", spread(gains, ".0f")


def _predict(service: Service, **inputs: Any) -> tuple[str, float]:
    prediction = Prediction(service)
    text = "".join(delta.text for _, delta in prediction.deltas(prediction.validate(inputs)))
    return text, prediction.metrics["tokens_per_second"]


def _speculation(plain: Service, guessing: Service, model: str, rounds: int) -> Figures:
    def editing(seed: int) -> dict[str, Any]:
        text = tokenizer(model).decode(passages(model, 1, 160, seed)[0])
        prompt = (
            f"Original text:\n{text}\n\nThe same text, with its spelling corrected:\n{text[:30]}"
        )
        return {"prompt": prompt, "prompt_template": "{prompt}", "temperature": 0}

    def open_ended(seed: int) -> dict[str, Any]:
        return {"prompt": _QUESTIONS[seed % len(_QUESTIONS)], "seed": seed}

    for name, inputs in (("editing", editing), ("open questions", open_ended)):
        texts: dict[int, str] = {}

        def rate(service: Service, seed: int, inputs: Any = inputs, texts: Any = texts) -> float:
            text, tokens_per_second = _predict(service, max_tokens=150, **inputs(seed))
            if texts.setdefault(seed, text) != text:
                raise AssertionError("Speculation changed the output.")
            return tokens_per_second

        gains = ratios(partial(rate, guessing), partial(rate, plain), rounds)
        yield f"Speculation on ÷ off, {name}", spread(gains)


def _constraint(service: Service, rounds: int) -> Figures:
    def rate(seed: int, **inputs: Any) -> float:
        prompt = _QUESTIONS[seed % len(_QUESTIONS)]
        lengths = {"min_tokens": 100, "max_tokens": 100}
        return _predict(service, prompt=prompt, seed=seed, **lengths, **inputs)[1]

    constrained = partial(rate, json_schema=_SCHEMA)
    constrained(0)
    yield "JSON schema ÷ free text", spread(ratios(constrained, rate, rounds))
