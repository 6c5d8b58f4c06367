"""Tiny random checkpoints, saved by transformers, with weights large enough that a mistake shows.

No size is a multiple of a kernel's tile, and every sliding window is shorter than a test's prompt.
"""

import copy
import json
import shutil
from dataclasses import replace

import torch
import transformers

from tokenmill.backends.reference.rows import route
from tokenmill.backends.specs import ExpertsSpec

VOCAB_SIZE = 307
WINDOW = 21
BUFFERS = ("layer_scalar", "e_score_correction_bias", "expert_bias")
"""transformers does not count these weights among its parameters."""

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GEMMA = _SIZES | {"head_dim": 24, "query_pre_attn_scalar": 17, "sliding_window": WINDOW}
_TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_GRANITE = _SIZES | {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.4,
    "tie_word_embeddings": True,
}
_GEMMA4 = _SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 3, 2]}
_QWEN3_VL = _SIZES | {"head_dim": 20, "rope_parameters": _MROPE}
_QWEN3_5 = _SIZES | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 11,
}
_LFM2 = _SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 32}
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 44, "moe_intermediate_size": 40}
_LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2}

TUNED = {
    "llama2": _SIZES | {"model_type": "llama", "num_key_value_heads": 4},
    "llama": _SIZES | {"model_type": "llama"},
    "llama3": _SIZES
    | {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": _SIZES | {"model_type": "mistral", "head_dim": 20, "sliding_window": WINDOW},
    "qwen2": _SIZES
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": _SIZES
    | {
        "model_type": "qwen3",
        "head_dim": 40,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        },
    },
    "phi3": _SIZES
    | {
        "model_type": "phi3",
        "hidden_size": 96,
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
    },
    "gpt2": _TOKENS
    | {"model_type": "gpt2", "n_embd": 72, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "ministral3": _SIZES
    | {
        "model_type": "ministral3",
        "head_dim": 20,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "smollm3": _SIZES | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite": _GRANITE | {"model_type": "granite"},
    "gemma4": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_small": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 13,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text"},
    "granite4": _GRANITE
    | {"model_type": "granitemoehybrid", "layer_types": ["full_attention", "linear_attention"]}
    | {"mamba_n_heads": 8, "mamba_d_state": 20, "mamba_chunk_size": 16}
    | {"num_local_experts": 0, "shared_intermediate_size": 53},
    "lfm2": _LFM2 | {"model_type": "lfm2", "block_multiple_of": 5},
}

WITH_EXPERTS = {
    "nemotron_h": _SIZES
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*E", "head_dim": 20}
    | {"mamba_num_heads": 6, "n_groups": 2, "mamba_head_dim": 11, "ssm_state_size": 20}
    | {"n_routed_experts": 5, "moe_intermediate_size": 40, "moe_latent_size": 24}
    | {"moe_shared_expert_intermediate_size": 29, "routed_scaling_factor": 1.5, "chunk_size": 16},
    "lfm2_moe": _LFM2 | _QWEN_EXPERTS | {"model_type": "lfm2_moe", "routed_scaling_factor": 1.5},
    "qwen3_moe": _SIZES | _QWEN_EXPERTS | {"model_type": "qwen3_moe", "head_dim": 20},
    "mixtral": _SIZES | _EXPERTS | {"model_type": "mixtral"},
    "deepseek_v3": _SIZES
    | _LATENT
    | {
        "model_type": "deepseek_v3",
        "scoring_func": "sigmoid",  # llama.cpp's converter would take softmax.
        "first_k_dense_replace": 1,
        "n_group": 3,
        "topk_group": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "granitemoe": _GRANITE | _EXPERTS | {"model_type": "granitemoe"},
    "gpt_oss": _SIZES
    | _EXPERTS
    | {
        "model_type": "gpt_oss",
        "head_dim": 20,
        "sliding_window": WINDOW,
        "swiglu_limit": 1.5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "gemma4_moe": TUNED["gemma4"]
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    "qwen3_5_moe": _QWEN3_5
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 29},
    "qwen3_next": _QWEN3_5
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 29, "rope_parameters": None},
    "glm4_moe": _SIZES
    | {"model_type": "glm4_moe", "head_dim": 20, "attention_bias": True, "use_qk_norm": True}
    | {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5},
    "minimax_m2": _SIZES
    | _EXPERTS
    | {"model_type": "minimax_m2", "head_dim": 20, "rotary_dim": 10},
}
TUNED |= WITH_EXPERTS

INSIDE_WRAPPERS = {
    "qwen3_vl": _QWEN3_VL | {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": _QWEN3_VL | _QWEN_EXPERTS | {"model_type": "qwen3_vl_moe_text"},
}
"""Tuned language models that transformers only runs as part of a vision model."""

UNTUNED = {
    "bloom": _TOKENS | {"model_type": "bloom", "hidden_size": 48, "n_layer": 2, "n_head": 4},
    "olmoe": _SIZES | {"model_type": "olmoe", "intermediate_size": 40, "num_experts": 9},
    # transformers does not read this key.
    "untuned_lfm2": TUNED["lfm2"] | {"mlp_bias": True},
    "jamba": _SIZES
    | {
        "model_type": "jamba",
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
}


def tiny_config(name, **changes):
    """A transformers config: one of those above, with some keys changed."""
    config = (TUNED | INSIDE_WRAPPERS | UNTUNED)[name] | changes
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def randomize(model, seed=0):
    """Gives every layer outputs of about unit size, and every norm and bias an effect."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                noise = torch.randn(weight.shape, generator=generator)
                if weight.ndim == 1:
                    weight.add_(0.2 * noise)
                else:
                    is_transposed = type(module).__name__ == "Conv1D"
                    weight.copy_(noise * 1.3 * weight.shape[0 if is_transposed else -1] ** -0.5)
            if hasattr(module, "e_score_correction_bias"):
                module.e_score_correction_bias.uniform_(-0.2, 0.2, generator=generator)
            if hasattr(module, "layer_scalar"):
                module.layer_scalar.uniform_(0.6, 1.4, generator=generator)
            if hasattr(module, "is_kv_shared_layer"):  # Gemma 4 learns attention's scale here.
                module.q_norm.weight.mul_(module.head_dim**-0.5)
            if hasattr(module, "expert_bias"):
                module.expert_bias.uniform_(-0.2, 0.2, generator=generator)
            if hasattr(module, "A_log"):  # As made, a state would fade within a few tokens.
                module.A_log.uniform_(-5, 0, generator=generator)
    return model.eval()


def save_tiny_model(
    folder,
    name="llama",
    *,
    dtype=torch.float32,
    seed=0,
    tokenizer_from=None,
    max_shard_size="1GB",
    save_original_format=True,
    **changes,
):
    """Saves a checkpoint in `folder` and returns `folder`. `changes` are config keys.

    `tokenizer_from` is a model's folder. Its tokenizer, vocabulary size and end tokens are taken.
    """
    if tokenizer_from is not None:
        theirs = json.loads((tokenizer_from / "config.json").read_text())
        changes = {key: theirs[key] for key in _TOKENS if key in theirs} | changes
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(name, **changes))
    randomize(model, seed).to(dtype).save_pretrained(
        folder, max_shard_size=max_shard_size, save_original_format=save_original_format
    )
    if tokenizer_from is not None:
        for pattern in ("*token*.json", "chat_template.*", "generation_config.json"):
            for file in tokenizer_from.glob(pattern):
                shutil.copyfile(file, folder / file.name)
    return folder


def load_oracle(folder, dtype=torch.float32):
    """The checkpoint as transformers runs it. Eager attention is the one with every feature."""
    config = transformers.AutoConfig.from_pretrained(folder)
    has_tower = hasattr(config, "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    oracle = auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
    for module in oracle.modules():
        if type(module).__name__ == "GptOssExperts":  # transformers 5.17 reads neither key.
            module.limit = config.swiglu_limit
            module.alpha = getattr(config, "swiglu_alpha", module.alpha)
    return oracle


def oracle_logprobs(oracle, token_ids):
    """`[tokens, vocabulary]`: row `i` is the distribution of the token after `token_ids[i]`."""
    with torch.no_grad():
        logits = oracle(input_ids=torch.tensor([list(token_ids)]), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def clearly_routed_tokens(oracle, count, margin=0.03):
    """Random tokens for which no router is near a tie, which rounding could tip either way."""
    margins, token_ids = [], random_tokens(count)

    def measure(router, inputs, outputs):
        logits, _, chosen = outputs
        if (bias := getattr(router, "e_score_correction_bias", inputs[-1])).ndim == 1:
            groups = (getattr(router, key, 1) for key in ("num_group", "topk_group"))
            spec = ExpertsSpec(None, router.top_k, "silu", scoring="sigmoid", selection_bias=bias)
            spec = replace(spec, num_groups=next(groups), top_groups=next(groups))
            # It is a share of the scores' spread, which is about a fifth of the logits'.
            margins.append(5 * route(spec, logits)[2])
            return
        logits = logits.log() if "Gemma" in type(router).__name__ else logits
        best = logits.topk(chosen.shape[-1] + 1).values
        margins.append(best[:, -2] - best[:, -1])

    routers = [each for each in oracle.modules() if type(each).__name__.endswith("Router")]
    hooks = [each.register_forward_hook(measure) for each in routers]
    while hooks:
        margins.clear()
        oracle_logprobs(oracle, token_ids)
        if not (close := (torch.stack(margins).amin(0) < margin).nonzero().flatten().tolist()):
            break
        token_ids[close[0]] = 3 + (token_ids[close[0]] - 2) % (VOCAB_SIZE - 3)
    for hook in hooks:
        hook.remove()
    return token_ids


def random_tokens(count, seed=0, vocab_size=VOCAB_SIZE):
    """Ordinary tokens: none is a start, end or padding token."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocab_size, (count,), generator=generator).tolist()
