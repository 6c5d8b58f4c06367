"""From `tokenmill predict` to its first token, over the time to import torch. Caches are warm.

python -m benchmarks.first_token FILE.gguf    # or a folder
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import ratios, spread
from tests.support.server import TOKENMILL, clean_environment

PREDICT = [*TOKENMILL, "predict", "-i", "prompt=Hello", "-i", "max_tokens=1", "-i", "seed=0"]
_TORCH = [sys.executable, "-c", "import torch; print(flush=True)"]
_TARGET = 2


def first_byte(command: list[str], model: Path) -> float:
    # Python's bytecode is one of the caches.
    environment = clean_environment(model=model) | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{command[:3]} printed nothing.")
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_token", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours = [first_byte(PREDICT, options.model)]

    def predict(_: int) -> float:
        ours.append(first_byte(PREDICT, options.model))
        return ours[-1]

    shares = ratios(predict, lambda _: first_byte(_TORCH, options.model), options.rounds)
    print(f"{spread(ours[1:])} s, {spread(shares)} times `import torch`; target {_TARGET}")


if __name__ == "__main__":
    main()
