"""How a model would be served and what it would need, from its config alone."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from tokenmill.backends.selection import open_backend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.config import Config
from tokenmill.models.loader import check_device, plan_model
from tokenmill.models.loading.shard import Shard
from tokenmill.models.loading.source import HEAD, format_at_load
from tokenmill.models.memory import lora_slot_bytes, size_text, stored_formats, tuned_bytes
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.loader import PoolingPlan, plan_pooling
from tokenmill.models.pooling.recipe import is_pooling
from tokenmill.models.vision.family import NoVisionError
from tokenmill.models.vision.loader import NO_MMPROJ, mmproj_bytes, plan_mmproj, tower_bytes
from tokenmill.weights.formats.methods import read_scheme
from tokenmill.weights.formats.packings import Fp8
from tokenmill.weights.gguf.header import is_gguf
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.weight import Quantization, WeightFormat

if TYPE_CHECKING:
    from tokenmill.models.fallback.plan import Plan


@dataclass(frozen=True, slots=True)
class Inspection:
    """What `tokenmill inspect --json` prints. A refused model has no sizes."""

    served: Literal["tuned", "batched", "single", "refused"]
    reason: str
    weight_format: str | None = None
    """The format as stored, or as `QUANTIZE` makes it."""
    weight_bytes: int | None = None
    """The weights' size on one device, with the vision tower and the room for adapters."""
    kv_bytes_per_token: int | None = None
    """Over all devices and layers, those that keep only a window included."""
    kv_bytes_per_sequence: int | None = None
    """The cache of a sequence that fills the context, with its windows and its recurrent state."""
    context_length: int | None = None
    device: str | None = None
    free_bytes: int | None = None
    fits: bool | None = None
    """Whether the weights fit in that."""
    notes: tuple[str, ...] = ()


def inspect_model(path: Path, options: ModelOptions) -> Inspection:
    """`path` needs no weights: a folder with the configs will do, or a GGUF file's header."""
    try:
        config = read_config(path, options.overlay)
        check_device(config, options)
        plan = (plan_pooling if is_pooling(path, config) else plan_model)(path, config, options)
        scheme = read_scheme(config)
        # Where the tensors are at hand, they decide what is quantized and how, as at set-up.
        has_tensors = is_gguf(path) or (scheme and any(path.glob("model*.safetensors")))
        stored = open_checkpoint(path, options.overlay) if has_tensors else None
        notes = stored.notes if stored else scheme.notes if scheme else ()
        if isinstance(plan, PoolingPlan):
            found = _pooling(config, plan, options)
        elif isinstance(plan, Architecture):
            found = _tuned(stored, config, plan, options)
        else:
            found = _through_transformers(stored, config, plan, options)
    except SetupError as error:
        return Inspection("refused", str(error))
    assert found.weight_bytes is not None and found.free_bytes is not None
    room = found.free_bytes - found.weight_bytes
    tower, on_tower = _tower(path, config, options.backend.device, room)
    total = found.weight_bytes + tower  # The first device holds all of the tower.
    notes = *notes, *found.notes, *on_tower
    return replace(found, weight_bytes=total, fits=total <= found.free_bytes, notes=notes)


def _tower(path: Path, config: Config, device: torch.device, room: int) -> tuple[int, list[str]]:
    """The vision tower's size, and notes on it."""
    try:
        if is_gguf(path):
            mmproj = plan_mmproj(path)
            size = mmproj_bytes(mmproj, device, room)
            notes = [f"It takes images, through {mmproj.path.name}.", *mmproj.notes]
        else:
            dtype = getattr(torch, _float_name(None, config), torch.bfloat16)
            size, notes = tower_bytes(path, dtype, device), []
    except NoVisionError as reason:
        return 0, [] if str(reason) == NO_MMPROJ else [f"It takes no images: {reason}."]
    except SetupError as error:
        return 0, [str(error)]
    share = f"Of the weights, {size_text(size)} are the vision tower's."
    return size, [*notes, share] if size else []


