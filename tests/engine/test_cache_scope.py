from dataclasses import replace

import pytest

from tests.engine.rig import STEM, Rig
from tokenmill.engine.request import Request
from tokenmill.models.protocol import KVCacheSpec

FIRST = Request(STEM, max_tokens=2, cache_scope=b"first")


@pytest.mark.parametrize("shape", [{}, {"window": 32}, {"kv_cache_spec": KVCacheSpec.RECURRENT}])
def test_a_cached_prompt_is_found_only_in_its_own_scope(shape):
    rig = Rig(**shape)
    rig.run(FIRST)
    for scope in (b"", b"second", b"first\0"):
        assert rig.run(replace(FIRST, cache_scope=scope)).generation.num_cached_tokens == 0
    assert rig.run(FIRST).generation.num_cached_tokens >= 48


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_prompts_that_arrive_together_share_nothing_across_scopes(prefix_cache):
    rig = Rig(prefix_cache=prefix_cache)
    sequences = rig.add_all([FIRST, replace(FIRST, cache_scope=b"second"), FIRST])
    rig.finish()
    assert [each.generation.num_cached_tokens for each in sequences] == [0, 0, 64]
