"""A transformers model as the engine sees it: batched, or with each sequence on its own state."""

from abc import abstractmethod
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from tokenmill.backends.machine import device_errors, free_device_bytes
from tokenmill.backends.protocol import Backend
from tokenmill.backends.step import (
    PAGE_SIZE,
    Batch,
    CacheBudget,
    PendingTokens,
    Samples,
    resolve_samples,
)
from tokenmill.models.fallback.adapters import Adapters
from tokenmill.models.fallback.network import Network, State
from tokenmill.models.fallback.paged_attention import Cache, PagedCache, run_step
from tokenmill.models.fallback.probe import Resumes, Traits
from tokenmill.models.protocol import Model, ModelInfo, PreparedAdapter
from tokenmill.weights.weight import Adapter

_BATCHED_CACHE_SHARE = 0.6
"""The cache's share of free memory. transformers' layers keep many temporaries."""
_SINGLE_CACHE_SHARE = 0.5
"""This is less, as transformers' caches grow by copying, and its attention may be quadratic."""


class FallbackModel(Model):
    """Owns its back end, and closes it."""

    def __init__(self, network: Network, backend: Backend, info: ModelInfo) -> None:
        self._network, self._backend, self.info = network, backend, info
        self._adapters = Adapters(network.module, info.num_adapter_slots, network.device)

    @abstractmethod
    def _logits(self, batch: Batch) -> list[Tensor]:
        """Gives the logits of the logit rows, in any number of parts."""

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        tokens = []
        with device_errors():
            logits, samples = self._logits(batch), resolve_samples(batch, samples)
            if samples:
                tokens = self._network.eager.sample(torch.cat(logits), samples)
        return lambda: tokens

    def prepare_adapter(self, adapter: Adapter) -> PreparedAdapter:
        return self._adapters.prepare(adapter)

    def load_adapter(self, slot: int, adapter: PreparedAdapter) -> None:
        self._adapters.load(slot, adapter)

    def close(self) -> None:
        self._backend.close()


class BatchedModel(FallbackModel):
    """Runs a whole step in one forward pass."""

    def __init__(self, network: Network, backend: Backend, info: ModelInfo, cache: Cache) -> None:
        super().__init__(network, backend, info)
        self._cache = cache

    def cache_budget(self) -> CacheBudget:
        room = int(free_device_bytes(self._network.device) * _BATCHED_CACHE_SHARE)
        return CacheBudget(room, self._cache.page_bytes)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        self._cache.open(num_pages)

    def close(self) -> None:
        self._cache = PagedCache(0, self._network.device)
        super().close()

    def _logits(self, batch: Batch) -> list[Tensor]:
        with self._adapters.applied(batch):
            return [run_step(self._network, self._cache, batch)]


@dataclass(slots=True)
class _History:
    token_ids: list[int] = field(default_factory=list)
    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)
    state: State = field(default_factory=dict)
    num_read: int = 0
    """How many tokens `state` has seen. The rest wait for a whole piece, or for a sample."""


class SingleModel(FallbackModel):
    """Cuts prompts at fixed positions, so that the engine's load does not change the rounding."""

    def __init__(
        self,
        network: Network,
        backend: Backend,
        info: ModelInfo,
        traits: Traits,
        short_context: int | None,
    ) -> None:
        """Past `short_context`, LongRoPE turns all positions anew, so the state is made again."""
        super().__init__(network, backend, info)
        self._traits = traits
        self._short_context = short_context
        self._piece = 512 if network.device.type == "cuda" else 256 if backend.name == "cpu" else 64
        self._histories: dict[int, _History] = {}

    def cache_budget(self) -> CacheBudget:
        room = int(free_device_bytes(self._network.device) * _SINGLE_CACHE_SHARE)
        return CacheBudget(room, max(1, self._traits.bytes_per_token) * PAGE_SIZE)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        """States grow with their sequences, and the engine's count of pages bounds them."""

    def forget(self, sequence_id: int) -> None:
        self._histories.pop(sequence_id, None)

    def close(self) -> None:
        self._histories.clear()
        super().close()

    def _logits(self, batch: Batch) -> list[Tensor]:
        logits = []
        spans = pairwise(batch.row_starts.tolist())
        for index, (first, end) in enumerate(spans):
            history = self._histories.setdefault(batch.sequence_ids[index], _History())
            row_to_position = len(history.token_ids) - first
            assert batch.positions[first] == first + row_to_position, "a restart needs `forget`"
            history.token_ids += batch.token_ids[first:end].tolist()
            history.embeddings += [
                (row + row_to_position, rows)
                for row, rows in batch.embeddings
                if first <= row < end
            ]
            rows = [row for row in batch.logit_rows.tolist() if first <= row < end]
            with self._adapters.applied(batch, index):
                logits += self._advance(history, [row + row_to_position for row in rows])
        return logits

    def _advance(self, history: _History, wanted: list[int]) -> list[Tensor]:
        """Gives the logits at the `wanted` positions."""
        length, resumes = len(history.token_ids), self._traits.resumes
        short = self._short_context
        if resumes is Resumes.NONE or (short and history.num_read <= short < length):
            history.state, history.num_read = {}, 0
        found = []
        for start, stop in pairwise([history.num_read, *self._cuts(history, bool(wanted))]):
            here = [position for position in wanted if start <= position < stop]
            logits, history.state = self._network.run(
                history.token_ids[start:stop],
                start,
                None if resumes is Resumes.NONE else history.state,
                stop - here[0] if here else 1,
                history.embeddings,
            )
            history.num_read = stop
            if here:
                found.append(logits[[position - stop for position in here]])
        return found

    def _cuts(self, history: _History, must_finish: bool) -> list[int]:
        """Where each run of the model ends."""
        done, length = history.num_read, len(history.token_ids)
        end = [length] if must_finish else []
        if self._traits.resumes is Resumes.ANY and self._short_context is None:
            next_piece = (done // self._piece + 1) * self._piece
            return sorted({*range(next_piece, length + 1, self._piece), *end})
        if done and self._traits.resumes is Resumes.ONE:
            return list(range(done + 1, length + 1))
        return end
