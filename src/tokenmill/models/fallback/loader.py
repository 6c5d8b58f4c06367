"""Loads a model through transformers, and batches it if that proves right."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tokenmill.backends.machine import available_threads, compute_dtype, free_device_bytes
from tokenmill.backends.step import StepLimits
from tokenmill.errors import SetupError
from tokenmill.models.fallback.batching_proof import short_context, switch_to_batching
from tokenmill.models.fallback.model import BatchedModel, FallbackModel, SingleModel
from tokenmill.models.fallback.network import Network
from tokenmill.models.fallback.paged_attention import PagedCache, UnbatchableError
from tokenmill.models.fallback.plan import Plan, encoder_only, failed
from tokenmill.models.fallback.probe import Traits, probe
from tokenmill.models.fallback.stock import is_widened, load_stock
from tokenmill.models.memory import check_fits, size_text
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec, ModelInfo
from tokenmill.weights.checkpoint import SafetensorsCheckpoint
from tokenmill.weights.protocol import Checkpoint

logger = logging.getLogger(__name__)

_MAX_SEQUENCES = 64
_MIN_PREFILL_TOKENS = 64
"""A step through transformers' layers costs about as much as this many rows before it has any."""


def open_fallback(
    path: Path, plan: Plan, checkpoint: Checkpoint, options: ModelOptions
) -> FallbackModel:
    device, reason = options.backend.device, plan.reason
    if options.backend.name == "cuda" and device.type != "cuda":
        raise SetupError("TOKENMILL_BACKEND is cuda, but torch finds no GPU. Add one, or unset it.")
    dtype = _choose_dtype(checkpoint, device)
    torch.set_num_threads(options.backend.threads or available_threads())
    try:
        module = load_stock(plan.auto_class, path, plan.config, checkpoint, dtype).to(device)
        num_ids, hidden_size = module.get_input_embeddings().weight.shape
        network = Network(module)
        traits = probe(network, num_ids)
    except SetupError:
        raise
    except Exception as error:
        raise failed("run this model", error) from error
    if not traits.is_causal:
        raise encoder_only(plan.config.model_type)

    logger.warning("Serving through transformers, which is much slower, because %s.", reason)
    info = ModelInfo(
        backend="transformers",
        description=(
            f"{type(module).__name__} in {str(dtype).removeprefix('torch.')} on {device}, through "
            f"the slower transformers fallback because {reason}"
        ),
        vocab_size=min(num_ids, traits.vocab_size),
        hidden_size=hidden_size,
        context_length=_usable_context(plan, traits),
        attention_break_even=6 * hidden_size,  # As in a dense model of the usual proportions.
        limits=_limits(traits, device),
        kv_cache_specs=(KVCacheSpec.STATE,),
    )
    if (why := plan.why_single) is None:
        try:
            return _batched(module, switch_to_batching(network, traits, info.context_length), info)
        except UnbatchableError as error:
            why = str(error)
    logger.warning("Requests are not batched, and run one at a time, because %s.", why)
    text = f"{info.description}; one request at a time because {why}; {traits.resumes.value}"
    short = short_context(plan.config.get_text_config(decoder=True))
    return SingleModel(network, traits, replace(info, description=text), short)


def _batched(module: Any, cache: PagedCache, info: ModelInfo) -> BatchedModel:
    logger.warning(
        "Requests are batched, so other requests can change an answer's last bits, and now and "
        "then a token. TOKENMILL_BATCH_INVARIANT=1 runs them one at a time, and a seed then "
        "gives the same bytes under any load that preempts no request."
    )
    info = replace(
        info,
        description=f"{info.description}; batched on the paged cache",
        limits=replace(
            info.limits,
            max_sequences=_MAX_SEQUENCES,
            has_lazy_pages=module.device.type == "cpu",
            min_prefill_tokens=_MIN_PREFILL_TOKENS,
        ),
        kv_cache_specs=(KVCacheSpec.FULL_ATTENTION,) * len(cache),
    )
    return BatchedModel(module, cache, info)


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


def _usable_context(plan: Plan, traits: Traits) -> int:
    if traits.counts_from_zero:
        return plan.context_length
    config = plan.config.get_text_config(decoder=True)
    own: int = getattr(config, "max_position_embeddings", plan.context_length)
    return min(plan.context_length, own - (config.pad_token_id or 0) - 1)


def _limits(traits: Traits, device: torch.device) -> StepLimits:
    """A recurrent state is as large for one token as for many, so pages do not count it."""
    num_states = free_device_bytes(device) // 4 // max(1, traits.bytes_per_sequence)
    return StepLimits(
        max_tokens=2048 if device.type == "cuda" else 256,
        max_sequences=max(1, min(_MAX_SEQUENCES, num_states)),
        max_logit_rows=_MAX_SEQUENCES,
        free_rows=1,
    )
