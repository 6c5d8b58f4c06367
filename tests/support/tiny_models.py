"""Tiny random checkpoints, saved by transformers, with weights large enough that a mistake shows.

No size is a multiple of a kernel's tile, and every sliding window is shorter than a test's prompt.
"""

import copy
import json
import shutil

import torch
import transformers

VOCAB_SIZE = 307
WINDOW = 21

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
}

UNTUNED = {
    "bloom": _TOKENS | {"model_type": "bloom", "hidden_size": 48, "n_layer": 2, "n_head": 4},
    "mixtral": _SIZES | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 40},
    "lfm2": _SIZES | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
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
    """A transformers config: one of `TUNED` or `UNTUNED`, with some keys changed."""
    return transformers.AutoConfig.for_model(**copy.deepcopy((TUNED | UNTUNED)[name] | changes))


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
    return model.eval()


def save_tiny_model(
    folder,
    name="llama",
    *,
    dtype=torch.float32,
    seed=0,
    tokenizer_from=None,
    max_shard_size="1GB",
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
    randomize(model, seed).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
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
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def oracle_logprobs(oracle, token_ids):
    """`[tokens, vocabulary]`: row `i` is the distribution of the token after `token_ids[i]`."""
    with torch.no_grad():
        logits = oracle(input_ids=torch.tensor([list(token_ids)]), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def random_tokens(count, seed=0, vocab_size=VOCAB_SIZE):
    """Ordinary tokens: none is a start, end or padding token."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocab_size, (count,), generator=generator).tolist()
