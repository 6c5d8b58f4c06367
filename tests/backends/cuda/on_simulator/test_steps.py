"""What graphs and overlap rely on, on a card that does no work until it is waited for."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.backends.cuda.support.cards import CARDS, TOY_SIZES
from tests.backends.cuda.support.probe import batch_of, scattered_pages
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.packing import bucket_sizes
from tokenmill.backends.step import PAGE_SIZE, SamplingMetadata, SamplingParams
from tokenmill.errors import SetupError

PAGE_TABLE, NUM_PAGES = scattered_pages([16, 16, 16])
PROMPTS = batch_of({0: (0, 2), 1: (0, 1)}, PAGE_TABLE, [4, 5, 6], [1, 2])


def samples(*uniforms):
    return [SamplingMetadata(SamplingParams(1.0), uniform, num_top=1) for uniform in uniforms]


def swapped_step(number, token_ids=(0, 0), **extras):
    """The two sequences change places in every step."""
    spans = {1: (number, number + 1), 0: (number + 1, number + 2)}
    spans = spans if number % 2 else dict(reversed(spans.items()))
    return batch_of(spans, PAGE_TABLE, token_ids, [0, 1], **extras), samples(0.3, 0.8)


@pytest.fixture
def opened(new_model):
    model, device = new_model()
    model.open_cache(NUM_PAGES)
    return model, device


@pytest.fixture
def one_at_a_time(new_model):
    model, _ = new_model()
    model.open_cache(NUM_PAGES)
    results = [model.launch(PROMPTS, samples(0.1, 0.6))()]
    for number in (1, 2):
        token_ids = [token.id for token in reversed(results[-1])]
        results.append(model.launch(*swapped_step(number, token_ids))())
    assert len({token.id for tokens in results for token in tokens}) > 2
    return results


def test_steps_that_run_ahead_wait_for_nothing_and_give_the_same_tokens(one_at_a_time, opened):
    model, device = opened
    num_waits = device.runtime.num_waits
    pending = [model.launch(PROMPTS, samples(0.1, 0.6))]
    pending.append(model.launch(*swapped_step(1, carried=[(0, 1), (1, 0)])))
    assert device.runtime.num_waits == num_waits
    # The third needs the first one's pinned buffers, though nobody has read its result.
    pending.append(model.launch(*swapped_step(2, carried=[(0, 1), (1, 0)])))
    assert [each() for each in pending] == one_at_a_time
    assert device.runtime.num_waits == num_waits + 3


def test_deferred_metadata_is_asked_for_once_while_the_forward_pass_is_queued(new_model):
    def restricted(number, previous):
        """Depends on the last step's tokens, as penalties and constraints do."""
        history = np.int32([token.id for token in previous])
        sampling = SamplingParams(1.0, repetition_penalty=3.0, logit_bias=((number, 2.0),))
        mask = np.int32([0x55555555 << history[0] % 2] * 2)
        return [
            SamplingMetadata(sampling, 0.3, history, num_top=1),
            SamplingMetadata(SamplingParams(1.0), 0.8, allowed=mask, num_top=1),
        ]

    model, _ = new_model()
    model.open_cache(NUM_PAGES)
    expected = [model.launch(PROMPTS, samples(0.1, 0.6))()]
    for number in (1, 2, 3):
        batch, _ = swapped_step(number, [token.id for token in reversed(expected[-1])])
        expected.append(model.launch(batch, restricted(number, expected[-1]))())

    model, device = new_model()
    model.open_cache(NUM_PAGES)
    seen = []

    def deferred(number):
        replays = [graph.num_replays - 1 for graph in device.runtime.graphs]
        seen.append((sum(replays[::2]), sum(replays[1::2])))
        return restricted(number, pending[-1]())

    pending = [model.launch(PROMPTS, samples(0.1, 0.6))]
    for number in (1, 2, 3):
        batch, _ = swapped_step(number, carried=[(0, 1), (1, 0)])
        pending.append(model.launch(batch, partial(deferred, number)))
    assert [each() for each in pending] == expected
    assert seen == [(2, 1), (3, 2), (4, 3)], "forward passes and samplings queued so far"


@pytest.mark.parametrize(
    ("deferred", "error"), [(lambda: 1 / 0, ZeroDivisionError), (list, ValueError)]
)
def test_deferred_metadata_that_fails_samples_nothing_and_spoils_no_other_step(
    one_at_a_time, opened, deferred, error
):
    model, _ = opened
    first = model.launch(PROMPTS, samples(0.1, 0.6))
    other = batch_of({2: (0, 4)}, PAGE_TABLE, [1, 2, 3, 4], [3])
    with pytest.raises(error):
        model.launch(other, deferred)
    # Were its pinned memory reused at once, the failed step's graph would run on these words.
    second = model.launch(*swapped_step(1, carried=[(0, 1), (1, 0)]))
    assert [first(), second()] == one_at_a_time[:2]
    rest = batch_of({2: (4, 5)}, PAGE_TABLE, [5], [0])
    after_failure = model.launch(rest, samples(0.5))()
    model.launch(replace(other, logit_rows=np.int32([])), list)()
    assert model.launch(rest, samples(0.5))() == after_failure


