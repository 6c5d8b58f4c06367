"""`python -m benchmarks.gpu`, at toy size, and what it concludes from figures."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu import figures, oracle, table
from benchmarks.gpu.contenders import as_stored
from benchmarks.gpu.oracle import find_fault
from benchmarks.gpu.plan import (
    FULL,
    TEMPERATURE,
    TOP_P,
    TOY,
    bytes_per_weight,
)
from benchmarks.gpu.report import Report
from benchmarks.gpu.weights import random_weight, transformers_model
from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.children import ROOT, bare_environment
from tests.backends.cuda.support.slow import RUNS_SLOW
from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.support.scoring import oracle_score, score
from tests.support.waiting import wait_until
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.choices import Choices, read_table
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.precompile import DryDevice
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.models.architecture import read_architecture
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Weight


@pytest.fixture
def start(tmp_path):
    """Starts the command. Its figures are in `start.path`."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--figures", start.path]
        limits = ["--seconds=3000", "--job-seconds=3000"]
        options = {"env": bare_environment(tmp_path), "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*command, *limits, *arguments], cwd=ROOT, **options))
        return started[-1]

    start.path = tmp_path / "figures.jsonl"
    yield start
    for run in started:
        with run:
            run.kill()


def finish(run):
    output = run.communicate()[0]
    return run.returncode, output


def have_ended(processes):
    try:
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    except psutil.NoSuchProcess:
        return False


@pytest.mark.only_if(RUNS_SLOW or "TEST_BARE" in os.environ)
def test_every_job_passes_at_toy_size_and_is_in_the_report(start, tmp_path):
    copy = shutil.copy(table.TABLE, tmp_path)
    code, output = finish(start(f"--rewrite={copy}"))
    print(output)
    assert code == 0, start.path.with_suffix(".log").read_text()
    jobs = [job for job in TOY.jobs.values() if job.contender != "vLLM"]
    assert set(re.findall(r"(\S+) passed \(", output)) == {job.name for job in jobs}
    for kind, cell in (("time", r"\| \d+: "), ("judge", r"\| right \|")):
        count = sum(len(job.workloads) for job in jobs if job.kind == kind)
        assert len(re.findall(cell, output)) == count
    assert re.search(r"tests/\S+ passed; [1-9]\d* passed", output)
    for text in ("ms in kernels", "linear packed4, rows -: ", "torch's attention"):
        assert text in output
    assert "failed with" not in output
    timed = {each.operations for each in read_table(Path(copy)) if each.timed_on}
    assert timed == {"linear packed4", "experts packed4", "scan", "decode 128", "prefill 128"}


def test_tuning_puts_the_quickest_right_candidates_first_and_replaces_only_its_own_lines(tmp_path):
    def race(rows, **results):
        about = {"operation": "linear fp4", "capability": 90, "rows": rows, "layer": "one"}
        return [about | {"candidate": name} | result for name, result in results.items()]

    def chosen(capability, rows):
        choices = Choices(read_table(copy))
        return str(choices.choose(CARDS[capability], "linear fp4", rows, lambda each: True))

    copy, slow, quick = Path(shutil.copy(table.TABLE, tmp_path)), {"seconds": 2}, {"seconds": 1}
    usual = chosen(80, 8)
    table.rewrite(copy, race(8, stale=quick), "H100")
    records = race(8, a=slow, b=quick, c={"seconds": 0.1}) + race(64, a=quick, c={"unfit": "off"})
    table.rewrite(copy, records, "H100")
    assert [chosen(90, rows) for rows in (1, 8, 9, 4096)] == ["b", "b", "a", "a"]
    assert chosen(80, 8) == usual and read_table(copy)[3:] == read_table()
    with pytest.raises(SystemExit, match="sm_86 shares"):
        table.rewrite(copy, [each | {"capability": 86} for each in records], "A10")


def test_a_run_that_is_killed_keeps_its_figures_leaves_no_child_and_resumes(start):
    done, cut = "machine", "time/hybrid/bf16"
    run = start(done, cut)

    def has_first_figure():
        assert run.poll() is None
        return figures.find(figures.read(start.path).get(cut, []), "set_up_seconds")

    wait_until(has_first_figure, "the second job's first figure", 500)
    children = psutil.Process(run.pid).children(recursive=True)
    # Stopped, a job could not end by itself.
    next(each for each in children if each.ppid() == run.pid).suspend()
    run.kill()
    wait_until(lambda: have_ended(children), "the job to end")
    before = figures.read(start.path)

    code, output = finish(start(done, cut, "--seconds=0"))
    assert code == 3 and "Measured limits" in output
    assert f"{cut} was cut short; set-up took" in output and f"next run: {cut}" in output

    code, output = finish(start(done, cut))
    assert code == 0 and output.count("| hybrid | bf16 |") == len(TOY.workloads)
    assert figures.read(start.path)[done] == before[done]


def test_a_job_that_hangs_is_ended_with_its_children_and_the_next_one_runs(start, tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\nsleep 600 & echo $! > "$0.pid"; wait')
    python.chmod(0o755)
    _, output = finish(start("*/vLLM", f"--vllm-python={python}", "--job-seconds=2"))
    assert "time/toy/vLLM failed to end in 2 s" in output and "judge/toy/vLLM" in output
    pid = int(python.with_suffix(".pid").read_text())
    wait_until(lambda: have_ended(p for p in psutil.process_iter() if p.pid == pid), "its child")


def test_a_selection_names_jobs_by_their_parts_and_a_wrong_one_is_refused(start):
    assert finish(start("*/W4A16", "--list"))[1].split() == [
        "check/W4A16",
        "time/toy/W4A16",
        "judge/toy/W4A16",
        "tune/W4A16",
    ]
    assert finish(start("chek")) == (2, "")


def test_the_checks_and_then_an_8b_at_1_and_256_streams_come_first():
    kinds = ("bf16", "batch-invariant", "W4A16", "FP8", "FP8A8", "experts", "hybrid", "wide-heads")
    first = ["machine", *(f"check/{each}" for each in kinds), "time/8B/bf16/first"]
    assert list(FULL.jobs)[: len(first)] == first
    assert [each.num_requests for each in FULL.jobs[first[-1]].workloads] == [1, 256]


@pytest.mark.parametrize("shape", FULL.others, ids=lambda shape: shape.name)
def test_the_other_kinds_of_model_load_at_their_real_widths(shape, monkeypatch):
    """The toy run has other configs, and a card's time must not go to a typo in these."""
    config, layers = shape.shortened().config(FULL.context_length), []
    backend = CudaBackend(DryDevice(CARDS[90]), BackendOptions(), on_layer=layers.append)

    def make_weight(name, size):
        return Weight(torch.ones(1).expand(size))

    monkeypatch.setattr(DeviceWeight, "load", lambda *_: None)
    build_model(config, make_weight, backend)
    wanted = {"experts": "128 experts", "hybrid": "of 4096 values", "wide-heads": "heads of 512"}
    assert any(wanted[shape.name] in layer.name for layer in layers)


@pytest.mark.parametrize("name", ["8B", "1B"])
def test_the_limits_count_the_weights_that_the_model_has(name):
    shape = next(job.shape for job in FULL.jobs.values() if job.shape.name == name)
    architecture = read_architecture(shape.config(FULL.context_length))
    assert shape.num_weights == pytest.approx(architecture.num_weights, rel=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_tokenmill_and_transformers_are_given_the_same_weights(tied):
    shape, cpu, ids = replace(TOY.llama, tied=tied), torch.device("cpu"), list(range(12))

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
    assert weight.format.bits_per_weight == 8 * bytes_per_weight(stored)[0]


@pytest.fixture(scope="module")
def fault_of():
    """Judges the outputs of a small model in bf16, which `spoil` may have changed."""
    shape = replace(TOY.llama, hidden_size=64, num_layers=2, vocab_size=1000)
    prompts = replace(TOY.workloads[0], num_requests=4, tokens_in=8).prompts(shape)
    exact = transformers_model(FULL, shape, torch.device("cpu"))

    def judge(is_sampled, spoil=lambda model: None, **settings):
        model = transformers_model(FULL, shape, torch.device("cpu"))
        spoil(model)
        if is_sampled:
            usual = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
            settings = usual | settings
        torch.manual_seed(0)
        made = model.generate(torch.tensor(prompts), max_new_tokens=48, pad_token_id=0, **settings)
        return find_fault(exact, prompts, made[:, 8:].tolist(), is_sampled)

    return judge


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_oracle_passes_a_right_engine_and_fails_one_without_a_layers_attention(
    fault_of, is_sampled, monkeypatch
):
    monkeypatch.setattr(oracle, "_CHUNK", 3)
    assert fault_of(is_sampled) is None
    assert fault_of(is_sampled, lambda model: model.model.layers[0].self_attn.o_proj.weight.zero_())


def test_the_oracle_fails_the_wrong_kind_of_sampling(fault_of):
    assert "standard deviations" in fault_of(True, top_k=1)
    assert "too low a logit" in fault_of(True, top_p=1.0, temperature=1.0)
    assert "too low a logit" in fault_of(False, do_sample=True, top_k=3)


def made_up_figures(card):
    """One stream at 200 tokens/s of 15.0 GB each, and a crowd at 1.05 times vLLM's pace."""
    by_job = {
        "machine": [{"versions": "torch", "bytes_per_second": 3.5e12, "flops_per_second": 1e15}],
        "check/FP8": [{"error": "RuntimeError: the reason"}, {"status": "failed"}],
        "attention": [{"length": 16384, "seconds": [0.005]}],
    }
    for name, workload, seconds, tokens in (
        ("bf16/first", "one stream", [0.64], "right"),
        ("bf16/first", "256 at once", [1, 2, 9], "right"),
        ("vLLM", "256 at once", [2.1], "right"),
        ("batch-invariant", "256 at once", [2.08], "right"),
        ("bf16/later", "one stream, sampled", [0.1], "3 tokens are off"),
        ("batch-invariant", "one stream", [0.1], None),
    ):
        by_job.setdefault(f"time/8B/{name}", []).append({"workload": workload, "seconds": seconds})
        by_job.setdefault(f"judge/8B/{name}", []).append({"workload": workload, "tokens": tokens})
    return {name: [{"started_on": card}, *records] for name, records in by_job.items()}


def test_targets_are_judged_on_their_own_card_only():
    text = str(Report(FULL, made_up_figures("NVIDIA H100 80GB HBM3")))
    assert "85.8% of bandwidth. The target of 85.0% of bandwidth is met" in text
    assert "1.05 times vLLM. The target of 1.10 times vLLM is MISSED" in text
    assert (
        "96.2% of the pace with cuBLAS. The target of 95.0% of the pace with cuBLAS is met" in text
    )
    assert "440 TFLOP/s. The target of 500 TFLOP/s is MISSED" in text
    assert "target" not in str(Report(FULL, made_up_figures("NVIDIA L4")))


def test_what_failed_is_wrong_or_was_not_judged_is_named_and_meets_no_target():
    text = str(Report(FULL, made_up_figures("NVIDIA H100 80GB HBM3")))
    assert "check/FP8 failed; RuntimeError: the reason" in text
    assert "WRONG: 3 tokens are off" in text and "8B, one stream, sampled" not in text
    assert "not judged" in text and "8B, one stream, batch-invariant" not in text


def test_the_command_fails_on_wrong_tokens(start):
    name, workload = "time/toy/bf16/first", TOY.first_workloads[0].name
    for record in (
        {"started_on": "Triton's interpreter"},
        {"workload": workload, "seconds": [1], "outputs": [(0, [4, 5])]},
        {"status": "passed"},
    ):
        figures.append(start.path, {"job": name} | record)
    code, output = finish(start(name))
    assert code == 1 and "WRONG: 2 of 2 tokens have too low a logit" in output
