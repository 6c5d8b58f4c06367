"""A tiny random model of each family, through llama.cpp's own converter, against transformers.

python -m benchmarks.converter [NAME ...]
python -m benchmarks.converter --mmproj      # writes the tests' mmproj files
"""

import json
import logging
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.contestants import LLAMA_CPP_SOURCE

# The converter needs its own release of the `gguf` package, and has a `tests` of its own.
_OWN_PATH = sys.path.copy()
sys.path[:0] = [str(LLAMA_CPP_SOURCE), str(LLAMA_CPP_SOURCE / "gguf-py")]
import conversion  # noqa: E402
import gguf  # noqa: E402

sys.path[:] = _OWN_PATH
from tests.media.tiny_mmproj import KINDS, MMPROJ, save_tiny_vision  # noqa: E402
from tests.support.gguf_files import largest_error  # noqa: E402
from tests.support.gguf_models import MODELS, UNTUNED, tiny_oracle  # noqa: E402
from tests.support.tiny_models import VOCAB_SIZE  # noqa: E402

_ROUNDING = 1e-3


def convert(folder: Path, class_name: str, file: Path, fuses: bool) -> None:
    converter = conversion.get_model_class(class_name)
    converter.no_mtp = True
    # The tiny models have no tokenizer. Gemma's converter counts the tokens in this file.
    vocabulary = {"model": {"vocab": [""] * VOCAB_SIZE}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    for each in (converter, conversion.get_model_class("LlamaForCausalLM")):
        each.set_vocab = lambda self: None
    options = {"fuse_gate_up_exps": fuses and class_name.startswith("Qwen3_5"), "fuse_qkv": fuses}
    if class_name.startswith("GraniteMoeHybrid"):  # It knows only the published names of layers.
        config = (folder / "config.json").read_text().replace("full_attention", "attention")
        options["hparams"] = json.loads(config)
    converter(folder, gguf.LlamaFileType.ALL_F32, file, **options).write()


def write_llava(model: Any, folder: Path, file: Path) -> None:
    """An older script converts LLaVA's tower, as transformers 4 held it, and its projector."""
    script = LLAMA_CPP_SOURCE / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    model.config.vision_config.save_pretrained(folder)
    projector = model.model.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
    torch.save(projector, pickled := folder / "projector")
    argv = ["", f"--model-dir={folder}", f"--llava-projector={pickled}"]
    argv += ["--clip-model-is-vision", "--use-f32"]
    for key in ("mean", "std"):
        argv += [f"--image-{key}", *map(str, KINDS["llava"][3][f"image_{key}"])]
    tower = torch.nn.ModuleDict({"vision_model": model.model.vision_tower})
    loading = patch("transformers.CLIPVisionModel.from_pretrained", return_value=tower)
    with loading, patch("sys.argv", argv):
        runpy.run_path(str(script))
    file.write_bytes(next(folder.glob("*.gguf")).read_bytes())


def write_mmproj_files() -> None:
    MMPROJ.mkdir(exist_ok=True)
    for kind, (name, *_) in KINDS.items():
        with TemporaryDirectory() as scratch:
            model = save_tiny_vision(Path(scratch), kind, tiny_oracle(name))
            file, all_f32 = MMPROJ / f"{kind}.gguf", gguf.LlamaFileType.ALL_F32
            if kind == "llava":
                write_llava(model, Path(scratch, "Tiny llava"), file)
                continue
            converter = conversion.get_model_class(type(model).__name__, mmproj=True)
            converter(Path(scratch), all_f32, file, model_name=f"Tiny {kind}").write()


def main() -> None:
    logging.disable(logging.WARNING)
    if sys.argv[1:] == ["--mmproj"]:
        return write_mmproj_files()
    failed = False
    for name in sys.argv[1:] or MODELS | UNTUNED:
        oracle = tiny_oracle(name)
        for fuses in (False, True) if name in MODELS else (False,):
            with TemporaryDirectory() as scratch:
                folder, file = Path(scratch), Path(scratch, "model.gguf")
                oracle.save_pretrained(folder)
                convert(folder, type(oracle).__name__, file, fuses)
                error = largest_error(
                    file, oracle, served_by="transformers" if name in UNTUNED else None
                )
            failed |= not error < _ROUNDING
            print(f"| {name}{', fused' * fuses} | largest logprob error {error:.5f} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
