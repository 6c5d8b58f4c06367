"""A LoRA adapter as the served model: the base model under it, and the files that it overrides."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.errors import SetupError
from tokenmill.hub.files import ADAPTER_CONFIG, CONFIG, SMALL_FILES, TOKENIZERS, matching
from tokenmill.hub.locate import choose_model, find_model

BASE = "base"
"""The folder inside an adapter's that holds its base model, after `tokenmill download`."""

_CURE = "Set TOKENMILL_BASE_MODEL to the model that it adapts."
_TEMPLATES = ["chat_template.*", "additional_chat_templates"]
_TOKENIZER = [
    *TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
]


def is_adapter(folder: Path) -> bool:
    """Not if whole weights are there too, since some trainers have merged it into them."""
    weights = ("model*.safetensors*", "pytorch_model*")
    return (folder / ADAPTER_CONFIG).is_file() and not any(any(folder.glob(w)) for w in weights)


def has_tokenizer(folder: Path) -> bool:
    return bool(_links(folder, TOKENIZERS))


def named_base(config: bytes, adapter: object) -> tuple[str, str | None]:
    """The base model and its revision, as an adapter's config has them."""
    try:
        given = dict(json.loads(config))
    except (ValueError, TypeError):
        raise SetupError(f"The {ADAPTER_CONFIG} of {adapter} is damaged. Save it again.") from None
    if not (name := given.get("base_model_name_or_path")) or not isinstance(name, str):
        raise SetupError(f"The {ADAPTER_CONFIG} of {adapter} names no base model. {_CURE}")
    revision = given.get("revision")
    return name, revision if isinstance(revision, str) and revision else None


def choose_base(adapter: Path, setting: str | None) -> Path | str:
    """Gives an absolute path or a hub id, without using the network."""
    if not setting and (adapter / BASE).is_dir():
        setting = str(adapter / BASE)
    name = setting or named_base((adapter / ADAPTER_CONFIG).read_bytes(), adapter)[0]
    with _explaining(adapter):
        return choose_model(name)


def find_base(adapter: Path, setting: str | None) -> Path:
    """Downloads a hub model that is not cached yet."""
    chosen = choose_base(adapter, setting)
    with _explaining(adapter):
        base = find_model(str(chosen))
        if is_adapter(base):
            raise SetupError(f"{chosen} is an adapter too.")
    return base


@contextmanager
def text_files(adapter: Path, base: Path) -> Iterator[Path]:
    """A folder of links to the base's tokenizer, template and configs, or the adapter's own."""
    own = _links(adapter, [*SMALL_FILES, *_TEMPLATES])
    own.pop(CONFIG, None)
    links = _links(base, [*SMALL_FILES, *_TEMPLATES, "tekken.json"])
    # Two tokenizers' files must not mix, and a file of the base's would hide an inline template.
    replaced = _TOKENIZER if has_tokenizer(adapter) else []
    if _has_template(own):
        replaced = [*replaced, *_TEMPLATES]
    for name in matching(list(links), replaced):
        del links[name]
    with TemporaryDirectory(prefix="tokenmill-") as scratch:
        for name, target in (links | own).items():
            Path(scratch, name).symlink_to(target.absolute())
        yield Path(scratch)


def _links(folder: Path, patterns: list[str]) -> dict[str, Path]:
    return {name: folder / name for name in matching([p.name for p in folder.glob("*")], patterns)}


def _has_template(files: dict[str, Path]) -> bool:
    settings = files.get("tokenizer_config.json")
    is_inline = settings is not None and b'"chat_template"' in settings.read_bytes()
    return is_inline or bool(matching(list(files), _TEMPLATES))


@contextmanager
def _explaining(adapter: Path) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(
            f"{adapter} holds an adapter, and its base model cannot be had. {error} {_CURE}"
        ) from None
