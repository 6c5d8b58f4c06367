"""PEFT's adapter_model.safetensors, as what it changes of each module. Listing reads no weight."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from cachetools import LRUCache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.lora.base import EMBEDDING, HEAD, TABLES, Base, common_name
from tokenmill.lora.changes import Change, Factors, Part
from tokenmill.lora.config import (
    CONFIG,
    MAX_CONFIG_BYTES,
    WEIGHTS,
    LoraConfig,
    LoraError,
    quoted,
    read_config,
)
from tokenmill.lora.stacks import STACK, Stack, find_stacks, whole_experts
from tokenmill.weights.protocol import FLOATS

_MAX_HEADER_BYTES = 8 * 2**20
"""The library parses up to 100 MB of it, and holds the GIL meanwhile."""
_MAX_KEY_CHARS = 1000
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)*(?:base_model\.model\.)?"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|token_adapter)\."
    r"|\.default(?![^.])"
)
"""What peft, DDP, torch.compile and FSDP add to the names of the model that they train."""
_PARTS = {
    ".lora_A.weight": "A",
    ".lora_B.weight": "B",
    ".lora_embedding_A": "A",
    ".lora_embedding_B": "B",
    ".lora_B.bias": "B's bias",
    ".lora_magnitude_vector": "magnitudes",
    ".lora_magnitude_vector.weight": "magnitudes",
    ".trainable_tokens_delta": "tokens",
}
_COPIES = re.compile(r"\.(?:base_layer|modules_to_save|original_module)(?![^.])")
_GATE_AND_UP = re.compile(r"(.*)\.(?:gate_up_proj|input_linear)")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except SafetensorError:
        raise LoraError(
            f"has an {WEIGHTS} that is damaged, unfinished or a Git LFS pointer. Copy it again."
        ) from None
    except OSError as error:
        raise LoraError(f"cannot be read ({error.strerror or 'no access'}).") from None


class SavedAdapter:
    """Every method raises `LoraError`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _explaining():
            self.config = _config_in(folder)
            # Not mapped: a file that is overwritten meanwhile would then end the process.
            self._file = safe_open(_weights_in(folder), "pt", backend="pread")
        self.parts = [
            Part(key, tuple(self._file.get_slice(key).get_shape()))
            for key in self._file.keys()  # noqa: SIM118
        ]
        self._viewed: LRUCache[str, Tensor] = LRUCache(2)
        """The experts' views of one A and one B are read in turn."""

    def read(self, part: Part) -> Tensor:
        key = part.key
        if part.strides:
            if key not in self._viewed:
                self._viewed[key] = self.read(Part(key, ()))
            return self._viewed[key].as_strided(part.shape, part.strides, part.offset).contiguous()
        if (dtype := self._file.get_slice(key).get_dtype()) not in FLOATS:
            raise LoraError(f"stores {quoted(key)} as {dtype}. Save it in 16 or 32 bits.")
        with _explaining():
            tensor: Tensor = self._file.get_tensor(key)
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise LoraError(f"has NaN or infinite values in {quoted(key)}. Its training diverged.")
        return tensor

    def changes(self, base: Base, check_wanted: Callable[[], None]) -> dict[str, Change]:
        """Gives them by `common_name`, for the modules as the base has them."""
        changes: dict[str, Change] = {}
        for module, change in self._listed(base, check_wanted):
            check_wanted()
            for own, each in _as_in_base(module, change, base):
                known = changes.setdefault(own, each)
                if known is not each:
                    changes[own] = _joined(known, each)
        return self._with_tie(changes, base)

    def is_trained(self, change: Change) -> bool:
        """peft also saves tables that it left alone: after a resize, and if they are targets."""
        return change.name.endswith(tuple(self.config.modules_to_save))

    def _listed(self, base: Base, check_wanted: Callable[[], None]) -> Iterator[tuple[str, Change]]:
        """A module may come twice: with its whole tensors and tokens, and with its factors."""
        config, plain, stacked = self.config, dict[str, Factors](), dict[str, Factors]()
        for name, parts in self._by_module().items():
            check_wanted()
            rows = parts.pop("tokens", None)
            if parts.keys() & _PARTS.values():
                (stacked if STACK.fullmatch(name) else plain)[name] = self._factors(name, parts)
            if parts or rows:
                token_ids = config.token_ids(name) if rows else ()
                yield from whole_experts(Change(name, parts, token_ids, rows), base)
        targets: list[tuple[str, Factors | Stack]] = [*plain.items()]
        targets += ((each.name, each) for each in find_stacks(stacked, base, config))
        keys = [config.pattern_key(name) for name, _ in targets]
        stated = config.ranks_and_scales(keys, check_wanted)
        for (name, target), key in zip(targets, keys, strict=True):
            rank, scale = stated[key]
            if target.rank != rank and (isinstance(target, Stack) or len(target.a.shape) == 2):
                raise LoraError(
                    f"has rank {target.rank} for {quoted(name)}, but its {CONFIG} says {rank}, so "
                    "its scale is unknown. Use the config that was saved with these weights."
                )
            if isinstance(target, Stack):
                yield from ((m, Change(name, factors=e)) for m, e in target.by_expert(scale))
            else:
                yield common_name(name), Change(name, factors=replace(target, scale=scale))

    def _by_module(self) -> dict[str, dict[str, Part]]:
        """Sorts the tensors by their module's name in the model that was trained, and by kind."""
        modules: dict[str, dict[str, Part]] = {}
        # Beside a trained table, peft may save two more copies: that one again, and the original.
        for part in sorted(self.parts, key=lambda each: ".modules_to_save." in each.key):
            if len(part.key) > _MAX_KEY_CHARS:
                raise self.config.stranger("holds", part.key)
            if ".original_module." in part.key:
                continue
            name = _WRAPPERS.sub("", part.key)
            if ending := next(filter(name.endswith, _PARTS), None):
                module, kind = name.removesuffix(ending), _PARTS[ending]
            else:
                module, _, kind = name.rpartition(".")
            module = module if STACK.fullmatch(module) else _COPIES.sub("", module)
            is_new = modules.setdefault(module, {}).setdefault(kind, part) is part
            if not is_new and ".modules_to_save." not in part.key:
                raise LoraError(f"holds {quoted(name)} twice. Save one adapter in each folder.")
        return modules

    def _factors(self, name: str, parts: dict[str, Part]) -> Factors:
        """Takes them out of `parts`."""
        a, b, magnitudes, bias = (parts.pop(e, None) for e in ("A", "B", "magnitudes", "B's bias"))
        if not (a and b):
            raise LoraError(f"has only one of lora_A and lora_B for {quoted(name)}.")
        if self.config.use_dora != bool(magnitudes):
            raise LoraError(
                f"has {'no ' * (not magnitudes)}lora_magnitude_vector for {quoted(name)}, against "
                f"use_dora in its {CONFIG}. Use the config that was saved with these weights."
            )
        return Factors(a, b, magnitudes, bias)

    def _with_tie(self, changes: dict[str, Change], base: Base) -> dict[str, Change]:
        """Spells out what a change to one of two tied tables does to the other."""
        if changes.keys().isdisjoint(TABLES) or not base.is_tied:
            return changes
        for module, twin in (TABLES, TABLES[::-1]):
            own, other = changes.get(module) or Change(module), changes.get(twin) or Change(twin)
            table = other.whole.get("weight")
            if table and "weight" not in own.whole and not self.is_trained(other):
                changes[module] = replace(own, whole=own.whole | {"weight": table})
        head, embedding = changes.get(HEAD) or Change(HEAD), changes.get(EMBEDDING)
        if embedding and embedding.token_rows and not self.is_trained(head):
            ids, rows = head.token_ids or embedding.token_ids, head.token_rows
            changes[HEAD] = replace(head, token_ids=ids, token_rows=rows or embedding.token_rows)
        return changes


