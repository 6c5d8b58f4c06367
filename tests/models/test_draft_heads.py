"""MTP layers and EAGLE-3 heads, with made-up weights."""

import shutil

import pytest
import torch

from tests.models.checkpoints import edit_config, edit_tensors, load
from tests.support.draft_heads import (
    HIDDEN,
    Eagle3,
    LastLayerMtp,
    Mtp,
    NemotronMtp,
    errors_against,
    recorded_drafts,
    tensors_in,
)
from tests.support.drafting import always_drafting, answers
from tests.support.tiny_models import VOCAB_SIZE, random_tokens, save_tiny_model
from tokenmill import LLM
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request
from tokenmill.errors import SetupError
from tokenmill.models.loader import check_config

STEM = random_tokens(48)
REQUESTS = [
    Request((*STEM[:45], 5), 24, logprobs=2),
    Request((*STEM[:32], 6, *STEM[:12]), 24, sampling=SamplingParams(0.8), seed=3, logprobs=0),
    Request((7, 8), 12),
]
"""Two part at a page's end, and all do not fit into seven pages."""


def assert_drafts_like(oracle, folder, backend, draft_head):
    """Also where a prompt was cached, and where a sequence was preempted."""
    model = load(folder, backend, draft_head=draft_head)
    with recorded_drafts() as drafts:
        drafted, stats = answers(REQUESTS, model, drafter=model.drafter, kv_cache_tokens=112)
    assert stats.cached_tokens and stats.preemptions and len(drafts) > 60
    assert errors_against(oracle, drafts[::5]).max() < (0.03 if backend == "cpu" else 2e-4)
    plain, _ = answers(REQUESTS, load(folder, backend))
    if backend == "cpu":
        assert drafted == plain
    assert [[e.id for e in tokens] for tokens, _ in drafted] == [
        [e.id for e in tokens] for tokens, _ in plain
    ]


@pytest.mark.parametrize(
    ("family", "backend"),
    [("qwen3_5", "cpu"), ("qwen3_5_moe", "reference"), ("qwen3_next", "reference")],
)
def test_an_mtp_layer_has_the_published_arithmetic(tmp_path, family, backend):
    folder = save_tiny_model(tmp_path, family)
    assert_drafts_like(Mtp(folder), folder, backend, "own")


@pytest.mark.parametrize(("family", "backend"), [("deepseek_v3", "cpu"), ("glm4_moe", "reference")])
def test_so_has_one_that_follows_the_models_own_layers(tmp_path, family, backend):
    """Every token takes every expert, so that no rounding can send it to another."""
    folder = save_tiny_model(tmp_path, family, n_group=1, topk_group=1, num_experts_per_tok=6)
    assert_drafts_like(LastLayerMtp(folder), folder, backend, "own")


def test_so_has_that_of_glm_4_moe_lite(tmp_path):
    glm = {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}
    folder = save_tiny_model(tmp_path, "deepseek_v3", **glm)
    assert_drafts_like(LastLayerMtp(folder), folder, "cpu", "own")


def test_so_has_nemotrons(tmp_path):
    folder = save_tiny_model(tmp_path, "nemotron_h", num_experts_per_tok=5)
    assert_drafts_like(NemotronMtp(folder), folder, "cpu", "own")


@pytest.mark.parametrize(
    ("family", "layers", "backend", "head"),
    [
        ("llama", 7, "cpu", {"style": "authors", "taps": (2, 3, 4)}),
        ("qwen3", 4, "reference", {"style": "specforge"}),
        ("llama", 4, "cpu", {"style": "speculators", "has_table": True}),
    ],
)
def test_an_eagle3_head_has_the_published_arithmetic(tmp_path, family, layers, backend, head):
    folder = save_tiny_model(tmp_path / "model", family, num_hidden_layers=layers)
    oracle = Eagle3(folder, tmp_path / "head", **head)
    check_config(tmp_path / "head")
    assert_drafts_like(oracle, folder, backend, tmp_path / "head")


