"""All that peft saves beside the factors of projections. The oracle is its own loader."""

import os
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.fallback.test_batched import LLAMA4
from tests.runtime.test_lora import ROUNDING, TOKENS, answer, save_base, score, serve
from tests.support.adapters import CONFIG, WEIGHTS, random_factors, save_with_peft, write_adapter
from tests.support.gguf_files import convert, tokenizer_metadata, write_gguf
from tests.support.gguf_models import tiny_oracle
from tests.support.quantized_checkpoints import (
    GPT_OSS_EXPERTS,
    gpt_oss_mxfp4,
    gptq,
    quantize_folder,
)
from tests.support.scoring import oracle_score
from tests.support.tiny_models import (
    clearly_routed_tokens,
    load_oracle,
    oracle_logprobs,
    save_tiny_model,
)
from tests.support.tokenizers import byte_level_pipeline, save_pipeline
from tokenmill import RequestError

SIZE, NUM_TOKENS = 421, byte_level_pipeline().get_vocab_size()
TABLES = ["embed_tokens", "lm_head"]
SEVEN = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TIED, UNTIED = ({"tie_word_embeddings": each} for each in (True, False))
TRAINED = [*TOKENS[3:6], 7]
NO_TARGET = "dummy-target-modules"
EXACT = ROUNDING["reference"]


def on(*targets, **config):
    return {"target_modules": ["v_proj", *targets]} | config


BATCHED = {
    "tables": on(*TABLES),
    "tied factors": on("embed_tokens", ensure_weight_tying=True),
    "DoRA": on(*SEVEN, "lm_head", use_dora=True),
    "biases": on("o_proj", bias="all", lora_bias=True),
    "tokens": on(trainable_token_indices=TRAINED),
    "tokens alone": {"kind": "TrainableTokensConfig", "token_indices": TRAINED},
    "tokens under factors": on("lm_head", trainable_token_indices=TRAINED),
    "tokens of each": on(trainable_token_indices={"embed_tokens": TRAINED, "lm_head": TOKENS[:2]}),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("tied"), "qwen2", **TIED)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("untied"), "qwen2", **UNTIED)


def error_of(llm, oracle, token_ids=TOKENS, **inputs):
    return (score(llm, token_ids, **inputs) - oracle_score(oracle, token_ids)).abs().max()


def with_tokens(folder, *special, added=(), **named):
    save_pipeline(folder, byte_level_pipeline(special, added), **named)
    (folder / "config.json").unlink()


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_these_share_a_batch_and_keep_their_bytes(request, kind, tmp_path):
    base = request.getfixturevalue(kind)
    oracles = {n: save_with_peft(tmp_path / "loras" / n, base, **e) for n, e in BATCHED.items()}
    for backend, allowed in ROUNDING.items():
        with serve(base, tmp_path, backend=backend, prefix_cache=False) as llm:
            errors = {name: error_of(llm, each, lora=name) for name, each in oracles.items()}
            assert max(errors.values()) < allowed, errors
            if backend == "cpu":
                each = {"prompt_token_ids": TOKENS, "seed": 1, "max_tokens": 12, "logprobs": 1}
                names = [None, *oracles]
                results = llm.batch([each | {"lora": name} for name in names])
                alone = [answer(llm, lora=name) for name in names]
                assert [result.metrics["logprobs"] for result in results] == alone


def test_ranks_share_them(tied, tmp_path):
    config = on(*SEVEN, use_dora=True, bias="all", trainable_token_indices=TRAINED)
    oracle = save_with_peft(tmp_path / "loras" / "a", tied, **config)
    served = save_with_peft(tmp_path / "b", tied, vocab_size=SIZE + 3, **on(*TABLES))
    with serve(tied, tmp_path, backend="reference", tensor_parallel=2) as llm:
        assert error_of(llm, oracle, lora="a") < EXACT
    with serve(tmp_path / "b", tmp_path, backend="cpu", tensor_parallel=2) as llm:
        assert error_of(llm, served, [*TOKENS, SIZE + 1, 5]) < ROUNDING["cpu"]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_scaled_table_a_capped_head_and_transposed_layers(tmp_path, family):
    base, targets = save_base(tmp_path / "base", family), r".*(proj|attn\.c_attn|lm_head)"
    tables = r".*(embed_tokens|wte|lm_head)"
    oracles = {
        "a": save_with_peft(tmp_path / "loras" / "a", base, target_modules=targets, use_dora=True),
        "b": save_with_peft(tmp_path / "loras" / "b", base, target_modules=tables),
    }
    for backend, allowed in ROUNDING.items():
        with serve(base, tmp_path, backend=backend) as llm:
            assert all(error_of(llm, each, lora=name) < allowed for name, each in oracles.items())


