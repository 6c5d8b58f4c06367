"""The metadata and the table of tensors at the start of a GGUF file.

The `gguf` package's reader makes an array of each token and merge, which takes many seconds, and it
trusts every count. This one steps over them, and holds each count to the file's size.
"""

import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.errors import SetupError
from tokenmill.weights.side_files import DOWNLOAD_AGAIN, damaged, truncated, unreadable

MAGIC = b"GGUF"

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES = 200_000_000
_MAX_ENTRIES = 100_000
_MAX_STRINGS = 4_000_000


class TensorType(NamedTuple):
    name: str
    block_size: int
    block_bytes: int


@cache
def tensor_types() -> dict[int, TensorType]:
    """Gives the types that hold weights and can be read, by number."""
    import gguf  # Slow to import, and a model in safetensors has no use for it.

    # The package's release is older than Q2_0.
    return {42: TensorType("Q2_0", 64, 18)} | {
        kind.value: TensorType(kind.name, *sizes)
        for kind, sizes in gguf.GGML_QUANT_SIZES.items()
        if not re.fullmatch(r"I\d+|F64|Q8_[1K]", kind.name)
    }


@dataclass(frozen=True, slots=True)
class GgufTensor:
    file: Path
    type: TensorType
    shape: tuple[int, ...]
    """The sizes in torch's order, which is the reverse of the file's."""
    start: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_size * self.type.block_bytes


