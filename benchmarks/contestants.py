"""Each engine under each of the settings that are worth trying, and its worker process."""

import json
import select
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.inputs import RESULTS, ROOT, model_folder
from tokenmill.backends.cpu.paths import runnable_paths

_PEERS = ROOT / ".venv-peers"
_PEERS_PYTHON = _PEERS / "bin" / "python"
_CONVERTER = _PEERS / "source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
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

    @property
    def entry(self) -> Entry:
        return self.engine, self.bits


class Worker:
    def __init__(self, contestant: Contestant, threads: int) -> None:
        self.contestant = contestant
        settings = json.dumps({"threads": threads, **contestant.settings})
        with _LOG.open("a") as log:
            self._process = subprocess.Popen(
                [contestant.python, "-m", "benchmarks.worker", contestant.adapter, settings],
                cwd=ROOT,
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
        if _CONVERTER.exists() and _succeeds(_PEERS_PYTHON, "-c", f"import {module}"):
            yield from (Contestant(name, *each, str(_PEERS_PYTHON)) for each in variants(model))
        else:
            print(f"{name} is missing, and is skipped. `make peers` installs it.")


def _llama_cpp(model: str) -> Iterator[tuple[str, int, str, dict[str, Any]]]:
    for kind, bits in (("f16", 16), ("bf16", 16), ("q8_0", 8)):
        yield kind, bits, "llama_cpp", {"path": str(_gguf(model, kind))}


def _openvino(model: str) -> Iterator[tuple[str, int, str, dict[str, Any]]]:
    folders = {bits: RESULTS / model / f"openvino-{bits}" for bits in (16, 8)}
    done = folders[8] / "complete"
    if not done.exists():
        script = ROOT / "benchmarks" / "peers" / "export_openvino.py"
        _must(_PEERS_PYTHON, script, _gguf(model, "f16"), *folders.values())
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
        ("q8_0", 8, _gguf(model, "q8_0"), {}, None),
        ("q8_0", 8, _gguf(model, "q8_0"), in_f32, 1024),
    ):
        pipeline = f"{tokens} tokens a step" if tokens else "stateful"
        settings = {"path": str(path), "batched_tokens": tokens, "properties": properties}
        yield f"{name}, {pipeline}", bits, "openvino", settings


def _gguf(model: str, kind: str) -> Path:
    file = RESULTS / model / f"{kind}.gguf"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        part = file.with_suffix(".part")
        _must(sys.executable, _CONVERTER, model_folder(model), "--outtype", kind, "--outfile", part)
        part.replace(file)
    return file


def _succeeds(*command: str | Path) -> bool:
    with _LOG.open("a") as log:
        return subprocess.run(command, stdout=log, stderr=log).returncode == 0


def _must(*command: str | Path) -> None:
    if not _succeeds(*command):
        raise RuntimeError(f"{command[1]} failed; see {_LOG}.")
