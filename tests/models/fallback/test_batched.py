"""Models that run through transformers' layers on our scheduler and paged cache."""

import pytest
import torch
from transformers.models.olmo import modeling_olmo

from tests.models.checkpoints import FLOAT32_ROUNDING, edit_tensors, load
from tests.models.fallback.serving import ask, assert_is_transformers_answer, serving
from tests.support.generations import drain
from tests.support.scoring import errors_against_transformers, open_for_one, score
from tests.support.tiny_models import WINDOW, load_oracle, random_tokens, save_tiny_model
from tokenmill.engine import pacing
from tokenmill.engine.request import EMBEDDED, EmbeddedSpan, Request
from tokenmill.errors import Code, RequestError
from tokenmill.models.fallback import batching_proof, paged_attention
from tokenmill.models.fallback.kernel_attention import KernelCache
from tokenmill.models.fallback.model import BatchedModel, SingleModel
from tokenmill.models.fallback.probe import relative_error
from tokenmill.models.inspection import inspect_model
from tokenmill.models.options import ModelOptions

LLAMA4 = {"model_type": "llama4_text", "head_dim": 16, "intermediate_size_mlp": 40}
LLAMA4 |= {"num_local_experts": 2, "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
BATCHED = {
    "experts": ("olmoe", {}),
    "window and soft cap": ("gemma2", {"hidden_activation": "relu"}),
    "sinks": ("gpt_oss", {"mlp_bias": True}),
    "learned positions": ("gpt2", {"activation_function": "relu"}),
    "chunks": ("llama", LLAMA4 | {"attn_temperature_tuning": False}),
    "latent attention": ("llama2", LATENT | {"model_type": "deepseek_v3", "v_head_dim": 12}),
}


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("olmo"), model_type="olmo")


@pytest.fixture
def steps(monkeypatch):
    """The batch of each step that is served."""
    batches, run = [], BatchedModel._logits

    def record(model, batch):
        batches.append(batch)
        return run(model, batch)

    monkeypatch.setattr(BatchedModel, "_logits", record)
    return batches


def answer_together(engine, prompts, max_tokens):
    generations = engine.submit_all(
        Request(tuple(each), max_tokens, logprobs=0) for each in prompts
    )
    return [drain(generation)[0] for generation in generations]


@pytest.mark.parametrize("feature", BATCHED)
def test_requests_share_steps_and_get_transformers_answers(feature, tmp_path, steps, monkeypatch):
    monkeypatch.setattr(paged_attention, "_PAIRS_AT_ONCE", 1000)
    name, changes = BATCHED[feature]
    prompts = [random_tokens(length, seed=length) for length in (90, 3, 41, 35)]
    with serving(save_tiny_model(tmp_path, name, **changes)) as engine:
        answers = answer_together(engine, prompts, 12)
    assert max(len(batch.page_table) for batch in steps) == 4
    oracle = load_oracle(tmp_path)
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_is_transformers_answer(oracle, prompt, tokens)


def test_a_prompt_does_not_crawl_where_every_step_overruns_its_time(olmo, steps, monkeypatch):
    monkeypatch.setattr(pacing, "_MIXED_STEP_SECONDS", 1e-9)
    with serving(olmo) as engine:
        answer_together(engine, [random_tokens(3), *(random_tokens(90, s) for s in range(3))], 12)
    assert len([batch for batch in steps if len(batch.token_ids) > 4]) <= 5


def test_preemption_and_the_prefix_cache(olmo, steps):
    prompts = [random_tokens(30, seed) for seed in range(4)]
    with serving(olmo, kv_cache_tokens=112) as engine:
        answers = answer_together(engine, prompts, 30)
        assert engine.stats().preemptions > 0
        prompts += [random_tokens(40, seed=9)] * 2
        answers.append(drain(ask(engine, prompts[-1], 2))[0])
        steps.clear()
        answers.append(drain(ask(engine, prompts[-1], 2))[0])
    assert steps[0].positions[0] == 32
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_is_transformers_answer(load_oracle(olmo), prompt, tokens)


