"""Which model to serve, and the folder or GGUF file that holds it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.files import ADAPTER_CONFIG, BASE, CONFIG, DRAFT, EXTRA, RECEIPT, STAGING
from tokenmill.hub.gguf_files import choose_gguf, files_in, split_tag
from tokenmill.hub.names import ModelId
from tokenmill.weights.gguf.companions import gguf_models
from tokenmill.weights.gguf.header import MAGIC, part_names

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WEIGHTS = Path("weights")
_COMPANIONS = {"loras", DRAFT, EXTRA, "lost+found"}
"""These may be in `weights/` while the default model is served."""
_SIGNS_OF_A_DOWNLOAD = {STAGING, RECEIPT, ".cache"}

log = logging.getLogger(__name__)


def choose_model(setting: str | None, cog_weights: str | None = None) -> Path | str:
    """Gives an absolute path or a hub id, without using the network."""
    if setting:
        is_variable = setting == os.environ.get("TOKENMILL_MODEL")
        return folder_or_hub_id(setting, "TOKENMILL_MODEL" if is_variable else "The model argument")
    if cog_weights:
        return folder_or_hub_id(cog_weights, "Cog's weights argument (COG_WEIGHTS)")
    # Serving the default model in place of whatever weights/ holds would hide a fault.
    if not os.path.lexists(WEIGHTS) or _contents(WEIGHTS) == []:
        return DEFAULT_MODEL
    folder = WEIGHTS
    while len(inside := _contents(folder) or []) == 1 and inside[0].is_dir():
        if inside[0].name in _SIGNS_OF_A_DOWNLOAD:
            break
        folder = inside[0]
    models = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
    if (others := set(models) - _COMPANIONS - {BASE, STAGING}) and not any(
        (folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG, RECEIPT)
    ):
        raise SetupError(
            f"{folder.absolute()} holds more than one thing, among them the model {min(others)}. "
            "Name the one to serve in TOKENMILL_MODEL."
        )
    return _model_folder(folder)


def find_model(
    setting: str | None,
    cog_weights: str | None = None,
    revision: str | None = None,
    backend: str | None = None,
    alone: bool = False,
) -> Path:
    """Gives a model's or an adapter's folder, or a GGUF file. Downloads what is not cached yet.

    With the name of a `backend`, a model that its device cannot run is refused before that.
    For `alone`, see `ModelId`.
    """
    model = choose_model(setting, cog_weights)
    if isinstance(model, Path):
        return model
    # Slow to import, and a folder has no use for it.
    from tokenmill.hub.cache import cached_model

    return cached_model(ModelId.parse(model, revision, alone), backend)


@contextmanager
def model_without_weights(
    setting: str | None, revision: str | None = None, headers: bool = False
) -> Iterator[Path]:
    """As `find_model`, but a hub model that is not cached is only outlined. See `describe_in`."""
    model = choose_model(setting)
    if isinstance(model, Path):
        yield model
        return
    from tokenmill.hub.cache import without_weights

    with without_weights(ModelId.parse(model, revision), headers) as path:
        yield path


def is_outline(path: Path) -> bool:
    return any(part.startswith(files.OUTLINE) for part in path.parts)


def folder_or_hub_id(name: str, source: str) -> Path | str:
    """`source` is where the name was given, as a sentence's subject."""
    if "://" in name:
        # The URL stays out of the message: it may be signed.
        raise SetupError(
            f"{source} is a URL. Give a Hugging Face model id such as {DEFAULT_MODEL}, or a folder."
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    if path.is_dir():
        return _model_folder(path)
    if path.exists():
        if _is_gguf_file(path):
            return path.absolute().with_name(part_names(path.name)[0])
        raise SetupError(
            f"{source} names the file {path}. Give the folder that holds {CONFIG}, or a GGUF file."
        )
    place, tag = split_tag(str(path))
    if tag and (folder := Path(place).absolute()).is_dir():
        return folder / choose_gguf(files_in(folder), tag, place)[0]
    repository = ModelId.parse(name).repository
    if name.startswith(("/", ".", "~")) or repository.count("/") > 1 or place.endswith(".gguf"):
        kind = "file" if place.endswith(".gguf") else "folder"
        raise SetupError(
            f"{source} names the {kind} {Path(place).absolute()}, which does not exist."
        )
    return name


def _contents(folder: Path) -> list[Path] | None:
    """What might be a model, or a part of one. None if `folder` cannot be listed."""
    try:
        return [
            path
            for path in folder.iterdir()
            if path.name in _SIGNS_OF_A_DOWNLOAD
            or not (path.name.startswith((".", "README")) or path.name in _COMPANIONS)
        ]
    except OSError:
        return None


def _is_gguf_file(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if path.suffix == ".gguf":
        return path.is_file()
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _model_folder(folder: Path) -> Path:
    folder = folder.absolute()
    names, is_cut_off = [path.name for path in folder.glob("*")], (folder / STAGING).exists()
    if not files.is_bare_adapter(names):
        has_config = (folder / CONFIG).is_file()
        # Repositories of GGUF files often keep the original's config.json.
        has_safetensors = has_config and {files.SINGLE_FILE, files.SHARD_INDEX} & set(names)
        ggufs = [] if has_safetensors else files_in(folder)
        first_files = [name for name in gguf_models(ggufs) if name in ggufs or not is_cut_off]
        if has_config or first_files:
            if is_cut_off:
                log.warning("A download into %s did not finish. Serving the earlier model.", folder)
            return folder / choose_gguf(ggufs, None, folder)[0] if first_files else folder
    elif not is_cut_off:  # A download replaces an adapter's base first, so the two might not match.
        files.adapter_files(names, folder)
        return folder
    if is_cut_off:
        raise SetupError(
            f"The download into {folder} did not finish. Run `tokenmill download` again, "
            f"and it resumes; or delete {folder / STAGING}."
        )
    found = ", ".join(sorted(path.name for path in _contents(folder) or ())[:10]) or "nothing"
    raise SetupError(
        f"{folder} holds no model: it has no {CONFIG} and no GGUF file, but {found}. Name a folder "
        "in Hugging Face's format in TOKENMILL_MODEL, or fill weights/ with `tokenmill download`."
    )
