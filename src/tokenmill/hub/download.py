"""Fills a folder with a model, in Hugging Face's plain layout.

Files gather in a staging folder, where a later run finds those that are whole. They move into
place when all have passed their checksums, and `config.json`, or the first GGUF file, moves last,
so a folder that has one holds a whole model.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.adapters import explaining_base, named_base
from tokenmill.hub.failures import explaining_failures
from tokenmill.hub.files import ADAPTER_CONFIG, BASE, CONFIG, DRAFT, EXTRA, RECEIPT, STAGING
from tokenmill.hub.gguf_files import files_in
from tokenmill.hub.names import ModelId, Receipt, read_receipt
from tokenmill.hub.repository import Repository
from tokenmill.weights.gguf.companions import gguf_models


def download(
    model: str,
    revision: str | None,
    folder: Path,
    base_model: str | None = None,
    draft_model: str | None = None,
    check_adapter: Callable[[bytes, str], None] = lambda config, name: None,
    extra_models: Sequence[str] = (),
) -> None:
    """An adapter's base, a draft model and extra models go into subfolders.

    `base_model` replaces the one that an adapter names. `check_adapter` may refuse its config.
    """
    repository = _servable(model, revision)
    beside: dict[str, tuple[str, Repository]] = {}
    if repository.is_adapter:
        with explaining_failures(model):
            config = repository.read(ADAPTER_CONFIG)
        check_adapter(config, model)
        base, base_revision = (base_model, None) if base_model else named_base(config, model)
        with explaining_base(model, "Give --base-model"):
            beside[BASE] = base, _servable(base, base_revision, "is an adapter too.")
    elif base_model:
        raise SetupError(f"{model} is a whole model, so it takes no --base-model.")
    if draft_model:
        complaint = "is a LoRA adapter, so it cannot be a draft model."
        beside[DRAFT] = draft_model, _servable(draft_model, None, complaint, alone=True)
    for number, name in enumerate(extra_models, 1):
        beside[f"{EXTRA}/{number}"] = name, _extra(name)
    _fill(folder, model, repository, beside)


def _servable(
    model: str, revision: str | None, if_adapter: str = "", alone: bool = False
) -> Repository:
    model_id = ModelId.parse(model, revision, alone)
    with explaining_failures(model_id.repository):
        repository = Repository(model_id)
        if if_adapter and repository.is_adapter:
            raise SetupError(f"{model} {if_adapter}")
        repository.check_servable()
    return repository


def _extra(model: str) -> Repository:
    from tokenmill.models.checkpoint import read_config  # These import torch.
    from tokenmill.models.pooling.recipe import is_pooling

    repository = _servable(model, None, complaint := "is no embedder or reranker.", alone=True)
    with TemporaryDirectory() as scratch, explaining_failures(repository.model.repository):
        if not is_pooling(path := repository.describe_in(Path(scratch)), read_config(path)):
            raise SetupError(f"{model} {complaint}")
    return repository


def _fill(
    folder: Path, model: str, repository: Repository, beside: dict[str, tuple[str, Repository]]
) -> None:
    staging, names = folder / STAGING, repository.needed
    with explaining_failures(repository.model.repository):
        kept = {name for name in names if repository.is_intact(name, folder / name)}
        outdated = _outdated_files(folder, kept, names)
        staging.mkdir(parents=True, exist_ok=True)
        # The library never continues the unfinished file of a run that was killed.
        shutil.rmtree(staging / ".cache", ignore_errors=True)
        wanted = [name for name in names if name not in kept]
        repository.fetch([n for n in wanted if not repository.is_intact(n, staging / n)], staging)

        extras = (f"{EXTRA}/{path.name}" for path in folder.glob(f"{EXTRA}/*"))
        for name in dict.fromkeys([BASE, DRAFT, *extras, *beside]):
            if name in beside:
                _fill(folder / name, *beside[name], {})
            else:
                _remove_download(folder / name)

        last = names[0]
        if last in kept:
            (staging / last).parent.mkdir(parents=True, exist_ok=True)
            (folder / last).replace(staging / last)
        for name in sorted(outdated, key=lambda name: (name not in (CONFIG, ADAPTER_CONFIG), name)):
            (folder / name).unlink()
            if "/" in name:
                with suppress(OSError):  # The subfolder holds more.
                    (folder / name).parent.rmdir()
        receipt = Receipt(model=model, commit=repository.commit, files=names)
        (folder / RECEIPT).write_text(json.dumps(receipt, indent=2))
        for name in [*(name for name in wanted if name != last), last]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        shutil.rmtree(staging)


def _remove_download(folder: Path) -> None:
    """Leaves whatever came another way."""
    if not (receipt := read_receipt(folder)):
        return
    for name in receipt["files"]:
        (folder / name).unlink(missing_ok=True)
    (folder / RECEIPT).unlink()
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):  # It is a file, or holds one.
            path.rmdir()


def _outdated_files(folder: Path, kept: set[str], names: list[str]) -> set[str]:
    """Files of an earlier download. Refuses to touch a model that came another way."""
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    downloaded = set(receipt["files"] if (receipt := read_receipt(folder)) else ())
    shards = files.matching([n for n in present if "/" not in n], ["model*-of-*.safetensors"])
    in_the_way = present & {*names, *files.needed_files(sorted(present)), *shards}
    in_the_way |= present & {ADAPTER_CONFIG, files.ADAPTER_WEIGHTS}
    if CONFIG not in names:
        ggufs = {name for name in gguf_models(files_in(folder)) if not name.startswith(f"{BASE}/")}
        in_the_way |= present & ggufs
    if foreign := in_the_way - kept - downloaded:
        raise SetupError(
            f"{folder} holds model files that `tokenmill download` did not put there "
            f"({', '.join(sorted(foreign))}). Move them away first."
        )
    return (present & downloaded) - kept