def test_embeddings_reach_their_own_request_and_bad_ones_spoil_no_other(olmo):
    oracle, prompt, other = load_oracle(olmo), random_tokens(40), random_tokens(5, seed=1)
    rows = oracle.get_input_embeddings()(torch.tensor(prompt[1:38])).detach()
    masked = prompt[:1] + [EMBEDDED] * 37 + prompt[38:]

    def ask_with(rows, key):
        return ask(engine, masked, 5, spans=(EmbeddedSpan(1, rows, key),))

    with serving(olmo, kv_cache_tokens=64) as engine:
        beside, doomed = ask(engine, other, 8), ask_with(rows * torch.nan, b"nan")
        with pytest.raises(RequestError) as failure:
            drain(doomed)
        assert_is_transformers_answer(oracle, other, drain(beside)[0])
        # This one gets the pages that held NaN.
        assert_is_transformers_answer(oracle, prompt, drain(ask_with(rows, b"rows"))[0])
    assert failure.value.code is Code.ENGINE_ERROR


def test_set_up_says_how_to_get_the_same_bytes(olmo, caplog):
    assert "batched on the paged cache" in load(olmo).info.description
    assert "TOKENMILL_BATCH_INVARIANT=1" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("bloom", {}, "attention interface"),
        ("untuned_lfm2", {}, "a state other than keys and values"),
        # Its queries are scaled by the cache's length, from a position that no short text reaches.
        ("llama", LLAMA4 | {"floor_scale": 40}, "reads a text's length"),
    ],
)
def test_what_cannot_be_batched_is_served_alone_and_said_so(
    name, changes, phrase, tmp_path, caplog
):
    model = load(save_tiny_model(tmp_path, name, **changes))
    assert isinstance(model, SingleModel)
    assert phrase in model.info.description
    assert phrase in caplog.text
    assert phrase in inspect_model(tmp_path, ModelOptions()).reason
    assert errors_against_transformers(model, tmp_path).max() < FLOAT32_ROUNDING


def test_a_layer_that_reads_the_length_fails_the_proof(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, **LLAMA4, floor_scale=40)
    assert isinstance(load(tmp_path, context_length=39), BatchedModel)
    monkeypatch.setattr(batching_proof, "_scales_by_length", lambda *given: False)
    assert "reads a text's length" in load(tmp_path).info.description


def test_a_shift_of_whole_rows_hides_no_error():
    expected = torch.arange(400.0).sin().view(4, 100)
    found, shifts = expected + 0.1 * expected.flip(1), 1000 * torch.arange(4)[:, None]
    assert relative_error(found + shifts, expected + shifts) == pytest.approx(0.1, rel=0.01)


def test_a_layer_that_mixes_tokens_by_itself_fails_the_proof(olmo, monkeypatch):
    forward = modeling_olmo.OlmoMLP.forward
    monkeypatch.setattr(
        modeling_olmo.OlmoMLP, "forward", lambda self, x: forward(self, x + x.cumsum(1) / 1000)
    )
    assert "batching changes its logits" in load(olmo).info.description


@pytest.mark.parametrize("feature", BATCHED)
def test_attention_on_the_cpu_kernels(feature, tmp_path):
    name, changes = BATCHED[feature]
    model = load(save_tiny_model(tmp_path, name, **changes), "cpu")
    assert isinstance(model._cache, KernelCache) == (feature != "chunks")
    assert errors_against_transformers(model, tmp_path).max() < 0.01


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(("part", "size"), [(1, 3000), (2, 30_000)], ids=["keys", "values"])
def test_what_float16_cannot_hold_is_cached_in_float32(part, size, quantize, tmp_path):
    """Pythia's keys have such an offset. The noise of int4 would hide it from the proof."""

    def offset(tensors):
        tensors["transformer.h.1.attn.c_attn.bias"].view(3, -1)[part, 0] += size
        return tensors

    edit_tensors(save_tiny_model(tmp_path, "gpt2", activation_function="relu"), offset)
    model = load(tmp_path, "cpu", quantize=quantize)
    assert isinstance(model._cache, paged_attention.PagedCache)
    if not quantize:
        assert errors_against_transformers(model, tmp_path).max() < 0.01


def test_the_cpu_kernels_keep_a_rows_bits_in_any_chunk(tmp_path):
    model, ids = load(save_tiny_model(tmp_path, "olmoe"), "cpu"), random_tokens(60)
    open_for_one(model, len(ids))
    assert torch.equal(score(model, ids, chunk=29), score(model, ids, chunk=7, num_single=11))
