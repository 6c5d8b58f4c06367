"""Rotation, the cache write and attention, with ragged lengths, scattered pages and NaN around."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.backends.cuda.support.probe import (
    Probe,
    assert_close,
    batch_of,
    exact,
    in_chunks,
    on_reference,
)
from tests.backends.cuda.support.slow import cases, slow_case, slow_to_interpret
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import AttentionSpec, NormWeights, Rotary
from tokenmill.backends.step import PAGE_SIZE
from tokenmill.weights.weight import Weight

LONG = 64 if IS_SIMULATED else 512
"""Several splits, and enough rows for the prefill tile."""


def rotary(pairs):
    angles = torch.arange(8 * LONG)[:, None] * 100.0 ** (-torch.arange(pairs) / pairs)
    return Rotary(angles.cos(), angles.sin())


def norm(size, seed):
    return NormWeights(1 + exact(size, seed=seed, spread=0.3), 1e-6)


LLAMA = AttentionSpec(8, 2, 128, 128**-0.5, rotary(64))
LATENT = AttentionSpec(5, 1, 76, 0.12, rotary(6), value_norm=norm(64, 5), latent_dim=64)
SPECS = {
    "grouped": (90, LLAMA),
    "no rotation": (80, AttentionSpec(2, 2, 64, 0.125)),
    "window, cap and norms": (
        89,
        AttentionSpec(2, 1, 256, 0.1, rotary(128), LONG // 3, 2.0, norm(256, 1), norm(256, 2)),
    ),
    "odd group, partial rotation": (89, AttentionSpec(7, 1, 80, 0.1, rotary(12))),
    "float16": (75, AttentionSpec(3, 1, 96, 0.1, rotary(48), key_norm=norm(96, 3))),
    "tiny heads, huge group": (90, AttentionSpec(71, 1, 6, 0.4, rotary(3), window=1)),
    "sinks, int8": (
        90,
        AttentionSpec(8, 1, 64, 0.1, window=20, kv_cache_dtype=torch.int8, sinks=exact(8) + 2),
    ),
    "latent": (90, replace(LATENT, skips_first=True)),
    "latent, more heads than lanes": (80, replace(LATENT, num_heads=36)),
    "latent in float16": (
        75,
        replace(
            LATENT,
            head_dim=576,
            rotary=rotary(32),
            value_norm=norm(512, 5),
            latent_dim=512,
            scale=0.04,
        ),
    ),
    "widest, value norm, query scales": (
        89,
        AttentionSpec(
            *(8, 1, 512, 0.05, rotary(64)),
            value_norm=norm(512, 4),
            query_scales=torch.linspace(0.5, 8, 8 * LONG),
        ),
    ),
}


def layer_of(spec):
    widths = [spec.num_inputs, spec.num_heads * spec.value_dim]
    return (lambda backend: backend.attention(spec)), widths


def inputs_for(widths, lengths):
    return [exact(length, widths[0], seed=length) for length in lengths]


@pytest.mark.parametrize(
    "name",
    cases(
        SPECS, "window, cap and norms", "sinks, int8", "widest, value norm, query scales", "latent"
    ),
)
def test_prompts_and_outputs_in_one_step_match_the_reference(new_backend, name):
    capability, spec = SPECS[name]
    build, widths = layer_of(spec)
    long = LONG + 5 if spec.num_heads < 64 else 9
    lengths = [long, 4, PAGE_SIZE + 1]
    inputs = inputs_for(widths, lengths)
    probe = Probe(new_backend(capability), build, widths, lengths)
    steps = [
        *in_chunks([long - 4], probe.max_tokens),
        {1: (0, 3), 0: (long - 4, long - 1), 2: (0, PAGE_SIZE)},
        {0: (long - 1, long), 1: (3, 4), 2: (PAGE_SIZE, PAGE_SIZE + 1)},
    ]
    expected = on_reference(build, widths, inputs)
    assert_close(torch.cat(probe.feed(inputs, steps)), torch.cat(expected))


@pytest.mark.parametrize(
    ("capability", "changes"),
    [
        (90, {}),
        slow_case(90, {"window": LONG + 7, "kv_cache_dtype": torch.int8, "sinks": exact(4) + 2}),
        slow_case(80, {"window": 9}),
        slow_case(80, {"head_dim": 192, "value_norm": norm(64, 5), "latent_dim": 64}),
    ],
)
def test_a_row_has_the_same_bits_however_its_step_is_made_up(new_backend, capability, changes):
    """In full steps the last rows take the prefill tile. Alone they take the decode tile, with
    their splits shared among tasks and merged; in a crowd there is no room for that."""
    build, widths = layer_of(replace(LLAMA, num_heads=4, num_kv_heads=1, **changes))
    length, num_late = 2 * LONG + 10, 14
    late = length - num_late
    (rows,) = inputs_for(widths, [length])
    backend = new_backend(capability, batch_invariant=True)
    backend._sizes = replace(backend._sizes, max_partials=20)
    probe = Probe(backend, build, widths, [length, 20])
    assert (length % probe.max_tokens or length) > backend._sizes.longest_decode
    (whole,) = probe.feed([rows], in_chunks([length], probe.max_tokens))

    (singly,) = probe.feed([rows], [{0: (at, at + 1)} for at in range(late, length, 2)])
    assert torch.equal(singly, whole[late::2])
    crowd = [{1: (0, 20), 0: (late, late + 3)}, {0: (late + 3, length), 1: (5, 6)}]
    crowded, _ = probe.feed([rows, -rows], crowd)
    assert torch.equal(crowded, whole[late:])
    start = length - backend._sizes.longest_decode - 3
    shifted, _ = probe.feed([rows, -rows], [{1: (0, 1), 0: (start, length)}])
    assert torch.equal(shifted, whole[start:])
    assert_close(whole, on_reference(build, widths, [rows])[0])


@slow_to_interpret
@pytest.mark.parametrize("window", [None, 200])
def test_the_prefill_tile_skips_only_masks_that_hide_nothing(new_backend, window):
    """With splits of the real length, from a start at which rows straddle their edges."""
    build, widths = layer_of(AttentionSpec(4, 1, 16, 0.25, window=window))
    inputs = inputs_for(widths, [400])
    backend = new_backend()
    backend._sizes = replace(backend._sizes, split_keys=128)
    probe = Probe(backend, build, widths, [400])
    cuts = [0, 30, *range(78, 400, 48), 400] if IS_SIMULATED else [0, 30, 400]
    (outputs,) = probe.feed(inputs, [{0: span} for span in pairwise(cuts)])
    assert_close(outputs, on_reference(build, widths, inputs)[0])


def test_images_in_layers_with_other_heads_and_pools_and_a_shared_cache(new_backend):
    """The image straddles a split. By then the window's first page holds another's NaN."""
    turns = replace(rotary(8), axes=torch.arange(8, dtype=torch.int32) % 3)
    near = AttentionSpec(4, 2, 16, 0.25, turns, window=10, is_bidirectional=True)
    far = AttentionSpec(4, 1, 16, 0.25, turns)
    x, image = exact(44, 128), range(29, 38)
    window_pages = np.int32([[2, 0, 1], [2, 9, 9]])

    def run(backend):
        def build(backend):
            first, whole = backend.attention(near), backend.attention(far)
            second = backend.attention(replace(near, scale=0.5), shared=first)
            narrow = backend.linear(Weight(exact(96, 128, spread=0.1)))
            return lambda x, step: backend.add(second(first(x, step), step), whole(narrow(x), step))

        probe = Probe(backend, build, (128, 64), [len(x), 2], num_window_pages=3)

        def step(sequence, start, stop, rows):
            at = np.arange(start, stop, dtype=np.int32)
            extras = {
                "embeddings": [(0, rows[start:stop])],
                "window_page_table": window_pages[[sequence]],
                "rotary_positions": np.stack([at, at // 2, at % 5], axis=1),
                "last_visible": np.where(np.isin(at, image), image[-1], at).astype(np.int32),
            }
            return probe.run(batch_of({sequence: (start, stop)}, probe.page_table, **extras))

        before = step(0, 0, 27, x)
        step(1, 0, 2, x * torch.nan)
        return torch.cat([before, step(0, 27, 43, x), step(0, 43, 44, x)])

    assert_close(run(new_backend()), run(ReferenceBackend()))


def test_a_neighbour_that_is_not_finite_harms_nobody(new_backend):
    build, widths = layer_of(LLAMA)
    inputs = inputs_for(widths, [5, 3])
    expected = on_reference(build, widths, inputs)[1]
    inputs[0][1] = torch.inf
    probe = Probe(new_backend(), build, widths, [5, 3])
    broken, sound = probe.feed(inputs, [{0: (0, 5), 1: (0, 3)}])
    assert not broken[1:].isfinite().any()
    assert_close(sound, expected)


def test_pages_beyond_two_to_the_31_elements_are_reached(new_backend):
    build, widths = layer_of(LLAMA)
    first_page = 2**31 // (2 * LLAMA.num_kv_heads * PAGE_SIZE * LLAMA.head_dim)
    inputs = inputs_for(widths, [20])
    backend = new_backend()
    (outputs,) = Probe(backend, build, widths, [20], first_page).feed(inputs, [{0: (0, 20)}])
    assert_close(outputs, on_reference(build, widths, inputs)[0])
    (cache,) = backend._caches
    assert cache[2**31 :].isfinite().sum() == 20 * 2 * LLAMA.num_kv_heads * LLAMA.head_dim
