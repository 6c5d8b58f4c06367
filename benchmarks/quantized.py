"""What the quantized formats cost in accuracy and in memory.

python -m benchmarks.quantized errors perplexity --model 135M
python -m benchmarks.quantized memory --model 1.7B --types q4_0 q4_k_m
"""

import argparse
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM

from benchmarks.accuracy import our_logprobs, their_logprobs
from benchmarks.contestants import Worker, gguf_file, has_peer, llama_cpp
from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import Figures
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.machine import available_threads

TYPES = ["q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_1", "q4_0", "iq4_xs", "q3_k_m", "q2_k"]

_SERVE = """
import json, pathlib, sys, time
start = time.perf_counter()
from tokenmill import LLM
with LLM(sys.argv[1], backend="cpu") as llm:
    seconds = time.perf_counter() - start
    llm.generate(prompt="Why is the sky blue?", max_tokens=8)
    status = pathlib.Path("/proc/self/status").read_text()
sizes = [int(status.split(key)[1].split()[0]) * 1024 for key in ("VmRSS:", "VmHWM:")]
print(json.dumps([*sizes, seconds]))
"""


def errors(model: str, types: list[str]) -> Figures:
    """Against transformers in float32, on the weights that it dequantizes from the same file."""
    texts = passages(model, 4, 256)
    for kind in types:
        file = gguf_file(model, kind)
        network = AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )
        exact = their_logprobs(network, texts)
        with closing(Worker(llama_cpp(model, kind, 0), available_threads())) as worker:
            theirs = (torch.tensor(worker.score(texts)) - exact).abs().mean()
        ours = (our_logprobs(file, texts) - exact).abs().mean()
        yield f"{kind}, mean logprob error", f"{ours:.4f}; llama.cpp {theirs:.4f}"


def perplexity(model: str, types: list[str]) -> Figures:
    """All on Tokenmill, against its own 16 bits."""
    texts, folder = passages(model, 16, 512), model_folder(model)
    whole = our_logprobs(folder, texts).mean(1)
    for name, path, options in (
        ("q4_0", gguf_file(model, "q4_0"), {}),
        ("QUANTIZE=int4", folder, {"quantize": "int4"}),
        ("KV_CACHE_DTYPE=int8", folder, {"kv_cache_dtype": "int8"}),
    ):
        losses = whole - our_logprobs(path, texts, **options).mean(1)
        error = losses.std() / len(losses) ** 0.5
        yield f"{name}, perplexity", f"{losses.mean().expm1():+.2%} (standard error {error:.2%})"


def serve(path: Path) -> list[float]:
    """A server's resident and peak bytes, and the seconds until it was ready."""
    output = subprocess.check_output([sys.executable, "-c", _SERVE, path])
    return json.loads(output.splitlines()[-1])


def memory(model: str, types: list[str]) -> Figures:
    """After one answer. The empty server has a tiny model behind the same tokenizer."""
    with TemporaryDirectory() as scratch:
        empty = serve(
            save_tiny_model(Path(scratch), tokenizer_from=model_folder(model), hidden_size=8)
        )[0]
    yield "an empty server", f"{empty / 1e6:.0f} MB"
    for kind in types:
        size = (file := gguf_file(model, kind)).stat().st_size
        resident, peak, seconds = serve(file)
        yield (
            f"{kind}, {size / 1e6:.0f} MB",
            f"{(resident - empty) / size:.2f} times the file more, {(peak - empty) / size:.2f} "
            f"while loading; ready in {seconds:.1f} s",
        )


def main() -> None:
    parts = {part.__name__: part for part in (errors, perplexity, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--types", nargs="+", type=str.lower, default=TYPES)
    options = parser.parse_args()
    if not has_peer("llama.cpp", "llama_cpp"):
        raise SystemExit(1)
    for part in options.parts:
        for name, value in parts[part](options.model, options.types):
            print(f"| {options.model} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
