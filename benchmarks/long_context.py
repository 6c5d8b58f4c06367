"""A step far into a context, against the machine's limits: `python -m benchmarks.long_context`.

The model's positions are extended, and the cache holds zeros, which take as long as any numbers.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.inputs import MODELS, model_folder
from benchmarks.limits import cache_bytes_per_token, measure_limits
from benchmarks.timing import seconds_of
from tests.support.probes import batch_of
from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import PAGE_SIZE, SamplingMetadata, SamplingParams
from tokenmill.models.loader import ModelOptions, load_model

_LENGTH = 16_384
_PAGES = range(_LENGTH // PAGE_SIZE)
_PROMPT_ROWS = 128


def _extended(name):
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((model_folder(name) / "config.json").read_text())
        config["max_position_embeddings"] = _LENGTH
        Path(folder, "config.json").write_text(json.dumps(config))
        for file in model_folder(name).glob("model*"):
            Path(folder, file.name).symlink_to(file)
        model = load_model(Path(folder), ModelOptions(BackendOptions("cpu")))
    model.open_cache(len(_PAGES))
    # A page that was never written would be read from the processor's cache.
    for first in _PAGES[::64]:
        model.launch(batch_of([(0, 1)] * 64, [[first + i] for i in range(64)], []), [])()
    return model


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    name = parser.parse_args().model
    model, limits = _extended(name), measure_limits(available_threads(), repeats=1)

    def seconds(position, rows, repeats):
        batch = batch_of([(position, rows)], [_PAGES], [rows - 1])
        step = partial(model.launch, batch, [SamplingMetadata(SamplingParams())])
        return min(seconds_of(lambda: step()()) for _ in range(repeats))

    print(limits.describe(available_threads()))
    for position in 2000, 16_000:
        near, far = (seconds(at, 1, 20) for at in (0, position))
        rate = position * cache_bytes_per_token(name) / (far - near)
        print(
            f"A token at {position}: {far * 1e3:.1f} ms, and {near * 1e3:.1f} at 0. The cache is "
            f"read at {rate / limits.bytes_per_second:.0%} of the limit."
        )
        near, far = (seconds(at, _PROMPT_ROWS, 3) for at in (0, position))
        rate = position * _PROMPT_ROWS * 2 * model.architecture.sizes.attention_cost / (far - near)
        print(
            f"{_PROMPT_ROWS} of a prompt: {far * 1e3:.0f} ms, and {near * 1e3:.0f} at 0. Attention "
            f"multiplies at {rate / 1e9:.0f} GFLOP/s."
        )


if __name__ == "__main__":
    main()
