"""Each engine under each of the settings that are worth trying, and its worker process."""

import json
import os
import re
import select
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.inputs import RESULTS, ROOT, model_folder
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.weights.gguf.header import read_header, tensor_types

_PEERS = ROOT / ".venv-peers"
_PEERS_PYTHON = _PEERS / "bin" / "python"
LLAMA_CPP_SOURCE = _PEERS / "source" / "vendor" / "llama.cpp"
_CONVERTER = LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py"
_SCRIPTS = ROOT / "benchmarks" / "peers"
_LOG = RESULTS / "engines.log"

Entry = tuple[str, int]
"""An engine, and the bits of its weights."""


@dataclass(frozen=True)
class Contestant:
    engine: str
    variant: str
    bits: int
    adapter: str
    settings: dict[str, Any]
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def entry(self) -> Entry:
        return self.engine, self.bits

    def __str__(self) -> str:
        return f"{self.engine}, {self.variant}"


class Worker:
    def __init__(self, contestant: Contestant, threads: int) -> None:
        self.contestant = contestant
        settings = json.dumps({"threads": threads, **contestant.settings})
        with _LOG.open("a") as log:
            self._process = subprocess.Popen(
                [contestant.python, "-m", "benchmarks.worker", contestant.adapter, settings],
                cwd=ROOT,
                env=os.environ | contestant.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._answer()

    def run(
        self, prompts: list[list[int]], num_tokens: int, timeout: float | None = None
    ) -> dict[str, Any] | None:
        """After `timeout` seconds the worker is ended, and there is no answer."""
        print(json.dumps([prompts, num_tokens]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            self._process.kill()
            self._process.wait()
            return None
        answer = self._answer()
        if [len(ids) for ids in answer["ids"]] != [num_tokens] * len(prompts):
            raise RuntimeError(f"{self.contestant.engine} gave the wrong number of tokens.")
        return answer

    def score(self, texts: list[list[int]]) -> list[list[float]]:
        print(json.dumps([texts, 0]), file=self._process.stdin, flush=True)
        return self._answer()["logprobs"]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _answer(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"{self.contestant.engine} has stopped; see {_LOG}.")


def contestants(model: str) -> Iterator[Contestant]:
    RESULTS.mkdir(parents=True, exist_ok=True)
    folder = {"folder": str(model_folder(model))}
    yield Contestant("Tokenmill", "16-bit", 16, "tokenmill", folder)
    yield Contestant("Tokenmill", "int8", 8, "tokenmill", folder | {"quantize": "int8"})
    for variant, dtype in (("bf16", "bfloat16"), ("fp32", "float32")):
        yield Contestant("transformers", variant, 16, "transformers", folder | {"dtype": dtype})
    if model == "gpt2":
        return
    for name, module, variants in (
        ("OpenVINO GenAI", "openvino_genai", _openvino),
        ("llama.cpp", "llama_cpp", _llama_cpp),
    ):
        if has_peer(name, module):
            yield from (Contestant(name, *each, str(_PEERS_PYTHON)) for each in variants(model))


def has_peer(name: str, module: str) -> bool:
    RESULTS.mkdir(parents=True, exist_ok=True)
    if _CONVERTER.exists() and _succeeds(_PEERS_PYTHON, "-c", f"import {module}"):
        return True
    print(f"{name} is missing, and is skipped. `make peers` installs it.")
    return False


def llama_cpp(model: str, kind: str, bits: int) -> Contestant:
    settings = {"path": str(gguf_file(model, kind))}
    return Contestant("llama.cpp", kind, bits, "llama_cpp", settings, str(_PEERS_PYTHON))


def ik_llama_cpp(model: str, kind: str, folder: Path) -> Iterator[Contestant]:
    for repacks in (False, True):
        settings = {"folder": str(folder), "path": str(gguf_file(model, kind)), "repacks": repacks}
        yield Contestant("ik_llama.cpp", kind + " -rtr" * repacks, 0, "ik_llama_cpp", settings)


def vllm(model: str, venv: Path) -> Iterator[Contestant]:
    # It needs Intel's OpenMP first, and would keep a core for a server that is not there.
    environment = {
        "LD_PRELOAD": str(venv / "lib" / "libiomp5.so"),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
    }
    variants: dict[str, dict[str, int]] = {"bfloat16": {}}
    if not runnable_paths()[0].has_bf16:
        # It warms up on a whole step, which takes many minutes where bf16 is emulated.
        variants = {"float32": {}, "bfloat16": {"max_num_batched_tokens": 256}}
    for dtype, options in variants.items():
        settings = {"folder": str(model_folder(model)), "dtype": dtype, **options}
        yield Contestant("vLLM", dtype, 16, "vllm", settings, f"{venv}/bin/python", environment)


def openvino(model: str, kind: str, batched_tokens: int | None) -> Contestant:
    # In f32 it rounds activations to int8, which is its quick way with compressed weights.
    properties = {} if kind == "f16" else {"INFERENCE_PRECISION_HINT": "f32"}
    path = str(gguf_file(model, kind))
    settings = {"path": path, "batched_tokens": batched_tokens, "properties": properties}
    variant = f"{kind}, {batched_tokens} tokens a step" if batched_tokens else f"{kind}, stateful"
    return Contestant("OpenVINO GenAI", variant, 0, "openvino", settings, str(_PEERS_PYTHON))


def _llama_cpp(model: str) -> Iterator[tuple[str, int, str, dict[str, Any]]]:
    for kind, bits in (("f16", 16), ("bf16", 16), ("q8_0", 8)):
        yield kind, bits, "llama_cpp", {"path": str(gguf_file(model, kind))}


def _openvino(model: str) -> Iterator[tuple[str, int, str, dict[str, Any]]]:
    folders = {bits: RESULTS / model / f"openvino-{bits}" for bits in (16, 8)}
    done = folders[8] / "complete"
    if not done.exists():
        _must(
            _PEERS_PYTHON,
            _SCRIPTS / "export_openvino.py",
            gguf_file(model, "f16"),
            *folders.values(),
        )
        done.touch()
    cache = "bf16" if runnable_paths()[0].has_bf16 else "f16"
    in_f32 = {"INFERENCE_PRECISION_HINT": "f32"}
    for name, bits, path, properties, tokens in (
        ("16-bit", 16, folders[16], {}, None),
        ("16-bit", 16, folders[16], {}, 256),
        ("16-bit", 16, folders[16], {}, 1024),
        (f"16-bit, {cache} cache", 16, folders[16], {"KV_CACHE_PRECISION": cache}, None),
        ("int8", 8, folders[8], in_f32, None),
        ("int8", 8, folders[8], in_f32, 1024),
        ("q8_0", 8, gguf_file(model, "q8_0"), {}, None),
        ("q8_0", 8, gguf_file(model, "q8_0"), in_f32, 1024),
    ):
        pipeline = f"{tokens} tokens a step" if tokens else "stateful"
        settings = {"path": str(path), "batched_tokens": tokens, "properties": properties}
        yield f"{name}, {pipeline}", bits, "openvino", settings


def gguf_file(model: str, kind: str) -> Path:
    """A kind such as `cut-iq2_xs` has four layers, and every matrix in that type."""
    file = RESULTS / model / f"{kind}.gguf"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        part = file.with_suffix(".part")
        if kind in ("f16", "bf16", "q8_0"):
            options = ["--outtype", kind, "--outfile", part]
            _must(sys.executable, _CONVERTER, model_folder(model), *options)
        else:
            source = gguf_file(model, "f16")
            options = _cut(source, kind.removeprefix("cut-")) if kind.startswith("cut-") else [kind]
            _must(_PEERS_PYTHON, _SCRIPTS / "quantize_gguf.py", source, part, *options)
        part.replace(file)
    return file


def _cut(source: Path, kind: str) -> list[str]:
    number = next(number for number, each in tensor_types().items() if each.name == kind.upper())
    tensors = read_header(source).tensors.items()
    kept = {name: e.shape[-1] for name, e in tensors if not re.match(r"blk\.([4-9]|\d\d)", name)}
    return [str(number), json.dumps(kept)]


def _succeeds(*command: str | Path) -> bool:
    with _LOG.open("a") as log:
        return subprocess.run(command, stdout=log, stderr=log).returncode == 0


def _must(*command: str | Path) -> None:
    if not _succeeds(*command):
        raise RuntimeError(f"{command[1]} failed; see {_LOG}.")
