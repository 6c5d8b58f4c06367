"""A model's repository on the Hugging Face Hub, or on a mirror of it.

`snapshot_download` would need a tree listing, which some mirrors lack, and over plain HTTP it
checks no sums. So the library fetches one file at a time, and each is checked here.
"""

import hashlib
import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from tokenmill.errors import SetupError
from tokenmill.hub import files
from tokenmill.hub.failures import CONNECT_SECONDS, REFUSALS, require_network, retried
from tokenmill.hub.files import ADAPTER_CONFIG, CONFIG, SHARD_INDEX, SINGLE_FILE
from tokenmill.hub.gguf_files import choose_gguf
from tokenmill.hub.names import ModelId
from tokenmill.tokenizer.gguf import check_tokenizer
from tokenmill.weights.gguf.companions import TEMPLATE, Companions, gguf_models
from tokenmill.weights.gguf.header import (
    IncompleteHeaderError,
    is_gguf,
    parse_header,
    part_names,
    read_header,
)

_PARALLEL_FILES = 8
_FIRST_HEADER_BYTES = 1 << 16
_HASH_BY_DIGITS = {40: hashlib.sha1, 64: hashlib.sha256}

log = logging.getLogger(__name__)


class Repository:
    """One commit of a model. Use it within `explaining_failures`."""

    def __init__(self, model: ModelId) -> None:
        """Refuses a repository that lacks the files of a model."""
        self.model = model
        require_network()
        api = HfApi()
        timeout = httpx2.Timeout(constants.HF_HUB_ETAG_TIMEOUT, connect=CONNECT_SECONDS)
        options: dict[str, Any] = {"repo_id": model.repository, "revision": model.revision}
        page = retried(partial(api.model_info, timeout=timeout, **options))  # type: ignore[arg-type]
        names = [file.rfilename for file in page.siblings or ()]
        names = names or retried(partial(api.list_repo_files, **options))
        self.names = [name for name in names if not {"", ".."} & set(name.split("/"))]
        self._refused: set[str] = set()
        self._metadata, self.read = cache(self._ask_about), cache(self._read)
        # A mirror's page for a model can name a commit that it lacks. A file names one it has.
        self.commit = model.revision or "main"
        first = files_to_fetch(model, self.names, None)[0]
        self.commit = self._metadata(first).commit_hash or self.commit
        self.needed = files_to_fetch(model, self.names, self.read)
        self.is_adapter = first == ADAPTER_CONFIG
        if ADAPTER_CONFIG in self.needed[1:]:
            log.warning("%s has an adapter beside its weights: see TOKENMILL_ADAPTER.", model)

    def describe_in(self, folder: Path, headers: bool = False) -> Path:
        """Writes the configs, or a GGUF file's header, and gives what stands for the model.

        The `headers` of safetensors files are what an adapter is checked against.
        """
        if self.needed[0].endswith(".gguf"):
            for name in part_names(self.needed[0]):
                retried(partial(self._fetch_header, name, folder / name))
            for name in self._mmprojs():
                self._unless_refused(name, partial(self._fetch_header, name, folder / name))
            return folder / self.needed[0]
        configs = [ADAPTER_CONFIG] if self.is_adapter else [CONFIG, *files.QUANTIZATION_CONFIGS]
        if not self.is_adapter and files.matching(self.needed, files.POOLING_CONFIGS):
            configs += [*files.POOLING_CONFIGS, "tokenizer_config.json"]
        if headers:
            configs += [ADAPTER_CONFIG, SHARD_INDEX]
            fetches = (
                partial(self._fetch_header, name, folder / name)
                for name in files.matching(self.needed, ["*.safetensors"])
            )
            with ThreadPool(_PARALLEL_FILES) as pool:
                pool.map(retried, fetches)
        for name in files.matching(self.needed, configs):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(self.read(name))
        return folder

    def check_servable(self, backend: Any = None) -> None:
        """Refuses a model by its configs. With a `backend`, also one that its device cannot run.

        For a GGUF model, this settles which of the files that go with it are `needed`.
        """
        from tokenmill.backends.protocol import BackendOptions
        from tokenmill.models.loader import check_config  # It imports torch.
        from tokenmill.models.options import ModelOptions

        options = ModelOptions(BackendOptions(name=backend)) if backend else None
        if not self.is_adapter:
            with TemporaryDirectory() as scratch:
                try:
                    check_config(path := self.describe_in(Path(scratch)), options)
                    if is_gguf(path):
                        check_tokenizer(read_header(path))
                        self._choose_companions(path, Path(scratch))
                except SetupError as error:
                    reason = str(error).replace(scratch, name := self.model.repository)
                    raise SetupError(
                        f"{name} cannot be served, so its weights were not fetched. {reason}"
                    ) from None
        # A mirror may serve a model's small files, and refuse its weights.
        with ThreadPool(_PARALLEL_FILES) as pool:
            pool.map(self._metadata, self.needed)

    def _mmprojs(self) -> list[str]:
        return [] if self.model.alone else Companions(self.names, self.needed[0]).mmprojs

    def _unless_refused(self, name: str, request: Callable[[], object]) -> None:
        """A model serves without such a file. A passing fault is raised, since it has a cure."""
        try:
            retried(request)
        except HfHubHTTPError as error:
            if (status := error.response.status_code) not in REFUSALS:
                raise
            self._refused.add(name)
            log.warning(
                "%s comes without %s, which is refused (HTTP %d).", self.model, name, status
            )

    def _choose_companions(self, path: Path, folder: Path) -> None:
        """Forgets each mmproj file that set-up would not use, so that it is never fetched.

        What was refused stays among the `names`, and a later start asks for it again.
        """
        from tokenmill.models.vision.family import NoVisionError
        from tokenmill.models.vision.loader import NO_MMPROJ, plan_mmproj

        for name in files.matching(self.needed, [f"*{TEMPLATE}"]):
            self._unless_refused(name, partial(self._ask_about, name))
        unused = set(self._mmprojs())
        try:
            unused.discard(plan_mmproj(path).path.relative_to(folder).as_posix())
        except NoVisionError as reason:
            unused -= self._refused
            if str(reason) != NO_MMPROJ:
                log.warning("%s will take no images: %s.", self.model, reason)
        self.names = [name for name in self.names if name not in unused]
        offered = [name for name in self.names if name not in self._refused]
        self.needed = files_to_fetch(self.model, offered, None)

    def size_of(self, name: str) -> int:
        return self._metadata(name).size or 0

    def is_intact(self, name: str, path: Path) -> bool:
        """A file's ETag is the hash of its content, or of that with Git's prefix."""
        if not path.is_file():
            return False
        expected, size = self._metadata(name), path.stat().st_size
        if expected.size not in (None, size):
            return False
        if (kind := _HASH_BY_DIGITS.get(len(expected.etag or ""))) is None:
            return True
        for prefix in (b"", b"blob %d\0" % size):
            with path.open("rb") as content:
                if hashlib.file_digest(content, kind(prefix).copy).hexdigest() == expected.etag:
                    return True
        return False

    def fetch(self, names: list[str], folder: Path | None) -> None:
        """Downloads into `folder`, or else into Hugging Face's cache."""
        # Unlike an executor's, these threads do not hold up Ctrl-C.
        with ThreadPool(_PARALLEL_FILES) as pool:
            pool.map(partial(self._fetch, folder=folder), names, 1)

    def _fetch(self, name: str, folder: Path | None) -> Path:
        options: dict[str, Any] = {"revision": self.commit, "local_dir": folder}
        get = partial(hf_hub_download, self.model.repository, name, tqdm_class=_Progress, **options)
        for is_second_try in (False, True):
            try:
                path = Path(str(retried(partial(get, force_download=is_second_try))))
            except httpx2.TransportError as error:
                raise SetupError(
                    f"The download of {name} was cut off ({type(error).__name__}). "
                    "Run the command again, and it resumes with that file."
                ) from None
            if self.is_intact(name, path):
                return path
            path.resolve().unlink()
            path.unlink(missing_ok=True)  # In the cache, it was a link.
        raise SetupError(f"{name} arrived damaged, twice. Run the command again.")

    def _read(self, name: str) -> bytes:
        with TemporaryDirectory() as scratch:
            return self._fetch(name, Path(scratch)).read_bytes()

    def _url(self, name: str) -> str:
        return hf_hub_url(self.model.repository, name, revision=self.commit)

    def _ask_about(self, name: str) -> HfFileMetadata:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return retried(partial(get_hf_file_metadata, self._url(name), timeout=timeout))

    def _fetch_header(self, name: str, path: Path) -> None:
        """Writes a file of the true size, with a hole where the weights would be."""
        size, data, wanted = self.size_of(name), bytearray(), _FIRST_HEADER_BYTES
        get = partial(get_session().stream, "GET", timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        while True:
            wanted = min(wanted, size)
            span = {"Range": f"bytes={len(data)}-{wanted - 1}"}
            with get(self._url(name), headers=headers | span) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:  # A mirror that knows no ranges.
                    data.clear()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= wanted:
                        break
            if len(data) < wanted:
                raise SetupError(f"The start of {name} did not arrive. Run the command again.")
            if name.endswith(".safetensors"):
                # The header follows its length. One that is longer than the file is damaged.
                if not len(data) < 8 + int.from_bytes(data[:8], "little") <= size:
                    break
            elif _has_header(bytes(data), path, size):
                break
            wanted *= 4
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as output:
            output.write(data)
            output.truncate(size)


def _has_header(data: bytes, path: Path, size: int) -> bool:
    """Whether these first bytes of a GGUF file are all that its reader needs, if only to refuse."""
    try:
        parse_header(data, path, size)
    except IncompleteHeaderError:
        return False
    except SetupError:
        pass
    return True


def files_to_fetch(
    model: ModelId, names: list[str], read: Callable[[str], bytes] | None
) -> list[str]:
    """Chooses among a repository's files. First comes a GGUF's first part, or else a config.

    Without `read`, which gives a file's content, the shards are left out.
    """
    place = model.repository
    has_others = {SINGLE_FILE, SHARD_INDEX, ADAPTER_CONFIG} & set(names)
    if model.tag or (gguf_models(names) and not has_others):
        parts = choose_gguf(names, model.tag, place)
        companions = Companions([] if model.alone else names, parts[0])
        template = companions.find(TEMPLATE) if companions.is_alone else None
        return [*parts, *companions.mmprojs[:1], *filter(None, [template])]
    if files.is_bare_adapter(names):
        return files.adapter_files(names, place)
    needed = sorted(files.needed_files(names), key=lambda name: name != CONFIG)
    if CONFIG not in needed or not {SINGLE_FILE, SHARD_INDEX} & set(needed):
        raise SetupError(
            f"{place} does not have both {CONFIG} and safetensors weights ({SINGLE_FILE}, or "
            f"{SHARD_INDEX}), or a GGUF file. Choose one that has; transformers' `save_pretrained` "
            "converts PyTorch .bin checkpoints."
        )
    if read and SHARD_INDEX in needed:
        shards = files.shards_in(read(SHARD_INDEX), place)
        if missing := [name for name in shards if name not in names]:
            raise SetupError(
                f"The {SHARD_INDEX} of {place} names {missing[0]}, which the repository lacks. "
                "Choose another revision or repository."
            )
        needed += [name for name in shards if name not in needed]
    return needed + files.matching(names, [ADAPTER_CONFIG, files.ADAPTER_WEIGHTS])


class _Progress(tqdm):
    """Shows on a terminal only. Some of the library's own bars would fill a log too."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # Cog replaces stderr with an object that need not be a whole file.
        if not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
            options["disable"] = True
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]
