"""Each engine that embeds, under each of the settings that are worth trying.

All start from text. Those that pad get the texts sorted by length, and a batch padded to its own.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.contestants import LLAMA_CPP_SOURCE
from benchmarks.inputs import RESULTS, ROOT

sys.path += map(str, ROOT.glob(".venv-peers/lib/python*/site-packages"))

Embed = Callable[[list[str]], np.ndarray]
Variants = Iterator[tuple[str, Embed]]

_ONNX = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
_BATCH_SIZES = (1, 4, 16)


def sentence_transformers(model: str, folder: Path, bits: int, threads: int) -> Variants:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    for dtype in (torch.float32, *[torch.bfloat16] * has_bf16) if bits == 16 else ():
        loaded = SentenceTransformer(str(folder), device="cpu").to(dtype)
        for size in (8, 32):
            yield f"{dtype}, batches of {size}", partial(loaded.encode, batch_size=size)


def onnx_runtime(model: str, folder: Path, bits: int, threads: int) -> Variants:
    import onnxruntime

    def session(file: str, own_threads: int) -> Callable[[dict], np.ndarray]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = own_threads
        loaded = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return lambda feed: loaded.run(None, feed)[0]

    if file := _onnx_file(model, bits):
        yield from _padded(folder, partial(session, file), threads, "")
        yield from _padded(folder, partial(session, _fused(file)), threads, "fused, ")


def openvino(model: str, folder: Path, bits: int, threads: int) -> Variants:
    """In its own choice of precision, which is bf16 where the processor has it."""
    sys.modules["openvino_telemetry"] = None  # Or the import may report itself to its makers.
    import openvino

    def session(file: str, own_threads: int) -> Callable[[dict], np.ndarray]:
        streams = threads // own_threads
        settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
        compiled = openvino.Core().compile_model(file, "CPU", settings)
        free = [compiled.create_infer_request() for _ in range(streams)]

        def run(feed: dict) -> np.ndarray:
            hidden = (request := free.pop()).infer(feed)[0]
            free.append(request)
            return hidden

        return run

    # Its quick way with 8 bits needs calibration. On ONNX Runtime's file it is slower than floats.
    if bits == 16 and (file := _onnx_file(model, bits)):
        yield from _padded(folder, partial(session, file), threads, "")


def llama_cpp(model: str, folder: Path, bits: int, threads: int) -> Variants:
    import llama_cpp

    if "mpnet" in model:  # It has no such architecture.
        return
    kind = "f16" if bits == 16 else "q8_0"
    if not (file := RESULTS / f"{Path(model).name}-{kind}.gguf").exists():
        command = [sys.executable, LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py", folder]
        subprocess.run([*command, "--outtype", kind, "--outfile", file], check=True)
    for size, flash in ((256, False), (256, True), (512, False)):
        loaded = llama_cpp.Llama(
            str(file),
            embedding=True,
            n_batch=size,
            n_ubatch=size,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )
        name = f"{kind}, {size} tokens a step{', flash attention' * flash}"
        yield name, lambda texts, loaded=loaded: np.array(loaded.embed(texts))


def _onnx_file(model: str, bits: int) -> str | None:
    name = "onnx/model.onnx" if bits == 16 else "onnx/model_quantized.onnx"
    return hf_hub_download(_ONNX[model], name) if model in _ONNX else None


def _fused(file: str) -> str:
    """Through ONNX Runtime's own optimizer for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    if not (target := RESULTS / f"fused-{Path(file).name}").exists():
        optimize_model(file, "bert").save_model_to_file(str(target))
    return str(target)


def _padded(folder: Path, session: Callable, threads: int, prefix: str) -> Variants:
    """All threads work on one batch, or each on its own."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for own_threads in dict.fromkeys([threads, 1]):
        run, streams = session(own_threads), threads // own_threads
        spread = ThreadPoolExecutor(streams).map if streams > 1 else map
        for size in _BATCH_SIZES:
            name = f"{prefix}{streams} × batches of {size}"
            yield name, partial(_embed_sorted, tokenizer, run, spread, size)


def _embed_sorted(tokenizer, run, spread, size: int, texts: list[str]) -> np.ndarray:
    ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))

    def embed_batch(start: int) -> np.ndarray:
        rows = [ids[index] for index in order[start : start + size]]
        tokens = np.zeros((len(rows), len(rows[0])), np.int64)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        mask = (tokens > 0).astype(np.int64)
        hidden = run({"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask})
        return np.stack([each[: len(row)].mean(0) for each, row in zip(hidden, rows, strict=True)])

    return np.concatenate([*spread(embed_batch, range(0, len(ids), size))])[np.argsort(order)]


PEERS = {
    "sentence-transformers": sentence_transformers,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "llama.cpp": llama_cpp,
}