@dataclass(frozen=True, slots=True)
class LongArray:
    """Strings, or many numbers, left in the file until `Header.array` reads them."""

    kind: int
    count: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Header:
    file: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    def array(self, key: str) -> list[Any]:
        """Reads a list of the metadata, which is empty if the key is missing."""
        value = self.metadata.get(key, [])
        if isinstance(value, list):
            return list(value)
        if not isinstance(value, LongArray):
            raise damaged(self.file, f"{key} is no list")
        with self.file.open("rb") as file:
            file.seek(value.start)
            data = file.read(value.end - value.start)
        if value.kind != _STRING:
            return list(struct.unpack(f"<{value.count}{_NUMBERS[value.kind]}", data))
        strings, end, length_at = [], 0, struct.Struct("<Q").unpack_from
        for _ in range(value.count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


class IncompleteHeaderError(Exception):
    """The header goes on past the bytes that were given, and the file does too."""


def is_gguf(model: Path) -> bool:
    """A model is a folder in transformers' format, or a GGUF file."""
    return model.is_file()


def part_names(name: str) -> list[str]:
    """All the files of a split model, from the name of any. Just `name` for a whole one."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{index + 1:05d}-of-{count}.gguf" for index in range(int(count))]


def read_header(path: Path) -> Header:
    """Reads a model's header, with the tensors of all its parts. Raises `SetupError`."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise SetupError(f"{missing[0]} is missing from {path.parent}. {DOWNLOAD_AGAIN}")
    try:
        return _read_parts(
            *((part, part.stat().st_size, part.stat().st_ctime_ns) for part in parts)
        )
    except OSError as error:
        raise unreadable(error.filename or path, error) from error


@lru_cache(maxsize=8)
def _read_parts(*parts: tuple[Path, int, int]) -> Header:
    """The config, the weights and the tokenizer each ask for the header."""
    headers = []
    for path, size, _ in parts:
        if not size:
            raise SetupError(f"{path} is empty. {DOWNLOAD_AGAIN}")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            headers.append(parse_header(data, path, size))
    first = headers[0]
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    if (count := first.metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{first.file} is one of {count} parts, but its name says {len(parts)}. The parts must "
            "keep their names, which end as in -00001-of-00003.gguf."
        )
    listed = sum(len(header.tensors) for header in headers)
    if not listed == len(tensors) == first.metadata.get("split.tensors.count", listed):
        raise SetupError(f"The parts of {first.file} do not belong together. {DOWNLOAD_AGAIN}")
    return Header(first.file, first.metadata, tensors)


def parse_header(data: bytes | mmap.mmap, path: Path, size: int) -> Header:
    """`data` is the start of a file of `size` bytes."""
    if data[:8] == b"version ":
        raise SetupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if data[:4] != MAGIC:
        raise SetupError(f"{path} does not begin as a GGUF file does. {DOWNLOAD_AGAIN}")
    reader = _Reader(data, path, size)
    _, version, num_tensors, num_keys = reader.numbers("IIQQ")
    if version not in (2, 3):
        form = f"version {version}" if version & 0xFFFF else "big-endian"
        raise SetupError(
            f"{path} is {form} GGUF, and Tokenmill reads little-endian versions 2 and 3. "
            "Convert the model again."
        )
    reader.limit(num_keys, _MAX_ENTRIES, "metadata keys")
    reader.limit(num_tensors, _MAX_ENTRIES, "tensors")
    metadata = {reader.string(): reader.value() for _ in range(num_keys)}
    entries = [reader.tensor() for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment % 4:
        raise damaged(path, f"its alignment is {alignment!r}")
    data_start = end = -(-reader.position // alignment) * alignment
    tensors = {}
    for name, kind, shape, offset in sorted(entries, key=lambda entry: entry[3]):
        if name in tensors:
            raise damaged(path, f"it lists {name} twice")
        if data_start + offset < end or offset % alignment:
            raise damaged(path, f"{name} overlaps another tensor, or is not aligned")
        tensors[name] = info = GgufTensor(path, kind, shape, data_start + offset)
        end = info.start + info.num_bytes
    if tensors and end > size:
        raise truncated(path, size, end)
    return Header(path, metadata, tensors)


class _Reader:
    def __init__(self, data: bytes | mmap.mmap, path: Path, size: int) -> None:
        self._data, self._path, self._size = data, path, size
        self.position = 0

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self._skip(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def string(self) -> str:
        start = self._skip(*self.numbers("Q"))
        return self._data[start : self.position].decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            (number,) = self.numbers(self._layout(kind))
            # As it was written: 0.6, and not the float32 that is nearest.
            return float(f"{number:.7g}") if _NUMBERS[kind] == "f" else number
        kind, count = self.numbers("IQ")
        start = self.position
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= 1024:
            return list(self.numbers(f"{count}{self._layout(kind)}"))
        else:
            self._skip(count * struct.calcsize(f"<{self._layout(kind)}"))
        return LongArray(kind, count, start, self.position)

    def tensor(self) -> tuple[str, TensorType, tuple[int, ...], int]:
        name, (rank,) = self.string()[:200], self.numbers("I")
        if not 1 <= rank <= 4:
            raise damaged(self._path, f"{name!r} has {rank} dimensions")
        *sizes, number, offset = self.numbers(f"{rank}QIQ")
        if (kind := tensor_types().get(number)) is None:
            raise SetupError(
                f"{name} in {self._path} has the tensor type {number}, which Tokenmill does not "
                "know. Choose a file of another type, such as Q4_K_M or Q8_0."
            )
        if not all(sizes) or sizes[0] % kind.block_size:
            raise damaged(
                self._path, f"{name} has shape {sizes[::-1]}, which {kind.name} cannot hold"
            )
        return name, kind, tuple(reversed(sizes)), offset

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise damaged(self._path, f"it declares {count:,} {what}")

    def _layout(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its metadata has a value of type {kind}")
        return _NUMBERS[kind]

    def _skip(self, count: int) -> int:
        start, self.position = self.position, self.position + count
        if self.position > self._size:
            raise truncated(self._path, self._size, self.position)
        self.limit(self.position, _MAX_HEADER_BYTES, "bytes of metadata")
        if self.position > len(self._data):
            raise IncompleteHeaderError
        return start

    def _skip_strings(self, count: int) -> None:
        self.limit(count, _MAX_STRINGS, "strings in one list")
        data, end, length_at = self._data, self.position, struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):  # Past the end, which `_skip` explains.
            end += 8
        self._skip(end - self.position)
