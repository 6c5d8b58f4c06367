"""Keeps one engine loaded, and runs each workload that arrives on stdin as a line of JSON.

It imports only the engine's own adapter, since peers live in another environment.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Protocol

Stream = list[tuple[int, float]]
"""Each output token's id, and when it was seen on `time.perf_counter`'s clock."""


class Adapter(Protocol):
    """May also have `prepare(num_sequences, length)`, which is called before the clock starts,
    and `score(text)`, which gives the logprob of each token after the first."""

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        """Greedily, all at once, and exactly `num_tokens` for each prompt."""


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def main() -> None:
    # Engines print as they like; the answers keep the real stdout to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.engines.{sys.argv[1]}")
    adapter: Adapter = module.Adapter(**json.loads(sys.argv[2]))
    print("{}", file=answers)
    for line in sys.stdin:
        prompts, num_tokens = json.loads(line)
        if not num_tokens:
            print(json.dumps({"logprobs": list(map(adapter.score, prompts))}), file=answers)
            continue
        if prepare := getattr(adapter, "prepare", None):
            prepare(len(prompts), len(prompts[0]) + num_tokens)
        # Resets the peak, so that each workload reports its own.
        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        streams = adapter.generate(prompts, num_tokens)
        answer = {
            "ids": [[token for token, _ in stream] for stream in streams],
            "times": [[seen - start for _, seen in stream] for stream in streams],
            "peak_bytes": peak_resident_bytes(),
        }
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
