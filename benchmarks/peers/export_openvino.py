"""Turns a GGUF file into OpenVINO's own format. Runs in the peers' venv.

Each folder's name ends in the bits of its weights: 16 or 8.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino
import openvino_genai


def export(gguf: Path, *folders: Path) -> None:
    openvino_genai.LLMPipeline(str(gguf), "CPU", enable_save_ov_model=True)
    saved = list(gguf.parent.glob("openvino_*"))
    for folder in folders:
        folder.mkdir(exist_ok=True)
        for file in saved:
            shutil.copy(file, folder)
        if folder.name.endswith("-8"):
            model = openvino.Core().read_model(gguf.parent / "openvino_model.xml")
            openvino.save_model(
                nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM),
                folder / "openvino_model.xml",
            )
    for file in saved:
        file.unlink()


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
