"""How a model is to be served."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tokenmill.backends.protocol import BackendOptions
from tokenmill.weights.weight import Quantization

if TYPE_CHECKING:
    from tokenmill.models.checkpoint import Overlay


@dataclass(frozen=True, slots=True)
class ModelOptions:
    backend: BackendOptions = field(default_factory=BackendOptions)
    context_length: int | None = None
    """None takes the model's own, and so does a larger one."""
    tensor_parallel: int = 1
    quantize: Quantization | None = None
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    draft_head: Path | Literal["own"] | None = None
    """An EAGLE-3 head's folder, or the checkpoint's own MTP layer if it has one."""
    overlay: "Overlay | None" = None
