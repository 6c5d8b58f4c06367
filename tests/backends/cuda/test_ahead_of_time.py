"""Kernels that were compiled without a card are found by a start on that card."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.backends.cuda.support.children import ROOT
from tests.backends.cuda.support.slow import RUNS_SLOW, slow
from tests.support.quantized_checkpoints import gptq, quantize_folder
from tests.support.tiny_models import save_tiny_model
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.gpu_kernels import _FirstOfEachKind

# Root could write to a read-only folder all the same.
_UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def run(verb, model, card, options, prebuilt, **variables):
    """Unless `variables` give it one, a start has nowhere to keep a kernel."""
    module = [sys.executable, "-m", "tests.backends.cuda.support.starting"]
    inherited = {name: value for name, value in os.environ.items() if "TRITON" not in name}
    output = subprocess.check_output(
        [
            *(_UNPRIVILEGED if verb == "start" else []),
            *module,
            verb,
            model,
            card,
            options,
            prebuilt,
        ],
        cwd=ROOT,
        env=inherited | {"XDG_CACHE_HOME": os.devnull} | variables,
    )
    return output and json.loads(output)


def as_in_an_image(folder, target, leave_out=()):
    """At another path, and read-only."""
    shutil.copytree(folder, target, ignore=lambda _, names: set(names) & set(leave_out))
    subprocess.run(["chmod", "-R", "a-w", target], check=True)
    return target


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A hybrid with experts, some of whose kernels only its forward pass shows."""
    model = save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe", dtype=torch.bfloat16)
    start, folder = (model, "H100", "{}"), tmp_path_factory.mktemp("kernels") / "built"
    run("compile", *start, folder)
    return start, folder.rename(folder.with_name("moved"))


def test_a_start_compiles_nothing(built, tmp_path):
    start, folder = built
    seen = run("start", *start, as_in_an_image(folder, tmp_path / "image"))
    assert seen["kernels"] == seen["modules"] == seen["dropped"] == []
    assert seen["found"] == len(list(folder.glob("*/*.cubin"))) > 50
    assert seen["launches"] > 1000


@pytest.mark.only_if(RUNS_SLOW or "TEST_BARE" in os.environ)
def test_a_build_that_tritons_launcher_refuses_costs_only_its_candidate(built):
    start, folder = built
    seen = run("start", *start, folder, SHARED_BYTES=str(200 << 10))
    assert seen["dropped"] == ["prefill 128"] and "_attend" in seen["kernels"]
    assert seen["launches"] > 1000


def test_a_start_with_an_empty_folder_compiles(built, tmp_path):
    seen = run("start", *built[0], tmp_path, STOP_AT_FIRST_KERNEL="1")
    assert seen["kernels"] and "cuda_utils" in seen["modules"] and not seen["found"]


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_start_builds_just_what_is_missing_and_keeps_it_if_it_can(built, tmp_path, variable):
    start, folder = built
    missing = [
        next(folder.glob(f"*/{name}")).parent.name for name in ("merge_splits.*", "cuda_utils.*")
    ]
    image = as_in_an_image(folder, tmp_path / "image", missing)
    is_read_only = variable == "TRITON_CACHE_DIR"
    prebuilt, cache = (tmp_path / "none", image) if is_read_only else (image, tmp_path / "cache")
    seen = run("start", *start, prebuilt, **{variable: str(cache)})
    assert (seen["kernels"], seen["modules"]) == (["merge_splits"], ["cuda_utils"])
    assert seen["launches"] > 1000
    assert len(list(cache.rglob("merge_splits.cubin"))) == (
        len(list(folder.rglob("merge_splits.cubin"))) - 1 if is_read_only else 1
    )


@slow
@pytest.mark.parametrize(
    ("card", "family", "options"),
    [
        ("A100", "gemma4_small", {"quantize": "int8", "kv_cache_dtype": "int8"}),
        ("L40S", "gpt2", {"quantize": "int4", "backend": {"max_loras": 2}}),
        ("T4", "llama", {"tensor_parallel": 2, "backend": {"batch_invariant": True}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nor_does_a_start_on_another_card_with_other_options(tmp_path, card, family, options):
    model = save_tiny_model(tmp_path / "model", family, dtype=torch.bfloat16)
    if family == "llama":
        quantize_folder(model, *gptq(desc_act=True))
    settings = json.dumps(options), tmp_path / "kernels"
    # After another card, as for an image.
    run("compile", model, f"L40S {card}" if card == "T4" else card, *settings)
    seen = run("start", model, card, *settings)
    assert seen["kernels"] == seen["modules"] == [] and seen["found"] > 40


def test_only_the_first_layers_matrices_are_read(tmp_path):
    real = open_checkpoint(save_tiny_model(tmp_path, num_hidden_layers=3))
    read, load = [], real.load
    real.load = lambda name, expert: read.append(name) or load(name, expert)
    sparing = _FirstOfEachKind(real)
    for name, info in sorted(real.tensors.items()):
        assert sparing.load(name).shape == info.shape
    later = [name for name in read if ".layers." in name and ".layers.0." not in name]
    assert later and all(name.endswith("norm.weight") for name in later)
