"""A GGUF model's config and weights, under transformers' names. A tensor is mapped when read."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.code_blocks import Bytes
from tokenmill.weights.gguf.blocks import FORMATS, unpack
from tokenmill.weights.gguf.header import GgufTensor, read_header
from tokenmill.weights.gguf.metadata import Config, Metadata
from tokenmill.weights.gguf.reader import Readers, Source, unused_tensor
from tokenmill.weights.gguf.untuned import UNTUNED
from tokenmill.weights.protocol import FLOATS, Checkpoint, TensorInfo
from tokenmill.weights.side_files import DOWNLOAD_AGAIN
from tokenmill.weights.weight import AnyWeight, Weight

_CHANGES_ANSWERS = re.compile(r"(?:scale|softcapping|clamp_kqv|alibi_bias|window|\.attn_factor)$")
"""Keys that alter a forward pass, unless they are 0 or 1."""


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, readers: Readers) -> None:
        meta = Metadata(read_header(path))
        self.config = config_of(meta, readers)
        try:
            self._sources = {**UNTUNED, **readers}[meta.architecture](meta).find_sources()
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise SetupError(
                f"The tensors of {path} do not fit its metadata ({error}). {DOWNLOAD_AGAIN}"
            ) from error
        self.tensors = {name: _describe(source) for name, source in self._sources.items()}
        self._path, self._unread = path, dict(self._sources)
        self.notes = []
        if meta.unread:
            keys = ", ".join(f"{meta.architecture}.{key}" for key in sorted(meta.unread))
            self.notes.append(f"{path.name} sets {keys}, which is not applied.")

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        source = self._sources[name]
        self._unread.pop(name, None)
        stored, kind = source.stored, source.stored.type.name
        data: Bytes = (
            np.asarray(np.memmap(stored.file, np.uint8, "c", stored.start, stored.num_bytes))
            if self.maps_floats
            else np.fromfile(stored.file, np.uint8, stored.num_bytes, offset=stored.start)
        ).reshape(*stored.shape[:-1], -1)
        scales = _scales_of(source)
        if data.ndim == 3 and expert is not None:
            data, scales, expert = data[expert], scales[expert], None
        rows = (
            slice(source.rows.start, source.rows.stop)
            if isinstance(source.rows, range)
            else source.rows.numpy()
        )
        weight: AnyWeight
        if self.tensors[name].format is not None:
            weight = unpack(data[rows], kind, stored.shape[-1], scales.item())
        else:
            values = (
                to_floats(data[..., rows, :], stored)
                if data.ndim > 1
                else to_floats(data, stored)[rows]
            )
            values = values * scales if source.scale else values
            weight = Weight(values if expert is None else values[expert])
        if source.columns is not None:
            weight = weight.columns(source.columns)
        if source.restore and isinstance(weight, Weight):
            return Weight(source.restore(weight.values))
        return weight

    def read_weight(
        self, name: str, shape: tuple[int, ...], expert: int | None = None
    ) -> AnyWeight:
        """As the base class, whose errors would blame a config.json."""
        if (info := self.tensors.get(name)) is None:
            problem = f"has no tensor for {name}, which its metadata calls for"
        elif info.shape != shape:
            stored_name = self._sources[name].name
            problem = (
                f"has {stored_name} as {list(info.shape)}, but its metadata says {list(shape)}"
            )
        else:
            return self.load(name, expert)
        raise SetupError(f"{self._path} {problem}. {DOWNLOAD_AGAIN}")

    def check_all_read(self) -> None:
        for source in self._unread.values():
            raise unused_tensor(source)


def config_of(meta: Metadata, readers: Readers) -> Config:
    """The metadata as the config.json that it was converted from. Raises `SetupError`."""
    path, name = meta.header.file, meta.architecture
    _refuse_other_uses(meta, sorted({*readers, *UNTUNED}))
    try:
        config = {**UNTUNED, **readers}[name](meta).config
        config |= {
            "vocab_size": meta.shape("token_embd.weight")[0],
            "tie_word_embeddings": not meta.has("output.weight"),
            "bos_token_id": meta.header.metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": meta.header.metadata.get("tokenizer.ggml.eos_token_id"),
            "pad_token_id": None,
        }
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"The metadata of {path} does not describe a working model ({error}). {DOWNLOAD_AGAIN}"
        ) from error
    for key in sorted(filter(_CHANGES_ANSWERS.search, meta.unread)):
        if meta(key) not in (0, 1):
            raise SetupError(
                f"{path} sets {name}.{key}, which Tokenmill does not apply in this family, so the "
                "answers would be wrong. Use the model's safetensors checkpoint."
            )
    return config


def _refuse_other_uses(meta: Metadata, known: list[str]) -> None:
    metadata = meta.header.metadata
    kind = metadata.get("general.type", "model")
    if meta.architecture == "clip":
        problem = "holds a vision tower (mmproj), and no language model"
    elif kind != "model":
        problem = f"is of the type {kind!r}, and not a whole model"
    elif meta("pooling_type", 0) or meta("attention.causal", True) is False:
        problem = "holds an embedding model, which does not generate text"
    elif meta.architecture not in known:
        raise SetupError(
            f"{meta.header.file} has the architecture {meta.architecture!r}. From GGUF, Tokenmill "
            f"reads {', '.join(known)}. Use the model's safetensors checkpoint."
        )
    elif any(name.startswith(("v.", "mm.")) for name in meta.header.tensors):
        problem = "also holds a vision tower, in a form that only Ollama reads"
    elif any(key.startswith("prism.hadamard.") for key in metadata):
        problem = "holds weights with a Hadamard rotation, which Tokenmill does not undo"
    else:
        return
    raise SetupError(f"{meta.header.file} {problem}. Choose another file.")


def _describe(source: Source) -> TensorInfo:
    kind, shape = source.stored.type, source.shape
    num_bytes = math.prod(shape) * kind.block_bytes // kind.block_size
    if source.restore:
        shape = tuple(source.restore(torch.zeros(()).expand(shape)).shape)
    is_matrix = len(shape) > 1 and not source.restore and not source.name.endswith(".bias")
    return TensorInfo(shape, kind.name, num_bytes, FORMATS.get(kind.name) if is_matrix else None)


def to_floats(data: Bytes, stored: GgufTensor) -> Tensor:
    if stored.type.name in FLOATS:
        return torch.from_numpy(data).view(FLOATS[stored.type.name])
    weight = unpack(data.reshape(-1, data.shape[-1]), stored.type.name, stored.shape[-1])
    return weight.dequantize().view(*data.shape[:-1], -1)


def _scales_of(source: Source) -> Tensor:
    """The factor of each matrix, in a shape that multiplies it."""
    shape = (*source.stored.shape[:-2], 1, 1)
    if not (scale := source.scale):
        return torch.ones(shape)
    values = np.fromfile(scale.file, np.float32, scale.shape[0], offset=scale.start)
    return torch.from_numpy(values).view(shape)