def test_the_scale_moves_the_weights_in_a_line(tied, tmp_path):
    """Logits are linear in the head's weights, so half of the adapter gives their mean."""
    config = {"target_modules": ["lm_head"], "use_dora": True}
    oracle, ids = save_with_peft(tmp_path / "loras" / "a", tied, **config), torch.tensor([TOKENS])
    with torch.no_grad():
        whole = oracle(ids).logits
        with oracle.disable_adapter():
            halved = ((whole + oracle(ids).logits) / 2).log_softmax(-1)[0]
    expected = halved[:-1].gather(1, ids[0, 1:, None]).flatten()
    with serve(tied, tmp_path, backend="cpu") as llm:
        assert (score(llm, lora="a", lora_scale=0.5) - expected).abs().max() < ROUNDING["cpu"]


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("parted", on(modules_to_save=TABLES), "has its own table"),
        ("parted", on(modules_to_save=["embed_tokens"], vocab_size=SIZE + 2), "adds tokens"),
        ("parted", on(*TABLES, use_dora=True), "has DoRA on 'model.embed_tokens'"),
        ("tied", on(modules_to_save=TABLES, ensure_weight_tying=True), "has its own table"),
        ("tied", on(trainable_token_indices=[7, SIZE], vocab_size=SIZE + 1), "adds tokens"),
        ("tied", on("lm_head", trainable_token_indices=[SIZE], vocab_size=SIZE + 2), "adds tokens"),
        ("tied", on(trainable_token_indices=list(range(200))), "trains 200 tokens"),
        ("untied", on("lm_head", vocab_size=SIZE + 2), "adds tokens"),
        ("untied", on(modules_to_save=["norm", "down_proj"]), "replaces 'model.layers.0"),
        ("untied", {"target_modules": NO_TARGET, "modules_to_save": TABLES}, "has its own table"),
    ],
)
def test_what_cannot_share_a_batch_is_served_as_the_model(request, tmp_path, kind, config, reason):
    """A tied base keeps one table unless the adapter has parted the two."""
    base = request.getfixturevalue("untied" if kind == "untied" else "tied")
    oracle = save_with_peft(folder := tmp_path / "loras" / "a", base, **config)
    refusal = pytest.raises(RequestError, match=f"E1602.*{reason}.*Serve it as the model")
    with serve(base, tmp_path, backend="reference") as llm, refusal:
        score(llm, lora="a")
    with serve(folder, tmp_path, backend="reference") as llm:
        assert error_of(llm, oracle, [*TOKENS, config.get("vocab_size", SIZE) - 1, 5]) < EXACT
        assert llm._service.generator.engine._model.architecture.tied == (kind == "tied")
        with pytest.raises(RequestError, match=r"E1602.*served as the model"):
            score(llm, lora="a")
        with pytest.raises(RequestError, match=r"E1100.*lora_scale cannot scale"):
            score(llm, lora_scale=0.5)


def test_a_model_that_runs_through_transformers(tmp_path):
    base = save_base(tmp_path / "base", "bloom")
    dora = save_with_peft(tmp_path / "loras" / "a", base, use_dora=True)
    targets = {"target_modules": ["dense", "lm_head"], "modules_to_save": ["ln_f"]}
    own = save_with_peft(tmp_path / "b", base, vocab_size=SIZE + 2, **targets)
    with serve(base, tmp_path, backend="reference") as llm:
        assert error_of(llm, dora, lora="a") < EXACT
    with serve(tmp_path / "b", tmp_path, backend="reference") as llm:
        assert error_of(llm, own, [*TOKENS, SIZE + 1, 5]) < EXACT


