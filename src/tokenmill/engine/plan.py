"""What the scheduler decides for one step, and its packed form for the model."""

from array import array
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from tokenmill.backends.step import PAGE_SIZE, Batch, Ints
from tokenmill.engine.sequence import Sequence

_SPAN_MAP = attrgetter("span_map")


@dataclass(slots=True)
class Chunk:
    """Positions `start:end` of one sequence, and then its draft."""

    sequence: Sequence
    start: int
    end: int
    num_outputs: int
    """Samples for output tokens: none until the sequence's last token is in the chunk."""
    scored: range = range(0)
    """Positions whose logits go to `prompt_logprobs`."""
    draft: list[int] = field(default_factory=list)

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def num_samples(self) -> int:
        return len(self.scored) + self.num_outputs


@dataclass(slots=True)
class StepPlan:
    decodes: list[Sequence]
    """Each has one row and one sample, and they come first. Most steps hold nothing else."""
    chunks: list[Chunk]
    """Prefills, and decodes with a draft."""
    work: float = 0.0
    has_prefills: bool = False
    unmasked: set[Sequence] = field(default_factory=set)
    """Decodes whose masks came too late, so that their rows have to be computed again."""

    def __len__(self) -> int:
        return len(self.decodes) + len(self.chunks)

    @property
    def sequences(self) -> list[Sequence]:
        return self.decodes + [chunk.sequence for chunk in self.chunks]

    @property
    def num_rows(self) -> int:
        return len(self.decodes) + sum(chunk.num_rows for chunk in self.chunks)

    @property
    def is_indivisible(self) -> bool:
        """Whether no smaller step would get anywhere."""
        if len(self) == 1 and self.chunks and (spans := self.chunks[0].sequence.span_map):
            start = self.chunks[0].start
            return spans.cut(start, start + 1, start + self.num_rows) == start + self.num_rows
        return self.num_rows == 1

    def without_finished(self) -> "StepPlan":
        decodes = [each for each in self.decodes if not each.is_finished]
        chunks = [each for each in self.chunks if not each.sequence.is_finished]
        return StepPlan(decodes, chunks, self.work, self.has_prefills)

    def mark_launched(self) -> None:
        for index, sequence in enumerate(self.decodes):
            sequence.num_launched += 1
            sequence.awaited_sample = index
        num_samples = len(self.decodes)
        for chunk in self.chunks:
            num_samples += chunk.num_samples
            chunk.sequence.num_launched = chunk.end
            chunk.sequence.awaited_sample = num_samples - 1 if chunk.num_outputs else None


def pack(plan: StepPlan) -> Batch:
    decodes = plan.decodes
    token_ids = [each.tokens[-1] if each.awaited_sample is None else 0 for each in decodes]
    positions = [each.num_launched for each in decodes]
    carried = [
        (row, each.awaited_sample)
        for row, each in enumerate(decodes)
        if each.awaited_sample is not None
    ]
    row_starts = list(range(len(decodes) + 1))
    logit_rows = row_starts[:-1]
    embeddings, deepstack = [], []

    for chunk in plan.chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        row = len(token_ids)
        token_ids += sequence.tokens[start:end]
        token_ids += chunk.draft
        end_row = len(token_ids)
        row_starts.append(end_row)
        positions += range(start, start + end_row - row)
        logit_rows += (row + position - start for position in chunk.scored)
        logit_rows += range(end_row - chunk.num_outputs, end_row)
        for span in sequence.request.spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                part = slice(first - span.start, last - span.start)
                embeddings.append((row + first - start, span.embeddings[part]))
                if span.deepstack is not None:
                    deepstack.append((row + first - start, span.deepstack[part]))

    sequences = plan.sequences
    batch = Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        page_table=page_table([each.pages for each in sequences], max(positions) // PAGE_SIZE + 1),
        logit_rows=np.array(logit_rows, np.int32),
        sequence_ids=[each.id for each in sequences],
        embeddings=embeddings,
        carried=carried,
        deepstack=deepstack,
    )
    return _with_spans(batch, plan) if any(map(_SPAN_MAP, sequences)) else batch


def pack_ahead(sequences: list[Sequence], ahead: int) -> Batch:
    """A row for each sequence, so many positions after its last token, and with that token's id."""
    batch = pack(StepPlan(sequences, []))
    positions, rotary = batch.positions + ahead, batch.rotary_positions
    return replace(
        batch,
        positions=positions,
        page_table=page_table([each.pages for each in sequences], positions.max() // PAGE_SIZE + 1),
        rotary_positions=None if rotary is None else rotary + ahead,
    )


def _with_spans(batch: Batch, plan: StepPlan) -> Batch:
    rotary, visible = None, None
    if any(each.span_map and each.span_map.has_rotary_positions for each in plan.sequences):
        rotary = batch.positions[:, None].repeat(3, axis=1)
        shifts = [each.span_map.rotary_shift if each.span_map else 0 for each in plan.decodes]
        rotary[: len(shifts)] += np.array(shifts, np.int32)[:, None]
    for chunk, row in zip(plan.chunks, batch.row_starts[len(plan.decodes) :], strict=False):
        spans, start, num_rows = chunk.sequence.span_map, chunk.start, chunk.num_rows
        if not spans:
            continue
        if rotary is not None:
            rotary[row : row + num_rows] = spans.rotary_positions(start, start + num_rows)
        for span in spans.bidirectional(start, chunk.end):
            visible = batch.positions.copy() if visible is None else visible
            visible[row + max(0, span.start - start) : row + span.stop - start] = span.stop - 1
    return replace(batch, rotary_positions=rotary, last_visible=visible)


def page_table(pages: "list[array[int]]", width: int) -> Ints:
    """Joins bytes, which is several times as fast as assigning each row of an array."""
    size = 4 * width
    rows = [each.tobytes()[:size].ljust(size, b"\0") for each in pages]
    return np.frombuffer(bytearray().join(rows), np.int32).reshape(len(rows), width)
