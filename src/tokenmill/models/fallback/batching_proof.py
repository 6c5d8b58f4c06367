"""Decides whether a model is batched: by its config, and then against its stock forward pass."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tokenmill.backends.step import Batch
from tokenmill.models.fallback.kernel_attention import KernelCache
from tokenmill.models.fallback.network import Network
from tokenmill.models.fallback.paged_attention import (
    IMPLEMENTATION,
    Cache,
    PagedCache,
    UnbatchableError,
    run_step,
)
from tokenmill.models.fallback.probe import Traits, ordinary_ids, relative_error
from tokenmill.models.options import ModelOptions

logger = logging.getLogger(__name__)

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
"""Caches of only keys and values. They go by name, since transformers 5.17 lacks the last."""
_FAIL_THE_PROOF = (
    *("doge", "git", "camembert", "data2vec-text", "xmod"),
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
)
"""Named so that `inspect` can tell. `benchmarks.survey` fails if one is missing."""
_READS_LENGTH = "it reads a text's length from more than each token's position"
_LENGTH = 20
_PAGES = np.array([[3, 0], [1, 2]], dtype=np.int32)
_STEPS = (((0, 0, 13), (1, 0, 3)), ((1, 3, 19), (0, 13, 19)), ((0, 19, 20), (1, 19, 20)))
"""Each step's (sequence, start, stop): prompts in chunks that cross a page, then decoding."""
_FLOAT32_ROUNDING = 1e-4


def why_not_batched(
    model_class: Any, config: Any, length: int, options: ModelOptions
) -> str | None:
    """Gives a reason that the config alone shows. The text completes "because ..."."""
    text_config = config.get_text_config(decoder=True)
    try:
        layers = transformers.DynamicCache(config=config).layers
    except Exception:
        return "it has a kind of cache of its own"
    if any(type(layer).__name__ not in _PLAIN_LAYERS for layer in layers):
        return "its layers keep a state other than keys and values"
    if not model_class._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    if "position_ids" not in inspect.signature(model_class.forward).parameters:
        return "it cannot be told each token's position"
    if (short := short_context(text_config)) and short < length:
        return f"LongRoPE turns every position anew once a text passes {short} tokens"
    if _scales_by_length(text_config, length):
        return _READS_LENGTH
    if text_config.model_type in _FAIL_THE_PROOF:
        return "its layers cannot take each token as a row of its own"
    if options.backend.batch_invariant:
        return "TOKENMILL_BATCH_INVARIANT is set"
    return None


def _scales_by_length(config: Any, length: int) -> bool:
    """Llama 4's layers without rotation do so, from `floor_scale` tokens on."""
    is_tuned = getattr(config, "attn_temperature_tuning", False)
    return bool(is_tuned and not all(config.no_rope_layers) and length >= config.floor_scale)


def short_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def switch_to_batching(network: Network, traits: Traits, context_length: int) -> Cache:
    """Gives a small cache that has been tried, or raises `UnbatchableError` with no change."""
    module = network.module
    ids = ordinary_ids(2 * _LENGTH, len(module.get_input_embeddings().weight))
    texts = [ids[:_LENGTH], ids[_LENGTH:]]
    held = (getattr(each, "config", None) for each in module.modules())
    configs = [each for each in held if isinstance(each, transformers.PreTrainedConfig)]
    before = [(each, each._attn_implementation) for each in configs]
    try:
        expected = torch.stack([network.run(each, num_logits=_LENGTH)[0] for each in texts])
        _set_implementations([(each, IMPLEMENTATION) for each, _ in before])
        prove = partial(_prove, network, texts, expected, traits, context_length)
        prove(in_torch := PagedCache(_PAGES.size, network.device))
        if network.device.type == "cpu":
            with suppress(UnbatchableError):
                on_kernels = KernelCache(in_torch.first_calls, network.eager, context_length)
                on_kernels.open(_PAGES.size)
                prove(on_kernels)
                return on_kernels
        return in_torch
    except Exception as error:
        _set_implementations(before)
        if isinstance(error, UnbatchableError):
            raise
        logger.debug("The model does not run on the paged cache.", exc_info=True)
        problem = f"it does not run on our paged cache ({type(error).__name__})"
        raise UnbatchableError(problem) from error


def _prove(
    network: Network,
    texts: list[list[int]],
    expected: Tensor,
    traits: Traits,
    context_length: int,
    cache: Cache,
) -> None:
    found = torch.empty_like(expected)
    for spans in _STEPS:
        logits = run_step(network, cache, _batch(texts, spans))
        parts = logits.split([stop - start for _, start, stop in spans])
        for (sequence, start, stop), part in zip(spans, parts, strict=True):
            found[sequence, start:stop] = part
    if not len(cache):
        raise UnbatchableError("it does not use transformers' attention interface")
    allowed = max(3 * traits.rounding, _FLOAT32_ROUNDING)
    if not relative_error(found, expected) <= allowed:
        raise UnbatchableError("batching changes its logits")

    # So short a text shows nothing of what begins at a far position. The same row must keep its
    # logits beside a far one, and whatever length the model's own cache would report.
    last = _batch(texts, _STEPS[-1])
    positions = torch.tensor([[_LENGTH - 1], [context_length - 1]], device=network.device)
    takes = inspect.signature(network.module.forward).parameters
    keyword = "cache" if "cache" in takes else "past_key_values"
    far = {"position_ids": positions, keyword: _LongCache(context_length - 1)}
    if not relative_error(run_step(network, cache, last, **far)[:1], found[0, -1:]) <= allowed:
        raise UnbatchableError(_READS_LENGTH)


class _LongCache(transformers.DynamicCache):
    """Reports a length, and holds nothing."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *layer: Any, **named: Any) -> int:
        return self._length

    def update(self, key_states: Tensor, value_states: Tensor, *rest: Any, **named: Any) -> Any:
        return key_states, value_states


def _batch(texts: list[list[int]], spans: Sequence[tuple[int, int, int]]) -> Batch:
    rows = [(texts[text][at], at) for text, start, stop in spans for at in range(start, stop)]
    token_ids, positions = np.array(rows, dtype=np.int32).T
    return Batch(
        token_ids=token_ids,
        positions=positions,
        row_starts=np.cumsum([0, *(stop - start for _, start, stop in spans)], dtype=np.int32),
        page_table=_PAGES[[text for text, _, _ in spans]],
        logit_rows=np.arange(len(rows), dtype=np.int32),
    )


def _set_implementations(pairs: list[tuple[Any, str]]) -> None:
    for config, name in pairs:
        config._attn_implementation = {"": name}  # A plain name would also set its sub-configs'.
