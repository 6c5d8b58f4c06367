"""Reads a PEFT adapter's folder. No weight is read until every name and shape fits the model."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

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
from tokenmill.weights.weight import Adapter, LoraWeights

Shapes = Mapping[str, tuple[int, int]]
"""`(out, in)` of each projection that the model can adapt."""

_MAX_HEADER_BYTES = 8 * 2**20
"""The library parses up to 100 MB of it, and holds the GIL meanwhile."""
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)*(?:base_model\.model\.)?"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What peft, DDP, torch.compile and FSDP add to the names of the model that they train."""
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_BODY = re.compile(r"^(?:(?:model|transformer|backbone|language_model|text_model)\.)*")


def read_adapter(
    folder: Path, shapes: Shapes, max_rank: int, check_wanted: Callable[[], None] = lambda: None
) -> Adapter:
    """Raises `LoraError`, or what `check_wanted` does."""
    try:
        config = _config_in(folder)
        # Not mapped: a file that is overwritten meanwhile would then end the process.
        with safe_open(_weights_in(folder), "pt", backend="pread") as file:
            keys = _keys_by_module(file.keys())
            names = _names_in_model(file, keys, shapes, config)
            scaling = config.ranks_and_scales(names, check_wanted)
            for module, name in names.items():
                rank = _check_shapes(file, module, keys[module], shapes[name], config)
                _check_rank(module, rank, scaling[module][0], max_rank)
            modules = {}
            for module, name in names.items():
                check_wanted()
                a, b = (_read_finite(file, keys[module][factor]) for factor in "AB")
                modules[name] = LoraWeights(a, b, scaling[module][1])
    except SafetensorError:
        raise LoraError(
            f"has an {WEIGHTS} that is damaged, unfinished or a Git LFS pointer. Copy it again."
        ) from None
    except OSError as error:
        raise LoraError(f"cannot be read ({error.strerror or 'no access'}).") from None
    return Adapter(_digest(modules), modules)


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


def _keys_by_module(keys: list[str]) -> dict[str, dict[str, str]]:
    """The file's keys for A and B, by the module's name in the model that was trained."""
    modules: dict[str, dict[str, str]] = {}
    for key in keys:
        name = _WRAPPERS.sub("", key)
        if not (factor := _FACTOR.fullmatch(name)):
            raise LoraError(
                f"holds {quoted(name)}, and only lora_A and lora_B of the attention and MLP "
                f"projections are supported. {MERGE}"
            )
        if modules.setdefault(factor[1], {}).setdefault(factor[2], key) != key:
            raise LoraError(f"holds {quoted(name)} twice. Save one adapter in each folder.")
    for module, factors in modules.items():
        if len(factors) < 2:
            raise LoraError(f"has only one of lora_A and lora_B for {quoted(module)}.")
    return modules


def _names_in_model(
    file: Any, keys: dict[str, dict[str, str]], shapes: Shapes, config: LoraConfig
) -> dict[str, str]:
    names, stranger = {}, None
    for module in keys:
        if (name := _BODY.sub("", module)) in shapes:
            names[module] = name
        # Targets such as q_proj match towers and unused layers too, where B stays at zero.
        elif stranger is None and _read_finite(file, keys[module]["B"]).any():
            stranger = module
    if stranger:
        # For another model's adapter, shapes tell more than a missing layer does.
        for module, name in names.items():
            _check_shapes(file, module, keys[module], shapes[name], config)
        kinds = ", ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in shapes))
        num_layers = len({match[0] for name in shapes if (match := re.search(r"\d+", name))})
        raise LoraError(
            f"targets {quoted(stranger)}, but only {kinds} in this model's {num_layers} "
            f"layers can be adapted.{_trained_on(config)} If that is this model: {MERGE}"
        )
    if not names:
        raise LoraError("holds no LoRA weights for the language model. Save it again.")
    if len(set(names.values())) < len(names):
        raise LoraError("holds a projection under two names. Save one adapter in each folder.")
    return names


def _check_shapes(
    file: Any, module: str, keys: dict[str, str], shape: tuple[int, int], config: LoraConfig
) -> int:
    """Gives the rank."""
    a, b = (file.get_slice(keys[factor]).get_shape() for factor in "AB")
    rank: int = a[0] if len(a) == 2 else config.r
    expected_a, expected_b = [rank, shape[1]], [shape[0], rank]
    if (a, b) != (expected_a, expected_b):
        raise LoraError(
            f"does not fit this model. For {quoted(module)}, expected lora_A {expected_a} and "
            f"lora_B {expected_b}, but received {a[:4]} and {b[:4]}.{_trained_on(config)}"
        )
    return rank


def _check_rank(module: str, rank: int, stated: int, max_rank: int) -> None:
    found = f"has rank {rank} for {quoted(module)}"
    if rank != stated:
        raise LoraError(
            f"{found}, but its {CONFIG} says {stated}, so its scale is unknown. "
            "Use the config that was saved with these weights."
        )
    if rank > max_rank:
        raise LoraError(f"{found}, and the limit is {max_rank} (TOKENMILL_MAX_LORA_RANK).")


def _trained_on(config: LoraConfig) -> str:
    """Names the adapter's base model, but not its path, which would tell callers too much."""
    base = config.base_model_name_or_path
    name = base if base.count("/") == 1 and base[0].isalnum() else Path(base).name
    return f" It was trained on {quoted(name)}." if name else ""


def _read_finite(file: Any, key: str) -> Tensor:
    if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
        raise LoraError(f"stores {quoted(key)} as {dtype}. Save it in 16 or 32 bits.")
    tensor: Tensor = file.get_tensor(key)
    if not torch.isfinite(tensor).all():
        raise LoraError(f"has NaN or infinite values in {quoted(key)}. Its training diverged.")
    return tensor


def _digest(modules: dict[str, LoraWeights]) -> bytes:
    digest = hashlib.sha256()
    for name, each in sorted(modules.items()):
        digest.update(repr((name, each.scale, each.rank, each.a.dtype, each.b.dtype)).encode())
        for factor in (each.a, each.b):
            digest.update(factor.view(torch.uint8).numpy().data)
    return digest.digest()
