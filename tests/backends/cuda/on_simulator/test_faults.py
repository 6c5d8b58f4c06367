"""The safety net at set-up, and a card that fails while it serves."""

import logging

import pytest
import torch

from tests.backends.cuda.support.cards import TOY_SIZES
from tests.backends.cuda.support.simulated import SimulatedDevice, interpreted_device
from tests.support.generations import ids_of
from tokenmill.backends.cuda import loader
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.selection import open_backend
from tokenmill.backends.selfcheck import Agreement
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.errors import DeviceLostError, RequestError, SetupError

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\nMany lines of advice."


@pytest.fixture
def device(monkeypatch):
    """The card that `open_backend` finds."""
    device = interpreted_device()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(loader, "Device", lambda index: device)
    monkeypatch.setattr(loader, "sizes_for", lambda card: TOY_SIZES)
    return device


def test_sound_kernels_pass_the_safety_net_and_leave_no_graph_behind(device):
    assert open_backend(BackendOptions()).name == "cuda"
    assert device.num_launches and not device.runtime.graphs


def test_a_kernel_that_is_missing_from_the_graphs_is_caught(device, monkeypatch, caplog):
    def launch(kernel, *arguments, **settings):
        if kernel.__name__ != "_merge" or device.runtime.recording is None:
            SimulatedDevice.launch(device, kernel, *arguments, **settings)

    monkeypatch.setattr(device, "launch", launch)
    with caplog.at_level(logging.WARNING):
        backend = open_backend(BackendOptions())
    assert (backend.name, backend.device.type) == ("reference", "cuda")
    assert "wrong results" in caplog.text


def test_asking_for_cuda_by_name_turns_a_disagreement_into_a_failure(device, monkeypatch):
    disagreement = Agreement(logprob_error=3.0, tolerance=0.1, num_draws=9, num_wrong_draws=0)
    monkeypatch.setattr(loader, "compare_with_reference", lambda *_, **__: disagreement)
    with pytest.raises(SetupError, match=r"wrong results.*3\.000"):
        open_backend(BackendOptions("cuda"))


def test_a_failure_to_compile_falls_back_or_fails_with_the_reason(device, monkeypatch, caplog):
    def launch(*arguments, **settings):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(device, "launch", launch)
    assert open_backend(BackendOptions()).name == "reference"
    assert "Failed to find C compiler" in caplog.text
    with pytest.raises(SetupError, match="Failed to find C compiler"):
        open_backend(BackendOptions("cuda"))


def test_a_context_lost_in_the_self_check_is_not_served_on(device):
    device.runtime.fault = torch.AcceleratorError(ILLEGAL_ACCESS)
    with pytest.raises(DeviceLostError, match=r"illegal memory.*TOKENMILL_BACKEND=reference"):
        open_backend(BackendOptions())


def test_a_card_that_is_not_there_is_named(device):
    with pytest.raises(SetupError, match=r"needs GPU 1.*sees 1"):
        open_backend(BackendOptions("cuda", device_index=1))


@pytest.fixture
def serving(new_model):
    model, device = new_model()
    engine = Engine(model, EngineOptions(kv_cache_tokens=128, prefix_cache=False))
    yield engine, device.runtime
    engine.shutdown()


def test_running_out_of_memory_costs_a_retry_and_no_token(serving, caplog):
    engine, runtime = serving
    request = Request((3, 4, 5, 6), 3)
    expected = ids_of(engine.submit(request))
    runtime.fault = torch.AcceleratorError("CUDA error: out of memory")
    assert ids_of(engine.submit(request)) == expected
    assert "MemoryError" in caplog.text and engine.fault() is None


def test_a_lost_context_fails_every_request_and_the_health_check(serving):
    engine, runtime = serving
    generations = [engine.submit(Request((3, token_id), 100)) for token_id in (4, 5, 6)]
    runtime.fault = torch.AcceleratorError(ILLEGAL_ACCESS)
    for generation in generations:
        with pytest.raises(RequestError, match=r"E2000.*context is lost") as caught:
            list(generation)
        assert "advice" not in str(caught.value)
    assert "illegal memory access" in engine.fault()
