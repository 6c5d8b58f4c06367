"""Requests with adapters on whole models. The oracle is peft on transformers, in float32."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.adapters import CONFIG, WEIGHTS, random_factors, save_with_peft, write_adapter
from tests.support.quantized_checkpoints import gptq, quantize_folder
from tests.support.scoring import oracle_score
from tests.support.tiny_models import (
    clearly_routed_tokens,
    load_oracle,
    random_tokens,
    save_tiny_model,
)
from tests.support.tokenizers import byte_level_pipeline, save_pipeline
from tokenmill import LLM, RequestError, SetupError

TOKENS = random_tokens(50)
ROUNDING = {"reference": 2e-4, "cpu": 0.01}
"""As for the base models: the order of sums, and a cache in 16 bits."""
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"layers.1.mlp.up_proj": 9, "v_proj": 1}, "alpha_pattern": {"o_.*": 2}}


def save_base(folder, name="llama", **options):
    save_pipeline(folder, byte_level_pipeline(), chat_template="base {{ messages[0].content }}")
    return save_tiny_model(folder, name, vocab_size=421, **options)


def serve(model, tmp_path, **settings):
    (tmp_path / "loras").mkdir(exist_ok=True)
    return LLM(model, lora_dir=tmp_path / "loras", kv_cache_tokens=2048, threads=1, **settings)


def score(llm, token_ids=TOKENS, **inputs):
    result = llm.generate(prompt_token_ids=token_ids, prompt_logprobs=True, max_tokens=0, **inputs)
    return torch.tensor(result.metrics["prompt_logprobs"])


def install(llm, folder, rank=4, seed=0):
    return write_adapter(folder, random_factors(llm._service.model_info.adapter_shapes, rank, seed))


def answer(llm, **inputs):
    return fingerprint(llm.generate(**request(**inputs)))


def request(**inputs):
    return {"prompt_token_ids": TOKENS, "seed": 1, "max_tokens": 12, "logprobs": 1} | inputs


def fingerprint(result):
    return result.metrics["logprobs"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def llm(base, tmp_path):
    with serve(base, tmp_path, backend="cpu", max_loras=2) as llm:
        yield llm


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", PATTERNS | {"use_rslora": True}),
        ("llama", {"target_modules": ["q_proj", "v_proj"]}),
        ("qwen2", {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]}),
        ("gemma3", {}),
        ("phi3", {}),
        ("gpt2", {}),
        ("gemma4", {}),
        ("qwen3_5", {}),
        ("granite4", {"target_modules": ["in_proj", "q_proj", "input_linear", "output_linear"]}),
        ("lfm2", {}),
        ("nemotron_h", {"target_modules": r".*\.[0-3]\.mixer\.(in|q|up|down)_proj"}),
    ],
)
def test_an_adapter_matches_peft(tmp_path, family, config):
    base = save_base(tmp_path / "base", family)
    expected = oracle_score(save_with_peft(tmp_path / "loras" / "a", base, **config), TOKENS)
    for backend, allowed in ROUNDING.items():
        with serve(base, tmp_path, backend=backend) as llm:
            assert (score(llm, lora="a") - expected).abs().max() < allowed
            assert (score(llm) - expected).abs().max() > 10 * allowed


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_attention_of_a_model_with_experts(tmp_path, family):
    base = save_base(tmp_path / "base", family)
    oracle = save_with_peft(tmp_path / "loras" / "a", base, target_modules=ATTENTION)
    token_ids = clearly_routed_tokens(oracle, 24)
    with serve(base, tmp_path, backend="cpu") as llm:
        errors = score(llm, token_ids, lora="a") - oracle_score(oracle, token_ids)
    assert errors.abs().max() < ROUNDING["cpu"]


@pytest.mark.parametrize("backend", ROUNDING)
def test_a_quantized_base_whose_columns_are_reordered(tmp_path, backend):
    base = save_base(tmp_path / "base", hidden_size=64, intermediate_size=96)
    widened = quantize_folder(base, *gptq(desc_act=True))
    expected = oracle_score(save_with_peft(tmp_path / "loras" / "a", widened), TOKENS)
    with serve(base, tmp_path, backend=backend) as llm:
        without = (score(llm) - oracle_score(load_oracle(widened), TOKENS)).abs().max()
        assert (score(llm, lora="a") - expected).abs().max() < 2 * without + ROUNDING[backend]
        assert (score(llm) - expected).abs().max() > 10 * (without + ROUNDING[backend])


def test_ranks_share_an_adapter(base, tmp_path):
    expected = oracle_score(save_with_peft(tmp_path / "loras" / "a", base, **PATTERNS), TOKENS)
    with serve(base, tmp_path, backend="reference", tensor_parallel=2) as llm:
        assert (score(llm, lora="a") - expected).abs().max() < ROUNDING["reference"]


def test_the_scale_multiplies_alpha(llm, base, tmp_path):
    save_with_peft(tmp_path / "loras" / "a", base, lora_alpha=6)
    expected = oracle_score(save_with_peft(tmp_path / "halved", base, lora_alpha=3), TOKENS)
    assert (score(llm, lora="a", lora_scale=0.5) - expected).abs().max() < ROUNDING["cpu"]
    assert torch.equal(score(llm, lora="a", lora_scale=0), score(llm))
    with pytest.raises(RequestError, match=r"E1100.*no adapter to scale"):
        score(llm, lora_scale=0.5)


def test_bytes_depend_on_no_neighbour_slot_or_cached_page(llm, base, tmp_path):
    for seed, rank in enumerate([16, 3, 33, 1, 8]):
        install(llm, tmp_path / "loras" / str(seed), rank, seed)
    choices = [{}, {"lora": "0", "lora_scale": 2}, *({"lora": str(seed)} for seed in range(5))]
    with serve(base, tmp_path, backend="cpu", prefix_cache=False) as quiet:
        alone = [answer(quiet, **each) for each in choices]
    assert len(set(map(json.dumps, alone))) == len(choices)
    results = llm.batch([request(**each) for each in [*choices, {"lora": "none"}] * 4])
    assert [result.error.code for result in results[7::8]] == ["E1601"] * 4
    assert [fingerprint(result) for result in results if not result.error] == alone * 4
    assert any(result.metrics.get("cached_token_count") for result in results)


def test_a_batch_over_more_adapters_than_memory_holds_waits_for_room(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.runtime.prediction._RETRY_SECONDS", 0.2)
    llm._service.generator.loras._max_bytes = 1
    names = [install(llm, tmp_path / "loras" / str(seed), seed=seed).name for seed in range(5)]
    held = [llm._service.generator.loras.get(name) for name in names[:2]]
    with pytest.raises(RequestError, match="E2001"):  # Nothing runs that would make room.
        answer(llm, lora="4")
    held.clear()
    requests = [request(lora=name, min_tokens=400, max_tokens=400) for name in names]
    assert [result.error for result in llm.batch(requests)] == [None] * 5


def test_a_running_request_keeps_its_adapter_and_the_cache_follows_content(llm, tmp_path):
    folder = install(llm, tmp_path / "loras" / "a")
    shutil.copytree(folder, folder.with_name("copy"))
    long = {"lora": "a", "min_tokens": 300, "max_tokens": 300}
    before = answer(llm, **long)
    running = llm.stream(**request(**long))
    next(running)
    install(llm, folder, rank=2, seed=1)
    replaced, copied = (llm.generate(**request(lora=name)) for name in ("a", "copy"))
    *_, last = running
    assert fingerprint(last.result) == before
    assert fingerprint(replaced)[0] != before[0] == fingerprint(copied)[0]
    assert [each.metrics["cached_token_count"] for each in (replaced, copied)] == [0, 48]


def test_another_models_adapter_is_refused_with_the_shapes(llm, tmp_path):
    other = save_base(tmp_path / "other", hidden_size=48)
    save_with_peft(tmp_path / "loras" / "a", other)
    shapes = r"expected lora_A \[4, 107\] and lora_B \[72, 4\], but received \[4, 107\] and \[48, 4"
    with pytest.raises(RequestError, match=f"E1602 BadLora: lora 'a' does not fit.*{shapes}"):
        llm.generate(prompt="Hi", lora="a", dry_run=True)


def test_an_adapter_as_the_model_with_its_own_tokenizer_and_template(base, tmp_path):
    folder = tmp_path / "tuned"
    expected = oracle_score(save_with_peft(folder, base), TOKENS)
    other = oracle_score(save_with_peft(tmp_path / "loras" / "other", base, seed=1), TOKENS)
    pipeline = byte_level_pipeline(special=["<own>"])
    save_pipeline(folder, pipeline)
    (folder / "config.json").unlink()
    (folder / "chat_template.jinja").write_text("<own>{{ messages[0].content }}")
    with serve(folder, tmp_path, backend="reference") as llm:
        assert (score(llm) - expected).abs().max() < ROUNDING["reference"]
        assert (score(llm, lora="other") - other).abs().max() < ROUNDING["reference"]
        plain = oracle_score(load_oracle(base), TOKENS)
        assert (score(llm, lora_scale=0) - plain).abs().max() < ROUNDING["reference"]
        token_ids = llm.generate(prompt="one", dry_run=True).metrics["prompt_token_ids"]
        assert token_ids == pipeline.encode("<own>one").ids


def test_set_up_says_what_is_wrong_with_an_adapter_as_the_model(base, tmp_path):
    folder = write_adapter(tmp_path / "tuned", {}, use_qalora=True)
    with pytest.raises(SetupError, match=r"The adapter in .*tuned sets use_qalora"):
        serve(folder, tmp_path, base_model=str(base))
    with pytest.raises(SetupError, match=r"BASE_MODEL is set, but .* is a whole model"):
        serve(base, tmp_path, base_model=str(base))


def test_an_adapter_beside_whole_weights_needs_the_setting(llm, base, tmp_path):
    both = shutil.copytree(base, tmp_path / "both")
    for name in (CONFIG, WEIGHTS):
        shutil.copy(install(llm, tmp_path / "loras" / "a") / name, both)
    with pytest.raises(SetupError, match="TOKENMILL_ADAPTER to merged"):
        serve(both, tmp_path)
    with pytest.raises(SetupError, match="is apply, but"):
        serve(base, tmp_path, adapter="apply")
    assert answer(llm) != answer(llm, lora="a")
    for setting, lora in (("merged", None), ("apply", "a")):
        with serve(both, tmp_path, backend="cpu", adapter=setting) as served:
            assert answer(served) == answer(llm, lora=lora)


@pytest.mark.parametrize(("name", "why"), [("a", "itself an adapter"), ("typo", "no such folder")])
def test_a_folder_in_which_no_adapter_can_be_found_is_refused(base, tmp_path, name, why):
    write_adapter(tmp_path / "a", {})
    with pytest.raises(SetupError, match=why):
        LLM(base, lora_dir=tmp_path / name)


def test_a_request_waits_for_room_until_two_tries_in_a_row_find_the_engine_idle(llm, monkeypatch):
    """Between one request's end and the next one's start, the engine is idle for a moment."""
    idle = llm._service.generator.engine.stats()
    seen = iter([replace(idle, num_running=1), idle, idle])
    prediction = llm._prediction()
    with monkeypatch.context() as patch:
        patch.setattr(llm._service.generator.engine, "stats", lambda: next(seen))
        assert [prediction._may_wait() for _ in range(3)] == [True, True, False]
