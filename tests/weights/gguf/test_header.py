"""Files that are split, cut off or untruthful."""

import random
import struct

import gguf
import pytest
import torch

from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tokenmill.errors import SetupError
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.tokenizer.tokenizer import load_tokenizer
from tokenmill.weights.gguf.header import read_header

HUGE = struct.pack("<Q", 2**62)
TENSOR = b"blk.0.ffn_up.weight"
"""After a tensor's name come its rank (4 bytes), two sizes (8 each), type (4) and offset (8)."""


@pytest.fixture(scope="module")
def whole(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "model.gguf"
    return write_gguf(path, llama[0] | tokenizer_metadata(), llama[1])


def weights_of(path):
    checkpoint = open_checkpoint(path)
    return torch.cat([checkpoint.load(name).dequantize().flatten() for name in checkpoint.tensors])


def test_the_header_is_what_the_package_reads(whole):
    header, reader = read_header(whole), gguf.GGUFReader(whole)
    for key, field in list(reader.fields.items())[3:]:
        expected = field.contents()
        value = header.array(key) if isinstance(expected, list) else header.metadata[key]
        assert value == (pytest.approx(expected) if isinstance(expected, float) else expected)
    assert [(name, info.start, info.num_bytes) for name, info in header.tensors.items()] == [
        (each.name, each.data_offset, each.n_bytes) for each in reader.tensors
    ]


def test_another_alignment_and_bytes_after_the_end_change_nothing(llama, whole, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", llama[0] | {"general.alignment": 4096}, llama[1])
    path.write_bytes(path.read_bytes() + b"more")
    assert weights_of(path).equal(weights_of(whole))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_is_read_from_any_part(llama, whole, tmp_path, small_first_shard):
    options = {"split_max_tensors": 8, "small_first_shard": small_first_shard}
    write_gguf(tmp_path / "m.gguf", *llama[:2], **options)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for part in (parts[0], parts[-1]):
        assert weights_of(part).equal(weights_of(whole))

    parts[-1].write_bytes(parts[-2].read_bytes())
    with pytest.raises(SetupError, match="do not belong together"):
        read_header(parts[0])
    parts[-1].unlink()
    with pytest.raises(SetupError, match=f"{parts[-1].name} is missing"):
        read_header(parts[0])
    with pytest.raises(SetupError, match=f"one of {len(parts)} parts"):
        read_header(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_file_cut_off_anywhere_is_called_truncated(whole, tmp_path):
    content, last = whole.read_bytes(), list(read_header(whole).tensors.values())[-1]
    for size in [4, 23, *range(24, 16_000, 397), last.start + last.num_bytes - 1]:
        (path := tmp_path / f"{size}.gguf").write_bytes(content[:size])
        with pytest.raises(SetupError, match=f"truncated.* has {size:,} bytes"):
            read_header(path)


@pytest.mark.parametrize(
    ("after", "distance", "replacement", "complaint"),
    [
        (b"", 0, b"<html>", "does not begin as a GGUF file"),
        (b"", 0, b"version https", "Git LFS pointer"),
        (b"GGUF", 0, b"\1", "version 1 GGUF"),
        (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
        (b"GGUF", 4, HUGE, "declares [0-9,]+ tensors"),
        (b"GGUF", 12, HUGE, "declares [0-9,]+ metadata keys"),
        (b"GGUF", 20, HUGE, "its header is wrong"),
        (b"llama.block_count", 0, b"\x63", "a value of type 99"),
        (b"tokenizer.ggml.tokens", 8, HUGE, "strings in one list"),
        (b"tokenizer.ggml.tokens", 16, b"\xff" * 8, "its header is wrong"),
        (b"tokenizer.ggml.token_type", 8, HUGE, "its header is wrong"),
        (TENSOR, 0, b"\x09", "9 dimensions"),
        (TENSOR, 4, b"\x21", "which Q4_0 cannot hold"),
        (TENSOR, 12, HUGE, "overlaps another"),
        (TENSOR, 20, b"\x63", "ffn_up.weight .* tensor type 99"),
        (TENSOR, 24, HUGE, "its header is wrong"),
        (b"blk.0.ffn_norm.weight", -17, b"1", "lists blk.1.ffn_norm.weight twice"),
    ],
)
def test_a_header_that_lies_is_explained(whole, tmp_path, after, distance, replacement, complaint):
    content = bytearray(whole.read_bytes())
    start = content.index(after) + len(after) + distance
    content[start : start + len(replacement)] = replacement
    (path := tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=complaint):
        read_header(path)


def test_damage_to_a_header_raises_nothing_but_a_setup_error(whole, tmp_path):
    content, generator, refused = whole.read_bytes(), random.Random(0), 0
    tensors_at = content.index(b"token_embd.weight")
    places = [
        *range(content.index(b"tokenizer.ggml.tokens")),
        *range(tensors_at, tensors_at + 1100),
    ]
    for index in range(200):
        damaged = bytearray(content)
        damaged[generator.choice(places)] = generator.choice([0, 1, 2, 6, 8, 9, 127, 255])
        (path := tmp_path / f"{index}.gguf").write_bytes(damaged)
        try:
            weights_of(path)
            load_tokenizer(path)
        except SetupError:
            refused += 1
    assert 50 < refused < 200
