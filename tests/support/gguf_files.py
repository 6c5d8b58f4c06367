"""GGUF files of tiny random models, written by the `gguf` package as llama.cpp's converter would.

benchmarks/converter.py holds the same models to the converter itself.
"""

import json
import zlib

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.gguf_models import ALL_MODELS, tiny_oracle
from tests.support.scoring import open_for_one, oracle_score, score
from tests.support.tiny_models import BUFFERS, random_tokens
from tests.support.tokenizers import byte_level_pipeline
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loader import ModelOptions, load_model

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_HYBRID_KEYS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv",
    "ssm.state_size": "ssm_state_size mamba_d_state",
    "ssm.group_count": "n_groups mamba_n_groups",
    "ssm.time_step_rank": "mamba_num_heads mamba_n_heads",
    "expert_shared_feed_forward_length": (
        "shared_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "moe_latent_size": "moe_latent_size",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_sections": "mrope_section",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_PERMUTED = (
    "llama",
    "mistral3",
    "smollm3",
    "granite",
    "granitemoe",
    "granitehybrid",
    "nemotron_h_moe",
)
_FLOAT16_FIELDS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_FLOAT16_FIELDS |= {"IQ1_M": (), "NVFP4": ()}
_RENAMINGS = {
    ".dt_bias": ".dt_proj.bias",
    "block_sparse_moe.experts.": "mlp.experts.",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
_WITHOUT_A_MAPPING = {
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.dt_proj.bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "self_attn.sinks": "attn_sinks.weight",
}


def convert(name, type_of=lambda tensor: "F32", **changes):
    """The metadata and tensors of one of `MODELS`, and an oracle with their dequantized weights.

    `type_of` is asked for each matrix, by its name in the file.
    """
    oracle, architecture = tiny_oracle(name, **changes), ALL_MODELS[name][0]
    metadata, tensors = _metadata(oracle.config, architecture)
    own = dict(oracle.named_parameters())
    own |= {key: value for key, value in oracle.named_buffers() if key.endswith(BUFFERS)}
    for key, parameter in own.items():
        for stored_name, view in _views(oracle.config, architecture, key, parameter.data):
            is_matrix = view.ndim > 1 and view.shape[-1] % 32 == 0 and "gate_inp" not in stored_name
            kind = type_of(stored_name) if is_matrix and "bias" not in stored_name else "F32"
            # Rows and whole blocks are only moved, so rounding may come before that.
            rounded = dequantize(quantize(view.numpy(), kind), kind)
            altered = _altered(oracle.config, architecture, stored_name, view.clone())
            tensors[stored_name] = (quantize(altered.numpy(), kind), kind)
            view.copy_(torch.tensor(rounded))
    return metadata, tensors, oracle


def write_gguf(path, metadata, tensors, **options):
    """`tensors` maps names to (data, type)."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def largest_error(path, oracle, backend="reference", served_by=None, **options):
    """Of the logprobs that Tokenmill gives for the file."""
    model = load_model(path, ModelOptions(BackendOptions(backend), 64, **options))
    ids = random_tokens(50)
    try:
        assert model.info.backend == (served_by or backend), model.info.description
        open_for_one(model, len(ids))
        return float((score(model, ids) - oracle_score(oracle, ids)).abs().max())
    finally:
        model.close()


def dequantize(data, kind):
    """The package has none for Q1_0 and Q2_0, whose codes follow a scale, lowest bits first."""
    if kind not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data, Type[kind])
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (levels * blocks[:, :2].view(np.float16)).reshape(*data.shape[:-1], -1)


def quantize(values, kind):
    """Where the package has no quantizer, a row gets random codes, seeded by its values."""
    try:
        return gguf.quantize(np.ascontiguousarray(values), Type[kind]).copy()
    except NotImplementedError:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    rows = values.reshape(-1, values.shape[-1])
    shape = (rows.shape[1] // block_size, block_bytes)
    generators = (np.random.default_rng(zlib.crc32(row.tobytes())) for row in rows)
    blocks = np.stack([each.integers(0, 256, shape, np.uint8) for each in generators])

    def with_scale(scale):
        if kind == "NVFP4":
            blocks[..., :4] = blocks[..., :4] & 7 | 8
        elif kind == "IQ1_M":
            nibbles = np.float16([scale]).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        for at in _FLOAT16_FIELDS.get(kind, (0,)):
            blocks[..., at : at + 2] = np.float16([scale]).view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)

    size = np.sqrt(np.mean(dequantize(with_scale(1), kind) ** 2))
    return with_scale(2.0 ** np.round(np.log2(rows.shape[1] ** -0.5 / size)))


def tokenizer_metadata(pipeline=None, pre="gpt-2", size=0):
    """Of a byte-level pipeline, with its vocabulary padded to `size`."""
    pipeline = pipeline or byte_level_pipeline()
    added, count = pipeline.get_added_tokens_decoder(), pipeline.get_vocab_size()
    kinds = [(3 if added[id_].special else 4) if id_ in added else 1 for id_ in range(count)]
    tokens = [*map(pipeline.id_to_token, range(count)), *(f"[PAD{i}]" for i in range(count, size))]
    merges = json.loads(pipeline.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds + [5] * (size - count),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": min(added),
    }


def _metadata(config, architecture):
    known = config.to_dict()
    known |= {
        name: known.get(own) for name, own in config.attribute_map.items() if name not in known
    }
    keys = {
        key: known.get(name)
        for key, names in _KEYS.items()
        for name in names.split()
        if known.get(name)
    }
    tensors, ropes = {}, known.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    head_dim = known.get("head_dim") or known["hidden_size"] // known["num_attention_heads"]
    keys |= {key: rope[name] for key, name in _ROPE_KEYS.items() if name in rope}
    if rope:
        keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    match rope.get("rope_type"):
        case "linear" | "yarn" as kind:
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        case "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
            tensors["rope_freqs"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        case "longrope":
            tensors = {f"rope_factors_{each}": rope[f"{each}_factor"] for each in ("long", "short")}
            keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
    if "n_routed_experts" in known:
        keys["expert_weights_norm"] = config.norm_topk_prob
    if "linear_num_value_heads" in known:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    if config.model_type in ("granitemoehybrid", "nemotron_h", "lfm2", "lfm2_moe"):
        keys |= _hybrid_keys(config)
    if architecture == "deepseek2":
        keys["rope.scaling.yarn_log_multiplier"] /= 10
        # Early files have whole heads' sizes here, and kv_b_proj as it is.
        late = "_mla" * (config.model_type != "deepseek_v2")
        keys |= {"attention.key_length": 64 + head_dim, "attention.value_length": 64}
        keys[f"attention.key_length{late}"] = config.qk_nope_head_dim + head_dim
        keys[f"attention.value_length{late}"] = config.v_head_dim
    if architecture == "gemma4":
        layers = [config.per_layer_config[index] for index in range(4)]
        wide = 1 + config.use_double_wide_mlp
        keys |= {"attention.key_length": 32, "attention.key_length_swa": 16}
        keys |= {"rope.dimension_count": 32, "feed_forward_length": [96, 96, 96 * wide, 96 * wide]}
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        keys["attention.sliding_window_pattern"] = [True, False] * 2
        tensors["rope_freqs"] = [1.0] * 4 + [1e30] * 12
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {
        f"{name}.weight": (np.float32(np.asarray(each)), "F32") for name, each in tensors.items()
    }
    return {"general.architecture": architecture} | metadata, tensors


def _hybrid_keys(config):
    types, known = config.layer_types, config.to_dict()
    kv_heads = [config.num_key_value_heads * (each == "full_attention") for each in types]
    keys = {"block_count": len(types), "attention.head_count_kv": kv_heads}
    keys |= {k: known[e] for k, names in _HYBRID_KEYS.items() for e in names.split() if e in known}
    if config.model_type == "lfm2":
        keys["feed_forward_length"] = 64
    elif config.model_type == "nemotron_h":
        keys["feed_forward_length"] = [96 * (each == "moe") for each in types]
        keys["ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim
    elif config.model_type == "granitemoehybrid":
        keys["ssm.inner_size"] = 2 * config.hidden_size
        keys["rope.scaling.finetuned"] = all(kv_heads)
    return keys


def _views(config, architecture, key, values):
    """A parameter's parts as `[out, in]`, under the names that the package maps them to."""
    if key.endswith("_bias") and "experts" in key:
        key = key.removesuffix("_bias") + ".bias"
    elif ".experts." in key:
        key, values = f"{key}.weight", values.mT if architecture == "gpt-oss" else values
    if architecture == "gpt2" and ".h." in key and values.ndim == 2:
        values = values.T
    for old, new in _RENAMINGS.items():
        key = key.replace(old, new)
    if ".mixer.experts." in key or ".feed_forward.experts." in key:
        key = key.replace(".mixer.", ".mlp.").replace(".feed_forward.", ".mlp.")
    elif config.model_type == "nemotron_h":
        key = key.replace("model.", "backbone.")
    parts = {key: values}
    if "kv_b_proj" in key and config.model_type != "deepseek_v2":
        heads = values.unflatten(0, (config.num_attention_heads, -1))
        k, v = heads.tensor_split([config.qk_nope_head_dim], dim=1)
        parts = {key.replace("kv_b", "k_b"): k.mT, key.replace("kv_b", "v_b"): v}
    if "shared_mlp" in key:
        names = ["down"] if "output_linear" in key else ["gate", "up"]
        layer, suffix = key.split(".")[2], "_shexp" * bool(config.num_local_experts)
        for name, part in zip(names, values.chunk(len(names)), strict=True):
            yield f"blk.{layer}.ffn_{name}{suffix}.weight", part
        return
    if "experts.gate_up_proj" in key and architecture != "gemma4":
        halves = (
            (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, 1)
        )
        parts = {
            key.replace("gate_up", each): half
            for each, half in zip(("gate", "up"), halves, strict=True)
        }
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, part in parts.items():
        _, _, layer, rest = [*name.split(".", 3), "", ""][:4]
        if rest in _WITHOUT_A_MAPPING:
            yield f"blk.{layer}.{_WITHOUT_A_MAPPING[rest]}", part
        else:
            yield names.get_name(name, (".weight", ".bias")) or f"no name for {name}", part


def _altered(config, architecture, name, values):
    def transposed(values, *sizes, axis=0):
        """Splits an axis into `sizes`, and swaps the second and third."""
        moved = values.movedim(axis, 0)
        swapped = moved.unflatten(0, sizes).transpose(1, 2).flatten(0, len(sizes) - 1)
        return swapped.movedim(0, axis)

    module = name.split(".")[2] if name.startswith("blk.") else name.split(".")[0]
    if architecture in _PERMUTED and module in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if module == "attn_q" else config.num_key_value_heads
        return transposed(values, heads, 2, -1)
    if architecture.startswith(("gemma2", "gemma3", "qwen35", "qwen3next")) and "_norm" in module:
        return values + (module != "ssm_norm")
    if architecture == "qwen3next" and module in ("ssm_a", "ssm_conv1d"):
        return -values.exp() if module == "ssm_a" else values.squeeze()
    if architecture.startswith("qwen35") and module.startswith(("ssm_", "attn_qkv", "attn_gate")):
        sizes = (
            1,
            config.linear_num_key_heads,
            config.linear_num_value_heads // config.linear_num_key_heads,
            -1,
        )
        if module == "ssm_out":
            return transposed(values, *sizes, axis=1)
        first = 2 * sizes[1] * config.linear_key_head_dim * (module in ("attn_qkv", "ssm_conv1d"))
        values = torch.cat([values[:first], transposed(values[first:], *sizes)])
        return -values.exp() if module == "ssm_a" else values.squeeze()
    if module in ("ssm_a", "ssm_d"):
        return (-values.exp() if module == "ssm_a" else values)[:, None]
    if module == "ssm_norm" and hasattr(config, "time_step_limit"):
        return values.view(getattr(config, "n_groups", 1), -1)
    if module in ("ssm_conv1d", "shortconv"):
        return values.squeeze()
    return values.squeeze(0) if module == "ffn_gate_inp_shexp" else values
