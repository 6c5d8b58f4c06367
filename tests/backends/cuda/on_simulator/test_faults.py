"""A card that fails while it serves."""

import pytest
import torch

from tests.backends.cuda.support.runtime import ILLEGAL_ACCESS
from tests.support.generations import ids_of
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.errors import RequestError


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
