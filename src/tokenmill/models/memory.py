"""Refuses a model that cannot fit, before any of it is loaded."""

from collections.abc import Mapping

from tokenmill.backends.protocol import Backend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.loading.shard import Shard
from tokenmill.models.loading.source import LanguageModel
from tokenmill.models.options import ModelOptions
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.weight import WeightFormat


def check_room(
    architecture: Architecture, checkpoint: Checkpoint, backend: Backend, options: ModelOptions
) -> None:
    formats = stored_formats(architecture, checkpoint, options)
    needed = tuned_bytes(architecture, formats, backend, options.tensor_parallel)
    cures = quantizing(formats, options)
    if backend.device.type == "cuda":
        cures.append("split it over more GPUs with TOKENMILL_TENSOR_PARALLEL")
    state = ""
    if backend.device.type == "cuda" and (slots := lora_slot_bytes(architecture, options)):
        needed, state = needed + slots, f" with {size_text(slots)} of slots for LoRA adapters"
        cures.insert(0, "lower TOKENMILL_MAX_LORAS or TOKENMILL_MAX_LORA_RANK")
    check_fits(needed, backend.free_bytes(), backend.device.type, cures, state)


def quantizing(formats: Mapping[WeightFormat, int], options: ModelOptions) -> list[str]:
    """The cure of rounding at load, if that would shrink most weights."""
    if max(formats, key=formats.__getitem__) not in ("float", "int8"):
        return []
    return [f"set TOKENMILL_QUANTIZE={'int4' if options.quantize else 'int8 or int4'}"]


def stored_formats(
    architecture: Architecture, checkpoint: Checkpoint, options: ModelOptions
) -> Mapping[WeightFormat, int]:
    naming = architecture.family.naming
    return LanguageModel(checkpoint, naming, architecture.tied, options.quantize).count_formats()


def lora_slot_bytes(architecture: Architecture, options: ModelOptions) -> int:
    """The size of adapters' slots on one GPU, where they are allocated with the weights."""
    slices = architecture.sizes_on(Shard(0, options.tensor_parallel)).slices.values()
    per_rank = sum(len(e.rows) + len(e.columns) for e in slices if e.role == "projection")
    per_rank += 2 * (architecture.vocab_size // options.tensor_parallel + architecture.hidden_size)
    in_experts = sum(
        (len(e.rows) + len(e.columns)) * e.copies for e in slices if e.role == "expert"
    )
    backend = options.backend
    rank, expert_rank = (e + -e % 16 for e in (backend.max_lora_rank, backend.expert_lora_rank))
    return 2 * backend.max_loras * (rank * per_rank + expert_rank * in_experts)


def tuned_bytes(
    architecture: Architecture,
    formats: Mapping[WeightFormat, int],
    backend: Backend,
    num_ranks: int,
) -> int:
    """The weights' size on one device. `formats` gives each format's share of them."""
    bits = sum(backend.layout(each).bits * count for each, count in formats.items())
    shards = [architecture.sizes_on(Shard(r, num_ranks)).num_weights for r in range(num_ranks)]
    # Ranks on the CPU all draw on the same memory.
    num_weights = max(shards) if backend.device.type == "cuda" else sum(shards)
    return round(num_weights * bits / sum(formats.values()) / 8)


def check_fits(
    needed: float, free: int, device_type: str, cures: list[str], state: str = ""
) -> None:
    """`cures` are those that the caller's situation allows; a larger machine always helps."""
    if needed <= free:
        return
    memory = "GPU memory" if device_type == "cuda" else "memory"
    advice = ", or ".join([*cures, f"use a smaller model or a machine with more {memory}"])
    raise SetupError(
        f"The model is too large: its weights need {size_text(needed)} of {memory}{state}, "
        f"and {size_text(free)} is free. To serve it, {advice}."
    )


def size_text(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.2f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"