@pytest.mark.parametrize(
    ("family", "keys", "config"),
    [
        ("olmoe", {}, {"target_modules": SEVEN}),
        # Its gate and up together are square, so only the down tells how peft laid them out.
        ("llama", LLAMA4 | {"intermediate_size": 36}, on(target_parameters=STACKS)),
    ],
)
def test_experts_that_run_through_transformers_share_a_batch(tmp_path, family, keys, config):
    base = save_base(tmp_path / "base", family, **keys)
    oracle = save_with_peft(tmp_path / "loras" / "a", base, **config)
    each = {"prompt_token_ids": TOKENS, "prompt_logprobs": True, "max_tokens": 0}
    with serve(base, tmp_path, backend="reference") as llm:
        results = llm.batch([each, each | {"lora": "a"}, each])
    scores = torch.tensor([result.metrics["prompt_logprobs"] for result in results])
    assert (scores[1] - oracle_score(oracle, TOKENS)).abs().max() < EXACT
    assert (scores[::2] - oracle_score(load_oracle(base), TOKENS)).abs().max() < EXACT


@pytest.mark.parametrize("size", [SIZE + 8, SIZE - 8])
def test_a_padding_token_is_left_out_of_a_batch(tied, tmp_path, size):
    """A few rows were set by hand. A table shrinks where the base's has rows to spare."""
    folder = tmp_path / "loras" / "a"
    oracle = save_with_peft(folder, tied, vocab_size=size, **on("lm_head"))
    tensors, table = load_file(folder / WEIGHTS), oracle.get_input_embeddings().weight.data
    table[TRAINED] += 0.1
    save_file(tensors | {"base_model.model.lm_head.base_layer.weight": table}, folder / WEIGHTS)
    with_tokens(folder, "<pad>", pad_token="<pad>")
    token_ids, common = [each % (SIZE - 8) for each in TOKENS], min(size, SIZE)
    with serve(tied, tmp_path, backend="reference") as llm:
        result = llm.generate(prompt_token_ids=token_ids, lora="a", max_tokens=1, logprobs=9)
        with_tokens(folder, "<pad>", "<new>", pad_token="<pad>")
        os.utime(folder / CONFIG)
        with pytest.raises(RequestError, match=r"E1602.*adds the token '<new>'"):
            score(llm, lora="a")
    top = [each for each in result.metrics["logprobs"][0]["top"] if each["id"] < common]
    expected = oracle_logprobs(oracle, token_ids)[-1, [each["id"] for each in top]]
    differences = torch.tensor([each["logprob"] for each in top]) - expected
    assert len(top) > 2 and differences.max() - differences.min() < EXACT


def test_a_template_whose_token_only_the_adapter_has_is_refused(tied, tmp_path):
    """The base's tables have rows to spare, so peft saves none."""
    save_with_peft(folder := tmp_path / "loras" / "a", tied)
    with_tokens(folder, "<new>")
    with serve(tied, tmp_path, backend="reference") as llm:
        score(llm, lora="a")
        (folder / "chat_template.jinja").write_text("<new>{{ messages[0].content }}")
        with pytest.raises(RequestError, match=r"E1602.*adds the token '<new>'"):
            score(llm, lora="a")


def test_added_tokens_are_read_written_and_constrained(tmp_path):
    """The base, which lacks the token, drafts."""
    base, folder, new = tmp_path / "base", tmp_path / "a", NUM_TOKENS
    save_tiny_model(save_pipeline(base, byte_level_pipeline()), vocab_size=new, **TIED)
    oracle = save_with_peft(folder, base, **on(trainable_token_indices=[new], vocab_size=new + 1))
    with_tokens(folder, added=["<new>"])
    with serve(folder, tmp_path, backend="cpu", draft_model=str(base)) as llm:
        each = {"prompt_token_ids": [*TOKENS, new], "logprobs": 0, "max_tokens": 3}
        result = llm.generate(regex="(<new>)+", logit_bias={new: 100}, **each)
    first = result.metrics["logprobs"][0]
    assert (result.text, first["id"]) == ("<new>" * 3, new)
    expected = oracle_logprobs(oracle, [*TOKENS, new])[-1, new]
    assert abs(first["logprob"] - expected) < ROUNDING["cpu"]


