"""Whole models, through the engine and against transformers."""

import os
from contextlib import closing

import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.backends.cuda.support.slow import cases, slow_to_interpret
from tests.support.adapters import random_factors
from tests.support.generations import drain
from tests.support.scoring import errors_against_transformers, load_on, oracle_score
from tests.support.tiny_models import (
    TUNED,
    WINDOW,
    WITH_EXPERTS,
    load_oracle,
    random_tokens,
    save_tiny_model,
)
from tokenmill.backends.cuda.loader import open_cuda
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import AdapterRequest, Request
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.loader import build_model
from tokenmill.models.options import ModelOptions
from tokenmill.models.tuned import load_tuned
from tokenmill.weights.int4 import quantize_int4
from tokenmill.weights.weight import Adapter, LoraWeights, Weight

_WITH_EVERY_OPERATION = cases(
    ["gpt2", "gpt_oss", "gemma4_small", "qwen3_5_moe", "nemotron_h", "lfm2", "deepseek_v3"],
    "gpt_oss",
)
FAMILIES = _WITH_EVERY_OPERATION if IS_SIMULATED and "ALL_FAMILIES" not in os.environ else TUNED


@pytest.mark.parametrize("family", FAMILIES)
def test_families_are_no_further_from_transformers_than_its_own_bfloat16(
    new_backend, tmp_path, family
):
    folder = save_tiny_model(tmp_path, family, dtype=torch.bfloat16)
    token_ids = random_tokens(WINDOW + 6 if IS_SIMULATED else 300)
    errors = errors_against_transformers(load_on(new_backend(), folder), folder, token_ids)
    exact, rounded = (
        oracle_score(load_oracle(folder, dtype), token_ids)
        for dtype in (torch.float32, torch.bfloat16)
    )
    # Rounding sends a few tokens to another expert, on either side, and those would swamp a mean.
    typical = torch.median if family in WITH_EXPERTS else torch.mean
    assert typical(errors) <= typical((rounded - exact).abs())


def generate(model, requests, together, **options):
    engine = Engine(model, EngineOptions(**options))
    try:
        generations = map(engine.submit, requests)
        outputs = [drain(each)[0] for each in (list(generations) if together else generations)]
        return outputs, engine.stats()
    finally:
        engine.shutdown()


@slow_to_interpret
def test_generations_are_right_and_the_same_alone_and_in_a_crowd(new_backend, tmp_path):
    layers = 1 if IS_SIMULATED else 2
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


def test_a_quantized_hybrid_serves_a_crowd_with_and_without_an_adapter(new_backend, tmp_path):
    """Steps run ahead, and the last block's adapters and experts take only the logit rows."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    folder = save_tiny_model(tmp_path, "qwen3_5", dtype=torch.bfloat16, **layers, **heads)
    options = ModelOptions(BackendOptions(max_loras=2, max_lora_rank=4), quantize="int4")

    def logprobs(backend):
        architecture = read_architecture(read_config(folder))
        model = load_tuned(architecture, open_checkpoint(folder), backend, options)
        shapes = model.info.adapter_shapes
        factors = iter(random_factors(shapes).values())
        modules = {name: LoraWeights(next(factors), next(factors)) for name in shapes}
        adapter = AdapterRequest(model.prepare_adapter(Adapter(b"a", modules)), b"a", 1.5)
        only = SamplingParams(logit_bias=((5, 100.0),))
        requests = [
            Request((8, 9, 10), 2, sampling=only, logprobs=0, adapter=each)
            for each in (None, adapter)
        ]
        outputs, _ = generate(model, requests, together=True, kv_cache_tokens=256)
        return torch.tensor([[token.logprob for token in tokens] for tokens in outputs])

    expected = logprobs(ReferenceBackend())
    assert (expected[0] - expected[1]).abs().max() > 0.5
    assert (logprobs(new_backend()) - expected).abs().max() < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("invariant", "quantize"), [(False, None), (True, None), (False, "int8"), (True, "int4")]
)
def test_the_startup_check_passes_on_an_8b_models_shapes(invariant, quantize):
    config = TUNED["llama"] | {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }

    def make_weight(name, shape):
        values = torch.randn(shape, dtype=torch.bfloat16) / 64
        if quantize == "int4" and len(shape) == 2:
            return quantize_int4(values, is_table=config["vocab_size"] in shape)
        return Weight(values, "int8" if quantize == "int8" else "bf16")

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
