"""A tuned model forced through transformers' layers: its speed as a share of the tuned path's.

Neither side speculates. Exits non-zero if a share is below the target.
"""

import argparse
import logging
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import ratios, seconds_of, spread
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.fallback.loader import open_fallback
from tokenmill.models.fallback.plan import make_plan
from tokenmill.models.loader import load_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import Model

_TARGET = 0.6
_LOADS = {"one": (1, 8, 24), "sixteen": (16, 8, 12), "prompt": (1, 1000, 1)}
"""Requests, and each one's prompt and output tokens."""


def force_fallback(path: Path, options: ModelOptions, is_alone: bool = False) -> Model:
    """Also prints what loading adds to the process, against the size of the stored weights."""
    checkpoint = open_checkpoint(path)
    plan = make_plan(checkpoint.config, options, "the benchmark asks for it")
    plan = replace(plan, why_single="the benchmark asks for it") if is_alone else plan
    before, _ = _resident_bytes()
    model = open_fallback(plan, checkpoint, options)
    stored = sum(each.num_bytes for each in checkpoint.tensors.values())
    after, peak = ((each - before) / stored for each in _resident_bytes())
    print(f"{model.info.description}\nMemory ÷ file: {after:.2f}, and {peak:.2f} at the peak")
    return model


def _resident_bytes() -> list[int]:
    """Now, and at the most."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return [1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM")]


def compare(model: str, engines: list[Engine], load: str, rounds: int) -> float:
    count, prompt_tokens, output_tokens = _LOADS[load]
    seconds: dict[Engine, list[float]] = {engine: [] for engine in engines}

    def time(engine: Engine, round_: int) -> float:
        prompts = passages(model, count, prompt_tokens, seed=round_)
        requests = [Request(tuple(each), output_tokens) for each in prompts]
        taken = seconds_of(lambda: [[*each] for each in engine.submit_all(requests)])
        seconds[engine].append(taken)
        return taken

    tuned, forced = engines
    shares = ratios(lambda at: time(tuned, at), lambda at: time(forced, at), rounds)
    times = " | ".join(f"{median(each):.2f} s" for each in seconds.values())
    print(f"| {model} | {load} | {times} | {spread(shares)} |", flush=True)
    return median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fallback", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="360M")
    parser.add_argument("--file", type=Path, help="a quantized copy of the model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--alone", action="store_true", help="one request at a time")
    parser.add_argument("--loads", nargs="+", choices=list(_LOADS), default=list(_LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    path, options = given.file or model_folder(given.model), ModelOptions(quantize=given.quantize)
    forced = force_fallback(path, options, given.alone)
    models = load_model(path, options), forced
    settings = EngineOptions(kv_cache_tokens=4096, prefix_cache=False, speculation=False)
    with ExitStack() as stack:
        engines = [Engine(each, settings) for each in models]
        for engine in engines:
            stack.callback(engine.shutdown)
            [*engine.submit(Request(tuple(passages(given.model, 1, 40)[0]), 4))]
        shares = [compare(given.model, engines, load, given.rounds) for load in given.loads]
    sys.exit(min(shares) < _TARGET)


if __name__ == "__main__":
    main()
