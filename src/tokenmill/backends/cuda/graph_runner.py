"""Runs steps: one transfer in, one graph replay, one transfer out, and no wait in between."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.packing import Bucket, bucket_sizes, unpack_tokens
from tokenmill.backends.cuda.planning import TaskPlanner
from tokenmill.backends.cuda.records import RESULT, words_in
from tokenmill.backends.protocol import Forward
from tokenmill.backends.step import Batch, PendingTokens, SamplingMetadata, Token, pages_for


class _PendingStep:
    """A launched step. Its tokens are copied out of pinned memory the first time it is called."""

    def __init__(
        self, device: Device, results: Tensor, samples: Sequence[SamplingMetadata]
    ) -> None:
        self._device = device
        self._results = results
        self._nums_top = [metadata.num_top for metadata in samples]
        self._wait = device.mark()
        self._tokens: list[Token] | None = None

    def __call__(self) -> list[Token]:
        if self._tokens is None:
            with self._device.active():
                self._wait()
            self._tokens = unpack_tokens(self._results.numpy(), self._nums_top)
        return self._tokens


@dataclass(slots=True)
class _Staging:
    """A step's pinned memory. Two take turns: the host fills one while the card has the other."""

    words: Tensor
    results: Tensor
    flight: _PendingStep | None = None


class GraphRunner:
    """Compiles every kernel and captures every graph when it is made, so no step ever does."""

    def __init__(
        self,
        device: Device,
        sizes: Sizes,
        planner: TaskPlanner,
        forward: Forward,
        context_length: int,
        hidden_size: int,
    ) -> None:
        self.forward, self.context_length = forward, context_length
        self._device = device
        limits = sizes.limits
        max_splits = -(-context_length // sizes.split_keys)
        self._sizes = bucket_sizes(limits)
        self._buckets = [
            Bucket(
                size, limits.max_sequences, min(sizes.max_partials, size[0] * max_splits), planner
            )
            for size in self._sizes
        ]
        num_words = (
            len(self._buckets[-1].padding)
            + limits.max_sequences * pages_for(context_length)
            + limits.max_tokens * -(-hidden_size // 2)
            # However long the context, one sequence's histories must fit.
            + max(sizes.spare_words, 16 * context_length)
        )
        num_result_words = limits.max_logit_rows * words_in(RESULT)
        with device.active():
            self._words = device.empty(num_words, dtype=torch.int32)
            self._results = device.empty(num_result_words, dtype=torch.int32)
            self._stagings = [
                _Staging(device.pinned(num_words), device.pinned(num_result_words))
                for _ in range(2)
            ]
            self._replays = self._capture_all()

    def launch(self, batch: Batch, samples: Sequence[SamplingMetadata]) -> PendingTokens:
        device, staging = self._device, self._stagings[0]
        index = self._bucket_for(len(batch.token_ids), len(batch.logit_rows))
        if staging.flight:
            # Already read, if the caller keeps to two steps in flight and reads them all.
            staging.flight()
        num_words = self._buckets[index].pack(
            batch, samples, device.card.dtype, staging.words.numpy()
        )
        num_result_words = len(samples) * words_in(RESULT)
        with device.active():
            device.copy(self._words[:num_words], staging.words[:num_words])
            self._replays[index]()
            if samples:
                device.copy(staging.results[:num_result_words], self._results[:num_result_words])
            staging.flight = _PendingStep(device, staging.results, samples)
        self._stagings.reverse()
        return staging.flight

    def _bucket_for(self, num_rows: int, num_logit_rows: int) -> int:
        for index in range(bisect_left(self._sizes, (num_rows, 0)), len(self._sizes)):
            if self._sizes[index][1] >= num_logit_rows:
                return index
        raise ValueError(f"{num_rows} rows with {num_logit_rows} logit rows exceed the limits.")

    def _capture_all(self) -> list[Callable[[], None]]:
        """Largest first, so that the others find their memory in what it leaves in the pool."""
        device = self._device
        device.settle()
        # Kernels are compiled and loaded, and cuBLAS and NCCL set up, outside any capture.
        # One bucket for each number of rows meets every shape: the rest only mix them anew.
        for bucket in reversed({each.num_rows: each for each in self._buckets}.values()):
            self._send_padding(bucket)
            self._run(bucket)
        device.settle()
        replays = [device.capture(partial(self._run, each)) for each in reversed(self._buckets)]
        # A graph's first replay uploads it, which takes time and memory.
        for bucket, replay in zip(reversed(self._buckets), replays, strict=True):
            self._send_padding(bucket)
            replay()
        device.settle()
        return replays[::-1]

    def _send_padding(self, bucket: Bucket) -> None:
        self._device.copy(self._words[: len(bucket.padding)], torch.from_numpy(bucket.padding))

    def _run(self, bucket: Bucket) -> None:
        step = bucket.step(self._words, self._results)
        sample_tokens(self._device, self.forward(step), step)
