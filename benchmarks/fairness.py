"""What letting short requests go first costs a long prompt: `python -m benchmarks.fairness`."""

import argparse
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from statistics import median
from unittest.mock import patch

from benchmarks.engines.tokenmill import start_engine
from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tokenmill.engine import pacing
from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request

_LONG, _SHORT = 2000, 35
_FLOW_CALLERS = 32


def fairness(model: str, rounds: int) -> Figures:
    engine = start_engine(model_folder(model))
    shorts = (Request(tuple(passages(model, 1, _SHORT, seed)[0]), 1) for seed in count())

    lone, quiet = Request(tuple(passages(model, 1, _LONG)[0]), 1), []

    def with_short_steps(_: int) -> float:
        quiet.append(_wait(engine, lone))
        return 1 / quiet[-1]

    def with_largest_steps(_: int) -> float:
        with patch.multiple(pacing, _PREFILL_STEP_SECONDS=60.0, _LONGEST_STEP_SECONDS=60.0):
            return 1 / _wait(engine, lone)

    speeds = ratios(with_short_steps, with_largest_steps, rounds)
    yield "A lone prompt's speed ÷ its speed in the largest steps", spread(speeds)
    slowdown = _wait_in_a_flow(engine, lone, shorts) / median(quiet)
    yield f"Its time among {_FLOW_CALLERS} callers of short requests ÷ alone", f"{slowdown:.2f}"
    engine.shutdown()


def _wait(engine: Engine, request: Request) -> float:
    return seconds_of(lambda: list(engine.submit(request)))


def _wait_in_a_flow(engine: Engine, long: Request, shorts: Iterator[Request]) -> float:
    start, generation = time.monotonic(), engine.submit(long)
    flow = deque(engine.submit(next(shorts)) for _ in range(_FLOW_CALLERS))
    while generation.first_token_at is None:
        list(flow.popleft())
        flow.append(engine.submit(next(shorts)))
    return generation.first_token_at - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--model", choices=["135M", "360M"], default="135M")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"| {MODELS[options.model]} | Median (least–most) |\n|---|---|")
    for name, value in fairness(options.model, options.rounds):
        print(f"| {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
