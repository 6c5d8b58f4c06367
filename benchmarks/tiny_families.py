"""Makes a tiny random model of any of transformers' causal families, by shrinking its defaults."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

VOCAB_SIZE = 320

_MOST_WEIGHTS = 30_000_000
_SIZES_BY_VALUE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: """intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff""",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        index_n_heads""",
    # Whatever begins at a far position is brought inside the survey's prompts.
    27: """sliding_window attention_chunk_size window_size attention_window_size floor_scale
        index_topk keep_window_size local_attention""",
    16: """head_dim global_head_dim v_head_dim kv_channels dim_head d_head linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input index_head_dim mamba_d_head
        mamba_head_dim mamba_chunk_size chunk_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_n_heads mamba_num_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads zero_expert_num num_hidden_layers n_layer n_layers
        num_layers decoder_layers encoder_layers depth""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads""",
    1: "n_group n_groups topk_group mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZES = {key: value for value, keys in _SIZES_BY_VALUE.items() for key in keys.split()}
_NEVER_NONE = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_HYBRID = ["linear_attention", "hybrid"] * 2
_MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
_OWN: dict[str, dict[str, Any]] = {
    # By their defaults, so few layers would have no attention.
    "bailing_hybrid": _MIXED,
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": _MIXED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCAB_SIZE},
    "inkling2_text": {"unpadded_vocab_size": VOCAB_SIZE},
    "kimi_linear": _MIXED | {"linear_head_dim": 16, "linear_num_heads": 4, "num_local_experts": 4},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 28, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID, "use_mamba_kernels": False},
    # transformers clamps its time step in a prompt but not in a lone token, and so has two answers.
    "zamba2": {"layers_block_type": _HYBRID, "use_mamba_kernels": False, "time_step_min": 1e-9},
    "zaya": {"num_experts_per_tok": 1},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
}
"""What a family needs beyond that."""


def save_tiny_family(family: str, folder: Path) -> torch.nn.Module:
    """Gives the model, which has run."""
    config = _shrink(transformers.CONFIG_MAPPING[family], _OWN.get(family, {}))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.3 * max(weight.shape[1:]) ** -0.5)
            elif weight.is_floating_point():
                weight.add_(0.2 * torch.randn_like(weight) * weight.where(weight != 0, 1))
        logits = model.eval()(input_ids=torch.arange(8, 88)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    model.save_pretrained(folder)
    return model


def _shrink(config_class: Any, own: dict[str, Any]) -> Any:
    defaults = {each.name: each.default for each in dataclasses.fields(config_class)}
    changes: dict[str, Any] = {
        key: _SIZES[key]
        for key, default in defaults.items()
        if key in _SIZES and (default is not None or key in _NEVER_NONE)
    }
    changes |= {key: True for key in ("is_decoder", "causal") if key in defaults}
    changes |= {"eos_token_id": 2} if "eos_token_id" in defaults else {}
    if "qk_rope_head_dim" in changes:  # Latent attention has no groups of heads.
        changes.pop("head_dim", None)
        changes["num_key_value_heads"] = _SIZES["num_attention_heads"]
    for key in config_class.sub_configs:
        if isinstance(part := getattr(config_class(), key, None), transformers.PreTrainedConfig):
            changes[key] = _shrink(type(part), _OWN.get(part.model_type, {}))
    return config_class(**changes | own)
