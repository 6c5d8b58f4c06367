"""On a GPU, experts have slots for the adapters that are there at the start."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.adapters import random_factors, write_adapter
from tests.support.tiny_models import TUNED
from tokenmill import RequestError
from tokenmill.lora.loras import LoraOptions, Loras
from tokenmill.models.architecture import read_architecture
from tokenmill.models.memory import lora_slot_bytes
from tokenmill.runtime.options import model_options
from tokenmill.runtime.settings import Settings

MODEL = read_architecture(TUNED["qwen3_moe"])
SHAPES = MODEL.sizes.adapter_shapes


def install(folder, module, rank):
    return write_adapter(folder, random_factors({module: SHAPES[module]}, rank))


def test_room_follows_the_installed_adapters(tmp_path):
    def plan(backend="cuda", adapter=None):
        return model_options(Settings(backend=backend, lora_dir=tmp_path / "loras"), adapter)

    def slots_and_rank(options):
        return options.backend.max_loras, options.backend.expert_lora_rank

    own = install(tmp_path / "own", "layers.0.mlp.experts.0.up_proj", 3)
    assert slots_and_rank(plan(adapter=own)) == (1, 3)
    install(tmp_path / "loras" / "plain", "layers.0.self_attn.q_proj", 40)
    without = plan()
    assert slots_and_rank(without) == (8, 0)
    install(tmp_path / "loras" / "routed", "layers.1.mlp.experts.4.down_proj", 20)
    assert slots_and_rank(plan()) == (2, 20)
    assert slots_and_rank(plan("cpu")) == (8, 128)
    in_experts = sum(sum(shape) for name, shape in SHAPES.items() if ".experts." in name)
    added = lora_slot_bytes(MODEL, plan()) - lora_slot_bytes(MODEL, without) // 4
    assert added == 2 * 2 * 32 * in_experts


def test_a_higher_rank_than_there_is_room_for_is_refused(tmp_path):
    for rank in (4, 5):
        install(tmp_path / f"rank{rank}", "layers.0.mlp.experts.1.up_proj", rank)
    info = SimpleNamespace(num_adapter_slots=1, adapter_shapes=SHAPES)
    model = SimpleNamespace(info=info, prepare_adapter=lambda adapter: adapter)
    with closing(Loras(model, LoraOptions(tmp_path, max_expert_rank=4))) as loras:
        assert loras.get("rank4").prepared.modules
        with pytest.raises(RequestError, match=r"E1602.*rank 5 on experts.*restart"):
            loras.get("rank5")
