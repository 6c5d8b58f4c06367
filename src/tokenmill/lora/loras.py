"""From a request's `lora` to an adapter that the engine can run, loaded once and kept a while."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakValueDictionary

from cachetools import LRUCache

from tokenmill.backends.machine import free_host_bytes
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.lora.base import Base
from tokenmill.lora.changes import Change
from tokenmill.lora.config import LoraError, quoted
from tokenmill.lora.directory import installed_names, is_installed, subfolder, version_of
from tokenmill.lora.fit import Fit
from tokenmill.lora.reader import LEAST_RANK, bytes_in_float32, read_adapter
from tokenmill.lora.remote import download, is_remote
from tokenmill.lora.saved import SavedAdapter
from tokenmill.lora.served import ServedAdapter, naming_the_adapter
from tokenmill.lora.tokens import why_not_batched
from tokenmill.media.limits import MIB, MediaOptions
from tokenmill.media.shared_work import CheckWanted, SharedWork, Work
from tokenmill.models.protocol import Model, PreparedAdapter
from tokenmill.tokenizer.pretrained import read_chat_templates
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.weights.side_files import GENERATION_CONFIG, read_text

_IDLE_PER_SLOT = 4
_ARCHIVE_SLACK = 64 * MIB
"""Room in an archive for what else a trainer saves, such as the tokenizer."""
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_INSTALL = "Such an adapter cannot be remote: install it in TOKENMILL_LORA_DIR."
_MAX_LISTED = 20
_SIZES_KEPT = 1024
_READ_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class LoraOptions:
    folder: Path
    """The folder has one adapter in each subfolder."""
    max_rank: int = 128
    allow_remote: bool = False
    fetching: MediaOptions = field(default_factory=MediaOptions)
    """Remote adapters follow the images' rules for addresses and the proxy."""
    max_bytes: int | None = None
    """The memory for all loaded adapters. None takes a quarter of what is free."""
    memory_share: float = 1.0
    """This server's share of the free memory, where replicas share a machine."""
    max_expert_rank: int | None = None
    """A lower limit for experts."""
    own_templates: bool = True
    """Whether an adapter in `folder` gets the chat template that it was saved with."""


@dataclass(frozen=True, slots=True, weakref_slot=True)
class LoadedLora:
    """Counts towards the memory limit for as long as anyone holds it."""

    prepared: PreparedAdapter
    digest: bytes
    nbytes: int
    chat_templates: dict[str, str] = field(default_factory=dict, compare=False)
    """The templates that an installed adapter was saved with. A remote one's are never run."""
    generation_config: str = field(default="", compare=False)
    """The text of an installed adapter's own generation_config.json."""


