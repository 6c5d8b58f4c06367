"""How much of their history conversations get from the cache: `python -m benchmarks.conversations`.

They take turns, which is the worst order for a cache that evicts the oldest first.
"""

import argparse
import random

from tokenmill import LLM

_TOKENS_PER_TURN = 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=2)
    options, rng = parser.parse_args(), random.Random(0)

    def some_tokens(count: int) -> list[int]:
        return rng.choices(range(100, 10_000), k=count)

    histories = [some_tokens(options.tokens) for _ in range(options.conversations)]
    with LLM(options.model) as llm:
        for turn in range(1 + options.turns):
            num_history, num_cached = sum(map(len, histories)), 0
            for history in histories:
                history += some_tokens(_TOKENS_PER_TURN)
                result = llm.generate(prompt_token_ids=history, max_tokens=1)
                num_cached += result.metrics["cached_token_count"]
            print(f"Turn {turn + 1}: {num_cached / num_history:.1%} from the cache", flush=True)


if __name__ == "__main__":
    main()
