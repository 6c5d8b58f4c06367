from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.toy_model import ToyModel
from tokenmill.backends.step import CacheBudget
from tokenmill.engine.cache.sizes import cache_sizes
from tokenmill.errors import SetupError

GB = 10**9


def info(context=8192, **shape):
    return ToyModel(context=context, max_tokens=512, max_sequences=64, **shape).info


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    budget=st.builds(
        CacheBudget,
        st.integers(0, 10**6),
        st.sampled_from([0, 10, 60]),
        st.sampled_from([10, 50]),
        st.sampled_from([0, 900]),
    ),
    window=st.sampled_from([None, 128, 4096]),
    context=st.sampled_from([100, 8192, 131_072]),
    num_tokens=st.sampled_from([None, 100, 5000, 100_000]),
)
def test_the_pools_fit_and_hold_no_less_than_one_table_would(budget, window, context, num_tokens):
    model = info(context, window=window)
    try:
        sizes = cache_sizes(model, budget, num_tokens, None)
    except SetupError:
        with pytest.raises(SetupError):
            cache_sizes(replace(model, window=None), budget, num_tokens, None)
        return
    used = sizes.num_pages * budget.page_bytes + sizes.num_states * budget.state_bytes
    used += (sizes.num_window_pages or sizes.num_pages) * budget.window_page_bytes
    assert used <= budget.num_bytes
    assert sizes.num_states >= 2 or not budget.state_bytes
    if num_tokens:
        assert sizes.num_pages == -(-num_tokens // 16)
    else:
        plain = cache_sizes(replace(model, window=None), budget, None, None)
        assert sizes.num_pages >= plain.num_pages
    if sizes.num_window_pages:
        assert sizes.num_window_pages * 16 >= min(window + 512, context)


def test_windows_let_a_card_serve_a_much_longer_context():
    """Gemma 3 27B: 10 full layers and 52 with a window, at 8 KB a token each."""
    budget = CacheBudget(20 * GB, 10 * 16 * 8192, 52 * 16 * 8192)
    assert cache_sizes(info(131_072), budget, None, None).num_pages * 16 < 40_000
    assert cache_sizes(info(131_072, window=1024), budget, None, None).num_pages * 16 > 90_000


@pytest.mark.parametrize(
    ("num_bytes", "lazy", "num_tokens", "idle_tokens"),
    [
        (40 * GB, True, None, 100_000),
        (16 * GB, True, None, 65_536),
        (1 * GB, True, None, 4992),
        (40 * GB, True, 150_000, 150_000),
        (40 * GB, False, None, 200_000),
    ],
)
def test_the_prefix_cache_follows_the_free_memory(num_bytes, lazy, num_tokens, idle_tokens):
    budget = CacheBudget(num_bytes, 16 * 200_000)
    sizes = cache_sizes(info(has_lazy_pages=lazy), budget, num_tokens, None)
    assert sizes.num_idle_pages * 16 == idle_tokens
