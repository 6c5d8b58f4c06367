"""A whole request with a picture, beside transformers; and what it costs a running stream.

python -m benchmarks.vision [--size 400x90] [--runs 3] [--only requests|streams|reading|tower]
"""

import argparse
import base64
import io
import itertools
import statistics
import threading
import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.timing import ratios, seconds_of, spread
from tests.support.hub import model_folder
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.backends.machine import available_threads
from tokenmill.models.vision.encoder import Encoder
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

QUESTION = "Describe this picture."
OUTPUT_TOKENS = 32


def new_pictures(width, height):
    """JPEG files that all differ, so that no cache helps."""
    for seed in itertools.count():
        blots = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(blots).resize((width, height)).save(file, "JPEG")
        yield file.getvalue()


def ask_tokenmill(service, picture, num_tokens=OUTPUT_TOKENS):
    prediction = Prediction(service)
    inputs = {
        "image": "data:image/jpeg;base64," + base64.b64encode(picture).decode(),
        "prompt": QUESTION,
        "temperature": 0,
        "min_tokens": num_tokens,
        "max_tokens": num_tokens,
    }
    return "".join(prediction.stream(prediction.validate(inputs)))


class Transformers:
    def __init__(self, folder, device):
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        # Where bf16 is emulated, float32 is several times quicker.
        has_bf16 = device == "cuda" or runnable_paths()[0].has_bf16
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.bfloat16 if has_bf16 else torch.float32
        ).to(device)

    def ask(self, picture):
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [Image.open(io.BytesIO(picture))]
        inputs = self._processor(images=images, text=text, return_tensors="pt")
        output = self._model.generate(
            **inputs.to(self._model.device),
            do_sample=False,
            min_new_tokens=OUTPUT_TOKENS,
            max_new_tokens=OUTPUT_TOKENS,
        )
        return self._processor.decode(output[0, -OUTPUT_TOKENS:])


def stream_gaps_during(service, action):
    """The waits between a running stream's tokens while `action` runs, and the action's time."""
    length = service.limits.context_length // 2
    inputs = {"prompt": "Tell a story.", "seed": 0, "min_tokens": length, "max_tokens": length}
    generator = service.generator_for()
    generation = generator.engine.submit(generator.processor.validate(inputs).request)
    updates = iter(generation)
    next(updates)
    arrivals = [time.perf_counter()]
    reader = threading.Thread(target=lambda: arrivals.extend(time.perf_counter() for _ in updates))
    reader.start()
    seconds = seconds_of(action)
    generation.cancel()
    reader.join()
    return np.diff(arrivals), seconds


def compare_requests(service, peer, pictures, num_runs):
    times = {"Tokenmill": [], "transformers": []}
    for picture in itertools.islice(pictures, num_runs + 1):
        times["Tokenmill"].append(seconds_of(partial(ask_tokenmill, service, picture)))
        times["transformers"].append(seconds_of(partial(peer.ask, picture)))
        print(", ".join(f"{name} {seconds[-1]:.2f} s" for name, seconds in times.items()))
    medians = {}
    print("Medians, without the first run:")
    for name, (_, *rest) in times.items():
        medians[name] = statistics.median(rest)
        print(f"{name}: {medians[name]:.2f} s ({min(rest):.2f} to {max(rest):.2f})")
    print(f"Tokenmill takes {medians['Tokenmill'] / medians['transformers']:.0%} of the time")


def compare_towers(service, folder, pictures, num_runs):
    """The time to the first token, with the tower in torch and on our kernels."""
    with patch.object(Encoder, "_replace_layers", return_value=None):
        in_torch = Service(folder, Settings(speculation=False))

    def first_token(name, served, _):
        seconds = seconds_of(partial(ask_tokenmill, served, next(pictures), 1))
        print(f"{name}: {seconds:.2f} s", flush=True)
        return seconds

    with closing(in_torch):
        both = partial(first_token, "torch", in_torch), partial(first_token, "kernels", service)
        print(f"Torch takes {spread(ratios(*both, num_runs))} times as long. The target is 2.")


def report_gaps(service, pictures):
    actions = {
        "alone": lambda: time.sleep(1),
        "beside a request with a picture": lambda: ask_tokenmill(service, next(pictures)),
    }
    for name, action in actions.items():
        gaps, seconds = stream_gaps_during(service, action)
        p50, p99, longest = np.percentile(gaps, [50, 99, 100]) * 1000
        print(
            f"A stream {name} ({seconds:.2f} s): {len(gaps) / gaps.sum():.0f} tokens/s; "
            f"gap p50 {p50:.0f} ms, p99 {p99:.0f} ms, longest {longest:.0f} ms"
        )


def report_reading(service):
    """From a request to its tiles, which is all that precedes the tower."""
    for size in [(400, 90), (1280, 960), (4032, 3024)]:
        files = itertools.islice(new_pictures(*size), 9)
        urls = ["data:;base64," + base64.b64encode(file).decode() for file in files]
        requests = [{"image": url, "prompt": QUESTION, "dry_run": True} for url in urls]
        seconds = [seconds_of(partial(Prediction(service).validate, each)) for each in requests]
        print(f"Reading {size[0]} x {size[1]}: {statistics.median(seconds) * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", default="400x90", help="the picture's width x height")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["requests", "streams", "reading", "tower"])
    arguments = parser.parse_args()

    folder = model_folder(arguments.model)
    pictures = new_pictures(*map(int, arguments.size.split("x")))
    service = Service(folder, Settings(speculation=False))
    try:
        print(*service.describe(), sep="\n")
        if arguments.only in (None, "reading"):
            report_reading(service)
        if arguments.only in (None, "requests"):
            torch.set_num_threads(available_threads())
            peer = Transformers(folder, "cuda" if torch.cuda.is_available() else "cpu")
            compare_requests(service, peer, pictures, arguments.runs)
        if arguments.only in (None, "tower"):
            compare_towers(service, folder, pictures, arguments.runs)
        if arguments.only in (None, "streams"):
            report_gaps(service, pictures)
    finally:
        service.close()


if __name__ == "__main__":
    main()
