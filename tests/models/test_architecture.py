"""Configs are read as transformers reads them, and nothing in one is ignored."""

import dataclasses
import gc
import weakref

import pytest
import torch
import transformers

from tests.support.operations import ListingBackend
from tests.support.tiny_models import BUFFERS, TUNED, tiny_config
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.config import NEUTRAL, UnsupportedError
from tokenmill.models.families import FAMILIES, VISION_WRAPPERS
from tokenmill.models.loader import build_model
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import Shard
from tokenmill.weights.weight import Weight


def plain(config):
    """All that a config decides: the model's sizes, and every operation with its settings."""
    architecture, backend = read_architecture(config), ListingBackend()
    # Query scales only start past the original context, and LongRoPE's long factors too.
    build = Builder(architecture.config, Shard(), backend=backend, context_length=16_400)
    family, head = architecture.build(build)
    head(family.forward("step"), "step")
    return architecture.family, architecture.tied, architecture.sizes, backend.operations


NEEDED = {
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    **{each: {"layer_types": ["conv", "full_attention"] * 16} for each in ("lfm2", "lfm2_moe")},
    "glm4_moe": {"head_dim": 128, "num_hidden_layers": 2},
    "minimax_m2": {"num_hidden_layers": 2},
    **{each: {"num_hidden_layers": 4} for each in ("deepseek_v3", "glm4_moe_lite")},
    "deepseek_v2": {"num_hidden_layers": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "qwen3_next": {"num_hidden_layers": 4},
}
"""Without these, transformers' defaults do not work, lack a kind of layer, or are slow to list."""


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma3", "llava"])
def test_an_omitted_key_has_transformers_default(model_type):
    config = {"model_type": model_type} | NEEDED.get(model_type, {})
    assert plain(config) == plain(transformers.AutoConfig.for_model(**config).to_dict())


@pytest.mark.parametrize("wrapper", VISION_WRAPPERS)
def test_a_text_config_without_a_type_has_transformers_default(wrapper):
    text_config = {"num_hidden_layers": 4}
    spelled_out = transformers.AutoConfig.for_model(wrapper, text_config=dict(text_config))
    assert plain({"model_type": wrapper, "text_config": text_config}) == plain(
        spelled_out.to_dict()
    )


NO_EFFECT_ON_LOGITS = {
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "num_mtp_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
    # Of Mamba-2 and Nemotron-H: how weights began, which kernels ran, and layers that only draft.
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    *("chunk_size", "mamba_chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype"),
    *("residual_in_fp32", "moe_shared_expert_overlap", "num_logits_to_keep", "hidden_dropout"),
    *("num_nextn_predict_layers", "mtp_layers_block_type", "expand"),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_field_that_transformers_knows_is_accounted_for(model_type):
    """Fails when a new transformers gives a family a feature."""
    family = FAMILIES[model_type]
    own, common = (
        {field.name for field in dataclasses.fields(config)}
        for config in (transformers.CONFIG_MAPPING[model_type], transformers.PreTrainedConfig)
    )
    # The config remembers each size that a block asks for, so every kind of block is switched on.
    config = {"model_type": model_type, "mlp_only_layers": [0] * ("qwen3_5" not in model_type)}
    if model_type == "gemma4_text":
        config |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
        config |= {"moe_intermediate_size": 8}
    keys = read_architecture(config | NEEDED.get(model_type, {})).config
    read = {family.spellings.get(key, key) for key in keys} | {"rope_parameters"}
    left = own - common - read - {*NEUTRAL, *family.fixed} - NO_EFFECT_ON_LOGITS
    assert {name for name in left if not name.startswith("summary_")} == set()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("gpt2", {"activation_function": "relu"}, "activation is 'relu'"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, "'axial'"),
        ("qwen2", {"rope_parameters": {"mrope_section": [3, 3, 3]}}, "mrope_section"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("phi3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.MyLlama"}}, "own model code"),
        ("llama", {"model_type": "llava"}, "text_config"),
        ("llama", {"model_type": "mistral3", "text_config": {"model_type": "olmo"}}, "olmo"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("qwen3_moe", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3_5", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("nemotron_h", {"time_step_limit": [0.001, 1e308]}, "time_step_limit"),
        ("nemotron_h", {"mamba_dt_limit": [0, 100]}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M-"}, "layers_block_type"),
        ("nemotron_h", {"hybrid_override_pattern": "M*W"}, "layers_block_type holds W"),
        ("granite4", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "each kind of layer"),
        ("gemma4_small", {"num_kv_shared_layers": 3}, "share keys and values"),
        ("gemma4_small", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
    ],
)
def test_a_feature_that_the_family_lacks_is_named(name, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        read_architecture(TUNED[name] | changes)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "max_window_layers": 1}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 0, "mlp_only_layers": []}),
        ("qwen3_5_moe", {"attn_output_gate": True, "mlp_only_layers": []}),
        ("qwen3_5", {"output_gate_type": "swish", "mtp_num_hidden_layers": 1}),
        ("gemma4", {"expert_intermediate_size": None, "num_experts": None, "top_k_experts": None}),
        ("nemotron_h", {"time_step_limit": [0.0, 1e308], "rope_theta": 10_000, "norm_eps": 1e-5}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "moe"]}),
        ("nemotron_h", {"auto_map": {"AutoModel": "modeling_nemotron_h.NemotronHForCausalLM"}}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 128}),
        ("smollm3", {"max_window_layers": 28, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_keys_of_published_configs_that_change_nothing(name, keys):
    assert plain(TUNED[name] | keys) == plain(TUNED[name])


def test_code_that_transformers_has_since_taken_in_is_not_needed():
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert read_architecture(TUNED["phi3"] | {"auto_map": auto_map}).family.name == "Phi-3"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "2 of 1 experts"),
        (TUNED["qwen3_5"] | {"linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
    ],
)
def test_a_broken_config_names_its_key(changes, cause):
    with pytest.raises(SetupError, match=f"config.json.*{cause}"):
        read_architecture(TUNED["llama"] | changes)


def test_the_context_is_the_models_unless_less_is_asked_for():
    llama = read_architecture(TUNED["llama"])
    assert [llama.context_length(asked) for asked in (None, 100, 9000)] == [512, 100, 512]


def test_yarn_stretches_the_context_as_qwens_model_card_says():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": scaling}
    assert read_architecture(config).context_length(None) == 131_072


@pytest.mark.parametrize("name", TUNED)
def test_a_model_built_without_a_checkpoint_asks_for_each_of_transformers_weights_once(name):
    asked = {}

    def make_weight(name, shape):
        assert name not in asked
        asked[name] = torch.zeros(shape)
        return Weight(asked[name])

    build_model(TUNED[name], make_weight, ReferenceBackend())
    theirs = transformers.AutoModelForCausalLM.from_config(tiny_config(name))
    num_scalars = sum(each.numel() for name, each in asked.items() if name.endswith(BUFFERS))
    assert sum(map(torch.numel, asked.values())) == theirs.num_parameters() + num_scalars
    architecture = read_architecture(TUNED[name])
    in_matrices = sum(tensor.numel() for tensor in asked.values() if tensor.ndim == 2)
    assert architecture.num_weights == in_matrices


@pytest.mark.parametrize("name", TUNED)
def test_a_model_keeps_no_stored_weight_and_is_freed_at_once(name):
    """The collector is off, since a back end that takes over needs the card's memory now."""

    def make_weight(name, shape):
        return Weight(torch.zeros(shape))

    class Watched(ReferenceBackend):
        def norm(self, weights):
            layers.add(layer := super().norm(weights))
            return layer

    source, layers = weakref.ref(make_weight), weakref.WeakSet()
    gc.disable()
    try:
        model = build_model(TUNED[name], make_weight, Watched())
        del make_weight
        assert source() is None and layers
        del model
        assert not layers
    finally:
        gc.enable()


@pytest.mark.parametrize("early_name", ["su", "yarn"])
def test_early_phi3_configs_mean_longrope_by_other_names(early_name):
    factors = {"short_factor": [1.0] * 9, "long_factor": [3.0] * 9}
    early, late = (
        plain(TUNED["phi3"] | {"rope_scaling": {"type": name, **factors}})
        for name in (early_name, "longrope")
    )
    assert early == late
