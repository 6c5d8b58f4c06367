"""Models that run through transformers one request at a time."""

import pytest
import torch

from benchmarks.tiny_families import save_tiny_family
from tests.models.checkpoints import FLOAT32_ROUNDING, load, save_tiny_vision_model
from tests.models.fallback.serving import ask, assert_is_transformers_answer, serving
from tests.support.generations import drain
from tests.support.scoring import errors_against_transformers, one_sequence_batch
from tests.support.tiny_models import (
    UNTUNED,
    load_oracle,
    random_tokens,
    save_tiny_model,
)
from tests.support.waiting import wait_until
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.engine.request import EMBEDDED, EmbeddedSpan
from tokenmill.errors import Code, RequestError
from tokenmill.models.fallback.network import Network


@pytest.mark.parametrize("name", UNTUNED)
def test_requests_that_join_mid_run_get_what_they_get_alone(name, tmp_path, monkeypatch):
    prompts = [random_tokens(length, seed=length) for length in (40, 3, 300)]
    generations, run = [], Network.run

    def let_others_join(self, token_ids, start=0, *rest):
        if start == 44 and len(generations) < 3:
            wait_until(lambda: generations)
            generations.extend(ask(engine, prompt, 10) for prompt in prompts[1:])
        return run(self, token_ids, start, *rest)

    with serving(save_tiny_model(tmp_path, name), batch_invariant=True) as engine:
        alone = [drain(ask(engine, prompt, 10))[0] for prompt in prompts]
        monkeypatch.setattr(Network, "run", let_others_join)
        generations.append(ask(engine, prompts[0], 10))
        wait_until(lambda: len(generations) == 3)
        assert [drain(generation)[0] for generation in generations] == alone
    oracle = load_oracle(tmp_path)
    for prompt, tokens in zip(prompts, alone, strict=True):
        assert_is_transformers_answer(oracle, prompt, tokens)


@pytest.mark.parametrize("name", UNTUNED)
def test_prompt_logprobs_in_chunks(name, tmp_path):
    model = load(save_tiny_model(tmp_path, name))
    assert "whole text again" not in model.info.description
    assert errors_against_transformers(model, tmp_path).max() < FLOAT32_ROUNDING


def test_preempted_requests_start_from_a_fresh_state(tmp_path):
    prompts = [random_tokens(30, seed) for seed in range(4)]
    with serving(save_tiny_model(tmp_path, "untuned_lfm2"), kv_cache_tokens=112) as engine:
        generations = [ask(engine, prompt, 30) for prompt in prompts]
        answers = [drain(generation)[0] for generation in generations]
        assert engine.stats().preemptions > 0
    oracle = load_oracle(tmp_path)
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_is_transformers_answer(oracle, prompt, tokens)


def test_one_sequences_failure_leaves_the_others_whole(tmp_path, monkeypatch):
    prompts, run = [random_tokens(length, seed=length) for length in (9, 20)], Network.run

    def fail_late(self, token_ids, start=0, *rest):
        result = run(self, token_ids, start, *rest)
        if start + len(token_ids) > 55:
            raise RuntimeError
        return result

    with serving(save_tiny_model(tmp_path, "jamba")) as engine:
        monkeypatch.setattr(Network, "run", fail_late)
        first = ask(engine, prompts[0], 25)
        doomed = ask(engine, random_tokens(50), 25)
        last = ask(engine, prompts[1], 25)
        with pytest.raises(RequestError) as failure:
            drain(doomed)
        answers = [drain(generation)[0] for generation in (first, last)]
    assert failure.value.code is Code.ENGINE_ERROR
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert len(tokens) == 25
        assert_is_transformers_answer(load_oracle(tmp_path), prompt, tokens)


def test_a_prompts_own_embeddings_give_its_answer(tmp_path):
    oracle, prompt = load_oracle(save_tiny_model(tmp_path, "bloom")), random_tokens(150)
    rows = oracle.get_input_embeddings()(torch.tensor(prompt[10:140])).detach()
    masked = prompt[:10] + [EMBEDDED] * 130 + prompt[140:]
    with serving(tmp_path) as engine:
        tokens, _ = drain(ask(engine, masked, 5, spans=(EmbeddedSpan(10, rows, b"rows"),)))
    assert_is_transformers_answer(oracle, prompt, tokens)


def test_a_feature_that_the_decoder_lacks_is_served_and_set_up_says_so(tmp_path, caplog):
    model = load(save_tiny_model(tmp_path, "llama", mlp_bias=True))
    assert model.info.backend == "transformers"
    for said in (model.info.description, caplog.text):
        assert "slower" in said
        assert "mlp_bias" in said
    assert errors_against_transformers(model, tmp_path).max() < FLOAT32_ROUNDING


def test_a_model_that_pads_a_long_text_itself(tmp_path):
    oracle, prompt = save_tiny_family("reformer", tmp_path), random_tokens(70)
    with serving(tmp_path) as engine:
        tokens, _ = drain(ask(engine, prompt, 1))
    assert_is_transformers_answer(oracle, prompt, tokens)


def test_a_model_that_keeps_its_state_in_itself_is_run_without_it(tmp_path):
    sizes = {"model_type": "recurrent_gemma", "num_hidden_layers": 3, "lru_width": 72}
    save_tiny_model(
        tmp_path, "llama2", **sizes, hidden_size=72, head_dim=18, partial_rotary_factor=1.0
    )
    prompts = [random_tokens(length, seed=length) for length in (9, 20)]
    with serving(tmp_path) as engine:
        generations = [ask(engine, prompt, 6) for prompt in prompts]
        answers = [drain(generation)[0] for generation in generations]
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_is_transformers_answer(load_oracle(tmp_path), prompt, tokens)


def test_longrope_turns_every_position_anew_past_the_original_context(tmp_path):
    factors = {"short_factor": [1.0] * 9, "long_factor": [3.0] * 9}
    save_tiny_model(
        tmp_path,
        "phi3",
        hidden_act="relu",
        original_max_position_embeddings=70,
        rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors},
    )
    model, oracle, ids = load(tmp_path), load_oracle(tmp_path), random_tokens(73)
    for start, stop in [(0, 69), (69, 70), (70, 71), (71, 72)]:
        batch = one_sequence_batch(ids, start, stop, [stop - start - 1])
        tokens = model.launch(batch, [SamplingMetadata(SamplingParams(), num_top=0)])()
        assert_is_transformers_answer(oracle, ids[:stop], tokens)


def test_a_model_whose_positions_do_not_begin_at_zero_counts_them_itself(tmp_path):
    model = load(save_tiny_model(tmp_path, "llama2", model_type="roberta", is_decoder=True))
    assert model.info.context_length == 511
    assert errors_against_transformers(model, tmp_path).max() < FLOAT32_ROUNDING


def test_a_model_with_no_last_position_serves_the_context_asked_for(tmp_path):
    save_tiny_model(tmp_path, "bloom")
    assert load(tmp_path).info.context_length == 2048
    assert load(tmp_path, context_length=5000).info.context_length == 5000


def test_an_untuned_language_model_inside_a_vision_checkpoint(tmp_path):
    model = load(save_tiny_vision_model(tmp_path, "llava", "olmoe"))
    assert model.info.backend == "transformers"
    assert errors_against_transformers(model, tmp_path).max() < FLOAT32_ROUNDING
