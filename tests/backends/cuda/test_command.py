"""`python -m benchmarks.gpu`, at toy size, and what it concludes from figures."""

import re
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.contenders import as_stored
from benchmarks.gpu.oracle import find_fault
from benchmarks.gpu.plan import (
    FULL,
    TEMPERATURE,
    TOKENMILL_VARIANTS,
    TOP_P,
    TOY,
    TRANSFORMERS,
    bytes_per_weight,
)
from benchmarks.gpu.report import Report
from benchmarks.gpu.weights import random_weight, transformers_model
from tests.backends.cuda.support.slow import slow
from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.support.scoring import oracle_score, score
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.models.architecture import read_architecture
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Weight


@slow
@pytest.mark.children("benchmark")
def test_the_command_runs_tests_and_times_every_contender(finished_child):
    output = finished_child("benchmark")
    assert re.search(r"\b\d+ passed", output) and "The tests passed." in output
    for name in (*TOKENMILL_VARIANTS, *TRANSFORMERS):
        assert len(re.findall(rf"\| {name} \| \d", output)) == len(TOY.workloads), output
    assert output.count("| right |") == len(TOKENMILL_VARIANTS) * len(TOY.workloads), output
    assert re.search(r"attention for a prompt of 8: \d+ TFLOP/s", output)


@pytest.mark.parametrize("shape", FULL.shapes, ids=lambda shape: shape.name)
def test_the_limits_count_the_weights_that_the_model_has(shape):
    architecture = read_architecture(shape.config(FULL.context_length))
    assert shape.num_weights == pytest.approx(architecture.num_weights, rel=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_tokenmill_and_transformers_are_given_the_same_weights(tied):
    shape, cpu, ids = replace(TOY.shapes[0], tied=tied), torch.device("cpu"), list(range(12))

    def make_weight(name, size):
        return Weight(random_weight(name, size, cpu))

    model = build_model(shape.config(16), make_weight, ReferenceBackend())
    model.open_cache(1)
    expected = oracle_score(transformers_model(FULL, shape, cpu).float(), ids)
    assert (score(model, ids) - expected).abs().max() < FLOAT32_ROUNDING


@pytest.mark.parametrize(("stored", "most_error"), [("W4A16", 0.12), ("FP8", 0.03)])
def test_a_stored_format_stays_near_the_floats_and_has_the_bytes_that_are_counted(
    stored, most_error
):
    values = random_weight("name", (8, 4096), torch.device("cpu"))
    weight = as_stored(values, stored)
    assert (weight.dequantize() - values).norm() < most_error * values.float().norm()
    assert weight.format.bits_per_weight == 8 * bytes_per_weight(f"Tokenmill, {stored}")[0]


@pytest.fixture(scope="module")
def fault_of():
    """Judges the outputs of a small model in bf16, which `spoil` may have changed."""
    shape = replace(TOY.shapes[0], hidden_size=64, num_layers=2, vocab_size=1000)
    prompts = replace(TOY.workloads[0], num_requests=4, tokens_in=8).prompts(shape)
    oracle = transformers_model(FULL, shape, torch.device("cpu"))

    def judge(is_sampled, spoil=lambda model: None, **settings):
        model = transformers_model(FULL, shape, torch.device("cpu"))
        spoil(model)
        if is_sampled:
            usual = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
            settings = usual | settings
        torch.manual_seed(0)
        made = model.generate(torch.tensor(prompts), max_new_tokens=48, pad_token_id=0, **settings)
        return find_fault(oracle, prompts, made[:, 8:].tolist(), is_sampled)

    return judge


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_oracle_passes_a_right_engine_and_fails_one_without_a_layers_attention(
    fault_of, is_sampled
):
    assert fault_of(is_sampled) is None
    assert fault_of(is_sampled, lambda model: model.model.layers[0].self_attn.o_proj.weight.zero_())


def test_the_oracle_fails_the_wrong_kind_of_sampling(fault_of):
    assert "standard deviations" in fault_of(True, top_k=1)
    assert "too low a logit" in fault_of(True, top_p=1.0, temperature=1.0)
    assert "too low a logit" in fault_of(False, do_sample=True, top_k=3)


def made_up_records(card):
    """One stream at 200 tokens/s of 15.0 GB each, and a crowd at 1.05 times vLLM's pace."""

    def timed(contender, workload, seconds, tokens="right"):
        about = {"contender": contender, "shape": "8B", "workload": workload}
        return [about | {"seconds": seconds}, about | {"tokens": tokens}]

    return [
        {"machine": card, "versions": "", "bytes_per_second": 3.5e12, "flops_per_second": 1e15},
        *timed("Tokenmill", "one stream", [0.64]),
        *timed("Tokenmill", "256 at once", [1, 2, 9]),
        *timed("vLLM", "256 at once", [2.1]),
        *timed("Tokenmill, batch-invariant", "256 at once", [2.08]),
        *timed("Tokenmill", "one stream, sampled", [0.1], "3 tokens are off"),
        {"contender": "attention", "shape": "8B", "workload": 16384, "seconds": [0.005]},
        {"contender": "Tokenmill", "shape": "1B", "error": "SetupError: the reason"},
    ]


def test_targets_are_judged_on_their_own_card_only():
    text = str(Report(FULL, made_up_records("NVIDIA H100 80GB HBM3")))
    assert "85.8% of bandwidth. The target of 85.0% of bandwidth is met" in text
    assert "1.05 times vLLM. The target of 1.10 times vLLM is MISSED" in text
    assert (
        "96.2% of the pace with cuBLAS. The target of 95.0% of the pace with cuBLAS is met" in text
    )
    assert "440 TFLOP/s. The target of 500 TFLOP/s is MISSED" in text
    assert "target" not in str(Report(FULL, made_up_records("NVIDIA L4")))


def test_what_was_not_measured_or_is_wrong_is_named_and_meets_no_target():
    text = str(Report(FULL, made_up_records("NVIDIA H100 80GB HBM3")))
    assert "not measured: SetupError: the reason" in text
    assert "WRONG: 3 tokens are off" in text
    assert "8B, one stream, sampled: no figure" in text


@pytest.mark.parametrize("last", [{"tokens": "right"}, {"tokens": "1 token is off"}, {}])
def test_the_command_fails_unless_every_run_was_judged_right(last):
    records = [{"contender": "attention", "shape": "toy", "workload": 8, "seconds": [1]}]
    for name in TOKENMILL_VARIANTS:
        for load in TOY.workloads:
            about = {"contender": name, "shape": "toy", "workload": load.name, "seconds": [1]}
            records.append(about | {"tokens": "right"})
    records[-1] = about | last
    assert Report(TOY, records).is_sound == (last == {"tokens": "right"})
