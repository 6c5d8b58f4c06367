"""Turns a GGUF file into OpenVINO's own format, in 16 bits and in int8. Runs in the peers' venv."""

import shutil
import sys
from pathlib import Path

import nncf
import openvino
import openvino_genai


def export(gguf: Path, folder_16: Path, folder_8: Path) -> None:
    openvino_genai.LLMPipeline(str(gguf), "CPU", enable_save_ov_model=True)
    folder_16.mkdir(exist_ok=True)
    for file in gguf.parent.glob("openvino_*"):
        file.replace(folder_16 / file.name)
    shutil.copytree(folder_16, folder_8, dirs_exist_ok=True)
    model = openvino.Core().read_model(folder_16 / "openvino_model.xml")
    compressed = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(compressed, folder_8 / "openvino_model.xml")


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