def test_a_remote_adapter_of_a_few_rows_has_no_table_read(tied, tmp_path, monkeypatch):
    save_with_peft(tmp_path / "a", tied, **BATCHED["tokens"])
    monkeypatch.setattr(
        "tokenmill.lora.loras.download",
        lambda _, folder, *rest: shutil.copytree(tmp_path / "a", folder, dirs_exist_ok=True),
    )
    refusal = pytest.raises(RequestError, match=r"E1602.*trained tokens.*cannot be remote")
    with serve(tied, tmp_path, backend="reference", allow_remote_loras=True) as llm, refusal:
        score(llm, lora="owner/a")


def test_a_base_that_has_changed_on_disk_is_not_read(tmp_path):
    base = save_base(tmp_path / "base")
    save_with_peft(tmp_path / "loras" / "a", base, use_dora=True)
    with serve(base, tmp_path, backend="reference") as llm:
        os.utime(base / "model.safetensors", ns=(0, 0))
        with pytest.raises(RequestError, match=r"E1602.*files have changed"):
            score(llm, lora="a")


def save_gguf(folder, family, **keys):
    """Gives the file, and a folder with its rounded weights."""
    metadata, tensors, rounded = convert(family, lambda name: "Q8_0", vocab_size=NUM_TOKENS, **keys)
    rounded.save_pretrained(folder / "widened")
    file = write_gguf(folder / "base.gguf", metadata | tokenizer_metadata(), tensors)
    return file, folder / "widened"


@pytest.mark.parametrize(
    ("family", "target"), [("granite4_plain", "input_linear"), ("deepseek_v3", "kv_b_proj")]
)
def test_a_matrix_that_a_gguf_file_has_in_two(tmp_path, family, target):
    base, widened = save_gguf(tmp_path, family)
    oracle = save_with_peft(tmp_path / "a", widened, target_modules=[target], use_dora=True)
    with serve(tmp_path / "a", tmp_path, backend="reference", base_model=str(base)) as llm:
        assert bool(llm._service.generator.loras.changes_the_base) == (target == "kv_b_proj")
        assert error_of(llm, oracle) < EXACT


def test_a_gguf_base_stays_packed(tmp_path):
    """The adapters were trained on the floats, so their saved tables are not the file's."""
    (base, widened), floats = save_gguf(tmp_path, "llama", **TIED), tmp_path / "floats"
    tiny_oracle("llama", vocab_size=NUM_TOKENS, **TIED).save_pretrained(floats)
    pad = {"vocab_size": NUM_TOKENS + 1, "target_modules": SEVEN}
    save_with_peft(tmp_path / "loras" / "pad", floats, **pad)
    same = save_with_peft(tmp_path / "loras" / "same", widened, target_modules=SEVEN)
    dora = save_with_peft(tmp_path / "loras" / "dora", widened, use_dora=True)
    own = save_with_peft(tmp_path / "own", widened, modules_to_save=[*TABLES, "norm"], **pad)
    with serve(base, tmp_path, backend="reference") as llm:
        assert max(error_of(llm, same, lora="pad"), error_of(llm, dora, lora="dora")) < EXACT
    with serve(tmp_path / "own", tmp_path, backend="reference", base_model=str(base)) as llm:
        assert error_of(llm, own) < error_of(llm, same) / 20
        assert {each.name for each in llm._service.generator.engine._model.formats} == {
            "Q8_0",
            "int8",
        }


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {"target_modules": SEVEN}),
        ("mixtral", {"alpha_pattern": {"gate.weight": 3}}),
        ("gemma4_moe", {"target_parameters": STACKS}),
        ("gpt_oss", {"target_parameters": [*STACKS, "router.weight"]}),
        ("granitemoe", {"target_parameters": [*STACKS, "router.weight"]}),
        ("nemotron_h", on(target_parameters=["experts.up_proj", "experts.down_proj"])),
    ],
)
def test_experts_and_routers_share_a_batch(tmp_path, family, config):
    base = save_base(tmp_path / "base", family)
    oracle = save_with_peft(tmp_path / "loras" / "a", base, **config)
    token_ids = clearly_routed_tokens(oracle, 24, margin=0.01)
    for backend, allowed in ROUNDING.items():
        with serve(base, tmp_path, backend=backend) as llm:
            assert error_of(llm, oracle, token_ids, lora="a") < allowed


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_whole_experts_replace_those_that_are_apart_or_quantized(tmp_path, family):
    base = floats = save_base(tmp_path / "base", family, hidden_size=64, intermediate_size=96)
    if family == "gpt_oss":
        floats = quantize_folder(base, *gpt_oss_mxfp4(), pattern=GPT_OSS_EXPERTS)
    oracle = save_with_peft(tmp_path / "a", floats, **on(modules_to_save=["experts"]))
    with serve(tmp_path / "a", tmp_path, backend="reference", base_model=str(base)) as llm:
        assert error_of(llm, oracle) < EXACT


