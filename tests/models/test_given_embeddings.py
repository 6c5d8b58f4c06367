"""What a language model does with an image's embeddings, beside putting them in its input."""

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tests.models.checkpoints import FLOAT32_ROUNDING, save_tiny_vision_model
from tests.models.ranks import TOKEN_IDS, on_ranks, scores_of
from tests.support.probes import randn
from tests.support.tiny_models import load_oracle
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.options import ModelOptions
from tokenmill.models.tuned import load_tuned

IMAGE = slice(5, 35)
"""Longer than the tiny models' window."""
GIVEN = randn(30, 72)
IS_IMAGE = torch.zeros(1, 40, dtype=torch.bool).index_fill(1, torch.arange(5, 35), True)


def assert_gives(folder, logits, **extras):
    expected = logits[0].log_softmax(-1)[range(40), TOKEN_IDS[1:]].tolist()

    def run(peers):
        checkpoint = open_checkpoint(folder)
        architecture = read_architecture(checkpoint.config)
        model = load_tuned(architecture, checkpoint, ReferenceBackend(), ModelOptions(), peers)
        given = [(IMAGE.start, GIVEN)] if peers.rank == 0 else []
        return scores_of(model, hidden=IMAGE, embeddings=given, **extras)

    for num_ranks in (1, 2):
        assert on_ranks(num_ranks, run) == pytest.approx(expected, abs=FLOAT32_ROUNDING)


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
def test_qwens_position_axes_and_deepstack(name, tmp_path):
    oracle = load_oracle(save_tiny_vision_model(tmp_path, name, name))
    embeddings = oracle.get_input_embeddings()(torch.tensor([TOKEN_IDS[:40]]))
    embeddings[0, IMAGE] = GIVEN
    positions = torch.randint(40, (3, 1, 40), generator=torch.Generator().manual_seed(0))
    theirs, ours = {}, {"rotary_positions": positions[:, 0].T.numpy().astype(np.int32)}
    if "vl" in name:
        deepstack = randn(30, 2, 72, seed=1)
        theirs = {"visual_pos_masks": IS_IMAGE, "deepstack_visual_embeds": deepstack.unbind(1)}
        ours["deepstack"] = [(IMAGE.start, deepstack)]
    output = oracle.model.language_model(inputs_embeds=embeddings, position_ids=positions, **theirs)
    assert_gives(tmp_path, oracle.lm_head(output.last_hidden_state), **ours)


@torch.no_grad()
@pytest.mark.parametrize(("wrapper", "name"), [("gemma3", "gemma3"), ("gemma4", "gemma4_small")])
def test_gemmas_image_tokens_see_each_other(wrapper, name, tmp_path):
    oracle = load_oracle(save_tiny_vision_model(tmp_path, wrapper, name))
    ids = torch.tensor([TOKEN_IDS[:40]]).masked_fill(IS_IMAGE, oracle.config.image_token_id)
    features = BaseModelOutputWithPooling(
        pooler_output=[GIVEN] if wrapper == "gemma4" else GIVEN[None]
    )
    types = {"mm_token_type_ids" if wrapper == "gemma4" else "token_type_ids": IS_IMAGE.long()}
    logits = oracle(input_ids=ids, mm_encoder_outputs={"image": features}, **types).logits
    last_visible = np.arange(40, dtype=np.int32)
    last_visible[IMAGE] = IMAGE.stop - 1
    assert_gives(tmp_path, logits, last_visible=last_visible)
