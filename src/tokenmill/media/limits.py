"""The limits on a request's pictures and embeddings, and what an operator sets for them."""

from dataclasses import dataclass

MIB = 2**20
MAX_IMAGES = 32
"""The most pictures in one request."""


@dataclass(frozen=True, slots=True)
class MediaOptions:
    max_image_bytes: int = 20 * MIB
    allow_private_urls: bool = False
    proxy: str | None = None
    """The URL of an HTTP proxy for all image URLs."""
    enable_prompt_embeds: bool = False
    share_images: bool = True
    """Off with the prefix cache: a quick answer would show that another caller sent the picture."""
    threads: int | None = None
    """The threads of a vision tower on the CPU. None follows the container's limit."""
    fetch_seconds: float = 30.0
    """The time to fetch all the URLs of one request."""

    @property
    def max_request_bytes(self) -> int:
        """The most that all the images of one request may hold."""
        return max(100 * MIB, self.max_image_bytes)
