"""Makes a process, such as a server's worker, open the `cuda` back end on a simulated card."""

from tests.backends.cuda.support.cards import TOY_SIZES
from tests.backends.cuda.support.simulated import interpreted_device
from tokenmill.backends.cuda import loader
from tokenmill.backends.cuda.backend import CudaBackend


def simulate_the_card():
    """Leaves out the self-check, which has tests of its own and is slow to interpret."""
    loader.open_cuda = lambda options, *_: CudaBackend(interpreted_device(), options, TOY_SIZES)
