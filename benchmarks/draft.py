"""What a draft model gains: `python -m benchmarks.draft`.

One model is served twice, with and without the draft, and the two take turns at the same open
questions. A time is that of the whole request, prompt included. The answers must be the same.
"""

import argparse
import time
from typing import Any

from benchmarks.inputs import QUESTIONS
from benchmarks.timing import spread
from tokenmill import LLM

_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "minLength": 400}},
    "required": ["answer"],
}
_LONG_TEXT = " ".join(f"Shelf {n} holds {n * 37 % 101} books." for n in range(150))
"""About 2,000 tokens. The prefix cache holds them, so that the answer is what is timed."""
_WORKLOADS: dict[str, tuple[int, dict[str, Any]]] = {
    "greedy": (1, {"temperature": 0}),
    "sampled": (1, {}),
    "schema": (1, {"json_schema": _SCHEMA}),
    "long": (1, {"system_prompt": _LONG_TEXT}),
    "four": (4, {}),
    "crowd": (16, {"temperature": 0}),
}
"""How many requests run at once, and their other inputs."""


def _timed(llm: LLM, requests: list[dict[str, Any]]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    results = llm.batch(requests)
    seconds = time.perf_counter() - start
    if errors := [each.error for each in results if each.error]:
        raise RuntimeError(errors[0])
    return seconds, [each.text for each in results]


def _row(name: str, plain: LLM, drafting: LLM, rounds: int, num_tokens: int) -> str:
    size, sampling = _WORKLOADS[name]
    engine = drafting._service.generator_for().engine
    for llm in (plain, drafting):
        llm.generate(prompt="Hello", max_tokens=4, **sampling)
    before, seconds = engine.stats(), {plain: [], drafting: []}
    for round_ in range(rounds):
        requests = [
            {"prompt": QUESTIONS[seed % len(QUESTIONS)], "seed": seed, "max_tokens": num_tokens}
            | sampling
            for seed in range(round_ * size, (round_ + 1) * size)
        ]
        answers = []
        for llm in (plain, drafting) if round_ % 2 else (drafting, plain):
            taken, texts = _timed(llm, requests)
            seconds[llm].append(taken)
            answers.append(texts)
        if answers[0] != answers[1]:
            raise RuntimeError("The draft model changed an answer.")
    after = engine.stats()
    made = after.output_tokens - before.output_tokens
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    without, with_ = sum(seconds[plain]), sum(seconds[drafting])
    gains = [a / b for a, b in zip(seconds[plain], seconds[drafting], strict=True)]
    return (
        f"| {name} | {made / without:.1f} | {made / with_:.1f} | {without / with_:.2f} | "
        f"{spread(gains)} | {accepted} of {drafted} | {accepted / made:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.draft", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    settings = {"quantize": options.quantize, "prefix_cache": "long" in options.workloads}
    with (
        LLM(options.model, draft_model="none", **settings) as plain,
        LLM(options.model, draft_model=options.draft, **settings) as drafting,
    ):
        if copy := drafting._service.generator_for().draft_copy:
            copy.is_settled.wait()
        print(
            "| Workload | Tokens/s | With the draft | Gain | By round | Accepted | Of the output |"
        )
        print("|---" * 7 + "|")
        for name in options.workloads:
            print(_row(name, plain, drafting, options.rounds, options.tokens), flush=True)


if __name__ == "__main__":
    main()