def test_a_step_is_one_transfer_each_way_and_two_replays_from_any_thread(opened):
    model, device = opened
    graphs = device.runtime.graphs
    assert len(graphs) == 2 * len(bucket_sizes(TOY_SIZES.limits))
    assert len({graph.pool() for graph in graphs}) == 1
    num_launches = device.num_launches
    device.copies.clear()
    with ThreadPoolExecutor(1) as thread:
        tokens = thread.submit(lambda: model.launch(PROMPTS, samples(0.1, 0.6))()).result()
    assert len(tokens) == 2
    assert device.num_launches == num_launches
    assert len(device.copies) == 2 and max(device.copies) < 1000
    # Each was replayed once at set-up. They were captured largest first; 3 rows are padded to 4.
    assert [graph.num_replays - 1 for graph in graphs[::-1]][:8] == [0, 0, 0, 0, 1, 1, 0, 0]


def test_padding_and_what_earlier_steps_left_behind_write_nothing(opened):
    model, _ = opened
    (cache,) = model.backend._caches
    for _ in range(2):  # Leaves four real rows in both pinned buffers.
        model.launch(batch_of({2: (0, 4)}, PAGE_TABLE, [1, 2, 3, 4], [3]), samples(0.5))()
    cache.fill_(np.nan)
    model.launch(PROMPTS, samples(0.1, 0.6))()
    written = cache.view(NUM_PAGES, 2, PAGE_SIZE, -1).isfinite().any(dim=3).any(dim=1)
    first, second = PAGE_TABLE[:2, 0]
    assert written.nonzero().tolist() == sorted([[first, 0], [first, 1], [second, 0]])


def test_warm_up_needs_no_cache_and_the_pool_is_sized_after_it(new_model):
    model, device = new_model()
    runtime = device.runtime
    runtime.skips_set_up_kernels = False  # With no cache yet, a stray access would crash.
    runtime.free_bytes = device.card.headroom_bytes + (64 << 20)
    budget = model.cache_budget()
    num_pages = budget.num_bytes // (budget.page_bytes + budget.window_page_bytes)
    graphs = list(runtime.graphs)
    model.open_cache(num_pages)
    assert graphs and runtime.graphs == graphs
    assert 0 <= runtime.free_bytes - device.card.headroom_bytes < 4 << 20
    model.close()
    assert not runtime.graphs and runtime.free_bytes > device.card.headroom_bytes + (60 << 20)


@pytest.mark.parametrize("capability", [75, 90])
def test_warm_up_shows_cublas_every_captured_shape_once_and_replays_few_rows(new_model, capability):
    sizes = sizes_for(CARDS[capability])
    model, device = new_model(sizes, num_layers=2)
    warmed, captured, multiply = [], [], device.matmul

    def matmul(out, x, weight, bias):
        seen = warmed if device.runtime.recording is None else captured
        seen.append((len(x), weight.shape, out.dtype))
        multiply(out, x, weight, bias)

    device.matmul = matmul
    model.open_cache(NUM_PAGES)
    assert sorted(set(captured), key=str) == sorted(warmed, key=str)
    rows = [num_rows for num_rows, _ in bucket_sizes(sizes.limits)]
    replays = [graph.num_replays for graph in device.runtime.graphs[-2::-2]]
    assert replays[0] == replays[-1] == 1
    # A model of 32 layers, of which one multiplies, against a whole pass and replay for each size.
    assert sum(set(rows)) / 32 + np.dot(rows, replays) < (sum(set(rows)) + sum(rows)) / 10


def test_a_pool_that_does_not_fit_fails_set_up_and_names_the_setting(new_model):
    model, device = new_model()
    device.runtime.free_bytes = 8 << 20
    with pytest.raises(SetupError, match=r"no room for a KV cache.*TOKENMILL_KV_CACHE_TOKENS"):
        model.open_cache(100_000)


def test_a_step_too_large_to_send_fails_before_it_disturbs_the_one_in_flight(one_at_a_time, opened):
    model, _ = opened
    first = model.launch(PROMPTS, samples(0.1, 0.6))
    batch, usual = swapped_step(1, carried=[(0, 1), (1, 0)])
    history = np.zeros(TOY_SIZES.spare_words, np.int32)
    with pytest.raises(MemoryError):
        model.launch(
            batch, [SamplingMetadata(SamplingParams(repetition_penalty=2), history=history)] * 2
        )
    second = model.launch(batch, usual)
    assert [first(), second()] == one_at_a_time[:2]
