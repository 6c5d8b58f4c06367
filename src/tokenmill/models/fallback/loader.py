"""Loads a model through transformers, and batches it if that proves right."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from tokenmill.backends.machine import (
    available_threads,
    compute_dtype,
    free_device_bytes,
    return_freed_memory,
)
from tokenmill.backends.protocol import Backend
from tokenmill.backends.selection import fall_back, open_backend
from tokenmill.backends.step import StepLimits
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.fallback.adapters import adapter_shapes
from tokenmill.models.fallback.batching_proof import short_context, switch_to_batching
from tokenmill.models.fallback.experts import mark_unusual_experts
from tokenmill.models.fallback.kernel_attention import KernelCache
from tokenmill.models.fallback.matrices import Formats, choose_formats, count_formats, weight_bytes
from tokenmill.models.fallback.model import BatchedModel, FallbackModel, SingleModel
from tokenmill.models.fallback.network import Network
from tokenmill.models.fallback.packed import pack
from tokenmill.models.fallback.paged_attention import Cache, UnbatchableError
from tokenmill.models.fallback.plan import Plan, encoder_only, failed
from tokenmill.models.fallback.probe import Traits, probe
from tokenmill.models.fallback.shortcuts import take_shortcuts
from tokenmill.models.fallback.stock import load_stock
from tokenmill.models.memory import check_fits, quantizing
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec, ModelInfo
from tokenmill.weights.protocol import Checkpoint

logger = logging.getLogger(__name__)

_MAX_SEQUENCES = 64
_MIN_PREFILL_TOKENS = 64
"""A step through transformers' layers costs about as much as this many rows before it has any."""


def open_fallback(plan: Plan, checkpoint: Checkpoint, options: ModelOptions) -> FallbackModel:
    device, wanted = options.backend.device, options.backend
    if wanted.name == "cuda" and device.type != "cuda":
        raise SetupError("TOKENMILL_BACKEND is cuda, but torch finds no GPU. Add one, or unset it.")
    torch.set_num_threads(wanted.threads or available_threads())
    with _blaming_transformers(), ExitStack() as on_failure:
        module, formats = read_shapes(plan, checkpoint, options)
        backend = backend_for(formats, options)
        on_failure.callback(backend.close)
        network = _load(module, formats, backend, options)
        if fault := backend.check(len(module.get_input_embeddings().weight)):
            del network, module, formats
            gc.collect()  # The card may have no room for the weights twice.
            backend.close()
            module, formats = read_shapes(plan, checkpoint, options)
            backend = fall_back(wanted, backend.name, SetupError(fault))
            network = _load(module, formats, backend, options)
        layouts = {backend.layout(each).name for each in formats.values()}
        del formats
        model = serve(network, backend, plan, options, layouts)
        on_failure.pop_all()
    return_freed_memory()
    return model


def read_shapes(
    plan: Plan, checkpoint: Checkpoint, options: ModelOptions, has_weights: bool = True
) -> tuple[Any, Formats]:
    """The model with a stand-in for each weight, and the formats that a back end is to keep."""
    device = options.backend.device
    dtype = compute_dtype(checkpoint.main_dtype(), device)
    with _blaming_transformers():
        module = load_stock(plan.model_class, plan.config, checkpoint, dtype, has_weights)
        if has_weights:
            mark_unusual_experts(module)
        return module, choose_formats(
            module, lambda each: getattr(each.weight, "format", None), options.quantize, device
        )


def backend_for(formats: Formats, options: ModelOptions) -> Backend:
    """If torch keeps every weight, no kernel is built."""
    chosen = options.backend if formats else replace(options.backend, name="reference")
    return open_backend(chosen, options.quantize)


@contextmanager
def _blaming_transformers() -> Iterator[None]:
    try:
        yield
    except (SetupError, DeviceLostError):
        raise
    except Exception as error:
        raise failed("run this model", error) from error


