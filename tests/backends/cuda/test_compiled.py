"""What Triton's compiler makes of each kernel, with the settings that set-up launches it with."""

import ast
import json
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.children import ROOT, bare_environment
from tests.backends.cuda.support.compiling import (
    LATENT_PRODUCTS,
    PAIRED_FORMATS,
    PRODUCTS,
    PRODUCTS_ONLY,
    attention_specs,
)
from tests.backends.cuda.support.slow import slow
from tokenmill.backends.cuda import kernels as kernels_package

_REGISTERS_PER_BLOCK = 65536
_PRODUCTS = ("_attend", "_matmul")
_PASSES = ("_find_peaks", "_fill_histogram", "_weigh_groups")


def _chosen(capabilities):
    return [pytest.param(each, marks=() if each == 90 else slow) for each in capabilities]


@pytest.fixture(params=_chosen(CARDS), ids="sm_{}".format)
def card(request):
    return CARDS[request.param]


@pytest.fixture
def kernels(card):
    return _compiled_for(card.capability)


@cache
def _compiled_for(capability):
    """In a child, since Triton's driver is replaced for good."""
    command = [sys.executable, "-m", "tests.backends.cuda.support.compiling", str(capability)]
    with TemporaryDirectory() as folder:
        environment = bare_environment(folder) | {"TRITON_INTERPRET": "0"}
        output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def named(kernels, *names):
    found = [each for each in kernels if each["name"] in names]
    assert {each["name"] for each in found} == set(names)
    return found


def grouped_products(card):
    return () if card.capability in PRODUCTS_ONLY else ("_grouped_matmul", "_shrink", "_expand")


def on(*capabilities):
    return pytest.mark.parametrize("card", _chosen(capabilities), indirect=True, ids="sm_{}".format)


