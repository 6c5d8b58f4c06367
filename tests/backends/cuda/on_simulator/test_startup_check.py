"""What set-up checks once the weights are in, and what it does about a fault."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.backends.cuda.support import ptx
from tests.backends.cuda.support.cards import TOY_SIZES
from tests.backends.cuda.support.probe import exact, prefer
from tests.backends.cuda.support.runtime import ILLEGAL_ACCESS
from tests.backends.cuda.support.simulated import SimulatedDevice, interpreted_device
from tests.backends.cuda.support.slow import slow_case, slow_to_interpret
from tests.support.draft_heads import Mtp
from tests.support.quantized import random_quantized
from tests.support.recurrent import random_spec
from tests.support.tiny_encoders import random_texts, save_tiny_reranker
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends import selection
from tokenmill.backends.cuda import loader, matrix, trials
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.layer_checks import LayerChecks, WrongResultError
from tokenmill.backends.cuda.startup_check import CheckedBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.selfcheck import Agreement, SelfCheck
from tokenmill.backends.specs import (
    AttentionSpec,
    ClampedSwiglu,
    Expert,
    ExpertsSpec,
    GatedDeltaSpec,
    LoraSpec,
    NormWeights,
    Rotary,
)
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.loader import ModelOptions, load_model
from tokenmill.models.pooling.loader import load_pooling_model
from tokenmill.weights.weight import Weight


@pytest.fixture
def device(monkeypatch):
    """The card that `open_backend` finds."""
    device = interpreted_device()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(loader, "Device", lambda index: device)
    monkeypatch.setattr(loader, "sizes_for", lambda card: TOY_SIZES)
    monkeypatch.setattr(selection, "ReferenceBackend", lambda where, remark: ReferenceBackend())
    return device


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A Mistral whose sizes are multiples of 16, as real ones are, and not the made-up model's."""
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 1024, "head_dim": 32}
    folder = tmp_path_factory.mktemp("model")
    folder = save_tiny_model(folder, "mistral", num_hidden_layers=1, **sizes)

    def load(name="auto", quantize=None, **options):
        backend = BackendOptions(name, **options)
        return load_model(folder, ModelOptions(backend=backend, quantize=quantize))

    return load


@pytest.fixture
def made_up_model_passes(monkeypatch):
    monkeypatch.setattr(SelfCheck, "run", lambda check: Agreement(0.0, 0.1, 9, 0))


def plant(monkeypatch, device, name, spoil):
    """`spoil` may change a launch's arguments and settings. If it gives True, none takes place."""

    def launch(kernel, grid, *arguments, **settings):
        arguments = list(arguments)
        if kernel.__name__ != name or not spoil(arguments, settings):
            SimulatedDevice.launch(device, kernel, grid, *arguments, **settings)

    monkeypatch.setattr(device, "launch", launch)


@slow_to_interpret
def test_sound_kernels_pass_and_leave_no_graph_behind(device, load):
    assert load(quantize="int8", batch_invariant=True).info.backend == "cuda"
    assert device.num_launches and not device.runtime.graphs


@pytest.mark.parametrize(("family", "capability"), [("gemma2", 80), ("qwen3", 90), ("gpt2", 75)])
@slow_to_interpret
def test_what_other_families_add_raises_no_false_alarm(
    device, made_up_model_passes, tmp_path, family, capability
):
    device.card = replace(device.card, capability=capability)
    options = ModelOptions(backend=BackendOptions("cuda", batch_invariant=True))
    assert load_model(save_tiny_model(tmp_path, family), options).info.backend == "cuda"


@pytest.mark.parametrize("is_spoiled", [False, True])
@slow_to_interpret
def test_a_draft_heads_kernels_are_checked_too(
    device, made_up_model_passes, monkeypatch, tmp_path, is_spoiled
):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    Mtp(folder := save_tiny_model(tmp_path, "qwen3_5", **layers))
    plant(monkeypatch, device, "_move", lambda _, settings: is_spoiled and settings["KEEPS"])
    model = load_model(folder, ModelOptions(draft_head="own"))
    assert model.drafter and model.info.backend == ("reference" if is_spoiled else "cuda")
    model.open_cache(4)


@slow_to_interpret
def test_a_kernel_that_is_missing_from_the_graphs_is_caught(device, load, monkeypatch, caplog):
    plant(monkeypatch, device, "merge_splits", lambda *_: device.runtime.recording is not None)
    assert load().info.backend == "reference"
    assert "wrong results" in caplog.text and "logprobs differ" in caplog.text


def widen_the_prefill_window(arguments, settings):
    arguments[-1] += settings["IS_PREFILL"]


def nudge_the_decode_scale(arguments, settings):
    settings["SCALE"] *= 1 if settings["IS_PREFILL"] else 1.004


