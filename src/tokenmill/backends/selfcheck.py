"""Holds any back end to `reference`, on a small made-up model, through the protocol alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.protocol import Backend, Forward, Launch, Step
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.sampler import sample
from tokenmill.backends.specs import AttentionSpec, NormWeights, Rotary
from tokenmill.backends.step import (
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    Batch,
    SamplingMetadata,
    SamplingParams,
    StepLimits,
    Token,
    pages_for,
)
from tokenmill.weights.weight import FloatFormat, Quantization, Weight

DEFAULT_SAMPLING = SamplingParams(temperature=0.7, top_p=0.95)
"""What a request gets that sets nothing."""

_VOCAB_SIZE = 1003
_HIDDEN_SIZE = 128
_MLP_SIZES = (208, 203)
"""Triton builds one kernel for multiples of 16, which real models have, and one for the rest."""
_LIKELY_TOKENS = slice(None, None, 61)
"""They hold nearly all probability, so that `top_p` alone keeps no more than logprobs can show."""
_SHORT_PROMPTS = (3, 37)
_LATER_STEPS = (1, 1, 3, 1)
"""Rows for each sequence, after the prompts. Three stand for a step of speculation."""

_TOLERANCE = 0.12
_INT8_TOLERANCE = 0.3
"""Bounds on an error in logprob. Rounding stays well below, and a wrong kernel lands well above."""


@dataclass(frozen=True, slots=True)
class Agreement:
    logprob_error: float
    """The largest difference from `reference` in float32."""
    tolerance: float
    num_samples: int
    num_wrong_samples: int
    """Tokens that the reference sampler would not have drawn from the same logits."""

    @property
    def holds(self) -> bool:
        return self.logprob_error <= self.tolerance and not self.num_wrong_samples

    def __str__(self) -> str:
        return (
            f"logprobs differ from the reference by at most {self.logprob_error:.3f} "
            f"({self.tolerance} is allowed), and {self.num_wrong_samples} of {self.num_samples} "
            "tokens were drawn wrongly"
        )


class SelfCheck:
    """Makes its layers at once, so that a back end can compile for them before it is run.

    Uses up `backend`, which must be new. The default `long_prompt` reaches the prefill tile of
    the CUDA attention kernel, and its third split.
    """

    def __init__(
        self, backend: Backend, quantize: Quantization | None = None, long_prompt: int = 300
    ) -> None:
        self._backend = backend
        self._prompts = (*_SHORT_PROMPTS, long_prompt)
        self._context_length = max(self._prompts) + sum(_LATER_STEPS)
        self._tolerance = _INT8_TOLERANCE if quantize == "int8" else _TOLERANCE
        # Otherwise in bfloat16, as most checkpoints are.
        weight_format: FloatFormat = "int8" if quantize == "int8" else "bf16"
        self._forward = _made_up_model(backend, weight_format, self._context_length)

    def run(self) -> Agreement:
        """Closes the back end. What it raises is passed on."""
        backend, context_length = self._backend, self._context_length
        num_pages = len(self._prompts) * pages_for(context_length)
        try:
            steps = list(_made_up_steps(self._prompts, num_pages, backend.limits))
            results = _run(backend.compile(self._forward, num_pages, context_length), steps)
        finally:
            backend.close()

        plain = ReferenceBackend("cpu")
        forward = _made_up_model(plain, "float", context_length)
        reference = plain.compile(forward, num_pages, context_length)
        errors: list[float] = []
        num_wrong = 0
        for (batch, samples), previous, tokens in zip(steps, [[], *results], results, strict=False):
            token_ids = batch.token_ids.copy()
            for row, sample_index in batch.carried:
                token_ids[row] = previous[sample_index].id
            scoring = [
                SamplingMetadata(SamplingParams(), forced=each.id, num_top=MAX_TOP_LOGPROBS)
                for each in tokens
            ]
            expected = reference(replace(batch, token_ids=token_ids, carried=()), scoring)()
            for metadata, token, wanted in zip(samples, tokens, expected, strict=True):
                errors.append(_logprob_error(token, wanted))
                num_wrong += token.id != _resample(token, metadata)
        return Agreement(max(errors), self._tolerance, len(errors), num_wrong)


def _run(
    launch: Launch, steps: Sequence[tuple[Batch, list[SamplingMetadata]]]
) -> list[list[Token]]:
    """As the engine does it: a step that carries tokens starts before the last one is read."""
    results = []
    pending = launch(*steps[0])
    for batch, samples in steps[1:]:
        ahead = launch(batch, samples) if batch.carried else None
        results.append(pending())
        pending = ahead or launch(batch, samples)
    return [*results, pending()]


def _logprob_error(token: Token, wanted: Token) -> float:
    if token.logprob is None or wanted.logprob is None or len(token.top) != len(wanted.top):
        return math.inf
    # Rounding may swap tokens in or out of the best few. Those are compared by their rank.
    by_id = dict(wanted.top)
    errors = [token.logprob - wanted.logprob]
    for (token_id, ours), (_, of_same_rank) in zip(token.top, wanted.top, strict=True):
        errors += [ours - of_same_rank, ours - by_id.get(token_id, of_same_rank)]
    return float(np.nan_to_num(np.abs(errors), nan=math.inf, posinf=math.inf).max())


def _resample(token: Token, metadata: SamplingMetadata) -> int:
    """Every made-up sample picks among the best few tokens, so their logprobs decide it."""
    if not token.top or not all(0 <= token_id < _VOCAB_SIZE for token_id, _ in token.top):
        return NO_TOKEN - 1
    logits = torch.full((1, _VOCAB_SIZE), -1e4)
    for token_id, logprob in token.top:
        logits[0, token_id] = logprob
    return sample(logits, [replace(metadata, num_top=None)])[0].id


def _made_up_steps(
    prompts: Sequence[int], num_pages: int, limits: StepLimits
) -> Iterator[tuple[Batch, list[SamplingMetadata]]]:
    random = np.random.default_rng(0)
    page_table = random.permutation(num_pages).astype(np.int32).reshape(len(prompts), -1)
    computed = np.zeros(len(prompts), np.int32)
    samples = _made_up_samples(random)

    def step(
        counts: np.ndarray, every_row: bool, carries: bool
    ) -> tuple[Batch, list[SamplingMetadata]]:
        (present,) = counts.nonzero()
        row_starts = np.array([0, *counts[present].cumsum()], np.int32)
        positions = np.concatenate([computed[s] + np.arange(counts[s]) for s in present])
        computed[:] += counts
        batch = Batch(
            token_ids=random.integers(_VOCAB_SIZE, size=len(positions), dtype=np.int32),
            positions=positions.astype(np.int32),
            row_starts=row_starts,
            page_table=page_table[present],
            logit_rows=np.arange(len(positions), dtype=np.int32)
            if every_row
            else row_starts[1:] - 1,
            carried=[(row, row) for row in range(len(positions))] if carries else (),
        )
        return batch, [next(samples) for _ in batch.logit_rows]

    while (left := np.array(prompts) - computed).any():
        counts = np.diff(np.minimum(left.cumsum(), limits.max_tokens), prepend=0)
        yield step(counts, every_row=False, carries=False)
    for last_count, count in zip((0, *_LATER_STEPS), _LATER_STEPS, strict=False):
        carries = limits.async_scheduling and last_count == count == 1
        yield step(np.full(len(prompts), count), every_row=True, carries=carries)


def _made_up_samples(random: np.random.Generator) -> Iterator[SamplingMetadata]:
    every_third = np.arange(0, _VOCAB_SIZE, 3, dtype=np.int32).repeat(3)
    three_in_four = np.full(_VOCAB_SIZE // 32 + 1, 0x77777777, np.int32)
    penalties = SamplingParams(0.9, top_k=3, presence_penalty=0.5, frequency_penalty=0.25)
    kinds = [
        SamplingMetadata(DEFAULT_SAMPLING),
        SamplingMetadata(SamplingParams()),
        SamplingMetadata(SamplingParams(0.7, top_k=12, top_p=0.8)),
        SamplingMetadata(SamplingParams(1.5, top_k=12, min_p=0.4)),
        SamplingMetadata(penalties, history=every_third, num_prompt_tokens=50),
        SamplingMetadata(
            SamplingParams(1.0, top_k=3), allowed=three_in_four, banned=tuple(range(200))
        ),
        SamplingMetadata(SamplingParams(), forced=_VOCAB_SIZE - 1),
        SamplingMetadata(SamplingParams(1.0, top_k=MAX_TOP_LOGPROBS)),
    ]
    while True:
        for kind in kinds:
            yield replace(kind, uniform=random.random(), num_top=MAX_TOP_LOGPROBS)


def _made_up_model(backend: Backend, weight_format: FloatFormat, context_length: int) -> Forward:
    """One layer like Llama's, and one with what the other families add."""
    generator = torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int = _HIDDEN_SIZE) -> Weight:
        # Whole int8 steps, exact in 16 bits too, so that storing them adds little error.
        steps = torch.randint(-127, 128, (rows, columns), generator=generator)
        steps[:, 0] = 127 * (steps[:, 0] % 2 * 2 - 1)
        scale = 2.0 ** -round(math.log2(64 * math.sqrt(columns)))
        return Weight(steps.bfloat16() * scale, weight_format)

    def vector(size: int, mean: float = 0.0) -> Tensor:
        return torch.randint(-16, 17, (size,), generator=generator) / 64 + mean

    def rms(size: int = _HIDDEN_SIZE) -> NormWeights:
        return NormWeights(vector(size, 1.0), 1e-5)

    def rotary(pairs: int) -> Rotary:
        angles = torch.arange(context_length)[:, None] * 1e4 ** (-torch.arange(pairs) / pairs)
        return Rotary(angles.cos(), angles.sin())

    norms_of_heads = rms(64), NormWeights(vector(64, 2.0), 1e-5)
    plain = AttentionSpec(4, 1, 128, 128**-0.5, rotary(64), kv_cache_dtype=torch.bfloat16)
    varied = AttentionSpec(2, 2, 64, 0.25, rotary(16), 24, 4.0, *norms_of_heads, torch.bfloat16)
    centered = NormWeights(vector(_HIDDEN_SIZE, 1.0), 1e-5, vector(_HIDDEN_SIZE), centered=True)
    # The last norm makes 12 of its outputs constant, and those favour the likely tokens. The
    # positions take those columns out of the other tokens' embeddings again.
    table, gain, shift = matrix(_VOCAB_SIZE), vector(_HIDDEN_SIZE, 1.0), torch.zeros(_HIDDEN_SIZE)
    positions, favour = torch.zeros(context_length, _HIDDEN_SIZE), float(table.values.max())
    gain[:12], shift[:12], positions[:, :12] = 0, 4, 4 * favour
    table.values[:, :12] = -favour
    table.values[_LIKELY_TOKENS, :12] = favour
    last = NormWeights(gain, 1e-5, shift)
    head = backend.head(table, soft_cap=20.0)
    embed = backend.embedding(head, scale=4.0, positions=positions)
    norms = [backend.norm(each) for each in (rms(), rms(), centered, centered, last)]
    attentions = [
        (
            backend.linear(matrix((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)),
            backend.attention(spec),
            backend.linear(matrix(_HIDDEN_SIZE, spec.num_heads * spec.head_dim)),
        )
        for spec in (plain, varied)
    ]
    gated, plain_size = _MLP_SIZES
    widen = [
        backend.gated_linear(matrix(gated), matrix(gated), "silu"),
        backend.linear(matrix(plain_size), vector(plain_size), "gelu_tanh"),
    ]
    narrow = [backend.linear(matrix(_HIDDEN_SIZE, size)) for size in _MLP_SIZES]

    def forward(step: Step) -> Tensor:
        x, residual = embed(step), None
        for layer, (project, attend, gather) in enumerate(attentions):
            x, residual = norms[2 * layer](x, residual)
            x, residual = norms[2 * layer + 1](gather(attend(project(x), step)), residual)
            x = narrow[layer](widen[layer](x))
        x, _ = norms[-1](x, residual)
        return head(backend.logit_rows(x, step))

    return forward
