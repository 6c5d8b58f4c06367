"""Attention over our paged cache, behind transformers' attention and mask interfaces.

The model sees each row of a step as a sequence of one token, at its own position. So no layer but
this one can mix rows, and one request cannot leak into another whatever the model does.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from tokenmill.backends.step import PAGE_SIZE, Batch, pages_for
from tokenmill.models.fallback.network import Network

IMPLEMENTATION = "tokenmill"
"""transformers gives names with `paged` or `flash` in them a treatment of their own."""

_PAIRS_AT_ONCE = 1 << 21
"""The most pairs of a query and a key. It bounds the temporaries, whatever the context."""
_KEYS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 17}
_KNOWN_TENSORS = ("s_aux", "position_ids")


class UnbatchableError(Exception):
    """The text completes "because ..."."""


@dataclass(frozen=True, slots=True, eq=False)
class _Mask:
    """Stands in for a tensor. A model that tries to alter its mask fails, and is not batched."""

    allows: Callable[..., Tensor]


@dataclass(slots=True)
class _Group:
    """Sequences that have as many rows, and about as many pages."""

    rows: Tensor
    """`[sequences, queries]`."""
    positions: Tensor
    pages: Tensor
    """`[sequences, pages]`, filled up with each one's last."""
    views: dict[_Mask, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def view(self, mask: _Mask) -> tuple[Tensor, Tensor]:
        """The pages from the first that the mask lets any query see, and which keys each sees."""
        if mask not in self.views:
            queries = self.positions[:, None, :, None]
            keys = torch.arange(self.pages.shape[1] * PAGE_SIZE, device=queries.device)
            first = queries.new_zeros(1, 1, 1, 1)
            visible = mask.allows(first, first, queries, keys.view(1, 1, 1, -1)) & (keys <= queries)
            skipped = int(visible.flatten(0, 2).any(0).int().argmax()) // PAGE_SIZE
            self.views[mask] = self.pages[:, skipped:], visible[..., skipped * PAGE_SIZE :]
        return self.views[mask]


@dataclass(slots=True)
class Call:
    """One call of attention. Its tensors are `[rows, heads, 1, dimension]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: _Mask
    scale: float
    cap: float | None
    sinks: Tensor | None


Attend = Callable[[Call], Tensor]
"""Takes a step's calls in order, and gives `[rows, 1, heads, dimension]`."""


class Cache(Protocol):
    @property
    def page_bytes(self) -> int: ...

    def __len__(self) -> int: ...

    def open(self, num_pages: int) -> None: ...

    def begin(self, batch: Batch) -> Attend: ...


class PagedCache:
    """Keys and values for each call of attention in a forward pass, shaped by the first pass."""

    def __init__(self, num_pages: int, device: torch.device) -> None:
        self._num_pages, self._device = num_pages, device
        self._pools: list[tuple[Tensor, Tensor]] = []
        self.first_calls: list[Call] = []

    def open(self, num_pages: int) -> None:
        calls, self.first_calls = self.first_calls, []
        self._num_pages, self._pools = num_pages, []
        for index, call in enumerate(calls):
            self.pools(index, call)

    def begin(self, batch: Batch) -> Attend:
        return _Step(batch, self, self._device).attend

    def __len__(self) -> int:
        return len(self._pools)

    @property
    def page_bytes(self) -> int:
        return sum(pool[0].nbytes for pair in self._pools for pool in pair)

    def pools(self, index: int, call: Call) -> tuple[Tensor, Tensor]:
        """Each is `[page, slot, head, dimension]`."""
        if index == len(self._pools):
            key_pool, value_pool = (
                call.queries.new_empty(self._num_pages, PAGE_SIZE, each.shape[1], each.shape[3])
                for each in (call.keys, call.values)
            )
            self.first_calls.append(call)
            self._pools.append((key_pool, value_pool))
        return self._pools[index]


class _Step:
    def __init__(self, batch: Batch, cache: PagedCache, device: torch.device) -> None:
        self.num_calls = 0
        self._cache = cache
        sequences = np.repeat(np.arange(len(batch.page_table)), np.diff(batch.row_starts))
        pages = batch.page_table[sequences, batch.positions // PAGE_SIZE].astype(np.int64)
        offsets = batch.positions % PAGE_SIZE
        self._slots = torch.tensor(pages * PAGE_SIZE + offsets, device=device)
        self._new_pages = torch.tensor(pages[offsets == 0], device=device)
        self._groups = _make_groups(batch, device)

    def attend(self, call: Call) -> Tensor:
        given = call.queries, call.keys, call.values
        queries, keys, values = (each[:, :, 0].to(call.queries.dtype) for each in given)
        pools = self._cache.pools(self.num_calls, call)
        self.num_calls += 1
        for pool, fresh in zip(pools, (keys, values), strict=True):
            if len(self._new_pages):
                pool.index_fill_(0, self._new_pages, 0)  # No mask hides a NaN that was left there.
            pool.flatten(0, 1).index_copy_(0, self._slots, fresh)
        result = queries.new_empty(*queries.shape[:2], values.shape[2])
        for group in self._groups:
            pages, visible = group.view(call.mask)
            seen = (
                pool.index_select(0, pages.flatten()).view(len(pages), -1, *pool.shape[2:])
                for pool in pools
            )
            own = (each.transpose(1, 2) for each in (queries[group.rows], *seen))
            result[group.rows] = _attention(*own, visible=visible, call=call).transpose(1, 2)
        return result[:, None]


_attend: ContextVar[Attend] = ContextVar("attend")


def _make_groups(batch: Batch, device: torch.device) -> list[_Group]:
    alike: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for sequence, (start, end) in enumerate(pairwise(batch.row_starts.tolist())):
        length = int(batch.positions[end - 1]) + 1
        size = max(1, _PAIRS_AT_ONCE // length)
        for first in range(start, end, size):
            longest = 1 << (length - 1).bit_length()
            alike[min(size, end - first), longest].append((sequence, first))
    groups = []
    for (num_rows, longest), members in alike.items():
        most = min(_KEYS_AT_ONCE[device.type], _PAIRS_AT_ONCE // num_rows) // longest or 1
        for start in range(0, len(members), most):
            sequences, firsts = np.array(members[start : start + most]).T
            rows = firsts[:, None] + np.arange(num_rows)
            positions = batch.positions[rows]
            columns = np.arange(pages_for(int(positions.max()) + 1))
            pages = batch.page_table[
                sequences[:, None], np.minimum(columns, positions[:, -1:] // PAGE_SIZE)
            ]
            placed = (torch.tensor(each, device=device).long() for each in (rows, positions, pages))
            groups.append(_Group(next(placed), next(placed), next(placed)))
    return groups


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, *, visible: Tensor, call: Call
) -> Tensor:
    """Queries, keys and values are `[sequences, heads, positions, dimension]`."""
    (count, num_heads, num_rows, width), num_kv_heads = queries.shape, keys.shape[1]
    scale, cap, sinks = call.scale, call.cap, call.sinks
    # The query heads that share keys are taken as more rows, so that no key is repeated.
    queries = queries.reshape(count, num_kv_heads, -1, width)
    if num_rows > 1:
        visible = visible.repeat(1, 1, num_heads // num_kv_heads, 1)
    if cap is None and sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        result = attend(queries, keys, values, visible, scale=scale)
    else:
        scores = (queries @ keys.mT).float() * scale
        scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            column = sinks.float().repeat_interleave(num_rows).view(num_kv_heads, -1, 1)
            scores = torch.cat([scores, column.expand(count, -1, -1, -1)], dim=-1)
        result = scores.softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype) @ values
    return result.reshape(count, num_heads, num_rows, -1)


def _attention_interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise UnbatchableError("it makes its own attention mask")
    if (query.shape[2], key.shape[2]) != (1, 1):
        raise UnbatchableError("it attends to more than its tokens")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:
            raise UnbatchableError(f"its attention takes a {name}")
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    rest = attention_mask, scale, options.get("softcap"), options.get("s_aux")
    return _attend.get()(Call(query, key, value, *rest)), None


def _mask_interface(*, mask_function: Callable[..., Tensor], **sizes: Any) -> _Mask:
    """The model's own rule, such as a window or chunks, is applied to our positions."""
    return _Mask(mask_function)


@torch.inference_mode()
def run_step(network: Network, cache: Cache, batch: Batch, /, **inputs: Any) -> Tensor:
    """The logits of the batch's logit rows. `inputs` replace those that the module would get."""
    module = network.module

    def place(array: Any) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=network.device)

    ids = place(np.maximum(batch.token_ids, 0))[:, None]
    wanted = place(batch.logit_rows)

    def insert_embeddings(layer: Any, arguments: Any, embedded: Tensor) -> None:
        for row, rows in batch.embeddings:
            embedded.view(len(ids), -1)[row : row + len(rows)] = rows.to(embedded)

    def keep_logit_rows(layer: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (arguments[0][wanted], *arguments[1:])

    with ExitStack() as stack:
        stack.enter_context(network.eager.running(batch))
        stack.callback(_attend.reset, _attend.set(cache.begin(batch)))
        stack.enter_context(module.get_input_embeddings().register_forward_hook(insert_embeddings))
        if (head := module.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(keep_logit_rows))
        usual = {"position_ids": place(batch.positions)[:, None], "use_cache": False}
        logits: Tensor = module(input_ids=ids, return_dict=True, **usual | inputs).logits[:, 0]
    return (logits if len(logits) == len(wanted) else logits[wanted]).float()


transformers.AttentionInterface.register(IMPLEMENTATION, _attention_interface)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask_interface)
