"""Published checkpoints against transformers, and what loading one costs."""

import json
import os
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from tests.models.checkpoints import FLOAT32_ROUNDING, load
from tests.support.hub import SMOL, model_folder
from tests.support.scoring import oracle_score, score
from tests.support.tiny_models import load_oracle
from tokenmill.backends.step import pages_for

TEXT = (
    "The old mill stood where the river narrowed, and for two hundred years it ground the wheat of "
    "every farm in the valley. Carts arrived before dawn. The miller weighed each sack, wrote the "
    "figure in a book, and kept one part in sixteen as his fee. When the railway came in 1871, "
    "cheaper flour came with it, and the wheel turned less often. Today the building is a school, "
    "and the children eat their lunch on the stones that once fed their great-grandparents."
)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_logprobs_are_as_close_to_fp32_as_their_number_format_allows(name):
    folder = model_folder(name)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    exact = oracle_score(load_oracle(folder), ids)
    for backend in ("reference", "cpu"):
        model = load(folder, backend)
        model.open_cache(pages_for(len(ids)))
        errors = (score(model, ids, chunk=50) - exact).abs()
        model.close()
        if backend == "reference":
            assert errors.max() < FLOAT32_ROUNDING
        elif "in int16" in model.info.description:
            # Twice what is measured, and far below bf16's error, which would hide a lost digit.
            assert errors.mean() < 0.008 and errors.max() < 0.04
        else:
            theirs = (oracle_score(load_oracle(folder, torch.bfloat16), ids) - exact).abs()
            assert errors.mean() <= theirs.mean() and errors.max() <= theirs.max()


@pytest.mark.only_if(os.environ.get("SLOW"))
def test_a_mixture_of_experts():
    """No bound on the largest error, since rounding sends a few tokens to another expert."""
    folder = model_folder("ibm-granite/granite-3.1-1b-a400m-instruct")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(topics["objects"]).ids[:384]
    exact = oracle_score(load_oracle(folder), ids)
    model = load(folder, "cpu")
    model.open_cache(pages_for(len(ids)))
    errors = (score(model, ids, chunk=128, num_single=16) - exact).abs()
    model.close()
    if "in int16" in model.info.description:
        assert errors.mean() < 0.008
    else:
        theirs = (oracle_score(load_oracle(folder, torch.bfloat16), ids) - exact).abs()
        assert errors.median() <= theirs.median()


LOAD_AND_REPORT = """
import json, sys
from pathlib import Path
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loader import ModelOptions, load_model

def status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))

before = status("VmRSS")
model = load_model(Path(sys.argv[1]), ModelOptions(BackendOptions("cpu")))
print(json.dumps({
    "growth": status("VmRSS") - before,
    "peak": status("VmHWM") - before,
    "maps": Path("/proc/self/maps").read_text(),
    "modules": list(sys.modules),
}))
"""


@pytest.mark.only_if(sys.platform == "linux")  # It reads /proc.
def test_loading_keeps_one_copy_of_the_weights_and_imports_nothing_slow():
    weights = (model_folder() / "model.safetensors").resolve()
    command = [sys.executable, "-c", LOAD_AND_REPORT, model_folder()]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert report["growth"] < 1.2 * weights.stat().st_size
    assert report["peak"] < 1.4 * weights.stat().st_size
    assert str(weights) not in report["maps"]
    assert not {"transformers", "torch._dynamo", "triton"} & set(report["modules"])
