"""These tests run alike on a real card and, at smaller sizes, on the simulated one."""

import pytest

from tests.backends.cuda.support.cards import IS_SIMULATED, TOY_SIZES
from tests.backends.cuda.support.simulated import interpreted_device
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.protocol import BackendOptions


@pytest.fixture
def new_backend():
    """Closes the last one first. `capability` chooses among simulated cards only."""
    made = []

    def new(capability=90, **options):
        while made:
            made.pop().close()
        device = interpreted_device(capability) if IS_SIMULATED else Device(0)
        sizes = TOY_SIZES if IS_SIMULATED else None
        made.append(CudaBackend(device, BackendOptions(**options), sizes))
        return made[-1]

    yield new
    while made:
        made.pop().close()
