"""Folds an op into the one before it where that saves a trip through memory. No bit changes."""

from collections import Counter

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.linear import Format, Matrix
from tokenmill.backends.cpu.tape import Entry


def fuse(entries: list[Entry]) -> list[Entry]:
    """Changes the entries that it keeps."""
    num_readers = Counter(value for entry in entries for value in entry.inputs)
    kept = entries[:1]
    for entry in entries[1:]:
        last, value = kept[-1], entry.source
        if value and value is last.result and num_readers[value] == 1:
            if entry.action == Kind.ENCODE and _can_encode(last, entry, value.width):
                last.result = entry.result
                continue
            if entry.action == Kind.NORM and entry.residual and _can_add(last):
                last.residual, last.result = entry.residual, None
                entry.source, entry.residual = entry.residual, None
        kept.append(entry)
    return kept


def _can_encode(producer: Entry, encoding: Entry, width: int) -> bool:
    """Integers need a whole row for their scale, which only a norm has. bf16 needs none."""
    if producer.action == Kind.NORM:
        return True
    if _matrix(encoding).format != Format.BF16 or width % abi.ROW_ALIGN:
        return False
    if producer.action == Kind.ATTEND and producer.layer:
        return not abi.Attention.from_address(producer.layer).value_dim % (2 * abi.MAX_LANES)
    # Quantized matrices have tiles of another height.
    return producer.action == Kind.MATMUL and _matrix(producer).format < Format.BYTES


def _can_add(producer: Entry) -> bool:
    return producer.action == Kind.MATMUL and not _matrix(producer).is_gated


def _matrix(entry: Entry) -> Matrix:
    assert entry.layer
    return Matrix.from_address(entry.layer)
