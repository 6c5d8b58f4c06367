"""Quantized safetensors checkpoints of one model: their speed beside our own rounding, and memory.

python -m benchmarks.formats speed FOLDER ... [--model 135M]
python -m benchmarks.formats memory FOLDER ...
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.engines.tokenmill import Adapter
from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.quantized import serve
from benchmarks.timing import Figures, seconds_of
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.machine import available_threads

_ROUNDS = 3


def speed(model: str, folders: list[Path]) -> Figures:
    """Each round runs every engine once."""
    threads, own = available_threads(), ("int4", "int8")
    engines = {kind: Adapter(str(model_folder(model)), threads, kind) for kind in own}
    engines |= {str(folder): Adapter(str(folder), threads) for folder in folders}
    workloads = {"decode": (passages(model, 1, 4), 48), "prefill": (passages(model, 1, 256), 1)}
    for workload, arguments in workloads.items():
        seconds = defaultdict(list)
        for _ in range(_ROUNDS):
            for name, engine in engines.items():
                seconds[name].append(seconds_of(partial(engine.generate, *arguments)))
        for name in map(str, folders):
            leads = (zip(seconds[kind], seconds[name], strict=True) for kind in own)
            first, second = (median(a / b for a, b in pairs) for pairs in leads)
            yield f"{name}, {workload}", f"{first:.2f} of int4's speed, {second:.2f} of int8's"


def memory(model: str, folders: list[Path]) -> Figures:
    """Beyond a server that has a tiny model behind the same tokenizer."""
    with TemporaryDirectory() as scratch:
        tiny = save_tiny_model(Path(scratch), tokenizer_from=model_folder(model), hidden_size=8)
        empty = serve(tiny)[0]
    for folder in folders:
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        yield (
            f"{folder}, {size / 1e6:.0f} MB",
            f"{(serve(folder)[0] - empty) / size:.2f} times that",
        )


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    options = parser.parse_args()
    for name, value in parts[options.part](options.model, options.folders):
        print(f"| {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
