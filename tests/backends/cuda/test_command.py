"""`python -m benchmarks.gpu`, at toy size, and what it concludes from figures."""

import re

import pytest

from benchmarks.gpu.plan import FULL, PEERS, TOKENMILL_VARIANTS, TOY
from benchmarks.gpu.report import Report
from tokenmill.models.architecture import read_architecture


def test_the_command_runs_tests_and_times_every_contender(finished_child):
    output = finished_child("benchmark")
    assert re.search(r"\b\d+ passed", output) and "The tests passed." in output
    for name in (*TOKENMILL_VARIANTS, *PEERS):
        assert len(re.findall(rf"\| {name} \| \d", output)) == len(TOY.workloads), output


@pytest.mark.parametrize("shape", FULL.shapes, ids=lambda shape: shape.name)
def test_the_limits_count_the_weights_that_the_model_has(shape):
    architecture = read_architecture(shape.config(FULL.context_length))
    assert shape.num_weights == pytest.approx(architecture.num_weights, rel=1e-4)


def made_up_records(card):
    """One stream at 200 tokens/s of 15.0 GB each, and a crowd at twice the pace of `generate`."""
    return [
        {"machine": card, "versions": "", "bytes_per_second": 3.5e12, "flops_per_second": 1e15},
        {"contender": "Tokenmill", "shape": "8B", "workload": "one stream", "seconds": [0.64]},
        {"contender": "Tokenmill", "shape": "8B", "workload": "256 at once", "seconds": [2, 3, 9]},
        {"contender": "generate", "shape": "8B", "workload": "256 at once", "seconds": [6]},
        {"contender": "Tokenmill", "shape": "1B", "error": "SetupError: the reason"},
    ]


def test_targets_are_judged_on_their_own_card_only():
    text = str(Report(FULL, made_up_records("NVIDIA H100 80GB HBM3")))
    assert "85.8% of bandwidth: the target of 75% is met" in text
    assert "2.00 times generate: the target of 3 times is MISSED" in text
    assert "target" not in str(Report(FULL, made_up_records("NVIDIA L4")))


def test_what_was_not_measured_is_named_and_fails_the_command():
    report = Report(FULL, made_up_records("NVIDIA L4"))
    assert "not measured: SetupError: the reason" in str(report)
    assert not report.is_complete
