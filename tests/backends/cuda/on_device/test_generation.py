"""Whole models, through the engine and against transformers."""

from contextlib import closing

import pytest
import torch

from tests.backends.cuda.support.cards import IS_INTERPRETING
from tests.support.generations import drain
from tests.support.scoring import errors_against_transformers, load_on, oracle_score
from tests.support.tiny_models import (
    TUNED,
    WINDOW,
    clearly_routed_tokens,
    load_oracle,
    random_tokens,
    save_tiny_model,
)
from tokenmill.backends.cuda.loader import open_cuda
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Weight

_INTERPRETED_FAMILIES = ["gpt2", "gpt_oss", "gemma4_small", "qwen3_5_moe"]
"""Between them they call every operation."""
FAMILIES = _INTERPRETED_FAMILIES if IS_INTERPRETING else list(TUNED)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_are_no_further_from_transformers_than_its_own_bfloat16(
    new_backend, tmp_path, family
):
    folder = save_tiny_model(tmp_path, family, dtype=torch.bfloat16)
    token_ids = clearly_routed_tokens(load_oracle(folder), WINDOW + 6 if IS_INTERPRETING else 300)
    errors = errors_against_transformers(load_on(new_backend(), folder), folder, token_ids)
    exact, rounded = (
        oracle_score(load_oracle(folder, dtype), token_ids)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert errors.mean() <= (rounded - exact).abs().mean()


def generate(model, requests, together, **options):
    engine = Engine(model, EngineOptions(**options))
    try:
        generations = map(engine.submit, requests)
        outputs = [drain(each)[0] for each in (list(generations) if together else generations)]
        return outputs, engine.stats()
    finally:
        engine.shutdown()


def test_generations_are_right_and_the_same_alone_and_in_a_crowd(new_backend, tmp_path):
    layers = 1 if IS_INTERPRETING else 2
    folder = save_tiny_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=layers)
    shared = random_tokens(16)
    requests = [
        Request((*shared, 5), 5, sampling=SamplingParams(0.7, 0.95), seed=1, logprobs=2),
        Request((*shared, 6, 7), 4, logprobs=0),
        Request((8, 9, 10), 4, sampling=SamplingParams(1.0, frequency_penalty=1.0), logprobs=0),
    ]

    def model():
        return load_on(new_backend(batch_invariant=True), folder)

    alone, stats = generate(model(), requests, together=False, kv_cache_tokens=256)
    assert stats.cached_tokens == len(shared)
    crowded, _ = generate(model(), requests, together=True, kv_cache_tokens=256, prefix_cache=False)
    assert crowded == alone

    oracle = load_oracle(folder)
    for request, tokens in zip(requests, alone, strict=True):
        assert len(tokens) == request.max_tokens
        expected = oracle_score(oracle, [*request.token_ids, *(token.id for token in tokens)])
        logprobs = [token.logprob for token in tokens]
        assert logprobs == pytest.approx(expected[-len(tokens) :].tolist(), abs=0.08)


@pytest.mark.gpu
@pytest.mark.parametrize(("invariant", "quantize"), [(False, None), (True, None), (False, "int8")])
def test_the_safety_net_passes_on_an_8b_models_shapes(invariant, quantize):
    config = TUNED["llama"] | {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }

    def make_weight(name, shape):
        return Weight(torch.randn(shape, dtype=torch.bfloat16) / 64, quantize or "bf16")

    backend = open_cuda(BackendOptions("cuda", batch_invariant=invariant), quantize)
    with closing(build_model(config, make_weight, backend)):
        assert backend.check(config["vocab_size"]) is None


@pytest.mark.gpu
def test_a_full_pool_preemption_and_speculation_change_no_byte(new_backend, tmp_path):
    folder = save_tiny_model(tmp_path, hidden_size=256, head_dim=64)
    requests = [
        Request(
            tuple(random_tokens(5 + seed, seed) * 3),
            200,
            sampling=SamplingParams(0.7 * (seed % 2), 0.95),
            seed=seed,
            logprobs=1,
        )
        for seed in range(24)
    ]

    def run(together, **options):
        model = load_on(new_backend(batch_invariant=True), folder)
        return generate(model, requests, together, **options)

    plain, _ = run(together=False, speculation=False)
    guessed, stats = run(together=False)
    assert stats.drafted_tokens and guessed == plain
    squeezed, stats = run(together=True, kv_cache_tokens=1024)
    assert stats.preemptions and squeezed == plain


@pytest.mark.gpu
def test_steps_allocate_nothing_once_the_pool_is_sized(new_backend, tmp_path):
    engine = Engine(load_on(new_backend(), save_tiny_model(tmp_path)))
    try:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        prompts = [tuple(random_tokens(length)) for length in range(1, 500, 7)]
        for generation in [engine.submit(Request(prompt, 8)) for prompt in prompts]:
            assert len(drain(generation)[0]) == 8
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    finally:
        engine.shutdown()
