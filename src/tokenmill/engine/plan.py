"""What the scheduler decides for one step, and its packed form for the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.step import Batch, pages_for
from tokenmill.engine.sequence import Sequence


@dataclass(slots=True)
class Chunk:
    """Positions `start:end` of one sequence, and then its draft."""

    sequence: Sequence
    start: int
    end: int
    scored: range = range(0)
    """Positions whose logits go to `prompt_logprobs`."""
    draft: list[int] = field(default_factory=list)
    num_outputs: int = 0
    """Samples for output tokens: none until the sequence's last token is in the chunk."""

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def num_samples(self) -> int:
        return len(self.scored) + self.num_outputs


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    work: float = 0.0
    has_prefills: bool = False

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)

    def __len__(self) -> int:
        return len(self.chunks)


def pack(plan: StepPlan) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    row_starts = [0]
    logit_rows: list[int] = []
    embeddings = []
    carried = []
    width = pages_for(max(chunk.start + chunk.num_rows for chunk in plan))
    page_table = np.zeros((len(plan), width), np.int32)

    for index, chunk in enumerate(plan):
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        row = len(token_ids)
        if sequence.awaited_sample is None:
            token_ids += sequence.tokens[start:end]
            token_ids += chunk.draft
        else:
            carried.append((row, sequence.awaited_sample))
            token_ids.append(0)
        end_row = len(token_ids)
        row_starts.append(end_row)
        positions += range(start, start + end_row - row)
        if chunk.scored:
            logit_rows += (row + position - start for position in chunk.scored)
        logit_rows += range(end_row - chunk.num_outputs, end_row)
        pages = sequence.pages[:width]
        page_table[index, : len(pages)] = pages
        for span in sequence.request.spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                part = span.embeddings[first - span.start : last - span.start]
                embeddings.append((row + first - start, part))

    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        page_table=page_table,
        logit_rows=np.array(logit_rows, np.int32),
        sequence_ids=[chunk.sequence.id for chunk in plan],
        embeddings=embeddings,
        carried=carried,
    )
