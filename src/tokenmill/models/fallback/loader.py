"""Loads a model through transformers, or says why it cannot be served."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tokenmill.backends.machine import available_threads, compute_dtype, free_device_bytes
from tokenmill.backends.step import StepLimits
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Config, remote_class
from tokenmill.models.config_warnings import log_notes
from tokenmill.models.fallback.model import FallbackModel
from tokenmill.models.fallback.network import Network
from tokenmill.models.fallback.probe import Traits, probe
from tokenmill.models.fallback.stock import is_widened, load_stock
from tokenmill.models.memory import check_fits, size_text
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec, ModelInfo
from tokenmill.weights.checkpoint import SafetensorsCheckpoint, open_checkpoint
from tokenmill.weights.gguf.header import is_gguf
from tokenmill.weights.protocol import Checkpoint

logger = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 2048
"""For ALiBi and recurrent models, which have no last position."""
_MAX_SEQUENCES = 64
_USE_A_DECODER = "Use a causal language model, such as a Llama, Qwen or Gemma."


def open_fallback(
    folder: Path, raw_config: Config, options: ModelOptions, reason: str
) -> FallbackModel:
    """`reason` says why the decoder does not run this model."""
    config, auto_class = recognize(folder, raw_config)
    _refuse_tuned_settings(options, reason)
    checkpoint = open_checkpoint(folder)
    log_notes(checkpoint, options)
    device = options.backend.device
    if options.backend.name == "cuda" and device.type != "cuda":
        raise SetupError("TOKENMILL_BACKEND is cuda, but torch finds no GPU. Add one, or unset it.")
    dtype = _choose_dtype(checkpoint, device)
    torch.set_num_threads(options.backend.threads or available_threads())
    try:
        module = load_stock(auto_class, folder, config, checkpoint, dtype).to(device)
        num_ids, hidden_size = module.get_input_embeddings().weight.shape
        network = Network(module)
        traits = probe(network, num_ids)
    except SetupError:
        raise
    except Exception as error:
        raise _failed("run this model", error) from error
    if not traits.is_causal:
        raise _encoder_only(config.model_type)

    text_config = config.get_text_config(decoder=True)
    logger.warning("Serving through transformers, which is much slower, because %s.", reason)
    info = ModelInfo(
        backend="transformers",
        description=(
            f"{type(module).__name__} in {str(dtype).removeprefix('torch.')} on {device}, through "
            f"the slower transformers fallback because {reason}; {traits.resumes.value}"
        ),
        vocab_size=min(num_ids, traits.vocab_size),
        hidden_size=hidden_size,
        context_length=_context_length(text_config, options.context_length),
        attention_break_even=6 * hidden_size,  # As in a dense model of the usual proportions.
        limits=_limits(traits, device),
        kv_cache_specs=(KVCacheSpec.STATE,),
    )
    return FallbackModel(network, traits, info, _short_context(text_config))


def recognize(folder: Path, raw_config: Config) -> tuple[Any, Any]:
    """transformers' config, and the class that loads the model."""
    model_type, own_class = raw_config.get("model_type"), remote_class(raw_config)
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    shipped = {name.lower() for name in dir(transformers)}
    if (own_class and own_class.lower() not in shipped) or (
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
    try:
        if is_gguf(folder):
            config = transformers.AutoConfig.for_model(**copy.deepcopy(dict(raw_config)))
        else:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise _failed("read config.json", error) from error
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # Our own readers widen the weights.
    if config.is_encoder_decoder:
        raise SetupError(
            f"This is an encoder-decoder model ({model_type}), which does not continue a prompt. "
            + _USE_A_DECODER
        )
    is_masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        raise _encoder_only(model_type)
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return config, transformers.AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return config, transformers.AutoModelForImageTextToText
    raise SetupError(f"A {model_type} model does not generate text. {_USE_A_DECODER}")


def _refuse_tuned_settings(options: ModelOptions, reason: str) -> None:
    asked = {
        "QUANTIZE": options.quantize,
        "KV_CACHE_DTYPE": options.kv_cache_dtype != "auto",
        "TENSOR_PARALLEL": options.tensor_parallel > 1,
    }
    for setting, is_set in asked.items():
        if is_set:
            raise SetupError(
                f"TOKENMILL_{setting} works only for the tuned families, and this model runs "
                f"through transformers because {reason}. Unset it, or use a tuned family."
            )


def _choose_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """Refuses a model that does not fit in it."""
    stored = checkpoint.main_dtype() if isinstance(checkpoint, SafetensorsCheckpoint) else None
    dtype = compute_dtype(stored or torch.bfloat16, device)
    needed, state = checkpoint.num_weights * dtype.itemsize, ""
    if is_widened(checkpoint):
        state = f" once widened to {str(dtype).removeprefix('torch.')}"
    check_fits(needed, free_device_bytes(device), device.type, [], state)
    if state:
        logger.warning(
            "Only tuned families keep quantized weights packed. These take %s%s (%s on disk).",
            size_text(needed),
            state,
            size_text(sum(info.num_bytes for info in checkpoint.tensors.values())),
        )
    return dtype


def _context_length(config: Any, asked: int | None) -> int:
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    own = next((length for length in stated if isinstance(length, int) and length > 0), None)
    return min(own, asked or own) if own else asked or _UNSTATED_CONTEXT


def _short_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _limits(traits: Traits, device: torch.device) -> StepLimits:
    """A recurrent state is as large for one token as for many, so pages do not count it."""
    num_states = free_device_bytes(device) // 4 // max(1, traits.bytes_per_sequence)
    return StepLimits(
        max_tokens=2048 if device.type == "cuda" else 256,
        max_sequences=max(1, min(_MAX_SEQUENCES, num_states)),
        max_logit_rows=_MAX_SEQUENCES,
        free_rows=1,
    )


def _encoder_only(model_type: object) -> SetupError:
    return SetupError(
        f"This is an encoder-only model ({model_type}): it reads text in both directions and "
        f"cannot generate any. {_USE_A_DECODER}"
    )


def _failed(doing: str, error: Exception) -> SetupError:
    return SetupError(
        f"transformers {transformers.__version__} cannot {doing} ({type(error).__name__}: "
        f"{error}). Check that config.json belongs to these weights, or upgrade transformers."
    )
