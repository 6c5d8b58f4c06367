"""What an operator sets for adapters."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.media.limits import MediaOptions


@dataclass(frozen=True, slots=True)
class LoraOptions:
    folder: Path
    """Has one adapter in each subfolder."""
    max_rank: int = 128
    allow_remote: bool = False
    fetching: MediaOptions = field(default_factory=MediaOptions)
    """Remote adapters follow the images' rules for addresses and the proxy."""
    max_bytes: int | None = None
    """For all loaded adapters together. None takes a quarter of the free memory."""
    memory_share: float = 1.0
    """Of the free memory, where replicas share a machine."""
    chat_template: str | None = None
    own_templates: bool = True
    """Whether an adapter in `folder` gets the chat template that it was saved with."""
