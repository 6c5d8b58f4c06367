"""What Triton's compiler makes of each kernel, with the settings that set-up launches it with."""

import ast
import json
from pathlib import Path

import pytest

from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.children import COMPILED_GROUPS
from tests.backends.cuda.support.compiling import attention_specs
from tokenmill.backends.cuda import kernels as kernels_package

_REGISTERS_PER_BLOCK = 65536
_PRODUCTS = ("_attend", "_matmul")
_PASSES = ("_find_peaks", "_fill_histogram", "_weigh_groups")


@pytest.fixture(params=CARDS, ids="sm_{}".format)
def card(request):
    return CARDS[request.param]


@pytest.fixture
def kernels(finished_child, card):
    lines = "".join(map(finished_child, COMPILED_GROUPS)).splitlines()
    compiled = [json.loads(line) for line in lines if line.startswith("{")]
    return [each for each in compiled if each["capability"] == card.capability]


def named(kernels, *names):
    found = [each for each in kernels if each["name"] in names]
    assert {each["name"] for each in found} == set(names)
    return found


def test_every_kernel_that_is_launched_compiles_and_fits_the_card(kernels, card):
    launched = {
        node.args[0].id
        for file in Path(kernels_package.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "launch"
    }
    assert {each["name"] for each in kernels} == launched
    for kernel in kernels:
        assert kernel["shared_bytes"] <= card.shared_bytes, kernel
        assert kernel["registers"] * kernel["threads"] <= _REGISTERS_PER_BLOCK, kernel
        assert "*bf16" not in kernel["types"] or card.capability >= 80, kernel


@pytest.mark.parametrize("card", [80, 89, 90], indirect=True, ids="sm_{}".format)
def test_products_run_on_tensor_cores_while_the_next_tiles_load(kernels, card):
    """Triton has no tensor-core path for sm_75."""
    for kernel in named(kernels, *_PRODUCTS):
        is_widest_head = kernel["settings"].get("HEAD_DIM") == 256
        family = "wgmma" if card.capability == 90 and not is_widest_head else "mma.sync"
        assert kernel["tensor_core"], kernel
        for instruction in kernel["tensor_core"]:
            assert instruction.startswith(family) and ".f32.bf16.bf16" in instruction, kernel
        assert kernel["loads_asynchronously"], kernel
        assert kernel["loads_during_arithmetic"] or kernel["settings"]["num_stages"] < 3, kernel
        assert kernel["spilled_bytes"] <= 256, kernel


def test_memory_is_read_16_bytes_at_a_time(kernels):
    for kernel in named(kernels, *_PRODUCTS, "_add_and_normalize", "_activate", *_PASSES):
        assert kernel["has_wide_loads"], kernel


def test_one_compiled_kernel_serves_every_step_size(kernels, card):
    """Set-up launched each of these for every bucket, from 1 row to the most."""
    for name in ("_attend", "_merge", "_rotate_and_cache"):
        head_sizes = [each["settings"]["HEAD_DIM"] for each in named(kernels, name)]
        assert head_sizes == [spec.head_dim for spec in attention_specs(card)]
    assert len(named(kernels, *_PASSES)) == 3
    invariant = [each for each in named(kernels, "_matmul") if "*i8" not in each["types"]]
    assert len(invariant) == 2, "one with 16-bit results, and one for the logits"


@pytest.mark.parametrize("card", [80, 89, 90], indirect=True, ids="sm_{}".format)
def test_attention_rounds_every_product_on_its_own(kernels):
    assert not any(each["fuses_products"] for each in named(kernels, "_attend", "_merge"))
