"""Draft heads, held to their published arithmetic."""

import pytest

from tests.backends.cuda.support.slow import cases
from tests.support.draft_heads import (
    Eagle3,
    LastLayerMtp,
    Mtp,
    NemotronMtp,
    errors_against,
    recorded_drafts,
)
from tests.support.drafting import answers
from tests.support.tiny_models import save_tiny_model
from tokenmill.engine.request import Request
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.options import ModelOptions
from tokenmill.models.tuned import load_tuned


@pytest.mark.parametrize("kind", cases(["mtp", "deepseek_v3", "nemotron_h", "eagle3"], "mtp"))
def test_a_head_drafts_from_its_own_last_token_and_hidden_state(new_backend, tmp_path, kind):
    folder, head = tmp_path / "model", tmp_path / "head"
    if kind == "mtp":
        layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        oracle, head = Mtp(save_tiny_model(folder, "qwen3_5", **layers)), "own"
    elif kind == "deepseek_v3":
        every = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}
        oracle, head = LastLayerMtp(save_tiny_model(folder, kind, **every)), "own"
    elif kind == "nemotron_h":
        oracle, head = NemotronMtp(save_tiny_model(folder, kind, num_experts_per_tok=5)), "own"
    else:
        oracle = Eagle3(save_tiny_model(folder, num_hidden_layers=4), head)
    architecture, options = read_architecture(read_config(folder)), ModelOptions(draft_head=head)
    model = load_tuned(architecture, open_checkpoint(folder), new_backend(), options)
    with recorded_drafts() as drafts:
        answers([Request((4, 5), 5)], model, drafter=model.drafter, again=False)
    assert len(drafts[0][1]) == 2
    assert errors_against(oracle, drafts).max() < 0.06
