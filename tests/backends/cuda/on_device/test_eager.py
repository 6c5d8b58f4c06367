"""Layers that torch calls one by one, and a model of transformers' on them."""

import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.models.checkpoints import edit_config
from tests.support import quantized_checkpoints as write
from tests.support.tiny_models import load_oracle, random_tokens, save_tiny_model
from tokenmill.backends.cuda.layer_checks import LayerChecks
from tokenmill.models.fallback import loader
from tokenmill.models.fallback.packed import pack
from tokenmill.models.loader import ModelOptions, open_checkpoint, plan_model


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_quantized_model_with_experts(new_backend, is_shuffled, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", **sizes, mlp_only_layers=[])
    oracle = load_oracle(write.quantize_folder(folder, *write.gptq(desc_act=is_shuffled)))
    checkpoint, options = open_checkpoint(edit_config(folder, mlp_bias=True)), ModelOptions()
    plan, backend, trials = plan_model(folder, checkpoint.config, options), new_backend(), {}
    backend._on_layer = lambda trial: trials.setdefault(trial.name, trial)
    module, formats = loader.read_shapes(plan, checkpoint, options)
    pack(module, formats, backend, eager := backend.eager(), None)
    if IS_SIMULATED:  # torch's own operations do not wait in that card's queue.
        monkeypatch.setattr(backend._device.runtime, "enqueue", lambda work, **named: work())

    ids = torch.tensor([random_tokens(5)])
    with torch.no_grad(), eager.running():
        found, expected = module(ids.to(backend.device)).logits.cpu(), oracle(ids).logits
    # Rounding may send a row to another expert.
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.03
    (trial,) = (each for name, each in trials.items() if "stack" in name)
    LayerChecks(backend._device, backend._sizes, False).run(trial, [(4, 4)])
