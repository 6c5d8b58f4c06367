"""The `cuda` back end on a simulated card, for a whole process such as a server's worker."""

from tests.backends.cuda.support.cards import TOY_SIZES
from tests.backends.cuda.support.simulated import interpreted_device
from tokenmill.backends.cuda import loader
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.startup_check import CheckedBackend


def simulated_backend(options, quantize=None, is_checked=False):
    device = interpreted_device()
    if is_checked:
        return CheckedBackend(device, device, options, TOY_SIZES, quantize)
    return CudaBackend(device, options, TOY_SIZES)


def simulate_the_card():
    """Leaves out the start-up check, which has tests of its own and is slow to interpret."""
    loader.open_cuda = simulated_backend