class Loras:
    """Safe on any thread."""

    def __init__(
        self,
        model: Model,
        options: LoraOptions,
        weights: Path | None = None,
        tokenizer: Tokenizer | None = None,
        default: ServedAdapter | None = None,
    ) -> None:
        """`default` is the adapter of requests that name none. Raises `SetupError` for it."""
        self._model, self._options, self._tokenizer = model, options, tokenizer
        self._base = Base(model.info.adapter_shapes, weights, default.overlay if default else None)
        self.changes_the_base = default and default.obstacle
        """Why some of the default adapter is in the weights, where no request can undo it."""
        self._max_bytes = options.max_bytes or free_host_bytes() * options.memory_share / 4
        self._lock = threading.Lock()
        self._recent: LRUCache[str, LoadedLora] = LRUCache(
            _IDLE_PER_SLOT * model.info.num_adapter_slots
        )
        """The last used, by name, so that a replaced adapter's weights go with its last request."""
        self._held: WeakValueDictionary[bytes, LoadedLora] = WeakValueDictionary()
        """Every adapter that is in memory, by name and version."""
        self._sizes: LRUCache[bytes, int] = LRUCache(_SIZES_KEPT)
        """With its size known, an adapter that finds no room is not read again at each retry."""
        # Apart, so that slow downloads hold up no installed adapter.
        self._reads: SharedWork[LoadedLora] = SharedWork("tokenmill-lora", 2, max_bytes=0)
        self._downloads: SharedWork[LoadedLora] = SharedWork("tokenmill-lora-fetch", 4, max_bytes=0)
        self.default = None
        if default and default.in_slot:
            with naming_the_adapter(default.fit.saved.folder):
                self.default = self._load(default.fit.saved, default.in_slot, lambda: None)

    @property
    def description(self) -> str:
        names, slots = self.names(), self._model.info.num_adapter_slots
        if not names and not self._options.allow_remote:
            return ""
        if reason := self._refusal():
            return f"LoRA: an adapter {reason}"
        remote = ", and remote ones" if self._options.allow_remote else ""
        return f"LoRA: {len(names)} in {self._options.folder}{remote}; up to {slots} in one step."

    def names(self) -> list[str]:
        return installed_names(self._options.folder)

    def has_folder(self, name: str) -> bool:
        return subfolder(self._options.folder, name) is not None

    def is_installed(self, name: str) -> bool:
        return is_installed(self._options.folder, name)

    def get(
        self, name: str, cancelled: Callable[[], bool] = lambda: False, scope: bytes = b""
    ) -> LoadedLora:
        """Blocks. Raises `RequestError`, or `CancelledError` once `cancelled` is true.

        Requests share the download of a remote adapter only if their `scope` is equal.
        """
        folder = subfolder(self._options.folder, name)
        if folder is None and not (self._options.allow_remote and is_remote(name)):
            raise self._not_found(name)
        try:
            if reason := self._refusal():
                raise LoraError(reason)
            if folder is None:
                scoped, work = f"{scope.hex()}/{name}", partial(self._download, name)
                return self._get(scoped, scoped.encode(), self._downloads, work, cancelled)
            return self._get_installed(folder, cancelled)
        except LoraError as error:
            raise RequestError(Code.BAD_LORA, f"lora {_shown(name)}{error}") from None
        except (OSError, SetupError):
            detail = f"lora {_shown(name)}needs the model's own files, which cannot be read now."
            raise RequestError(Code.BAD_LORA, detail) from None

    def close(self) -> None:
        self._reads.close()
        self._downloads.close()
        with self._lock:
            self._recent.clear()

    def _get_installed(self, folder: Path, cancelled: Callable[[], bool]) -> LoadedLora:
        """Reads again if the files changed meanwhile, as they may then be of two adapters."""
        read = partial(self._read_installed, folder)
        for _ in range(_READ_ATTEMPTS):
            version = version_of(folder)
            key = folder.name.encode() + b"/" + version
            try:
                loaded = self._get(folder.name, key, self._reads, read, cancelled)
            except LoraError:
                if version_of(folder) == version:
                    raise
            else:
                if version_of(folder) == version:
                    return loaded
        raise LoraError("is still being written. A retry in a moment can help.")

    def _get(
        self,
        name: str,
        key: bytes,
        threads: SharedWork[LoadedLora],
        read: Work[LoadedLora],
        cancelled: Callable[[], bool],
    ) -> LoadedLora:
        def load(check_wanted: CheckWanted) -> LoadedLora:
            loaded = read(check_wanted)
            with self._lock:
                self._recent.pop(name, None)
                self._sizes[key] = loaded.nbytes
                self._make_room(loaded.nbytes)
                return self._held.setdefault(key, loaded)

        with self._lock:
            found = self._held.get(key)
            if not found and key in self._sizes:
                self._make_room(self._sizes[key])
        found = found or threads.get(key, load, cancelled)
        with self._lock:
            self._recent[name] = found
        return found

    def _make_room(self, num_bytes: int) -> None:
        """Whatever their size, there is room for as many as one step may use."""

        def fits() -> bool:
            sizes = [each.nbytes for each in self._held.values()]
            is_few = len(sizes) < self._model.info.num_adapter_slots
            return is_few or sum(sizes) + num_bytes <= self._max_bytes

        while not fits():
            if not self._recent:
                raise RequestError(
                    Code.OVERLOADED,
                    "The adapters of waiting requests fill the memory that is kept for them. "
                    "A retry in a moment can help.",
                )
            self._recent.popitem()

    def _read_installed(self, folder: Path, check_wanted: CheckWanted) -> LoadedLora:
        try:
            templates = read_chat_templates(folder) if self._options.own_templates else {}
            generation = read_text(file) if (file := folder / GENERATION_CONFIG).exists() else ""
        except SetupError:
            raise LoraError(
                f"has a chat template or a {GENERATION_CONFIG} that cannot be read. Save it again."
            ) from None
        fit = self._fit(folder, check_wanted)
        loaded = self._load(fit.saved, fit.changes, check_wanted)
        return replace(loaded, chat_templates=templates, generation_config=generation)

    def _fit(self, folder: Path, check_wanted: CheckWanted) -> Fit:
        fit = Fit(SavedAdapter(folder), self._base, self._options.max_rank, check_wanted)
        if reason := why_not_batched(fit, self._tokenizer):
            raise LoraError(
                f"{reason}, so it cannot share this model with other adapters. Serve it as the "
                "model: give its folder as TOKENMILL_MODEL."
            )
        on_experts = (e.factors for name, e in fit.changes.items() if ".experts." in name)
        rank, room = (
            max((e.rank for e in on_experts if e), default=0),
            self._options.max_expert_rank,
        )
        if room is not None and rank > room:
            raise LoraError(
                f"has rank {rank} on experts, and the GPU has room for the rank {room} of the "
                "adapters that it started with. Install it in TOKENMILL_LORA_DIR, and restart."
            )
        return fit

    def _load(
        self, saved: SavedAdapter, changes: dict[str, Change], check_wanted: CheckWanted
    ) -> LoadedLora:
        adapter = read_adapter(saved, changes, self._base, check_wanted)
        in_float32 = bytes_in_float32(changes, self._base)
        return LoadedLora(self._model.prepare_adapter(adapter), adapter.digest, in_float32)

    def _download(self, name: str, check_wanted: CheckWanted) -> LoadedLora:
        """A stranger's adapter gets the room of one expert a layer, and causes no long read."""
        shapes = {_EXPERT.sub("", module): shape for module, shape in self._base.slots.items()}
        limit = 4 * self._options.max_rank * sum(map(sum, shapes.values())) + _ARCHIVE_SLACK
        with TemporaryDirectory(prefix="tokenmill-lora-") as scratch:
            try:
                download(name, Path(scratch), self._options.fetching, limit, check_wanted)
            except OSError as error:
                raise LoraError(f"could not be stored or unpacked ({error.strerror}).") from None
            fit = self._fit(Path(scratch), check_wanted)
            if fit.saved.config.use_dora or any(e.token_rows for e in fit.changes.values()):
                raise LoraError(
                    f"uses DoRA or trained tokens, for which the model's files are read. {_INSTALL}"
                )
            if bytes_in_float32(fit.changes, self._base, LEAST_RANK) > limit:
                raise LoraError(f"takes over {limit // MIB} MiB once it is loaded. {_INSTALL}")
            return self._load(fit.saved, fit.changes, check_wanted)

    def _refusal(self) -> str | None:
        info = self._model.info
        if self.changes_the_base:
            return (
                "cannot be applied, because the adapter that is served as the model "
                f"{self.changes_the_base}. Serve the base model instead."
            )
        if info.num_adapter_slots and info.adapter_shapes:
            return None
        if not info.adapter_shapes:
            return "cannot share this model with other adapters. Serve it as the model."
        return (
            "cannot be applied, because the server kept no room for adapters. On a GPU it does "
            "so only if TOKENMILL_LORA_DIR exists at its start. Restart it."
        )

    def _not_found(self, name: str) -> RequestError:
        if is_remote(name):
            detail = (
                "lora is a Hub id or a URL, which this server refuses unless "
                "TOKENMILL_ALLOW_REMOTE_LORAS is on."
            )
        elif names := self.names():
            listed = ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED)
            detail = f"lora {_shown(name)}is not installed. This server has {listed}."
        else:
            detail = (
                f"lora {_shown(name)}is not installed, nor is any other. "
                "Each goes in a subfolder of TOKENMILL_LORA_DIR."
            )
        return RequestError(Code.LORA_NOT_FOUND, detail)


def _shown(name: str) -> str:
    """A URL may be signed, and is never quoted."""
    return "" if "://" in name or "?" in name else f"{quoted(name)} "