def drop_a_split(arguments, settings):
    settings["NUM_SPLITS"] -= 1


def lose_the_last_token(arguments, settings):
    arguments[-2] -= 1


def other_activation(arguments, settings):
    settings["ACTIVATION"] = "gelu_tanh"


@pytest.mark.parametrize(
    ("kernel", "spoil", "message"),
    [
        slow_case("_attend", widen_the_prefill_window, "4 heads of 32 in a window of 21 is off by"),
        slow_case("_attend", nudge_the_decode_scale, "4 heads of 32 .* other bits"),
        slow_case("merge_splits", lambda *_: True, "4 heads of 32 .* is off by nan"),
        slow_case("_add_splits", drop_a_split, "linear layer from 1024 to 64 is off by"),
        slow_case("_activate", other_activation, "linear layer from 64 to 2048 is off by"),
        ("_find_peaks", lose_the_last_token, "sampling from 320 tokens gave"),
    ],
)
def test_a_fault_in_the_real_models_builds_alone_is_named(
    device, load, made_up_model_passes, monkeypatch, kernel, spoil, message
):
    plant(monkeypatch, device, kernel, spoil)
    with pytest.raises(SetupError, match=f"wrong results.*{message}.*TOKENMILL_BACKEND=reference"):
        load("cuda", batch_invariant=True)


def test_every_wrong_layer_is_named(device, load, made_up_model_passes, monkeypatch):
    def fail_the_linear_layers(checks, trial, steps):
        if "linear" in trial.name:
            raise WrongResultError("is off")

    monkeypatch.setattr(LayerChecks, "run", fail_the_linear_layers)
    with pytest.raises(SetupError, match=r"64 to 2048 is off; .*1024 to 64 is off"):
        load("cuda")


def test_a_build_that_is_wrong_only_when_pipelined_does_not_cost_the_back_end(
    device, load, made_up_model_passes, monkeypatch, caplog
):
    stages = []

    def kernel(num_stages):
        stages.append(num_stages)

    def fail_if_pipelined(checks, trial, steps):
        Device.launch(device, {(1,): kernel}, (1,), num_stages=3)
        if stages[-1] > 1 and trial.name.startswith("attention"):
            raise WrongResultError("is off")

    monkeypatch.setattr(LayerChecks, "run", fail_if_pipelined)
    assert load().info.backend == "cuda"
    assert "unpipelined kernels, since attention with 4 heads of 32" in caplog.text
    assert stages.count(1) == stages.count(3) > 5, "every new build is checked"


@pytest.fixture
def check_alone(device, made_up_model_passes):
    """Checks just the layers that `make` adds. Gives the fault and the drops."""

    def check(make):
        backend = CheckedBackend(device, device, BackendOptions(), TOY_SIZES, None)
        make(backend)
        fault = backend._find_fault()
        return fault, {(name, str(each)) for name, each in device.choices.dropped}

    return check


def packed_layers(backend):
    backend.linear(random_quantized("W4A16", 16, 128))
    backend.linear(Weight(exact(16, 16)))


def fail_to_launch(arguments, settings):
    if settings["METHOD"] == "pairs" and settings["BLOCK_ROWS"] == 16:
        raise RuntimeError("Out of resource: shared memory.")


def test_a_candidate_that_does_not_launch_is_dropped_alone(
    device, check_alone, monkeypatch, caplog
):
    plant(monkeypatch, device, "_matmul", fail_to_launch)
    # The next candidate for 16 rows has as many.
    dropped = {("linear packed4", f"pairs 16x64x{depth} 2 3") for depth in (256, 512)}
    assert check_alone(packed_layers) == (None, dropped)
    assert device.pipelines and "Dropped `pairs 16x64x256 2 3` for linear packed4" in caplog.text


@slow_to_interpret
def test_ptx_that_a_card_reads_otherwise_costs_only_its_method(device, check_alone, monkeypatch):
    monkeypatch.setitem(ptx._INSTRUCTIONS, "shr.u32", np.left_shift)
    fault, dropped = check_alone(packed_layers)
    assert not fault and {each.split()[0] for _, each in dropped} == {"pairs"}


def test_torchs_fp8_product_is_dropped_for_ours_if_it_ignores_strides(
    device, check_alone, monkeypatch
):
    weight, multiply = random_quantized("FP8-channel", 16, 32), device.scaled_matmul
    weight = replace(weight, format=replace(weight.format, has_fp8_activations=True))

    def as_on_sm_89(out, x, x_scales, codes, *rest):
        multiply(out, x, x_scales, codes.as_strided(codes.shape, (32, 1)), *rest)

    monkeypatch.setattr(device, "scaled_matmul", as_on_sm_89)
    assert check_alone(lambda backend: backend.linear(weight)) == (
        None,
        {("linear fp8", "scaled_mm")},
    )


