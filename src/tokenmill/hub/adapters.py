"""A LoRA adapter as the served model: the base model under it, and the files that it overrides."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.files import ADAPTER_CONFIG, BASE, is_bare_adapter, matching
from tokenmill.hub.locate import find_model, folder_or_hub_id
from tokenmill.weights.side_files import unreadable

_UNSLOTH_4_BITS = re.compile(r"(unsloth/.+?)(?:-unsloth)?-bnb-4bit", re.IGNORECASE)

log = logging.getLogger(__name__)


def is_adapter(folder: Path) -> bool:
    return is_bare_adapter([path.name for path in folder.glob("*")])


def has_tokenizer(folder: Path) -> bool:
    return bool(_links(folder, files.TOKENIZERS))


def named_base(config: bytes, adapter: object) -> tuple[str, str | None]:
    """The base model and its revision, as an adapter's config has them."""
    try:
        given = dict(json.loads(config))
    except (ValueError, TypeError, RecursionError):
        raise SetupError(f"The {ADAPTER_CONFIG} of {adapter} is damaged. Save it again.") from None
    if not (name := given.get("base_model_name_or_path")) or not isinstance(name, str):
        raise SetupError(
            f"The {ADAPTER_CONFIG} of {adapter} has no base_model_name_or_path. Name the model "
            "that it adapts in TOKENMILL_BASE_MODEL, or for a download in --base-model."
        )
    if match := _UNSLOTH_4_BITS.fullmatch(name):
        _warn_of_other_copy(name, match[1])
        return match[1], None
    revision = given.get("revision")
    # Older releases of Unsloth sign their name there, and no repository has that branch.
    return name, revision if isinstance(revision, str) and revision not in ("", "unsloth") else None


def choose_base(adapter: Path, setting: str | None) -> Path | str:
    """Gives an absolute path or a hub id, without using the network."""
    if not setting and (adapter / BASE).is_dir():
        setting = str(adapter / BASE)
    name = setting or _named_in(adapter)[0]
    with explaining_base(adapter):
        return folder_or_hub_id(name, "TOKENMILL_BASE_MODEL" if setting else ADAPTER_CONFIG)


def find_base(adapter: Path, setting: str | None, find: Callable[..., Path] = find_model) -> Path:
    """By default it downloads a hub model that is not cached yet."""
    chosen = choose_base(adapter, setting)
    is_named = isinstance(chosen, str) and not setting
    revision = _named_in(adapter)[1] if is_named else None
    with explaining_base(adapter):
        base = find(str(chosen), revision=revision)
        if is_adapter(base):
            raise SetupError(f"{chosen} is an adapter too.")
    return base


@contextmanager
def explaining_base(adapter: object, cure: str = "Set TOKENMILL_BASE_MODEL") -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(
            f"{adapter} holds an adapter, and its base model cannot be had. {error} "
            f"{cure} to use another copy of that model."
        ) from None


@contextmanager
def text_files(adapter: Path, base: Path) -> Iterator[Path]:
    """A folder of links to the base's tokenizer and configs, or the adapter's own."""
    own = _links(adapter, files.SMALL_FILES)
    own.pop(files.CONFIG, None)
    links = _links(base, [*files.SMALL_FILES, files.TEKKEN])
    # Two tokenizers' files must not mix.
    for name in matching(list(links), files.TOKENIZER_FILES if has_tokenizer(adapter) else []):
        del links[name]
    with TemporaryDirectory(prefix="tokenmill-") as scratch:
        for name, target in (links | own).items():
            Path(scratch, name).symlink_to(target.absolute())
        yield Path(scratch)


@cache
def _warn_of_other_copy(named: str, served: str) -> None:
    log.warning(
        "Using %s, from which the adapter's bitsandbytes base was made. To serve it in 4 bits, as "
        "it was trained, name %s in TOKENMILL_BASE_MODEL or --base-model.",
        served,
        named,
    )


def _named_in(adapter: Path) -> tuple[str, str | None]:
    try:
        return named_base((adapter / ADAPTER_CONFIG).read_bytes(), adapter)
    except OSError as error:
        raise unreadable(adapter / ADAPTER_CONFIG, error) from None


def _links(folder: Path, patterns: list[str]) -> dict[str, Path]:
    return {name: folder / name for name in matching([p.name for p in folder.glob("*")], patterns)}
