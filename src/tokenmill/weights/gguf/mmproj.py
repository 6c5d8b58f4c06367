"""An mmproj file, which holds a GGUF model's vision tower, and whether it is this model's."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.checkpoint import to_floats
from tokenmill.weights.gguf.companions import IMAGE_SETTINGS, companions_of, label, ollama_projector
from tokenmill.weights.gguf.header import GgufTensor, Header, read_header
from tokenmill.weights.gguf.metadata import Config
from tokenmill.weights.gguf.projectors import PROJECTORS
from tokenmill.weights.protocol import Checkpoint, TensorInfo
from tokenmill.weights.side_files import read_json
from tokenmill.weights.weight import Weight

_LAYER = re.compile(r"v\.(blk|deepstack)\.(\d+)\.")
_AUDIO = ("a.", "mm.a.")
_SIZE = re.compile(r"(?<![\d.])\d+(?:\.\d+)?[bm](?![a-z0-9])")


class Mmproj(Checkpoint):
    """The tower under transformers' names. `config` is that of the whole model."""

    def __init__(self, path: Path, model: Header, text: Config) -> None:
        """Raises `SetupError` unless it can serve the language model that `text` describes."""
        self.path, self._model, self._header = path, model, (header := read_header(path))
        self.stated_name = str(header.metadata.get("general.name", ""))
        kinds = (header.metadata.get(f"clip.{each}projector_type") for each in ("vision.", ""))
        # The first files of LLaVA, then the only family, name no type.
        unnamed = "mlp" if header.metadata.get("clip.has_llava_projector") else ""
        kind = str(next(filter(None, kinds), unnamed))
        architecture = model.metadata["general.architecture"]
        if kind not in PROJECTORS:
            what = f"the projector {kind!r}" if kind else "no vision tower"
            raise SetupError(f"{path.name} holds {what}. Tokenmill runs {', '.join(PROJECTORS)}.")
        try:
            if architecture not in PROJECTORS[kind].architectures:
                raise ValueError(f"it is for {kind}, and the model is {architecture}")
            self._projector = projector = PROJECTORS[kind](header, text)
            if (width := projector.width()) != text["hidden_size"]:
                raise ValueError(f"its width is {width}, and the model's {text['hidden_size']}")
            self.config = {"text_config": text} | projector.config()
            self._settings = {key: projector(key) for key in ("image_mean", "image_std")}
            self._settings |= projector.image_settings()
            self._sources: dict[str, list[str]] = {}
            for name in sorted(each for each in header.tensors if not each.startswith(_AUDIO)):
                self._sources.setdefault(self._own_name(name), []).append(name)
            # A file that is not in F32 goes back to its first type, whose range a GPU needs.
            is_wide = not header.metadata.get("general.file_type", 1)
            self.dtype = torch.float32 if is_wide else projector.trained_in
            self.tensors = {name: self._describe(name) for name in self._sources}
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise SetupError(f"{path.name} does not fit this model: {error}.") from None

    def load(self, name: str, expert: int | None = None) -> Weight:
        stored = [_floats(self._header.tensors[each]) for each in self._sources[name]]
        return Weight(self._restore(name, stored).to(self.dtype).contiguous())

    def token_ids(self) -> Config:
        tokens = self._model.array("tokenizer.ggml.tokens")
        tokens = tokens[: self.config["text_config"]["vocab_size"]]
        ids = {}
        for key, spellings in self._projector.tokens.items():
            if not (known := [each for each in spellings if each in tokens]):
                raise SetupError(
                    f"{self.path.name} does not fit this model, which has no token {spellings[0]}."
                )
            ids[key] = tokens.index(known[0])
        return ids

    def image_settings(self) -> Config:
        folder, companions = companions_of(self._model.file)
        keys = self._projector.adjustable
        name = companions.find(IMAGE_SETTINGS) if keys and companions.is_alone else None
        given = read_json(folder / name) if name else {}
        return self._settings | {key: given[key] for key in keys if key in given}

    def _own_name(self, stored: str) -> str:
        layer = _LAYER.match(stored)
        general, names = _LAYER.sub(r"v.\1.{}.", stored), self._projector.names
        module, _, suffix = general.rpartition(".")
        if general not in names and module not in names:
            raise ValueError(f"its tensor {stored} has no place in the tower")
        name = names.get(general) or f"{names[module]}.{suffix}"
        return name.format(layer and self._projector.layer_number(layer[1], int(layer[2])))

    def _restore(self, name: str, stored: list[Tensor]) -> Tensor:
        """Qwen's convolution over two frames is stored as one for each."""
        values = stored[0] if len(stored) == 1 else torch.stack(stored, dim=2)
        return self._projector.restore(self._sources[name][0], values)

    def _describe(self, name: str) -> TensorInfo:
        stored = [self._header.tensors[each] for each in self._sources[name]]
        shapes = [torch.empty(each.shape, device="meta") for each in stored]
        num_bytes = sum(each.num_bytes for each in stored)
        return TensorInfo(tuple(self._restore(name, shapes).shape), stored[0].type.name, num_bytes)


def find_mmproj(path: Path, text: Config) -> Mmproj | None:
    """None if the model has no such file. Raises `SetupError` if it has none that can be used."""
    model = read_header(path)
    if paired := ollama_projector(path):
        return Mmproj(paired, model, text)
    folder, companions = companions_of(path)
    own_name = str(model.metadata.get("general.name", ""))
    refusals, doubted = [], []
    for name in companions.mmprojs:
        try:
            found = Mmproj(folder / name, model, text)
        except SetupError as error:
            refusals.append(error)
            continue
        pairs = (name, path.name), (found.stated_name, own_name)
        if any(label(theirs) == label(ours) != "" for theirs, ours in pairs):
            return found
        doubted.append(found)
    # Towers of the same shape differ between models. But a fine-tune often keeps its base's file.
    for found in doubted:
        doubt = (
            f"{found.path.name} was made for {found.stated_name or 'an unnamed model'}, and this "
            f"model is {own_name or 'unnamed'}."
        )
        theirs, ours = (set(_SIZE.findall(each.lower())) for each in (found.stated_name, own_name))
        is_other_size = theirs and ours and not theirs & ours
        if companions.is_alone and label(found.path.name) in label(path.name) and not is_other_size:
            found.notes = [f"{doubt} It is used, since no other model is beside it."]
            return found
        stem = path.name.removesuffix(".gguf").partition("-00001-of-")[0]
        cure = f"If they belong together, rename it to mmproj-{stem}.gguf."
        refusals.insert(0, SetupError(f"{doubt} {cure}"))
    if refusals:
        raise refusals[0]
    return None


def _floats(stored: GgufTensor) -> Tensor:
    data = np.fromfile(stored.file, np.uint8, stored.num_bytes, offset=stored.start)
    return to_floats(data.reshape(*stored.shape[:-1], -1), stored).float()
