"""How a checkpoint is quantized, module by module, and the settings that all tools spell alike."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.formats.packings import Packing

Settings = Mapping[str, Any]
"""A config's `quantization_config`."""

_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "",
)
_PREFIX = re.compile(r"^(?:(?:model|language_model|backbone)\.)*")


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    packing: Callable[[str], Packing | None]
    """Gives the packing of a module whose tensors are quantized, by its name."""
    skips: Callable[[str], bool]
    """Whether the config leaves a module in floats. Once there are files, those decide."""
    quantizes_activations: bool = False
    quantizes_cache: bool = False

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.quantizes_activations:
            notes.append(
                f"This {self.name} checkpoint also describes how to round activations. Its "
                "scales for them are not applied. They keep the back end's own precision, except "
                "where a GPU multiplies FP8 weights by FP8 activations."
            )
        if self.quantizes_cache:
            notes.append(
                "The checkpoint's scales for the KV cache are not applied. The cache has 16 bits, "
                "or 8 with TOKENMILL_KV_CACHE_DTYPE=int8."
            )
        return notes


def unsupported(how: str, others: str = "docs/quantization.md lists them") -> SetupError:
    return SetupError(
        f"The checkpoint is quantized ({how}), which Tokenmill does not read. Use a format that it "
        f"reads ({others}), or the 16-bit checkpoint, which TOKENMILL_QUANTIZE=int8 or int4 "
        "shrinks at load."
    )


def first_match(
    rules: Mapping[re.Pattern[str], Packing | None],
    default: Packing | None,
    matches: Callable[[re.Pattern[str], str], object],
) -> Callable[[str], Packing | None]:
    def packing(module: str) -> Packing | None:
        names = spellings(module)
        return next((rules[key] for name in names for key in rules if matches(key, name)), default)

    return packing


def spellings(module: str) -> Iterator[str]:
    """Tools name a module as their transformers did, which need not be how the files do."""
    yield module
    tail = _PREFIX.sub("", module)
    yield from (prefix + tail for prefix in _PREFIXES)


def is_listed(module: str, patterns: list[str]) -> bool:
    """Whether a list of whole names, parts of names and wildcards names the module."""
    parts = "|".join(re.escape(each).replace(r"\*", ".*") for each in patterns)
    pattern = re.compile(rf"(?:^|\.)(?:{parts})(?:$|\.)")
    return bool(patterns) and any(map(pattern.search, spellings(module)))


def read_group_size(value: Any) -> int | None:
    """-1 and null stand for the whole row."""
    if value is None or value == -1:
        return None
    if not isinstance(value, int) or value < 1:
        raise unsupported(f"with a group size of {value!r}")
    return value


def read_names(value: Any) -> list[str]:
    return [str(each) for each in value or ()]


def read_block(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    num_rows, width = map(read_group_size, value)
    if not (num_rows and width):
        raise unsupported(f"FP8 in blocks of {value}")
    return num_rows, width
