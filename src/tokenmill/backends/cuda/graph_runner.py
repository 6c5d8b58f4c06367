"""Runs steps: a transfer in, a graph each for the model and the sampler, and a transfer out."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.packing import Bucket, Needs, bucket_sizes, pack_samples
from tokenmill.backends.cuda.records import words_in
from tokenmill.backends.protocol import Forward
from tokenmill.backends.step import (
    RESULT,
    Batch,
    PendingTokens,
    Samples,
    SamplingMetadata,
    Token,
    pages_for,
    resolve_samples,
    unpack_tokens,
)

_FEW_ROWS = 128


class _PendingStep:
    """A launched step. Its tokens are copied out of pinned memory the first time it is called."""

    def __init__(
        self, device: Device, results: Tensor, samples: Sequence[SamplingMetadata]
    ) -> None:
        self._device = device
        self._results = results
        self._nums_top = [metadata.num_top for metadata in samples]
        self._wait = device.record_event()
        self._tokens: list[Token] | None = None

    def __call__(self) -> list[Token]:
        if self._tokens is None:
            with self._device.active():
                self._wait()
            self._tokens = unpack_tokens(self._results.numpy().view(RESULT), self._nums_top)
        return self._tokens


@dataclass(slots=True)
class _Staging:
    """A step's pinned memory. Two take turns: the host fills one while the card has the other."""

    words: Tensor
    results: Tensor
    pending: _PendingStep | None = None


class _Graphs(NamedTuple):
    """The logits lie in the graphs' shared pool, so no other graph may run between these two."""

    forward: Callable[[], None]
    sample: Callable[[], None]


class GraphRunner:
    """Compiles every kernel and captures every graph when it is made, so no step ever does."""

    def __init__(
        self, device: Device, sizes: Sizes, needs: Needs, forward: Forward, context_length: int
    ) -> None:
        self.forward, self.context_length = forward, context_length
        self._device = device
        limits = sizes.limits
        max_splits = max((-(-context_length // p.split_keys) for p in needs.planners), default=1)
        self._sizes = bucket_sizes(limits)
        self._buckets = [
            Bucket(size, limits.max_sequences, min(sizes.max_partials, size[0] * max_splits), needs)
            for size in self._sizes
        ]
        num_words = (
            len(self._buckets[-1].padding)
            + needs.num_page_tables * limits.max_sequences * pages_for(context_length)
            + limits.max_tokens * -(-needs.given_width // 2)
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
            # A step without adapters has graphs without their kernels, and so pays nothing.
            self._graphs = self._capture_all(has_adapters=False)
            self._adapter_graphs = self._capture_all(True) if needs.has_adapters else self._graphs

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        device, staging = self._device, self._stagings[0]
        index = self._bucket_for(len(batch.token_ids), len(batch.logit_rows))
        bucket = self._buckets[index]
        graphs = (self._graphs if batch.adapter_slots is None else self._adapter_graphs)[index]
        if staging.pending:
            # Already read, if the caller keeps to two steps in flight and reads them all.
            staging.pending()
        words = staging.words.numpy()
        batch_end = bucket.pack(batch, device.card.dtype, words)
        is_deferred = callable(samples)
        if is_deferred:
            with device.active():
                self._send(staging, bucket.batch_at, batch_end)
                graphs.forward()
        try:
            samples = resolve_samples(batch, samples)
            end = pack_samples(samples, words, batch_end) if samples else batch_end
        except BaseException:
            if is_deferred:
                # The card may not have read this pinned memory yet.
                with device.active():
                    staging.pending = _PendingStep(device, staging.results, ())
            raise
        with device.active():
            if not is_deferred:
                self._send(staging, 0, end)
                graphs.forward()
            elif samples:
                self._send(staging, 0, bucket.batch_at)
                self._send(staging, batch_end, end)
            if samples:
                graphs.sample()
                used = slice(len(samples) * words_in(RESULT))
                device.copy(staging.results[used], self._results[used])
            staging.pending = _PendingStep(device, staging.results, samples)
        self._stagings.reverse()
        return staging.pending

    def _send(self, staging: _Staging, start: int, end: int) -> None:
        if start < end:
            self._device.copy(self._words[start:end], staging.words[start:end])

    def _bucket_for(self, num_rows: int, num_logit_rows: int) -> int:
        for index in range(bisect_left(self._sizes, (num_rows, 0)), len(self._sizes)):
            if self._sizes[index][1] >= num_logit_rows:
                return index
        raise ValueError(f"{num_rows} rows with {num_logit_rows} logit rows exceed the limits.")

    def _capture_all(self, has_adapters: bool) -> list[_Graphs]:
        """Captures the largest first, so that the others find their memory in what it leaves."""
        device = self._device
        device.synchronize()
        # Kernels are compiled and loaded, and cuBLAS and NCCL set up, outside any capture.
        # One bucket for each number of rows meets every shape: the rest only mix them anew.
        with device.warming_up():
            for bucket in reversed({each.num_rows: each for each in self._buckets}.values()):
                self._send_padding(bucket)
                step = bucket.step(self._words, self._results, has_adapters)
                sample_tokens(device, self.forward(step), step)
        device.synchronize()
        captured = [self._capture(each, has_adapters) for each in reversed(self._buckets)]
        # A graph's first replay uploads it, which takes time and memory. Larger steps hardly notice
        # the time, and the card's headroom has the memory.
        for bucket, graphs in zip(reversed(self._buckets), captured, strict=True):
            if bucket.num_rows <= _FEW_ROWS or bucket is self._buckets[-1]:
                self._send_padding(bucket)
                graphs.forward()
                graphs.sample()
        device.synchronize()
        return captured[::-1]

    def _send_padding(self, bucket: Bucket) -> None:
        self._device.copy(self._words[: len(bucket.padding)], torch.from_numpy(bucket.padding))

    def _capture(self, bucket: Bucket, has_adapters: bool) -> _Graphs:
        device, step = self._device, bucket.step(self._words, self._results, has_adapters)
        # Held until the sampler is captured, so that its temporaries do not take their place.
        logits: list[Tensor] = []
        return _Graphs(
            device.capture(lambda: logits.append(self.forward(step))),
            device.capture(lambda: sample_tokens(device, logits[0], step)),
        )
