"""The torch sampler against transformers and worked examples; the C sampler against torch's."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.probes import cpu_backend, randn, sampler_of
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.backends.sampler import sample as torch_sample
from tokenmill.backends.step import NO_TOKEN, SamplingMetadata, SamplingParams

GRID = [(index + 0.5) / 96 for index in range(96)]


@pytest.fixture(params=["torch", *runnable_paths()], ids=lambda each: getattr(each, "name", each))
def sample(request):
    if request.param == "torch":
        return torch_sample
    return lambda logits, samples: sampler_of(cpu_backend(request.param), logits.shape[1])(
        logits, samples
    )


def shares(sample, logits, metadata):
    """Each token's share of an even grid of random numbers."""
    samples = [replace(metadata, uniform=uniform) for uniform in GRID]
    counts = Counter(token.id for token in sample(logits.expand(len(GRID), -1), samples))
    return torch.tensor([counts[index] / len(GRID) for index in range(len(logits))])


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(0.7, top_p=0.95),
        SamplingParams(1.0),
        SamplingParams(2.0, top_k=5),
        SamplingParams(1.3, top_k=9, top_p=0.7, min_p=0.2),
        SamplingParams(1.0, min_p=0.3, repetition_penalty=1.8),
        SamplingParams(1.0, top_p=1e-30),
        SamplingParams(1.0, min_p=1.0),
    ],
)
def test_the_distribution_is_that_of_transformers(sample, sampling):
    from transformers.generation import logits_process as theirs

    logits, history = randn(41) * 2, torch.tensor([[3, 9, 9, 15, 24, 31]])
    scores = logits[None].clone()
    for process in [
        theirs.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        theirs.TemperatureLogitsWarper(sampling.temperature),
        theirs.TopKLogitsWarper(sampling.top_k or len(logits)),
        theirs.TopPLogitsWarper(sampling.top_p),
        theirs.MinPLogitsWarper(sampling.min_p),
    ]:
        scores = process(history, scores)
    expected = scores[0].softmax(0)
    ours = shares(sample, logits, SamplingMetadata(sampling, history=history[0].int().numpy()))
    assert (ours - expected).abs().max() <= 1 / len(GRID)
    assert not ours[expected == 0].any()


def test_presence_and_frequency_count_the_output_alone(sample):
    logits = torch.tensor([[5.0, 4.9, 4.5, 4.2]] * 2)
    history = np.array([-1, 3, 3, 0, 0, 0, 1, 2], np.int32)
    penalties = [SamplingParams(presence_penalty=1.0), SamplingParams(frequency_penalty=0.5)]
    samples = [SamplingMetadata(each, history=history, num_prompt_tokens=3) for each in penalties]
    assert [token.id for token in sample(logits, samples)] == [3, 1]


def test_a_bias_comes_before_the_penalties_and_leaves_the_logprobs_alone(sample):
    logits = torch.tensor([[1.0, 2.0, -1.0, 0.0]] * 4)
    biased = SamplingParams(logit_bias=((2, 4.5), (0, -100.0)))
    # (-1 + 4.5) / 2 loses to 2. With the penalty first, -1 * 2 + 4.5 would win.
    penalized = replace(biased, repetition_penalty=2.0)
    samples = [
        SamplingMetadata(biased, num_top=1),
        SamplingMetadata(penalized, history=np.int32([2])),
        SamplingMetadata(biased, banned=(1, 2)),
        SamplingMetadata(biased, forced=0, num_top=2),
    ]
    tokens, logprobs = sample(logits, samples), logits[0].log_softmax(0).tolist()
    assert [token.id for token in tokens] == [2, 1, 3, 0]
    assert [tokens[0].logprob, tokens[3].logprob] == pytest.approx(logprobs[2::-2], abs=1e-5)
    assert dict(tokens[3].top) == pytest.approx({1: logprobs[1], 0: logprobs[0]}, abs=1e-5)


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all(sample):
    logits = torch.zeros(700)
    logits[[650, 530, 531]] = 1
    (token,) = sample(logits[None], [SamplingMetadata(SamplingParams(), num_top=5)])
    assert (token.id, [index for index, _ in token.top]) == (530, [530, 531, 650, 0, 1])
    kept = shares(sample, logits, SamplingMetadata(SamplingParams(1.0, top_k=1))).nonzero()
    assert kept.flatten().tolist() == [530, 531, 650]


def test_logprobs_come_from_the_untouched_logits(sample):
    logits = randn(1, 7)
    best = int(logits.argmax())
    (token,) = sample(
        logits, [SamplingMetadata(SamplingParams(0.1, top_k=1), banned=(best,), num_top=20)]
    )
    expected = logits[0].log_softmax(0)
    assert token.id != best == token.top[0][0]
    assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-5)
    assert [value for _, value in token.top] == pytest.approx(
        sorted(expected.tolist())[::-1], abs=1e-5
    )


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_no_token_comes_from_bad_logits_or_an_empty_mask(sample, temperature):
    logits, metadata = (
        randn(5, 33),
        SamplingMetadata(SamplingParams(temperature, top_p=0.9), 0.5, num_top=1),
    )
    logits[:3, 32] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    samples = [metadata] * 3 + [
        replace(metadata, allowed=np.array([word], np.int32)) for word in (0, 4)
    ]
    assert [token.id for token in sample(logits, samples)] == [NO_TOKEN] * 4 + [2]


@pytest.mark.parametrize("size", [1, 17, 1003, 49152])
def test_the_c_sampler_picks_what_torch_picks(path, size):
    chance = random.Random(size)
    logits = randn(48, size) * torch.tensor([4.0, 10.0, 100.0]).repeat(16)[:, None]

    def any_metadata():
        pick = chance.choice
        sampling = SamplingParams(
            temperature=pick([0, 1e-5, 0.7, 1.0]),
            top_p=pick([1, 1, 0.95, 0.3]),
            top_k=pick([0, 0, 1, 40, 3000]),
            min_p=pick([0, 0, 0.05]),
            presence_penalty=pick([0, -2.0, 1.5]),
            repetition_penalty=pick([1, 0.01, 1.3]),
            logit_bias=pick([(), tuple((i, chance.uniform(-30, 30)) for i in range(0, size, 50))]),
        )
        mask = np.frombuffer(chance.randbytes(size // 32 * 4 + 4), np.int32) | 1
        history = np.array([chance.randrange(size) for _ in range(60)], np.int32)
        uniform = pick([chance.random(), chance.random(), 0.5])
        return SamplingMetadata(
            sampling, uniform, history, 30, (), pick([None, mask]), None, pick([None, 0, 20])
        )

    samples = [any_metadata() for _ in logits]
    ours, theirs = (
        sampler_of(cpu_backend(path), size)(logits, samples),
        torch_sample(logits, samples),
    )
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.id == expected.id
        assert mine.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert [index for index, _ in mine.top] == [index for index, _ in expected.top]