def _as_in_base(module: str, change: Change, base: Base) -> list[tuple[str, Change]]:
    """Parts a gate from its up, where the base has them apart: in experts, and in GGUF files."""
    fused = _GATE_AND_UP.fullmatch(module)
    gate = base.slots.get(f"{fused[1]}.gate_proj") if fused else None
    if not (fused and gate and change.has_outputs(2 * gate[0])):
        return [(module, change)]
    rows, size = range(2 * gate[0]), gate[0]
    gates, ups = (
        (rows[::2], rows[1::2]) if base.naming.interleaves_experts else (rows[:size], rows[size:])
    )
    return [
        (f"{fused[1]}.gate_proj", change.rows(gates)),
        (f"{fused[1]}.up_proj", change.rows(ups)),
    ]


def _joined(first: Change, second: Change) -> Change:
    if first.factors or not second.factors:
        raise LoraError(
            f"holds {quoted(second.name)} under two names. Save one adapter in each folder."
        )
    return replace(first, factors=second.factors)


def rank_on_experts(folder: Path) -> int:
    """A bound on the experts' ranks, or 0 for an adapter that has none or cannot be read."""
    with suppress(LoraError):
        saved = SavedAdapter(folder)
        if any(".experts." in part.key for part in saved.parts):
            return max([saved.config.r, *saved.config.rank_pattern.values()])
    return 0


def _config_in(folder: Path) -> LoraConfig:
    if not (folder / CONFIG).is_file():
        raise LoraError(f"has no {CONFIG}. Save it with peft's `save_pretrained`.")
    with (folder / CONFIG).open("rb") as file:
        return read_config(file.read(MAX_CONFIG_BYTES))


def _weights_in(folder: Path) -> Path:
    if not (folder / WEIGHTS).is_file():
        raise LoraError(
            f"has no {WEIGHTS}, and only safetensors are read. "
            "Load it with peft, and write it out with `save_pretrained`."
        )
    with (folder / WEIGHTS).open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    if _MAX_HEADER_BYTES < header_bytes < (folder / WEIGHTS).stat().st_size:
        raise LoraError(f"lists far more tensors in its {WEIGHTS} than a model has projections.")
    return folder / WEIGHTS
