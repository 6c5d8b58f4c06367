"""16 requests through transformers' layers: batched, against one at a time."""

import argparse
import logging
from contextlib import ExitStack

from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import seconds_of
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.fallback.loader import open_fallback
from tokenmill.models.fallback.model import BatchedModel
from tokenmill.models.fallback.plan import make_plan
from tokenmill.models.options import ModelOptions

_PROMPT_TOKENS = 128


def run(model: str, is_batched: bool, count: int, length: int) -> tuple[float, list[list[int]]]:
    """Output tokens a second, prompts included, and the tokens."""
    folder, options = (
        model_folder(model),
        ModelOptions(BackendOptions(batch_invariant=not is_batched)),
    )
    checkpoint = open_checkpoint(folder)
    plan = make_plan(folder, checkpoint.config, options, "the benchmark asks for it")
    served = open_fallback(folder, plan, checkpoint, options)
    if isinstance(served, BatchedModel) != is_batched:
        raise RuntimeError(served.info.description)
    answers: list[list[int]] = []

    def answer(prompts: list[list[int]], max_tokens: int) -> None:
        generations = engine.submit_all(Request(tuple(each), max_tokens) for each in prompts)
        answers[:] = [[t.id for update in each for t in update.tokens] for each in generations]

    with ExitStack() as stack:
        engine = Engine(served, EngineOptions(prefix_cache=False, speculation=False))
        stack.callback(engine.shutdown)
        answer(passages(model, 2, _PROMPT_TOKENS, seed=1), 2)
        seconds = seconds_of(lambda: answer(passages(model, count, _PROMPT_TOKENS), length))
    return sum(map(len, answers)) / seconds, answers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fallback", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--output-tokens", type=int, default=64)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    (batched, ours), (single, theirs) = (
        run(options.model, is_batched, options.requests, options.output_tokens)
        for is_batched in (True, False)
    )
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(
        f"| {options.model} | {options.requests} × {_PROMPT_TOKENS} | batched {batched:.1f} "
        f"| single {single:.1f} | {batched / single:.2f}× | {same} answers are the same |"
    )


if __name__ == "__main__":
    main()
