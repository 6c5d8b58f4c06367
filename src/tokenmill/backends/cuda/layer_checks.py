"""Holds a loaded model's own builds to plain torch, one layer of each kind, on made-up inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.layers import Cache
from tokenmill.backends.cuda.packing import Bucket, pack_samples
from tokenmill.backends.cuda.precompile import Size
from tokenmill.backends.cuda.records import Step, words_in
from tokenmill.backends.protocol import Attention
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.sampler import sample
from tokenmill.backends.selfcheck import DEFAULT_SAMPLING
from tokenmill.backends.specs import NormWeights
from tokenmill.backends.step import (
    NO_SLOT,
    RESULT,
    Batch,
    SamplingMetadata,
    SamplingParams,
    Token,
    packed_batch,
    pages_for,
    unpack_tokens,
)

_TOLERANCE = 0.05
"""The error allowed, as a share of a row's norm. Rounding to 16 bits costs about 0.005."""
_LONGEST_WINDOW = 8192
"""A longer window is the same build, and would make the reference slow."""
_LIKELY_TOKENS = 24
_RECURRENT_ROWS = 12
_PACKED_ROWS = 150


class WrongResultError(Exception):
    """Says how the layer went wrong, in words that follow its name."""


class LayerChecks:
    def __init__(self, device: Device, sizes: Sizes, batch_invariant: bool) -> None:
        self._device, self._sizes, self._batch_invariant = device, sizes, batch_invariant

    def run(self, trial: trials.Trial, steps: Sequence[Size]) -> None:
        """Raises `WrongResultError`. Needs memory for activations, but for no copy of a weight."""
        with self._device.active():
            self._device.synchronize()
            if isinstance(trial, trials.AttentionTrial):
                self._check_attention(trial)
            elif isinstance(trial, trials.PackedAttentionTrial):
                self._check_packed_attention(trial)
            elif isinstance(trial, trials.RecurrentTrial):
                self._check_recurrent(trial)
            elif isinstance(trial, trials.SamplerTrial):
                for size in steps:
                    self._check_sampler(trial, size)
            else:
                assert isinstance(trial, trials.RowwiseTrial)
                with trial.arranged():
                    self._check_rows(trial, sorted(steps))

    def _check_rows(self, trial: trials.RowwiseTrial, steps: Sequence[Size]) -> None:
        x = noise(steps[-1][0], trial.width)
        # What is FP8 already loses nothing in a candidate that rounds activations.
        x = self._rounded(x if self._batch_invariant else x.to(torch.float8_e4m3fn).float())
        smaller: list[Tensor] = []
        for size in steps:
            self._device.choices.replaceable.clear()
            batch = batch_of(0, min(size[0], trial.max_positions or size[0]), size[1])
            batch = trial.vary(batch)
            expected = trial.expect(x[: len(batch.positions)].float(), batch)
            results = self._launch(trial, x, batch, size)
            for actual, wanted in zip(results, expected, strict=True):
                _assert_close(actual[: len(wanted)], wanted)
            for before, actual in zip(smaller, results, strict=False):
                _assert_same_bits(before, actual[: len(before)])
            smaller = results if self._batch_invariant else []

    def _check_attention(self, trial: trials.AttentionTrial) -> None:
        """A prompt that outgrows the window, of which two rows are computed again as decodes."""
        device, sizes, layer = self._device, self._sizes, trial.layer
        spec, max_tokens = layer.spec, sizes.limits.max_tokens
        num_last = min(sizes.longest_decode + 1, max_tokens)
        length = min(spec.window or 0, _LONGEST_WINDOW) + layer.planner.split_keys + num_last
        for table in (spec.rotary.cos if spec.rotary else None, spec.query_scales):
            length = length if table is None else min(length, len(table))
        # Scores get a spread of 2. Real gains can make them so sharp that rounding decides.
        spread = (2 / (spec.scale * spec.head_dim**0.5)) ** 0.5
        gain = device.upload(torch.linspace(0.5, 1.5, spec.head_dim) * spread)

        def made_up(norm: NormWeights | None) -> NormWeights | None:
            return norm and replace(norm, weight=gain[: len(norm.weight)])

        spec = replace(spec, query_norm=made_up(spec.query_norm), key_norm=made_up(spec.key_norm))
        if spec.latent_dim:
            spec = replace(spec, value_norm=made_up(spec.value_norm))
        cache, _memory = own_cache(self._device, layer.cache, pages_for(length))
        layer = replace(layer, spec=spec, cache=cache)
        x = self._rounded(noise(length, trial.width) * spread)
        last_chunk = max(0, length - num_last)
        # The last row may have a tile to itself. This one lies far into one, before hidden keys.
        tile_rows = max(layer.planner.prefill_rows, layer.planner.decode_rows)
        inner = last_chunk + min(tile_rows, length - last_chunk) * 3 // 4

        def with_image(start: int, stop: int) -> Batch:
            """The rows between those two are an image, for the layers that know of one."""
            batch = batch_of(start, stop, 0, length)
            at = batch.positions
            axes = np.stack([at, at // 2, at // 3], axis=1)
            last_visible = np.where(at > inner, np.maximum(at, length - 2), at)
            return replace(batch, rotary_positions=axes, last_visible=last_visible)

        def attend(start: int, stop: int, max_partials: int = 1) -> Tensor:
            batch, size = with_image(start, stop), (stop - start, 1)
            # A copy, as a row in the middle of a tensor may lack the alignment of a real input.
            rows = x[start:stop].clone()
            return self._launch(trials.of_attention(layer), rows, batch, size, max_partials)[0]

        cuts = pairwise([*range(0, last_chunk, max_tokens), last_chunk, length])
        prompt = torch.cat([attend(*each) for each in cuts])
        expected = _on_reference(lambda plain: plain.attention(spec), x, with_image(0, length))
        _assert_close(prompt, expected)
        # Without room for partial sums one program takes all splits. With it, they are merged.
        for row, max_partials in ((inner, 1), (length - 1, length)):
            decoded = attend(row, row + 1, max_partials)
            _assert_close(decoded, expected[row, None])
            if self._batch_invariant:
                _assert_same_bits(decoded, prompt[row, None])

    def _check_packed_attention(self, trial: trials.PackedAttentionTrial) -> None:
        """A short sequence, and then one of several tiles."""
        spec, longest = trial.layer.spec, _PACKED_ROWS
        if spec.rotary:
            longest = min(longest, len(spec.rotary.cos))
        if spec.distance_bias is not None:
            longest = min(longest, spec.distance_bias.shape[1] // 2)
        # Real gains can make scores so sharp that rounding decides.
        ones = self._device.upload(torch.ones(spec.head_dim))
        norms = (norm and replace(norm, weight=ones) for norm in (spec.query_norm, spec.key_norm))
        spec = replace(spec, query_norm=next(norms), key_norm=next(norms))
        rows = [np.arange(length, dtype=np.int32) for length in (min(9, longest), longest)]
        batch = packed_batch(rows, rows, [each[:0] for each in rows])
        batch = replace(batch, page_table=np.zeros((2, pages_for(longest)), np.int32))
        x = self._rounded(noise(len(batch.positions), trial.width))
        made_up = trials.of_packed_attention(replace(trial.layer, spec=spec))
        expected = _on_reference(lambda plain: plain.packed_attention(spec), x, batch)
        _assert_close(self._launch(made_up, x, batch, (len(x), 1))[0], expected)

    def _check_recurrent(self, trial: trials.RecurrentTrial) -> None:
        """A prompt with a snapshot, the next row in place, and two rows again from the snapshot."""
        cache, _memory = own_cache(self._device, trial.layer.cache, 2)
        layer, length = replace(trial.layer, cache=cache), _RECURRENT_ROWS
        if layer.longest_recurrent < self._sizes.limits.max_tokens:
            length = layer.longest_recurrent + 3
        x = self._rounded(noise(length, trial.width))

        def run(start: int, stop: int, read: int, writes: dict[int, int]) -> Tensor:
            slots = np.array([writes.get(row, NO_SLOT) for row in range(start, stop)], np.int32)
            reads = np.array([read], np.int32)
            batch = replace(batch_of(start, stop, 0), state_reads=reads, state_writes=slots)
            rows = x[start:stop].clone()
            return self._launch(trials.of_recurrent(layer), rows, batch, (stop - start, 1))[0]

        steps = [run(0, length - 2, NO_SLOT, {5: 0, length - 3: 1})]
        steps += [run(row, row + 1, 1, {row: 1}) for row in (length - 2, length - 1)]
        again = run(6, 8, 0, {})
        whole = batch_of(0, length, 0)
        expected = _on_reference(lambda plain: plain.recurrent(layer.spec), x, whole)
        _assert_close(torch.cat([*steps, again]), torch.cat([expected, expected[6:8]]))
        if self._batch_invariant:
            _assert_same_bits(again, steps[0][6:8])

    def _check_sampler(self, trial: trials.SamplerTrial, size: Size) -> None:
        num_rows, vocab_size = size[1], trial.vocab_size
        # A ladder of likely tokens from the last id to the first, turned by a step in each row.
        # No cut and no random number falls near a rung, so rounding cannot change a token.
        likely = torch.linspace(vocab_size - 1, 0, _LIKELY_TOKENS).long()
        logits = noise(size[0], trial.width)
        for turn, row in enumerate(logits):
            row[likely.roll(turn)] = 20 - torch.arange(_LIKELY_TOKENS) / 4
        logits = self._rounded(logits)
        samples = [
            SamplingMetadata(DEFAULT_SAMPLING, (0.15, 0.55, 0.99)[row % 3], num_top=1)
            for row in range(num_rows)
        ]
        samples[-1].sampling = SamplingParams() if num_rows > 1 else DEFAULT_SAMPLING
        batch = batch_of(0, size[0], num_rows)
        (results,) = self._launch(trial, logits, batch, size, samples=samples)
        tokens = unpack_tokens(results.cpu().numpy().view(RESULT), [1] * num_rows)
        expected = sample(logits[:num_rows, :vocab_size].float().cpu(), samples)
        for token, wanted in zip(tokens, expected, strict=True):
            _assert_same_token(token, wanted)

    def _launch(
        self,
        trial: trials.Trial,
        x: Tensor,
        batch: Batch,
        size: Size,
        max_partials: int = 1,
        samples: Sequence[SamplingMetadata] = (),
    ) -> list[Tensor]:
        step = self.step_for(trial, batch, size, max_partials, samples)
        outputs = trial.launch(self._device, x[: size[0]], step)
        self._device.record_event()()
        return list(outputs)

    def step_for(
        self,
        trial: trials.Trial,
        batch: Batch,
        size: Size,
        max_partials: int,
        samples: Sequence[SamplingMetadata] = (),
    ) -> Step:
        device = self._device
        bucket = Bucket(size, self._sizes.limits.max_sequences, max_partials, trial.needs)
        num_given = sum(given.numel() for _, given in batch.embeddings)
        words = np.zeros(len(bucket.padding) + 2 * batch.page_table.size + num_given, np.int32)
        end = bucket.pack(batch, device.card.dtype, words)
        if samples:
            pack_samples(samples, words, end)
        results = device.empty(size[1] * words_in(RESULT), dtype=torch.int32)
        sent = device.upload(torch.from_numpy(words), torch.int32)
        return bucket.step(sent, results, trial.needs.has_adapters)

    def _rounded(self, x: Tensor) -> Tensor:
        return self._device.upload(x, self._device.card.dtype)


def own_cache(device: Device, like: Cache, count: int) -> tuple[Cache, Tensor]:
    """Full of NaN, and good for as long as the second result is held."""
    cache = replace(like, cell=device.empty(1, dtype=torch.int64))
    return cache, cache.allocate(device, count).view(torch.uint8).fill_(255)


def noise(num_rows: int, width: int) -> Tensor:
    return torch.randn(num_rows, width, generator=torch.Generator().manual_seed(0))


def batch_of(start: int, stop: int, num_logit_rows: int, length: int | None = None) -> Batch:
    """A batch of one sequence, whose pages run backwards."""
    positions = np.arange(start, stop, dtype=np.int32)
    return Batch(
        token_ids=positions * 7,
        positions=positions,
        row_starts=np.array([0, stop - start], np.int32),
        page_table=np.arange(pages_for(length or stop), dtype=np.int32)[None, ::-1].copy(),
        logit_rows=np.arange(min(num_logit_rows, stop - start), dtype=np.int32),
    )


def _on_reference(make: Callable[[ReferenceBackend], Attention], x: Tensor, batch: Batch) -> Tensor:
    backend, outputs = ReferenceBackend(x.device), []
    layer = make(backend)

    def forward(step: object) -> Tensor:
        outputs.append(layer(x.float(), step))
        return x[:0]

    backend.compile(forward, pages_for(len(x)), len(x))(batch, [])()
    return outputs[0]


def _assert_close(actual: Tensor, expected: Tensor) -> None:
    # Where a checkpoint's own numbers are not finite, no kernel is to blame.
    is_finite = expected.isfinite()
    lengths = expected.where(is_finite, 0).norm(dim=1)
    errors = (actual - expected).where(is_finite, 0).norm(dim=1)
    error = float((errors / lengths.maximum(lengths.median()).clamp(min=1e-4)).max())
    if not error <= _TOLERANCE:
        raise WrongResultError(f"is off by {error:.3f} of a row, where {_TOLERANCE} is allowed")


def _assert_same_bits(one: Tensor, other: Tensor) -> None:
    if not torch.equal(one.nan_to_num(), other.nan_to_num()):
        raise WrongResultError("gives a row other bits in a larger step")


def _assert_same_token(token: Token, wanted: Token) -> None:
    if token.id != wanted.id:
        raise WrongResultError(f"gave token {token.id} in place of {wanted.id}")
    if not abs((token.logprob or 0) - (wanted.logprob or 0)) < 1e-3:
        raise WrongResultError(f"gave logprob {token.logprob} in place of {wanted.logprob}")