def _load(module: Any, formats: Formats, backend: Backend, options: ModelOptions) -> Network:
    cures = quantizing(count_formats(formats) or {"float": 1}, options)
    needed = weight_bytes(module, formats, backend)
    check_fits(needed, backend.free_bytes(), backend.device.type, cures)
    eager = backend.eager()
    pack(module, formats, backend, eager, options.quantize)
    if backend.name == "cpu":
        take_shortcuts(module, backend, eager)
        # torch's threads spin between its operations, on the cores that our kernels need.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    return Network(module, eager)


def serve(
    network: Network, backend: Backend, plan: Plan, options: ModelOptions, layouts: set[str]
) -> FallbackModel:
    module, device, reason = network.module, network.device, plan.reason
    num_ids, hidden_size = module.get_input_embeddings().weight.shape
    traits = probe(network, num_ids, rounds_activations=backend.name != "reference")
    if not traits.is_causal:
        raise encoder_only(plan.config.model_type)

    logger.warning("Serving through transformers, which is slower, because %s.", reason)
    kept = " and ".join(sorted(layouts)) or str(network.dtype).removeprefix("torch.")
    info = ModelInfo(
        backend="transformers",
        description=(
            f"{type(module).__name__} in {kept} on {backend.description}, through the slower "
            f"transformers fallback because {reason}"
        ),
        vocab_size=min(num_ids, traits.vocab_size),
        hidden_size=hidden_size,
        context_length=_usable_context(plan, traits),
        attention_break_even=6 * hidden_size,  # As in a dense model of the usual proportions.
        limits=_limits(traits, backend),
        kv_cache_specs=(KVCacheSpec.STATE,),
        num_adapter_slots=options.backend.max_loras,
        adapter_shapes=adapter_shapes(module),
    )
    if (why := plan.why_single) is None:
        try:
            cache = switch_to_batching(network, traits, info.context_length)
            if isinstance(cache, KernelCache):
                torch.set_num_threads(1)  # Little is left for them to do.
            return BatchedModel(network, backend, _batched(info, cache, device), cache)
        except UnbatchableError as error:
            why = str(error)
    logger.warning("Requests are not batched, and run one at a time, because %s.", why)
    text = f"{info.description}; one request at a time because {why}; {traits.resumes.value}"
    short = short_context(plan.config.get_text_config(decoder=True))
    return SingleModel(network, backend, replace(info, description=text), traits, short)


def _batched(info: ModelInfo, cache: Cache, device: torch.device) -> ModelInfo:
    logger.warning(
        "Requests are batched, so other requests can change an answer's last bits, and now and "
        "then a token. TOKENMILL_BATCH_INVARIANT=1 runs them one at a time, and a seed then "
        "gives the same bytes under any load that preempts no request."
    )
    return replace(
        info,
        description=f"{info.description}; batched on the paged cache",
        limits=replace(
            info.limits,
            max_sequences=_MAX_SEQUENCES,
            has_lazy_pages=device.type == "cpu",
            min_prefill_tokens=_MIN_PREFILL_TOKENS,
        ),
        kv_cache_specs=(KVCacheSpec.FULL_ATTENTION,) * len(cache),
    )


def _usable_context(plan: Plan, traits: Traits) -> int:
    if traits.counts_from_zero:
        return plan.context_length
    config = plan.config.get_text_config(decoder=True)
    own: int = getattr(config, "max_position_embeddings", plan.context_length)
    return min(plan.context_length, own - (config.pad_token_id or 0) - 1)


def _limits(traits: Traits, backend: Backend) -> StepLimits:
    """A recurrent state is as large for one token as for many, so pages do not count it."""
    num_states = free_device_bytes(backend.device) // 4 // max(1, traits.bytes_per_sequence)
    return StepLimits(
        max_tokens=2048 if backend.device.type == "cuda" else backend.limits.max_tokens,
        max_sequences=max(1, min(_MAX_SEQUENCES, num_states)),
        max_logit_rows=_MAX_SEQUENCES,
        free_rows=1,
    )
