"""An image that has been read and checked, and not yet encoded."""

from dataclasses import dataclass

from tokenmill.media.spool import ImageFile


@dataclass(frozen=True, slots=True)
class Picture:
    token_ids: tuple[int, ...]
    """What replaces the chat template's one image token."""
    file: ImageFile
