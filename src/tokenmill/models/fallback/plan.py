"""What a config alone says about serving a model through transformers, or why that cannot be."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tokenmill.errors import SetupError
from tokenmill.models.config import Config, remote_class
from tokenmill.models.fallback.adapters import adapter_shapes
from tokenmill.models.fallback.batching_proof import why_not_batched
from tokenmill.models.loading.rope_keys import settle_rope
from tokenmill.models.options import ModelOptions

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 2048
"""The context of ALiBi and recurrent models, which have no last position."""
_USE_A_DECODER = "Use a causal language model, such as a Llama, Qwen or Gemma."


@dataclass(frozen=True, slots=True)
class Plan:
    config: Any
    """transformers' own."""
    model_class: Any
    context_length: int
    reason: str
    """Why no tuned family runs this model."""
    why_single: str | None
    """None if set-up is to try batching."""

    def empty_module(self, dtype: torch.dtype = torch.float32) -> Any:
        """The model, with no weights."""
        try:
            with torch.device("meta"):
                return self.model_class._from_config(copy.deepcopy(self.config), dtype=dtype)
        except Exception as error:
            raise failed("run this model", error) from error

    def adapter_shapes(self) -> dict[str, tuple[int, int]]:
        return adapter_shapes(self.empty_module())

    def cached_per_token(self, pads_values: bool) -> int:
        """Counts the numbers cached for a token, by the usual keys. Set-up measures them."""
        config = self.config.get_text_config(decoder=True)
        layers = transformers.DynamicCache(config=self.config).layers
        total = 0
        for index, layer in enumerate(layers):
            own = config.per_layer_config[index] if config.is_heterogeneous else config
            num_heads = getattr(own, "num_attention_heads", None)
            if not (isinstance(layer, transformers.DynamicLayer) and isinstance(num_heads, int)):
                continue
            if self.why_single and (latent := getattr(own, "kv_lora_rank", None)):
                total += latent + own.qk_rope_head_dim + (getattr(own, "index_head_dim", 0) or 0)
                continue
            width = getattr(own, "qk_head_dim", None) or getattr(own, "head_dim", None)
            width = width or own.hidden_size // num_heads
            both = width + (width if pads_values else getattr(own, "v_head_dim", None) or width)
            total += (getattr(own, "num_key_value_heads", None) or num_heads) * both
        return total


def make_plan(raw_config: Config, options: ModelOptions, reason: str) -> Plan:
    """Raises `SetupError`."""
    config, auto_class = _recognize(raw_config)
    _refuse_tuned_settings(options, reason)
    try:
        model_class = auto_class._model_mapping[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        length = _context_length(config.get_text_config(decoder=True), options.context_length)
        why_single = why_not_batched(model_class, config, length, options)
    except Exception as error:
        raise failed("run this model", error) from error
    return Plan(config, model_class, length, reason, why_single)


def _recognize(raw_config: Config) -> tuple[Any, Any]:
    """transformers' config, and the class that loads the model."""
    model_type, own_class = raw_config.get("model_type"), remote_class(raw_config)
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    shipped = {_plain(name) for name in dir(transformers)}
    if (own_class and _plain(own_class) not in shipped) or (
        raw_config.get("auto_map") and not is_known
    ):
        raise SetupError(
            "This model needs the remote code that its config.json names in auto_map, and "
            "Tokenmill never runs code from a checkpoint. Use a version of the model that "
            "transformers supports without trust_remote_code."
        )
    if not is_known:
        raise SetupError(
            f"transformers {transformers.__version__} does not know the model_type "
            f"{model_type!r} in config.json. Correct it, or upgrade transformers if it is new."
        )
    config_class = transformers.CONFIG_MAPPING[str(model_type)]
    settled = settle_rope(raw_config, reads_outer=hasattr(config_class, "rope_parameters"))
    try:
        # Only its reader of files knows how it writes infinity, and which types it respells.
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settled))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise failed("read config.json", error) from error
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # Our own readers unpack the weights.
    if config.is_encoder_decoder:
        raise SetupError(
            f"This is an encoder-decoder model ({model_type}), which does not continue a prompt. "
            + _USE_A_DECODER
        )
    is_masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        raise encoder_only(model_type)
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return config, transformers.AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return config, transformers.AutoModelForImageTextToText
    raise SetupError(f"A {model_type} model does not generate text. {_USE_A_DECODER}")


def _plain(class_name: str) -> str:
    """transformers respells some names as it takes their code in."""
    return class_name.lower().replace("_", "")


def _refuse_tuned_settings(options: ModelOptions, reason: str) -> None:
    asked = {
        "KV_CACHE_DTYPE": options.kv_cache_dtype != "auto",
        "TENSOR_PARALLEL": options.tensor_parallel > 1,
    }
    for setting, is_set in asked.items():
        if is_set:
            raise SetupError(
                f"TOKENMILL_{setting} works only for the tuned families, and this model runs "
                f"through transformers because {reason}. Unset it, or use a tuned family."
            )


def _context_length(config: Any, asked: int | None) -> int:
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    own = next((length for length in stated if isinstance(length, int) and length > 0), None)
    return min(own, asked or own) if own else asked or _UNSTATED_CONTEXT


def encoder_only(model_type: object) -> SetupError:
    return SetupError(
        f"This is an encoder-only model ({model_type}): it reads text in both directions and "
        f"cannot generate any. {_USE_A_DECODER}"
    )


def failed(doing: str, error: Exception) -> SetupError:
    return SetupError(
        f"transformers {transformers.__version__} cannot {doing} ({type(error).__name__}: "
        f"{error}). Check that config.json belongs to these weights, or upgrade transformers."
    )