def as_counter(tensors):
    """Layers that add nothing, and a model that says the id after the last."""
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            values.zero_()
    if "model.embed_tokens.weight" in tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    return tensors


def count_from(first, folder, **settings):
    with always_drafting(), LLM(folder, kv_cache_tokens=256, **settings) as llm:
        llm.generate(prompt_token_ids=[3, first], max_tokens=41, temperature=0)
        return llm._service.generator.engine.stats(), llm._service.describe()


@pytest.fixture
def counter(tmp_path, tiny_model):
    def save(family, **changes):
        folder = save_tiny_model(tmp_path / "model", family, tie_word_embeddings=False, **changes)
        for each in tiny_model.glob("tokenizer*"):
            shutil.copy(each, folder)
        return folder

    return save


def test_a_checkpoints_mtp_layer_drafts_with_no_setting(counter):
    Mtp(folder := counter("qwen3_5"))
    only_token = {"mtp.fc.weight": torch.eye(HIDDEN, 2 * HIDDEN)}
    edit_tensors(folder, lambda tensors: as_counter(tensors) | only_token)
    stats, lines = count_from(100, folder)
    assert stats.accepted_tokens == stats.drafted_tokens >= 32
    assert "Draft model: the checkpoint's MTP layer" in lines
    assert count_from(100, folder, draft_model="none")[0].drafted_tokens == 0


def test_a_damaged_mtp_layer_is_left_out(tmp_path, caplog):
    Mtp(folder := save_tiny_model(tmp_path, "qwen3_5"))
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.eye(3)})
    assert load(folder, draft_head="own").drafter is None
    assert "MTP layer is not used. mtp.fc.weight has shape" in caplog.text


def test_an_eagle3_head_that_sees_one_token_ahead_halves_the_steps(counter, tmp_path):
    folder, head = counter("llama", num_hidden_layers=4), tmp_path / "head"
    Eagle3(folder, head)
    table = tensors_in(edit_tensors(folder, as_counter))["model.embed_tokens.weight"]
    two_after = {"lm_head.weight": table[88:288].clone(), "d2t": torch.full((200,), 90)}
    first_tap = {"fc.weight": torch.eye(HIDDEN, 3 * HIDDEN)}
    edit_tensors(head, lambda tensors: as_counter(tensors) | two_after | first_tap)
    stats, _ = count_from(100, folder, draft_model=head)
    assert stats.accepted_tokens >= 19


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": 80}, "is for another model"),
        ({"vocab_size": VOCAB_SIZE + 1}, "is for another model"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, "another model"),
        ({"norm_before_fc": True}, "its config sets norm_before_fc"),
        ({"num_hidden_layers": 2}, "not one layer of Llama"),
        ({"draft_vocab_size": 199}, "has no d2t"),
        ({"intermediate_size": 51}, "midlayer.mlp.gate_proj.weight has shape"),
        ({"eagle_config": [1]}, "does not describe"),
    ],
    ids=str,
)
def test_a_head_that_does_not_fit_fails_set_up_with_the_reason(eagle3, tmp_path, changes, reason):
    head = edit_config(shutil.copytree(eagle3 / "head", tmp_path / "head"), **changes)
    with pytest.raises(SetupError, match=f"TOKENMILL_DRAFT_MODEL .*{reason}"):
        load(eagle3 / "model", draft_head=head)


def test_a_head_is_not_served_alone_or_over_ranks(eagle3):
    with pytest.raises(SetupError, match=r"is an EAGLE-3 head\. Serve the model"):
        load(eagle3 / "head")
    with pytest.raises(SetupError, match="without TOKENMILL_TENSOR_PARALLEL"):
        load(eagle3 / "model", draft_head=eagle3 / "head", tensor_parallel=2)


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle3")
    Eagle3(save_tiny_model(folder / "model", num_hidden_layers=4), folder / "head")
    return folder
