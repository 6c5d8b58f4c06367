"""Puts the calls of attention on a back end's kernels, where those can do what each asks for."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tokenmill.backends.protocol import Eager, PagedLayers
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import Batch
from tokenmill.models.fallback.paged_attention import Attend, Call, UnbatchableError

_WIDEST_HEAD = 512
_SCORE_ERROR = 0.1
_HEADROOM = 16
"""Other texts may give so many times larger keys and values."""


class KernelCache:
    def __init__(self, calls: Sequence[Call], eager: Eager, context_length: int) -> None:
        """Takes the calls of one forward pass. Raises `UnbatchableError`."""
        window_of = cache(lambda mask: _window(mask.allows, context_length))
        paged = eager.attention([_spec(call, window_of(call.mask)) for call in calls])
        if paged is None:
            raise UnbatchableError("the back end leaves attention to torch")
        self._paged: PagedLayers = paged
        self.page_bytes, self.open = paged.page_bytes, paged.open

    def __len__(self) -> int:
        return len(self._paged.layers)

    def begin(self, batch: Batch) -> Attend:
        layers = iter(self._paged.layers)

        def attend(call: Call) -> Tensor:
            (num_rows, num_heads, _, width), values = call.queries.shape, call.values
            # Latent attention's values are narrower than its keys.
            if lacking := width - values.shape[3]:
                values = torch.nn.functional.pad(values, (0, lacking))
            qkv = torch.cat((call.queries, call.keys, values), 1).reshape(num_rows, -1)
            result = next(layers)(qkv).view(num_rows, 1, num_heads, width)
            return result[..., :-lacking].contiguous() if lacking else result

        return attend


def _spec(call: Call, window: int | None) -> AttentionSpec:
    (_, num_heads, _, width), num_kv_heads = call.queries.shape, call.keys.shape[1]
    if not call.values.shape[3] <= width <= _WIDEST_HEAD:
        raise UnbatchableError("its heads are too wide for the kernels")
    if not _fits_float16(call):
        raise UnbatchableError("its keys or values are too large for a cache in float16")
    heads = num_heads, num_kv_heads, width
    return AttentionSpec(*heads, call.scale, window=window, soft_cap=call.cap, sinks=call.sinks)


def _fits_float16(call: Call) -> bool:
    """Pythia's scores are small differences of numbers in the millions."""
    keys, values = (each[:, :, 0] * _HEADROOM for each in (call.keys, call.values))
    queries = call.queries.reshape(*keys.shape[:2], -1, keys.shape[2])
    errors = torch.einsum("qhgd,khd->qkhg", queries, keys - keys.half()) * call.scale / _HEADROOM
    return bool(errors.abs().max() < _SCORE_ERROR and values.half().isfinite().all())


def _window(allows: Callable[..., Tensor], length: int) -> int | None:
    """Two neighbouring queries tell a window from chunks."""
    queries = torch.tensor([length - 1, length - 2, length // 2]).view(1, 1, -1, 1)
    keys, first = torch.arange(length).view(1, 1, 1, -1), queries.new_zeros(1, 1, 1, 1)
    visible = allows(first, first, queries, keys) & (keys <= queries)
    window = int(visible[0, 0, 0].sum())
    if not visible.equal((keys <= queries) & (keys > queries - window)):
        raise UnbatchableError("its mask is no window")
    return window if window < length else None
