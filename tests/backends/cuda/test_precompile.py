"""Kernels are built while the weights load, and set-up then finds every one of them.

Launches take Triton's own path, with its specialization and its cache. Only the compiler behind
them is a stand-in.
"""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.backends.cuda.support.cards import CARDS, IS_INTERPRETING
from tests.backends.cuda.support.compiling import CompilingDevice, driver_for
from tests.backends.cuda.support.slow import slow
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.cuda import device as device_module
from tokenmill.backends.cuda import layer_checks
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.kernels import attention
from tokenmill.backends.cuda.startup_check import CheckedBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.selfcheck import Agreement, SelfCheck
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.tuned import TunedModel, find_language_model

pytestmark = pytest.mark.only_if(not IS_INTERPRETING)


@pytest.fixture
def compiler(monkeypatch):
    """No build ends before `may_finish` is set."""
    compiler = SimpleNamespace(
        threads=[],
        late=set(),
        launchers=[],
        two_are_running=threading.Event(),
        may_finish=threading.Event(),
        error=None,
    )

    def compile_(source, **settings):
        if threading.current_thread() is threading.main_thread():
            compiler.late.add(source.name)
        else:
            compiler.threads.append(threading.current_thread())
        if len(compiler.threads) > 1:
            compiler.two_are_running.set()
        assert compiler.may_finish.wait(60)
        if compiler.error:
            raise compiler.error
        return SimpleNamespace(hash=source.hash() + str(settings), name="", src=source, metadata=0)

    driver = driver_for(CARDS[90], number=object())
    driver.launcher_cls = lambda source, metadata: compiler.launchers.append(source)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler, "compile", compile_)
    monkeypatch.setattr(device_module, "cuda", device_module.cuda)
    yield compiler
    compiler.may_finish.set()


def load(folder, quantize=None, **options):
    device = CompilingDevice(CARDS[90])
    options = BackendOptions(threads=2, **options)
    backend = CheckedBackend(device, device, options, sizes_for(device.card), quantize)
    architecture = read_architecture(read_config(folder))
    architecture, read = find_language_model(open_checkpoint(folder), architecture, quantize)
    return TunedModel(architecture, read, backend, options=options), backend


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"batch_invariant": True}),
        pytest.param("gemma2", {"quantize": "int8"}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        ("qwen3_5_moe", {"quantize": "int4", "max_loras": 2}),
        pytest.param("gemma4_small", {}, marks=slow),
    ],
    ids=str,
)
def test_loading_waits_for_no_build_and_leaves_none_for_later(
    compiler, monkeypatch, tmp_path, family, options
):
    # Wide enough for the matmul to be split.
    shape = {"intermediate_size": 1024} if family == "llama" else {}
    folder = save_tiny_model(tmp_path, family, dtype=torch.bfloat16, **shape)
    model, backend = load(folder, **options)
    assert compiler.two_are_running.wait(60)
    compiler.may_finish.set()

    # No kernel runs, so there are launches to watch but no results to judge.
    def run_unjudged(check):
        check._backend.compile(check._forward, 1, check._context_length)
        check._backend.close()
        return Agreement(0.0, 0.0, 0, 0)

    monkeypatch.setattr(SelfCheck, "run", run_unjudged)
    for name in ("_assert_close", "_assert_same_bits", "_assert_same_token"):
        monkeypatch.setattr(layer_checks, name, lambda *results: None)
    device, checked, run = backend._device, set(), layer_checks.LayerChecks.run

    def run_and_note(*arguments):
        before, device.launched = device.launched, checked
        run(*arguments)
        device.launched = before

    monkeypatch.setattr(layer_checks.LayerChecks, "run", run_and_note)
    assert backend.check(model.info.vocab_size) is None
    assert not compiler.late
    served = device.launched = set()
    model.open_cache(4, num_states=1)
    model.close()

    unchecked = [device.kernels[each] for each in served - checked]
    assert served and not [(kernel.src.name, settings) for kernel, settings in unchecked], (
        "a build is served that was never checked"
    )
    assert len(compiler.threads) > 30
    # Sums and gates have no weights, so nothing announces them.
    has_sums = family in ("qwen3_5_moe", "gemma4_small")
    assert compiler.late <= ({"_add", "_gate", "_add_and_normalize"} if has_sums else set())
    assert len(compiler.launchers) == len(compiler.threads)
    assert not any(thread.is_alive() for thread in compiler.threads)


def test_a_build_that_fails_in_the_background_is_the_reason_given(compiler, tmp_path):
    compiler.error = RuntimeError("Failed to find C compiler.")
    compiler.may_finish.set()
    model, backend = load(save_tiny_model(tmp_path))
    assert "Failed to find C compiler" in backend.check(model.info.vocab_size)
    model.close()


def test_kernels_can_be_parsed_on_several_threads_at_once():
    """Python 3.11 fails if a collection lets another thread parse, at another depth of calls."""

    def parse(depth):
        return parse(depth - 1) if depth else attention._attend.parse()

    def let_others_run(phase, info):
        time.sleep(0.001)

    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert {tree.body[0].name for tree in pool.map(parse, range(16))} == {"_attend"}
    finally:
        gc.callbacks.remove(let_others_run)
