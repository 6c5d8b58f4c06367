"""Seeded property tests of the scheduler and the KV cache, driven step by step on one thread."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.rig import STEM, Rig, adapter, alone, image
from tests.support.generations import drain
from tests.support.toy_model import VOCAB, ToyMatcher, next_token, score
from tokenmill.backends.step import SamplingParams, Token
from tokenmill.engine import scheduler
from tokenmill.engine.request import EmbeddedSpan, Request
from tokenmill.errors import RequestError
from tokenmill.models.protocol import KVCacheSpec

HOOKS = ["before_launch", "before_sampling", "before_result"]

requests = st.builds(
    Request,
    token_ids=st.builds(
        lambda shared, own: STEM[:shared] + tuple(own),
        st.sampled_from([0, 15, 16, 31, 32, 48, 63]),
        st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=15),
    ),
    max_tokens=st.integers(0, 50),
    min_tokens=st.integers(0, 20),
    end_token_ids=st.sampled_from([(), (), (0,)]),
    sampling=st.sampled_from(
        [SamplingParams(), SamplingParams(1.0), SamplingParams(1.0, presence_penalty=1.0)]
    ),
    seed=st.integers(0, 3),
    prompt_logprobs=st.sampled_from([None, None, 0, 2]),
    new_matcher=st.sampled_from([None, None, ToyMatcher]),
    adapter=st.sampled_from(
        [None, None, None, adapter(1), adapter(1, 0.25), adapter(2), adapter(3)]
    ),
    spans=st.sampled_from([(), (), (), (image(14, 3),), (image(10, 15), image(25, 3, 2))]),
)
rigs = st.fixed_dictionaries(
    {
        "num_pages": st.sampled_from([5, 6, 9, 64]),
        "prefix_cache": st.booleans(),
        "speculation": st.booleans(),
        "max_tokens": st.sampled_from([3, 17, 64]),
        "max_sequences": st.sampled_from([1, 3, 8]),
        "async_scheduling": st.booleans(),
        "spare_logit_rows": st.sampled_from([0, 3]),
        "kv_cache_spec": st.sampled_from([*KVCacheSpec, KVCacheSpec.RECURRENT]),
        "window": st.sampled_from([None, 5, 20]),
        "num_window_pages": st.sampled_from([4, 7, 64]),
        "num_states": st.sampled_from([2, 5, 32]),
    }
)
arrivals = st.lists(
    st.tuples(
        requests, st.sampled_from([1, 1, 3]), st.integers(0, 6), st.none() | st.integers(0, 9)
    ),
    min_size=1,
    max_size=9,
)


@pytest.fixture(autouse=True, scope="module")
def prompts_of_these_tests_count_as_short_and_long():
    with patch.multiple(scheduler, _SHORT_PROMPT_TOKENS=16, _LONG_PROMPT_TOKENS=32):
        yield


@settings(max_examples=120, deadline=None, derandomize=True)
@given(rigs, arrivals, st.sets(st.integers(0, 80), max_size=3), st.sampled_from(HOOKS))
def test_every_request_gets_what_it_gets_alone(shape, arrivals, faulty_steps, hook):
    rig = Rig(**shape)

    def passing_fault(batch):
        # A lone sequence would rightly be failed.
        if len(rig.model.batches) in faulty_steps and len(batch.page_table) > 1:
            faulty_steps.remove(len(rig.model.batches))
            raise MemoryError if len(rig.model.batches) % 2 else ValueError

    setattr(rig.model, hook, passing_fault)
    sequences, cancelled = [], set()
    for request, n, pause, victim in arrivals:
        request = with_images_that_fit(request, shape["max_tokens"])
        sequences += rig.add_all([replace(request, seed=request.seed + i) for i in range(n)])
        rig.step(pause)
        if victim is not None and victim < len(sequences):
            cancelled.add(sequences[victim])
            rig.core.drop(sequences[victim])
    rig.finish()

    for sequence in sequences:
        request = sequence.request
        tokens, reason = alone(request, rig.context)
        if sequence in cancelled:
            output = sequence.tokens[len(request.token_ids) :]
            assert output == [token.id for token in tokens[: len(output)]]
            continue
        assert drain(sequence.generation) == (tokens, reason)
        assert sequence.generation.prompt_logprobs == scores_of(request)


def with_images_that_fit(request, max_rows):
    spans = tuple(
        each
        for each in request.spans
        if each.end <= len(request.token_ids) and len(each.embeddings) <= max_rows
    )
    if not spans:
        return replace(request, spans=())
    sampling = replace(request.sampling, presence_penalty=0.0)
    return replace(request, spans=spans, prompt_logprobs=None, sampling=sampling)


def scores_of(request):
    if request.prompt_logprobs is None:
        return []
    prompt, top = request.token_ids, range(request.prompt_logprobs)
    return [
        Token(token, score(prompt[:at], token), tuple((i, score(prompt[:at], i)) for i in top))
        for at, token in enumerate(prompt[1:], 1)
    ]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("length", [1, 17, 64])
def test_a_request_for_no_tokens_scores_a_prompt_as_long_as_the_context(async_scheduling, length):
    request = Request(STEM[:length], 0, prompt_logprobs=2)
    generation = Rig(num_pages=4, async_scheduling=async_scheduling).run(request).generation
    assert drain(generation) == ([], "length")
    assert generation.prompt_logprobs == scores_of(request)


def test_a_request_for_no_tokens_fills_the_prefix_cache_and_samples_nothing():
    rig = Rig()
    rig.run(Request(STEM, 0))
    assert not any(len(batch.logit_rows) for batch in rig.model.batches)
    assert rig.run(Request(STEM, 1)).generation.num_cached_tokens == 64


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("prompt_logprobs", [None, 1])
@pytest.mark.parametrize(
    "shape", [{"max_tokens": 256}, {"max_sequences": 1}, {"async_scheduling": True}]
)
def test_answers_to_one_prompt_compute_its_full_pages_once(prefix_cache, prompt_logprobs, shape):
    rig = Rig(prefix_cache=prefix_cache, **shape)
    request = Request(STEM, 1, sampling=SamplingParams(1.0), prompt_logprobs=prompt_logprobs)
    sequences = rig.add_all([replace(request, seed=seed) for seed in range(4)])
    rig.finish()
    assert rig.num_rows == 64 + 4 * (len(STEM) - 64)
    for sequence in sequences:
        assert drain(sequence.generation) == alone(sequence.request, 256)
        assert sequence.generation.prompt_logprobs == scores_of(request)


def test_without_the_prefix_cache_shared_pages_serve_no_other_request_and_are_not_kept():
    rig = Rig(prefix_cache=False)
    first = rig.add_all([Request(STEM, 20)] * 2)
    rig.step(6)
    assert rig.pool.num_held == 4 + 2
    later = [*rig.add_all([Request(STEM, 20)] * 2), rig.run(Request(STEM, 20))]
    assert [each.generation.num_cached_tokens for each in first + later] == [0, 64, 0, 64, 0]
    assert rig.pool.count_idle(range(rig.pool.num_pages)) == 0


def test_another_answer_takes_over_the_prompt_from_one_that_is_cancelled():
    rig = Rig(prefix_cache=False, max_tokens=16)
    first, *_ = rig.add_all([Request(STEM, 1)] * 3)
    rig.step(2)
    rig.core.drop(first)
    rig.finish()
    assert rig.num_rows == 64 + 2 * (len(STEM) - 64)


def test_a_matcher_that_allows_anything_costs_no_mask_and_keeps_the_minimum():
    request = Request(STEM, 9, min_tokens=2, end_token_ids=(0,), new_matcher=ToyMatcher)
    sequence, seen = Rig().add(request), []
    for _ in range(4):
        (sample,) = sequence.output_samples([])
        seen.append((sample.allowed is not None, sample.banned))
        sequence.append(Token(1))
    assert seen == [(False, (0,)), (False, (0,)), (False, ()), (True, ())]


@pytest.mark.parametrize(
    ("seed", "index", "uniform"),
    [
        (0, 0, 0.6524484863740322),
        (42, 127, 0.23849978507145353),
        (42, 128, 0.8897060205817324),
        (-1, 5, 0.15403342580516755),
        (18446744073709551623, 300, 0.720878850182745),
    ],
)
def test_a_seed_gives_the_numbers_that_it_always_has(seed, index, uniform):
    sequence = Rig().add(Request((1,), 200, sampling=SamplingParams(1.0), seed=seed))
    assert [sequence.output_sample(offset).uniform for offset in range(index + 1)][-1] == uniform


def test_a_lone_request_follows_the_model():
    context = list(STEM)
    for _ in range(40):
        context.append(next_token(context))
    tokens, reason = alone(Request(STEM, 40), 256)
    assert ([token.id for token in tokens], reason) == (context[len(STEM) :], "length")


def test_the_context_ends_output_and_says_so():
    tokens, reason = alone(Request(STEM, 40), 80)
    assert (len(tokens), reason) == (10, "context")


def test_an_end_token_waits_for_the_minimum():
    request = Request(STEM, 100, end_token_ids=(0,))
    assert len(alone(request, 256)[0]) < 30
    tokens, reason = alone(replace(request, min_tokens=30), 256)
    assert len(tokens) > 30
    assert (tokens[-1].id, reason) == (0, "eos")


def test_a_small_pool_preempts():
    rig = Rig(num_pages=8)
    for first in range(4):
        rig.add(Request((first, 1, 2), 60))
    rig.finish()
    assert rig.scheduler.stats.preemptions > 0


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, 64), (False, 0)])
def test_a_prompt_seen_before_is_not_computed_again(prefix_cache, cached):
    rig = Rig(prefix_cache=prefix_cache)
    rig.run(Request(STEM, 1))
    rig.model.batches.clear()
    assert rig.run(Request(STEM, 1)).generation.num_cached_tokens == cached
    assert sum(len(batch.token_ids) for batch in rig.model.batches) == len(STEM) - cached


def test_requests_that_arrive_together_share_their_prefix():
    rig = Rig(max_tokens=16)
    sequences = [rig.add(Request((*STEM, last), 1)) for last in range(3)]
    rig.finish()
    assert [each.generation.num_cached_tokens for each in sequences] == [0, 64, 64]


def test_embeddings_are_cached_by_their_content():
    def with_picture(value):
        return Request(STEM, 20, spans=(EmbeddedSpan(20, [value] * 30, bytes([value])),))

    rig = Rig()
    runs = [rig.run(with_picture(value)) for value in (1, 2, 1)]
    assert [run.generation.num_cached_tokens for run in runs] == [0, 16, 64]
    spelled_out = Request((*STEM[:20], *[2] * 30, *STEM[50:]), 20)
    assert drain(runs[1].generation) == alone(spelled_out, 256)


def test_decodes_get_a_token_in_every_step_of_a_long_prompt():
    rig = Rig(max_tokens=16, speculation=False)
    stream = rig.add(Request((1,), 100))
    rig.step()
    rig.add(Request(STEM * 3, 1))
    rig.step(10)
    assert len(stream.tokens) == 12


def test_accepted_drafts_save_steps():
    rig = Rig()
    rig.run(Request(STEM, 150))
    stats = rig.scheduler.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert len(rig.model.batches) == 3 + 149 - stats.accepted_tokens


def test_a_large_batch_drafts_nothing():
    rig = Rig(max_tokens=128)
    for first in range(8):
        rig.add(Request((first % VOCAB, 1), 40))
    rig.finish()
    assert rig.scheduler.stats.drafted_tokens == 0


@pytest.mark.parametrize(
    "spec", [KVCacheSpec.FULL_ATTENTION, KVCacheSpec.RECURRENT, KVCacheSpec.STATE]
)
@pytest.mark.parametrize(("fault", "code"), [(ValueError, "E2000"), (MemoryError, "E2002")])
@pytest.mark.parametrize("position", [50, 90], ids=["in its prompt", "in its output"])
def test_a_fault_that_keeps_returning_ends_its_request_and_no_other(spec, fault, code, position):
    rig = Rig(kv_cache_spec=spec, max_tokens=16)
    others = [rig.add(Request((first, 1), 100)) for first in range(3)]
    culprit, faults = rig.add(Request(STEM, 100)), []

    def fail(batch):
        for index, sequence_id in enumerate(batch.sequence_ids):
            rows = slice(*batch.row_starts[index : index + 2])
            if sequence_id == culprit.id and position in batch.positions[rows]:
                faults.append(fault)
                raise fault

    rig.model.before_launch = fail
    rig.finish()
    with pytest.raises(RequestError, match=code):
        drain(culprit.generation)
    assert len(faults) < 20
    assert all(drain(each.generation) == alone(each.request, 256) for each in others)