def _tuned(
    stored: Checkpoint | None, config: Config, model: Architecture, options: ModelOptions
) -> Inspection:
    if stored:
        formats = stored_formats(model, stored, options)
    else:
        formats = _count_formats(config, model, options.quantize)
    with closing(open_backend(options.backend, options.quantize)) as backend:
        weight_bytes = tuned_bytes(model, formats, backend, options.tensor_parallel)
        if backend.device.type == "cuda":
            weight_bytes += lora_slot_bytes(model, options)
        number_bytes, free = round(backend.layout("float").bits / 8), backend.free_bytes()
    length = model.context_length(options.context_length)
    per_token = per_sequence = 0
    shards = (Shard(rank, options.tensor_parallel) for rank in range(options.tensor_parallel))
    for cache in (each for shard in shards for each in model.sizes_on(shard).caches):
        size = cache.per_token * number_bytes
        if options.kv_cache_dtype == "int8":  # Each key and value has a float32 scale.
            size = cache.per_token + 4 * cache.vectors_per_token
        per_token += size
        per_sequence += size * min(cache.window or length, length) + 4 * cache.state_numbers
    return Inspection(
        "tuned",
        f"{model.family.name} is a tuned family, and runs on {backend.description}.",
        weight_format=_name_formats(formats, _float_name(stored, config)),
        weight_bytes=weight_bytes,
        kv_bytes_per_token=per_token,
        kv_bytes_per_sequence=per_sequence,
        context_length=length,
        device=str(backend.device),
        free_bytes=free,
    )


def _pooling(config: Config, plan: PoolingPlan, options: ModelOptions) -> Inspection:
    found = _tuned(None, config, plan.architecture, options)
    return replace(
        found,
        reason=f"{found.reason} It {plan.recipe.purpose}, and generates no text.",
        kv_bytes_per_token=0,
        kv_bytes_per_sequence=0,
        context_length=plan.context_length,
    )


def _through_transformers(
    stored: Checkpoint | None, config: Config, plan: "Plan", options: ModelOptions
) -> Inspection:
    # This import is slow, and a tuned family does not need it.
    from tokenmill.models.fallback.sizing import size_up

    floats = _float_name(stored, config)
    sizes = size_up(plan, stored or read_scheme(config), getattr(torch, floats, None), options)
    how = "Set-up batches it, once it has proved that this keeps its logits."
    if plan.why_single:
        how = f"It serves one request at a time, because {plan.why_single}."
    return Inspection(
        "single" if plan.why_single else "batched",
        f"It runs through transformers, because {plan.reason}. {how}",
        weight_format=_name_formats(sizes.formats, floats),
        weight_bytes=sizes.weight_bytes,
        kv_bytes_per_token=sizes.bytes_per_token,
        kv_bytes_per_sequence=sizes.bytes_per_token * plan.context_length,
        context_length=plan.context_length,
        device=str(options.backend.device),
        free_bytes=sizes.free_bytes,
    )


def _count_formats(
    config: Config, model: Architecture, quantize: Quantization | None
) -> Counter[WeightFormat]:
    """As `LanguageModel.count_formats`, with the config's word for what is quantized."""
    scheme = read_scheme(config)
    counts: Counter[WeightFormat] = Counter()
    for each in model.sizes.slices.values():
        is_head = f"{each.module}.weight" == HEAD
        module = each.module if is_head else f"model.{each.module}"
        is_linear = each.role in ("projection", "expert") or (is_head and not model.tied)
        format = format_at_load(None if each.role == "floats" else quantize, each.role == "table")
        packing = scheme and is_linear and not scheme.skips(module) and scheme.packing(module)
        if packing:
            format = packing.format(torch.float32 if isinstance(packing, Fp8) else torch.float16)
        counts[format] += each.size * each.copies
    return counts


def _name_formats(formats: Mapping[WeightFormat, int], floats: str) -> str:
    """The most used first. Floats are named only if nothing else is there."""
    ordered = sorted(formats, key=formats.__getitem__, reverse=True)
    names = [each if isinstance(each, str) else each.name for each in ordered if each != "float"]
    return " and ".join(dict.fromkeys(names)) or floats


def _float_name(stored: Checkpoint | None, config: Config) -> str:
    if stored and not read_scheme(config):
        return max(stored.tensors.values(), key=lambda info: info.num_bytes).dtype
    parts = (config, config.get("text_config") or {})
    stated = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, stated), "floats"))
