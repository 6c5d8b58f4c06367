"""Runs single layers of any back end, through the protocol, on inputs of a test's choosing."""

import numpy as np
import torch

from tokenmill.backends.cuda.choices import Choices, Entry, listed_as, read_table
from tokenmill.backends.cuda.matrix import Matrix
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import Batch, pages_for
from tokenmill.weights.weight import Weight


def exact(*shape, seed=0, spread=1.0):
    """Random numbers that both 16-bit types hold exactly."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (noise * spread).bfloat16().half().float()


def assert_close(actual, expected, tolerance=0.01):
    """Row by row, against the row's own size: 0.01 is a few roundings to bfloat16."""
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    assert errors.max() < tolerance


def batch_of(spans, page_table, token_ids=None, logit_rows=(), **extras):
    """`spans` maps a sequence, which is a row of `page_table`, to its (start, stop) positions."""
    positions = np.concatenate([np.arange(*span, dtype=np.int32) for span in spans.values()])
    lengths = [stop - start for start, stop in spans.values()]
    return Batch(
        token_ids=np.full_like(positions, -1) if token_ids is None else np.int32(token_ids),
        positions=positions,
        row_starts=np.cumsum([0, *lengths], dtype=np.int32),
        page_table=page_table[list(spans)],
        logit_rows=np.array(logit_rows, np.int32),
        **extras,
    )


def scattered_pages(lengths, first_page=0):
    """A page table, and the pages that it needs. Unused entries lie far outside the pool."""
    counts = [pages_for(length) for length in lengths]
    pages = iter(np.random.default_rng(0).permutation(sum(counts) + 3) + first_page)
    table = np.full((len(lengths), max(counts) + 1), 2**26, np.int32)
    for row, count in zip(table, counts, strict=True):
        row[:count] = [next(pages) for _ in range(count)]
    return table, first_page + sum(counts) + 3


class Probe:
    """`build(backend)` gives the layer under test, as a function of `(x, step)`."""

    def __init__(self, backend, build, widths, lengths, first_page=0, **pools):
        width_in, width_out = widths
        self.page_table, num_pages = scattered_pages(lengths, first_page)
        self.max_tokens = backend.limits.max_tokens
        self._seen = torch.zeros(self.max_tokens, width_out, device=backend.device)
        head = backend.head(Weight(torch.zeros(16, width_in)))
        embed, layer = backend.embedding(head), build(backend)

        def look(y):
            self._seen[: len(y)].copy_(y)
            return y

        def forward(step):
            x = embed(step)
            backend.collective(look, layer(x, step), width_out)
            return head(backend.logit_rows(x, step))

        self._launch = backend.compile(forward, num_pages, max(lengths), **pools)
        for cache in backend._caches if backend.name == "cuda" else []:
            # NaN in every type, and so in the scales of int8 too.
            cache[len(cache) // num_pages * first_page :].view(torch.uint8).fill_(255)
        if backend.device.type == "cuda":
            torch.cuda.synchronize()

    def run(self, batch):
        self._launch(batch, [])()
        return self._seen[: len(batch.positions)].cpu().clone()

    def feed(self, inputs, steps):
        """`inputs` has a tensor for each sequence, as has the result. Each step is some spans."""
        outputs = [[] for _ in inputs]
        for spans in steps:
            given = torch.cat([inputs[sequence][slice(*span)] for sequence, span in spans.items()])
            seen = self.run(batch_of(spans, self.page_table, embeddings=[(0, given)]))
            parts = seen.split([stop - start for start, stop in spans.values()])
            for sequence, part in zip(spans, parts, strict=True):
                outputs[sequence].append(part)
        return [torch.cat(parts) for parts in outputs if parts]


def prefer(backend, operations, *candidates):
    """Puts candidates ahead of the table's, and gives the list of all that get chosen."""
    device, chosen = backend._device, []
    first = [Entry(operations, str(listed_as(device.card)), "-", each) for each in candidates]
    device.choices = Choices([*first, *read_table()])
    choose = device.choices.choose

    def choose_and_note(*arguments):
        chosen.append(str(candidate := choose(*arguments)))
        return candidate

    device.choices.choose = choose_and_note
    return chosen


def multiplier(backend, weights, bias=None, batch_invariant=False, dtype=torch.float32):
    """Without graphs, for more rows than the simulated card's steps hold."""
    device = backend._device
    matrix = Matrix(device, BackendOptions(batch_invariant=batch_invariant), weights, bias)

    def multiply(x):
        x = device.upload(x, device.card.dtype)
        with device.active():
            device.synchronize()
            out = matrix.multiply(device, x, dtype)
            device.record_event()()
        return out.float().cpu()

    return multiply


def in_chunks(lengths, size):
    """Steps of at most `size` rows that take the sequences one after the other, as prompts go."""
    spans, room = {}, size
    for sequence, length in enumerate(lengths):
        done = 0
        while done < length:
            count = min(room, length - done)
            spans[sequence] = (done, done + count)
            done, room = done + count, room - count
            if not room:
                yield spans
                spans, room = {}, size
    if spans:
        yield spans


def on_reference(build, widths, inputs):
    lengths = list(map(len, inputs))
    probe = Probe(ReferenceBackend(), build, widths, lengths)
    return probe.feed(inputs, in_chunks(lengths, probe.max_tokens))
