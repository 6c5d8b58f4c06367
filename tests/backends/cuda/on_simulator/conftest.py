import pytest
import torch

from tests.backends.cuda.support.cards import TOY_SIZES
from tests.backends.cuda.support.simulated import interpreted_device
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Weight

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
}


@pytest.fixture
def new_model():
    """Gives the same tiny Llama each time, and its simulated device."""

    def new(sizes=TOY_SIZES, num_layers=1):
        generator = torch.Generator().manual_seed(0)

        def make_weight(name, shape):
            return Weight(torch.randn(shape, generator=generator) * (0.3 if len(shape) > 1 else 1))

        device = interpreted_device()
        backend = CudaBackend(device, BackendOptions(), sizes)
        return build_model(
            _CONFIG | {"num_hidden_layers": num_layers}, make_weight, backend
        ), device

    return new