@pytest.mark.parametrize(
    ("kernel", "is_wrong", "dropped"),
    [
        ("_attend", lambda _, settings: settings["IS_RUNNING"], "prefill 128"),
        slow_case("_recur_in_chunks", lambda *_: True, "scan"),
    ],
)
def test_a_wrong_kernel_for_prompts_is_dropped_and_steps_are_planned_for_the_next(
    device, monkeypatch, made_up_model_passes, kernel, is_wrong, dropped
):
    plant(monkeypatch, device, kernel, is_wrong)
    # A checked back end starts compiling at once, so the table must be in place before it.
    prefer(SimpleNamespace(_device=device), "prefill *", "running 16x16x16 4 2")
    backend, ones = CheckedBackend(device, device, BackendOptions(), TOY_SIZES, None), torch.ones(1)
    norm, spec = NormWeights(torch.ones(16), 1e-6), AttentionSpec(1, 1, 16, 0.2)
    if dropped == "scan":
        backend.recurrent(GatedDeltaSpec(1, 1, 16, 16, exact(48, 4), -ones / 9, ones, norm))
    layer = backend.attention(spec)
    assert backend._find_fault() is None
    assert {name for name, _ in device.choices.dropped} == {dropped}
    assert backend._needs.planners == (layer.planner,)
    assert layer.planner.prefill_rows == (128 if kernel == "_attend" else 16)


def test_a_fault_that_no_candidate_mends_drops_none(device, check_alone, monkeypatch):
    plant(monkeypatch, device, "_activate", lambda *_: True)
    fault, dropped = check_alone(
        lambda backend: backend.linear(Weight(exact(16, 16)), None, "silu")
    )
    assert "linear layer from 16 to 16 is off" in fault and not dropped


def small_layers(backend):
    """One of each kind that a dense model in floats does not have."""
    weights = [random_quantized(kind, 16, 128) for kind in ("Q4_K", "GPTQ-desc_act")]
    expert = Expert(*weights, random_quantized("MXFP4", 128, 16))
    norm, ones = NormWeights(torch.ones(16), 1e-6), torch.ones(2)
    attention = AttentionSpec(2, 1, 16, 0.2, window=5, kv_cache_dtype=torch.int8, sinks=ones)
    backend.lora(backend.linear(weights), LoraSpec((16, 16), 2, 4))
    backend.lora(head := backend.head(Weight(exact(21, 32)), 3.0), LoraSpec((21,), 2, 4))
    backend.lora_embedding(backend.embedding(head, 2.0), LoraSpec((32,), 2, 4))
    experts = backend.experts(
        ExpertsSpec(exact(3, 128, spread=0.05), 2, ClampedSwiglu(1.7, 0.5)), [expert] * 3
    )
    backend.lora_experts(experts, LoraSpec((3,), 2, 4), LoraSpec((16, 16, 128), 2, 4))
    backend.recurrent(GatedDeltaSpec(1, 2, 16, 16, exact(64, 4), -ones / 9, ones, norm))
    for rule in ("mamba", "short"):
        backend.recurrent(random_spec(rule, 1, 2, 16, 16))
    backend.attention(replace(attention, is_bidirectional=True), backend.attention(attention))
    backend.per_head_linear(weights, 8, 24)
    turns, wide = Rotary(*exact(2, 99, 4, spread=0.7)), NormWeights(torch.ones(64), 1e-6)
    backend.attention(AttentionSpec(3, 1, 72, 0.2, turns, value_norm=wide, latent_dim=64))


def with_argument(index, change):
    def spoil(arguments, settings):
        arguments[index] = change(arguments[index])

    return spoil


@pytest.mark.parametrize(
    ("name", "kernel", "spoil"),
    [
        ("the linear layer from", "_reorder", with_argument(2, lambda orders: orders.flip(1))),
        ("the adapted linear layer from 128", "_expand", lambda *_: True),
        ("the layer of 3 experts, adapted", "_expand", lambda *_: True),
        ("the adapted linear layer from 32", "_expand", lambda *_: True),
        ("the embedding", "_look_up", with_argument(1, torch.zeros_like)),
        slow_case(
            "the layer of 3", "_route", lambda _, settings: settings.update(RENORMALIZE=False)
        ),
        slow_case("the gated delta", "_convolve", with_argument(5, torch.zeros_like)),
        slow_case("the Mamba-2", "_normalize_and_gate", with_argument(5, torch.zeros_like)),
        slow_case("the short convolution", "_convolve", with_argument(4, torch.zeros_like)),
        slow_case("attention with 2", "_attend", with_argument(-2, lambda records: None)),
        slow_case("attention with 3", "_cache_latent", with_argument(5, torch.ones_like)),
        ("the linear layer of 2", "_multiply_heads", with_argument(2, lambda each: each.flip(0))),
    ],
)
def test_the_other_kinds_of_layer_pass_until_a_kernel_is_spoiled(
    device, monkeypatch, name, kernel, spoil
):
    made = []
    small_layers(CudaBackend(device, BackendOptions(batch_invariant=True), TOY_SIZES, made.append))
    *_, trial = (each for each in made if each.name.startswith(name))
    checks = LayerChecks(device, TOY_SIZES, batch_invariant=True)
    checks.run(trial, [(4, 4)])
    plant(monkeypatch, device, kernel, spoil)
    with pytest.raises(WrongResultError, match="is off by"):
        checks.run(trial, [(4, 4)])


