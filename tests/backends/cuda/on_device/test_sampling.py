"""The sampling kernels against `backends.sampler`, on the same logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.backends.cuda.support.probe import batch_of, scattered_pages
from tests.backends.cuda.support.slow import slow_case, slow_to_interpret
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import NO_TOKEN, SamplingMetadata, SamplingParams
from tokenmill.weights.weight import Weight

VOCAB_SIZE = 4096 + 1008 if IS_SIMULATED else 151936
"""More than one block of the kernels. Triton builds other code for a multiple of 16."""
ROWS = 16


@pytest.fixture
def sampler_for(new_backend):
    def build(vocab_size=VOCAB_SIZE):
        backend = new_backend()
        given = torch.zeros(backend.limits.max_logit_rows, vocab_size, device=backend.device)
        head = backend.head(Weight(torch.zeros(16, 16)))
        embed = backend.embedding(head)

        def forward(step):
            logits = head(backend.logit_rows(embed(step), step))
            return backend.collective(lambda x: given[: len(x)], logits, vocab_size)

        page_table, num_pages = scattered_pages([ROWS])
        launch = backend.compile(forward, num_pages, ROWS)

        def sample_tokens(logits, samples):
            given[: len(logits)] = logits
            given.sum().item()  # Waits for the copy, which is on another stream.
            rows = range(len(samples))
            return launch(batch_of({0: (0, len(samples))}, page_table, logit_rows=rows), samples)()

        return sample_tokens

    return build


def random_logits(count, seed=0, spread=3.0, size=VOCAB_SIZE):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed)) * spread


def assert_same(tokens, logits, samples):
    """A uniform number within rounding of the edge between two tokens may pick either."""
    for token, row, metadata in zip(tokens, logits, samples, strict=True):
        nudged = [
            replace(metadata, uniform=max(0, metadata.uniform + by)) for by in (0, -2e-6, 2e-6)
        ]
        options = {each.id: each for each in sample(row.expand(3, -1), nudged)}
        assert token.id in options, metadata.sampling
        wanted = options[token.id]
        assert token.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert [id_ for id_, _ in token.top] == [id_ for id_, _ in wanted.top]
        assert dict(token.top) == pytest.approx(dict(wanted.top), abs=1e-4)


def random_metadata(random, logits):
    def maybe(*values):
        return values[random.integers(len(values))]

    best = logits.topk(30).indices.numpy().astype(np.int32)
    shape = maybe(0.0, 0.3, 0.7, 1.0), maybe(1.0, 0.9, 0.3), maybe(0, 0, 2, 50), maybe(0.0, 0.05)
    metadata = SamplingMetadata(
        SamplingParams(*shape), random.random(), num_top=maybe(None, None, 0, 3)
    )
    if maybe(False, True):
        penalties = maybe(0.0, 1.5), maybe(0.0, -0.1, 0.2), maybe(1.0, 0.7, 1.8)
        metadata.sampling = SamplingParams(*shape, *penalties)
        metadata.history = np.int32([-1, -1, *random.choice(best[:20], 1100), *best[20:25]])
        metadata.num_prompt_tokens = maybe(2, 1080, len(metadata.history))
    biases = tuple(zip(best[::2].tolist(), random.uniform(-5, 5, 15).tolist(), strict=True))
    metadata.sampling = replace(metadata.sampling, logit_bias=maybe((), biases))
    metadata.banned = maybe((), tuple(best[:2].tolist()))
    words = random.integers(-(2**31), 2**31, maybe(100, VOCAB_SIZE // 32 + 2), dtype=np.int32)
    metadata.allowed = maybe(None, None, words)
    return metadata


@pytest.mark.parametrize("size", [slow_case(VOCAB_SIZE), VOCAB_SIZE - 5])
def test_random_settings_give_the_reference_token(sampler_for, size):
    sample_tokens, random = sampler_for(size), np.random.default_rng(size)
    for seed in range(1 if IS_SIMULATED else 20):
        logits = random_logits(ROWS, seed, size=size)
        samples = [random_metadata(random, row) for row in logits]
        assert_same(sample_tokens(logits, samples), logits, samples)


@pytest.mark.parametrize(
    "sampling",
    [
        slow_case(SamplingParams(0.7, top_p=0.95)),
        slow_case(SamplingParams(1.0, top_k=20)),
        slow_case(SamplingParams(1.0, top_k=700)),
        SamplingParams(1.5, top_k=2000, top_p=0.6),
        slow_case(SamplingParams(1.0, top_k=30, top_p=0.999, min_p=0.01)),
    ],
)
def test_the_cut_falls_on_the_very_token(sampler_for, sampling):
    """Scores rise with the id, so the least random number picks the worst token that is kept."""
    noise = random_logits(1)[0].sort().values
    clustered = torch.cat([torch.linspace(0, 0.001, VOCAB_SIZE - 1), torch.tensor([8.0])])
    logits = torch.stack([noise, noise / 100, noise * 10, noise.round(), clustered, noise * 0])
    samples = [SamplingMetadata(sampling, 0.0)] * len(logits)
    assert sampler_for()(logits, samples) == sample(logits, samples)


@slow_to_interpret
def test_ties_and_extreme_settings(sampler_for):
    last = 1 - 2**-53
    samples = [
        SamplingMetadata(SamplingParams(), num_top=20),
        SamplingMetadata(SamplingParams(1.0, top_k=1), 0.9),
        SamplingMetadata(SamplingParams(1.0, top_p=1e-9), 0.6),
        SamplingMetadata(SamplingParams(1.0, top_p=0.0), 0.1),
        SamplingMetadata(SamplingParams(1.0, min_p=1.0), last),
        SamplingMetadata(SamplingParams(1e-300), 0.7),
        SamplingMetadata(SamplingParams(1e300, top_k=10**12), 0.3),
        SamplingMetadata(SamplingParams(1.0, top_k=5), 0.0),
        SamplingMetadata(SamplingParams(1.0, top_k=5), last),
        SamplingMetadata(SamplingParams(1.0, top_k=50), 0.8, allowed=np.int32([0b1011])),
        SamplingMetadata(
            SamplingParams(1.0, 0.9, repetition_penalty=1e-300), 0.5, np.int32([3, 4]), 2
        ),
        SamplingMetadata(SamplingParams(0.7), forced=VOCAB_SIZE - 2, num_top=1),
    ]
    logits = random_logits(1).round().clamp(max=8).repeat(len(samples), 1)
    logits[:, [3, 4, 4100, VOCAB_SIZE - 1]] = 9
    assert_same(sampler_for()(logits, samples), logits, samples)


def test_rows_that_are_not_finite_or_allow_nothing_give_no_token(sampler_for):
    kinds = [
        SamplingMetadata(SamplingParams(), num_top=2),
        SamplingMetadata(SamplingParams(0.7, 0.9), banned=(7,)),
        SamplingMetadata(SamplingParams()),
    ]
    kinds[2].forced = 1
    samples = [
        *kinds * 3,
        *(SamplingMetadata(SamplingParams(1.0), allowed=np.int32(words)) for words in ([], [0])),
    ]
    logits = random_logits(len(samples) + 1)
    logits[:9, 7] = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat_interleave(3)
    *broken, sound = sampler_for()(logits, [*samples, SamplingMetadata(SamplingParams())])
    assert broken == [(NO_TOKEN, None, ())] * len(samples)
    assert sound.id == logits[-1].argmax()


@slow_to_interpret
def test_a_sample_does_not_depend_on_its_neighbours(sampler_for):
    sample_tokens, random = sampler_for(), np.random.default_rng(1)
    logits = random_logits(5, spread=1.0)
    samples = [replace(random_metadata(random, row), num_top=2) for row in logits]
    alone = [
        sample_tokens(row[None], [metadata])[0]
        for row, metadata in zip(logits, samples, strict=True)
    ]
    assert sample_tokens(logits, samples) == alone


def test_a_vocabulary_smaller_than_the_alternatives_asked_for(sampler_for):
    logits, samples = (
        random_logits(1)[:, :5],
        [SamplingMetadata(SamplingParams(1.0), 0.5, num_top=8)],
    )
    assert_same(sampler_for(5)(logits, samples), logits, samples)
