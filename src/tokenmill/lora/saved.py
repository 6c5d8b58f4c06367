"""PEFT's adapter_model.safetensors, as what it changes of each module. Listing reads no weight."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.lora.base import EMBEDDING, HEAD, TABLES, Base, Shape, common_name
from tokenmill.lora.config import (
    CONFIG,
    MAX_CONFIG_BYTES,
    MERGE,
    WEIGHTS,
    LoraConfig,
    LoraError,
    quoted,
    read_config,
)
from tokenmill.weights.protocol import FLOATS

_MAX_HEADER_BYTES = 8 * 2**20
"""The library parses up to 100 MB of it, and holds the GIL meanwhile."""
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
_STACK = re.compile(r"(.*\.experts)(?:\.base_layer)*")
"""Each further parameter of a module's that is targeted wraps those before it."""


@dataclass(frozen=True, slots=True)
class Factors:
    """Where A and B are in the file. Strings are its keys."""

    a: str
    b: str
    shape: Shape
    rank: int
    scale: float = 1.0
    is_embedding: bool = False
    magnitudes: str | None = None
    bias: str | None = None
    expert: int | None = None
    """Its place in factors that are stacked, and then its rows in those of a gate and an up."""
    rows: range | None = None
    is_swapped: bool = False
    """Before 0.19.1, peft took most stacks' outputs for their inputs."""