@slow_to_interpret
def test_a_wrong_sum_ends_set_up_though_it_shows_only_in_the_forward_pass(
    device, made_up_model_passes, monkeypatch, tmp_path
):
    monkeypatch.setattr(LayerChecks, "_check_attention", lambda *_: None)
    plant(monkeypatch, device, "_add", with_argument(3, lambda scale: 1.0))
    folder = save_tiny_model(tmp_path, "granite", num_hidden_layers=1)
    model = load_model(folder, ModelOptions(backend=BackendOptions("cuda")))
    with pytest.raises(SetupError, match=r"the sum of 72 numbers is off.*BACKEND=reference"):
        model.cache_budget()


@slow_to_interpret
def test_a_tensor_core_whose_bits_depend_on_the_place_in_a_tile_is_caught(device, monkeypatch):
    """As at the real sizes, the prompt's last row begins a tile, and so cannot show it."""
    sizes, dot = replace(TOY_SIZES, longest_decode=16), InterpreterBuilder.create_dot
    attention = CudaBackend(device, BackendOptions(), sizes).attention(AttentionSpec(8, 1, 16, 0.2))
    checks = LayerChecks(device, sizes, batch_invariant=True)
    checks.run(trials.of_attention(attention), [])

    def uneven_dot(*arguments):
        product = dot(*arguments)
        product.data[64:] *= 1.002
        return product

    monkeypatch.setattr(InterpreterBuilder, "create_dot", uneven_dot)
    with pytest.raises(WrongResultError, match="other bits"):
        checks.run(trials.of_attention(attention), [])


def test_the_weights_are_let_go_before_the_reference_loads_them(device, load, monkeypatch):
    held, make = [], matrix.Matrix.__init__

    def make_and_watch(made, *arguments, **named):
        make(made, *arguments, **named)
        if 64 in (made.width, made.depth):
            held.append(weakref.ref(made.parts[0].values))

    def open_reference(where, remark):
        assert len(held) == 6 and not any(each() is not None for each in held)
        return ReferenceBackend(remark=remark)

    monkeypatch.setattr(matrix.Matrix, "__init__", make_and_watch)
    monkeypatch.setattr(selection, "ReferenceBackend", open_reference)
    monkeypatch.setattr(SelfCheck, "run", lambda check: Agreement(3.0, 0.1, 9, 0))
    monkeypatch.setattr(LayerChecks, "run", lambda *_: None)
    assert "differ from the reference by at most 3.000" in load().info.description


def test_a_failure_to_launch_falls_back_or_fails_with_the_reason(device, load, monkeypatch, caplog):
    def launch(*arguments, **settings):
        raise RuntimeError("Out of resource: shared memory.")

    monkeypatch.setattr(device, "launch", launch)
    assert load().info.backend == "reference"
    assert "Out of resource" in caplog.text
    with pytest.raises(SetupError, match="Out of resource"):
        load("cuda")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (ILLEGAL_ACCESS, DeviceLostError, "illegal memory.*TOKENMILL_BACKEND=reference"),
        ("CUDA error: out of memory", SetupError, "no room for the start-up check"),
    ],
)
def test_a_lost_context_or_a_full_card_is_not_fallen_back_on(
    device, load, monkeypatch, fault, error, message
):
    def launch(*arguments, **settings):
        device.runtime.fault = torch.AcceleratorError(fault)

    monkeypatch.setattr(device, "launch", launch)
    with pytest.raises(error, match=message):
        load()


def test_a_card_that_is_not_there_is_named(device, load):
    with pytest.raises(SetupError, match=r"needs GPU 1.*sees 1"):
        load("cuda", device_index=1)


@slow_to_interpret
def test_a_reranker_is_checked_and_served(device, made_up_model_passes, tmp_path):
    folder, texts = save_tiny_reranker(tmp_path, num_hidden_layers=1), random_texts(9, 4)
    scores = [
        load_pooling_model(folder, ModelOptions(BackendOptions(name))).run(texts, lambda: None)
        for name in ("reference", "cuda")
    ]
    assert 0 < abs(scores[0] - scores[1]).max() < 0.02
