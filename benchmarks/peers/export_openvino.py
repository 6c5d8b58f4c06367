"""Turns a GGUF file into OpenVINO's own format. Runs in the peers' venv.

Each folder's name ends in the bits of its weights: 16, 8 or 4.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino
import openvino_genai

_COMPRESSIONS = {
    "8": {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    # As optimum-intel exports int4 by default.
    "4": {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 128},
}


def export(gguf: Path, *folders: Path) -> None:
    openvino_genai.LLMPipeline(str(gguf), "CPU", enable_save_ov_model=True)
    saved = list(gguf.parent.glob("openvino_*"))
    for folder in folders:
        folder.mkdir(exist_ok=True)
        for file in saved:
            shutil.copy(file, folder)
        if options := _COMPRESSIONS.get(folder.name.rpartition("-")[2]):
            model = openvino.Core().read_model(gguf.parent / "openvino_model.xml")
            openvino.save_model(
                nncf.compress_weights(model, **options), folder / "openvino_model.xml"
            )
    for file in saved:
        file.unlink()


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