@dataclass(frozen=True, slots=True)
class Change:
    """Whole tensors replace the base's, then tokens' rows do, and then the factors apply."""

    name: str
    """The module's, in the model that was trained."""
    whole: dict[str, str] = field(default_factory=dict)
    """The keys of `weight`, `bias` and the like."""
    token_ids: tuple[int, ...] = ()
    token_rows: str | None = None
    factors: Factors | None = None
    other_rows: tuple[int, ...] = ()
    """Once that is known, the rows in which a whole table is not the base's."""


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
        self.keys: list[str] = self._file.keys()
        self._stacks: dict[str, Tensor] = {}
        """The factors of the last stacks of experts, by expert."""

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(key).get_shape())

    def read(self, key: str) -> Tensor:
        if (dtype := self._file.get_slice(key).get_dtype()) not in FLOATS:
            raise LoraError(f"stores {quoted(key)} as {dtype}. Save it in 16 or 32 bits.")
        with _explaining():
            tensor: Tensor = self._file.get_tensor(key)
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise LoraError(f"has NaN or infinite values in {quoted(key)}. Its training diverged.")
        return tensor

    def read_factors(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """A `[rank, in]` and B `[out, rank]`."""
        if factors.expert is None or factors.rows is None:
            return self.read(factors.a), self.read(factors.b)
        if factors.a not in self._stacks:
            a, b = self.read(factors.a), self.read(factors.b)
            self._stacks = dict(list(self._stacks.items())[-2:]) | {
                factors.a: a.unflatten(0, (-1, factors.rank)),
                factors.b: b.unflatten(1, (factors.rank, -1)).permute(2, 0, 1).contiguous(),
            }
        a, b = (self._stacks[key][factors.expert] for key in (factors.a, factors.b))
        a, b = (b.T, a.T) if factors.is_swapped else (a, b)
        return a, b[factors.rows.start : factors.rows.stop : factors.rows.step]

    def changes(self, base: Base, check_wanted: Callable[[], None]) -> dict[str, Change]:
        """By `common_name`. What a table's tie implies for the other is spelled out."""
        parts, changes = self._sort_keys(), dict[str, Change]()

        def put(module: str, name: str, **fields: object) -> None:
            known = changes.get(module) or Change(name)
            if any(getattr(known, each) for each in fields):
                raise _under_two_names(module)
            changes[module] = replace(known, **fields)  # type: ignore[arg-type]

        targets: dict[str, tuple[str, Factors]] = {}
        for name, keys in parts.items():
            check_wanted()
            module = common_name(name)
            if rows := keys.pop("tokens", None):
                put(module, name, token_rows=rows, token_ids=self.config.token_ids(name))
            if keys.keys() & _PARTS.values():
                factors = self._factors(name, keys)
                target, factors = self._in_stack(name, factors, base) or (name, factors)
                if (key := self.config.pattern_key(target)) in targets:
                    raise _under_two_names(target)
                targets[key] = target, factors
            if keys:
                put(module, name, whole=keys)
        for key, (rank, scale) in self.config.ranks_and_scales(targets, check_wanted).items():
            name, factors = targets[key]
            if factors.rank != rank and len(self.shape(factors.a)) == 2:
                raise LoraError(
                    f"has rank {factors.rank} for {quoted(name)}, but its {CONFIG} says {rank}, so "
                    "its scale is unknown. Use the config that was saved with these weights."
                )
            for module, each in _by_expert(name, replace(factors, rank=rank, scale=scale), base):
                put(module, name, factors=each)
        return self._with_tie(changes, base)

    def is_trained(self, change: Change) -> bool:
        """peft also saves tables that it left alone: after a resize, and if they are targets."""
        return change.name.endswith(tuple(self.config.modules_to_save))

    def _sort_keys(self) -> dict[str, dict[str, str]]:
        """By the module's name in the model that was trained, and then by the part."""
        modules: dict[str, dict[str, str]] = {}
        # Beside a trained table, peft may save two more copies: that one again, and the original.
        for key in sorted(self.keys, key=lambda key: ".modules_to_save." in key):
            name = _WRAPPERS.sub("", key)
            if ending := next(filter(name.endswith, _PARTS), None):
                module, part = name.removesuffix(ending), _PARTS[ending]
            else:
                module, _, part = name.rpartition(".")
            module = module if _STACK.fullmatch(module) else _COPIES.sub("", module)
            if ".original_module." in key:
                continue
            is_new = modules.setdefault(module, {}).setdefault(part, key) == key
            if not is_new and ".modules_to_save." not in key:
                raise LoraError(f"holds {quoted(name)} twice. Save one adapter in each folder.")
        return modules

    def _factors(self, name: str, keys: dict[str, str]) -> Factors:
        """Takes their keys out."""
        a, b, magnitudes, bias = (keys.pop(e, None) for e in ("A", "B", "magnitudes", "B's bias"))
        if not (a and b):
            raise LoraError(f"has only one of lora_A and lora_B for {quoted(name)}.")
        if self.config.use_dora != bool(magnitudes):
            raise LoraError(
                f"has {'no ' * (not magnitudes)}lora_magnitude_vector for {quoted(name)}, against "
                f"use_dora in its {CONFIG}. Use the config that was saved with these weights."
            )
        (rank, num_in, *_), (num_out, *_) = ((*self.shape(key), 0, 0) for key in (a, b))
        return Factors(a, b, (num_out, num_in), rank, 1.0, "_embedding_" in a, magnitudes, bias)

    def _in_stack(self, name: str, factors: Factors, base: Base) -> tuple[str, Factors] | None:
        """Which of the experts' parameters it adapts, which the file tells by shape alone."""
        if not (stack := _STACK.fullmatch(name)):
            return None
        module = common_name(stack[1])
        has = (base.shape(f"{module}.{index}.down_proj") for index in count())
        if not (downs := list(takewhile(bool, has))) or not (down := downs[0]):
            raise LoraError(
                f"targets {quoted(stack[1])}, which this model does not have in that form."
                f"{self.config.trained_on} If that is this model: {MERGE}"
            )
        into = (2 * down[1], down[0]) if base.shape(f"{module}.0.gate_proj") else down[::-1]
        names = {down: "down_proj", into: "gate_up_proj" if into != down[::-1] else "up_proj"}
        is_old = self.config.swaps_stacks and not base.naming.interleaves_experts
        rank, rest = divmod(factors.rank, len(downs))
        fits = len(self.shape(factors.a)) == 2 and self.shape(factors.b)[1:] == (factors.rank,)
        for is_swapped in (is_old, not is_old):
            shape = factors.shape[::-1] if is_swapped else factors.shape
            if shape in names and len(names) == 2 and fits and not rest:
                own = replace(factors, shape=shape, rank=rank, is_swapped=is_swapped)
                return f"{stack[1]}.{names[shape]}", replace(own, expert=len(downs))
        raise LoraError(
            f"does not fit this model. For {quoted(name)}, expected factors for {len(downs)} "
            f"experts of {list(into)} or {list(down)}, but received lora_A "
            f"{list(self.shape(factors.a)[:4])} and lora_B {list(self.shape(factors.b)[:4])}."
            + self.config.trained_on
        )

    def _with_tie(self, changes: dict[str, Change], base: Base) -> dict[str, Change]:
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


def _under_two_names(module: str) -> LoraError:
    return LoraError(f"holds {quoted(module)} under two names. Save one adapter in each folder.")


def rank_on_experts(folder: Path) -> int:
    """No lower than any expert's. It is 0 for an adapter that has none, or that cannot be read."""
    with suppress(LoraError):
        saved = SavedAdapter(folder)
        if any(".experts." in key for key in saved.keys):
            return max([saved.config.r, *saved.config.rank_pattern.values()])
    return 0


def _by_expert(name: str, factors: Factors, base: Base) -> Iterator[tuple[str, Factors]]:
    """`factors.expert` is their number, if they are those of a stack."""
    if factors.expert is None:
        yield common_name(name), factors
        return
    (stack, _, kind), (size, num_in) = common_name(name).rpartition("."), factors.shape
    parts = {kind: range(size)}
    if kind == "gate_up_proj":
        halves = range(size // 2), range(size // 2, size)
        turns = range(0, size, 2), range(1, size, 2)
        both = turns if base.naming.interleaves_experts else halves
        parts = dict(zip(("gate_proj", "up_proj"), both, strict=True))
    for index in range(factors.expert):
        for part, rows in parts.items():
            own = replace(factors, shape=(len(rows), num_in), expert=index, rows=rows)
            yield f"{stack}.{index}.{part}", own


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