def test_every_kernel_that_is_launched_compiles_and_fits_the_card(kernels, card):
    launched = {
        node.args[0].id
        for file in Path(kernels_package.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "launch"
    }
    expected = set(PRODUCTS) if card.capability in PRODUCTS_ONLY else launched
    if card.capability == 75:
        expected -= {"_round_to_fp8", "_solve_chunks", "_recur_in_chunks"}
    assert {each["name"] for each in kernels} == expected
    for kernel in kernels:
        assert kernel["shared_bytes"] <= card.shared_bytes, kernel
        assert kernel["registers"] * kernel["threads"] <= _REGISTERS_PER_BLOCK, kernel
        assert "*bf16" not in kernel["types"] or card.capability >= 80, kernel


@on(80, 89, 90, 100, 120)
def test_products_run_on_tensor_cores_while_the_next_tiles_load(kernels, card):
    """Triton has no tensor-core path for sm_75."""
    for kernel in named(kernels, *_PRODUCTS, *LATENT_PRODUCTS, *grouped_products(card)):
        settings = kernel["settings"]
        family = {90: "wgmma", 100: "tcgen05"}.get(card.capability, "mma.sync")
        if settings.get("LANES", settings.get("BLOCK_ROWS", 16)) < 64:
            family = "mma.sync"
        assert kernel["tensor_core"], kernel
        assert all(each.startswith(family) for each in kernel["tensor_core"]), kernel
        assert kernel["spilled_bytes"] <= 256, kernel
        assert kernel["loads_asynchronously"], kernel
        # With two stages, all loads are awaited together.
        assert kernel["loads_during_arithmetic"] or settings["num_stages"] == 2, kernel


@on(80, 89, 90)
def test_attention_spills_nothing_on_sm_90_and_every_head_has_a_prefill_tile(kernels, card):
    builds = named(kernels, "_attend")
    tiles = [each for each in builds if each["settings"]["IS_PREFILL"]]
    head_sizes = {spec.head_dim for spec in attention_specs(card)}
    assert {each["settings"]["HEAD_DIM"] for each in tiles} == head_sizes
    for kernel in builds if card.capability == 90 else tiles:
        is_tight = card.capability < 90 and kernel["settings"]["HEAD_DIM"] > 128
        assert kernel["spilled_bytes"] <= (32 if is_tight else 0), kernel
    for kernel in tiles:
        skips_masks = card.capability == 90 and not kernel["settings"]["SKIPS_FIRST"]
        assert kernel["branches_on_scores"] == skips_masks, kernel


@on(80, 90)
def test_packed_weights_cost_at_most_three_instructions_each(kernels):
    """In the whole loop of a step of up to 8 rows, with its loads, products and counters."""
    builds = [each for each in kernels if each["settings"].get("METHOD") == "pairs"]
    few = [each["name"] for each in builds if each["settings"]["BLOCK_ROWS"] == 8]
    assert sorted(few) == sorted(["_matmul", "_grouped_matmul"] * len(PAIRED_FORMATS))
    for kernel in builds:
        settings, loop = kernel["settings"], kernel["loop"]
        num_weights = settings["BLOCK_OUTPUTS"] * settings["BLOCK_DEPTH"] / kernel["threads"]
        # One product for each 8 weights and 8 rows shows that this is the loop, and not unrolled.
        assert loop["HMMA"] == num_weights * settings["BLOCK_ROWS"] / 64, kernel
        budget = {8: 3, 16: 3.25, 32: 4}[settings["BLOCK_ROWS"]]
        assert sum(loop.values()) <= budget * num_weights, kernel
        assert not {"STS", "LDG"} & loop.keys() and not kernel["spilled_bytes"], kernel


@on(80, 89, 90)
def test_the_chunks_of_scans_run_on_tensor_cores_and_spill_nothing(kernels):
    for kernel in named(kernels, "_solve_chunks", "_recur_in_chunks"):
        assert {each[:8] for each in kernel["tensor_core"]} == {"mma.sync"}, kernel
        assert not kernel["spilled_bytes"], kernel


@on(89, 90)
def test_fp8_activations_are_multiplied_as_fp8(kernels):
    builds = [each for each in kernels if each["settings"].get("METHOD") == "fp8"]
    assert builds and all("e4m3.e4m3" in str(each["tensor_core"]) for each in builds)


@on(90)
def test_nothing_touches_the_registers_of_a_product_in_flight(kernels):
    """Hopper's products run on while the program does. Attention waits for each of its own."""
    for kernel in named(kernels, "_matmul", "_grouped_matmul"):
        assert not kernel["has_left_in_registers"] and not kernel["selects_sums"], kernel
        # Widened weights have one buffer, which the next tile overwrites.
        assert not (kernel["settings"]["LAYOUT"] and kernel["leaves_products_in_flight"]), kernel
    attention = named(kernels, "_attend")
    assert any(each["has_left_in_registers"] for each in attention)
    assert not any(each["leaves_products_in_flight"] for each in attention)


def test_memory_is_read_16_bytes_at_a_time(kernels, card):
    others = (
        () if card.capability in PRODUCTS_ONLY else ("_add_and_normalize", "_activate", *_PASSES)
    )
    for kernel in named(kernels, *_PRODUCTS, *grouped_products(card), *others):
        assert kernel["has_wide_loads"], kernel


def test_small_floats_keep_their_subnormal_numbers(kernels):
    """FP4 and FP8 are widened by a multiplication of those."""
    widening = [each for each in kernels if each["settings"].get("LAYOUT")]
    assert widening and not any(each["flushes_products"] for each in widening)


@on(75, 90, 100, 120)
def test_one_compiled_kernel_serves_every_step_size(kernels, card):
    """Set-up launched each of these for every bucket, from 1 row to the most."""
    for name in ("_attend", "merge_splits", "_rotate_and_cache"):
        builds = named(kernels, name)
        settings = [
            each["settings"] for each in builds if each["batch_invariant"] or name != "_attend"
        ]
        head_sizes = [each["HEAD_DIM"] for each in settings if not each.get("IS_PREFILL")]
        assert sorted(head_sizes) == sorted(spec.head_dim for spec in attention_specs(card))
    assert len(named(kernels, *_PASSES)) == 3
    # Adapters are on a linear layer, a router, experts' two products, and the embedding.
    for name, count in (("_route", 2), ("_shrink", 4), ("_expand", 5)):
        assert [each["spilled_bytes"] for each in named(kernels, name)] == [0] * count
    for name, num_rules in {"_convolve": 3, "_recur": 2, "_normalize_and_gate": 2}.items():
        assert [each["spilled_bytes"] for each in named(kernels, name)] == [0] * num_rules


def arithmetic_of(kernel):
    return [kernel[fact] for fact in ("tensor_core", "operand_layouts", "exponentials")]


@on(80, 89, 90, 100, 120)
def test_both_batch_invariant_attention_tiles_do_the_same_arithmetic(kernels):
    builds = {
        (each["settings"]["HEAD_DIM"], each["settings"]["IS_PREFILL"]): each
        for each in named(kernels, "_attend")
        if each["batch_invariant"]
    }
    assert (128, True) in builds
    for (head_dim, _), kernel in builds.items():
        decode = builds[head_dim, False]
        assert arithmetic_of(kernel) == arithmetic_of(decode)
        assert kernel["settings"]["SPLIT"] == decode["settings"]["SPLIT"]
        assert kernel["float_reductions"] == ["maxnumf"], kernel
    folding = [each for each in kernels if each["name"] in ("_attend", "merge_splits")]
    assert len({str(each["exponentials"]) for each in folding}) == 1


@on(80, 89, 90, 100, 120)
def test_all_batch_invariant_tiles_multiply_with_one_kind_of_instruction(kernels):
    """Only the number of outputs that `wgmma` takes at once may differ."""
    by_format = defaultdict(list)
    for each in kernels:
        is_product = each["name"] in ("_matmul", "_grouped_matmul")
        if is_product and each["batch_invariant"] and "*i8" not in each["types"]:
            by_format[each["settings"]["LAYOUT"]].append(each)
    assert len(by_format) > 1
    for builds in by_format.values():
        assert len({each["settings"]["BLOCK_ROWS"] for each in builds}) > 1
        assert len({re.sub(r"m64n\d+", "m64", str(arithmetic_of(each))) for each in builds}) == 1


@on(90, 100, 120)
def test_no_product_is_fused_into_a_sum_unasked(kernels):
    for kernel in named(kernels, *_PRODUCTS, "_grouped_matmul", "merge_splits", "_add_splits"):
        assert not kernel["may_fuse_products"], kernel
    assert any(each["may_fuse_products"] for each in named(kernels, "_activate"))
