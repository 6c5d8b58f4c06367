from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.lora.samples import SHAPES
from tokenmill.lora.loras import LoraOptions, Loras


@pytest.fixture
def open_loras(tmp_path):
    """Adapters from `tmp_path / "loras"`, for a model that prepares one by keeping it as it is."""
    with ExitStack() as stack:

        def open_one(slots=2, shapes=SHAPES, prepare=lambda adapter: adapter, **options):
            info = SimpleNamespace(num_adapter_slots=slots, adapter_shapes=shapes)
            model = SimpleNamespace(info=info, prepare_adapter=prepare)
            loras = Loras(model, LoraOptions(tmp_path / "loras", **options))
            return stack.enter_context(closing(loras))

        yield open_one