def test_dora_on_quantized_experts(tmp_path):
    """peft takes it only where each expert is a module, as in transformers 4."""
    base = save_base(tmp_path / "base", "mixtral", hidden_size=64, intermediate_size=32)
    oracle = load_oracle(quantize_folder(base, *gptq(), pattern=r".*\.w\d\.weight"))
    plain, tensors = oracle_score(oracle, TOKENS), {}
    for layer, index in product(range(2), range(5)):
        name = f"layers.{layer}.block_sparse_moe.experts.{index}.w1"
        tensors |= (pair := random_factors({name: (32, 64)}, seed=index))
        tensors[f"base_model.model.model.{name}.lora_magnitude_vector"] = torch.full((32,), 1.5)
        gate, (a, b) = (
            oracle.model.layers[layer].mlp.experts.gate_up_proj.data[index, :32],
            pair.values(),
        )
        gate.copy_(1.5 * torch.nn.functional.normalize(gate + b @ a))
    write_adapter(tmp_path / "a", tensors, use_dora=True)
    with serve(tmp_path / "a", tmp_path, backend="reference", base_model=str(base)) as llm:
        expected = oracle_score(oracle, TOKENS)
        assert (score(llm) - expected).abs().median() < (plain - expected).abs().median() / 30


def test_a_matrix_without_slots_takes_its_factors_as_it_is_read(tmp_path):
    oracle = save_with_peft(tmp_path / "a", save_base(tmp_path / "base", "deepseek_v3"))
    with serve(tmp_path / "a", tmp_path, backend="reference") as llm:
        assert "kv_b_proj" in llm._service.generator.loras.changes_the_base
        assert error_of(llm, oracle) < EXACT


@pytest.mark.parametrize("form", ["apart", "swapped"])
def test_experts_as_older_releases_of_peft_saved_them(tmp_path, form):
    base, folder = save_base(tmp_path / "base", "mixtral"), tmp_path / "a"
    oracle, tensors = save_with_peft(folder, base, target_modules=[], target_parameters=STACKS), {}
    for name, layer in oracle.named_modules():
        if not hasattr(layer, "parameter_name"):
            continue
        b, a, _ = layer.get_delta_factors("default")
        parts = ["w2"] if layer.parameter_name == "down_proj" else ["w1", "w3"]
        pairs = {name: (b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1))}
        if form == "apart":
            stack = name.replace(".base_layer", "").replace(".mlp.", ".block_sparse_moe.")
            pairs = {
                f"{stack}.{index}.{part}": (a[index], own)
                for index in range(len(a))
                for part, own in zip(parts, b[index].chunk(len(parts)), strict=True)
            }
        for module, pair in pairs.items():
            for factor, values in zip("AB", pair, strict=True):
                tensors[f"{module}.lora_{factor}.weight"] = values.detach().contiguous().clone()
    write_adapter(folder, tensors, r=4, lora_alpha=6, peft_version="0.18.1")
    with serve(folder, tmp_path, backend="reference", base_model=str(base)) as llm:
        assert error_of(llm, oracle) < EXACT


def test_latent_attention_batches_all_but_its_absorbed_projection(tmp_path):
    base, loras = save_base(tmp_path / "base", "deepseek_v3"), tmp_path / "loras"
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    batched = save_with_peft(loras / "a", base, target_modules=targets, use_dora=True)
    absorbed = save_with_peft(loras / "b", base, target_modules=[*targets, "kv_b_proj"])
    with serve(base, tmp_path, backend="reference") as llm:
        assert error_of(llm, batched, lora="a") < EXACT
        with pytest.raises(RequestError, match=r"E1602.*kv_b_proj.*Serve it as the model"):
            score(llm, lora="b")
    with serve(loras / "b", tmp_path, backend="reference") as llm:
        assert error_of(llm, absorbed) < EXACT
