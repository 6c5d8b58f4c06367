"""Who sent a request, which decides whose cached prompts and pictures it may share."""

import json
import secrets
from dataclasses import dataclass
from hashlib import blake2b

ONLY_CALLER = "the only caller"
"""The caller in Python, in a batch, and on a server without a key."""


@dataclass(frozen=True, slots=True)
class Caller:
    name: str | None = ONLY_CALLER
    """Names the API key. None may be any stranger, as Cog's callers in an image are."""
    group: bytes | None = None
    """Secret, and equal for the prompts of one request. The engine gives them one share."""
    strangers_share: bool = False

    def cache_scope(self, salt: str | None) -> bytes:
        """Requests share a cache only if this is equal, since a hit tells what another sent."""
        if self.name is None and salt is None and not self.strangers_share:
            return self.group or new_group()
        return blake2b(json.dumps([self.name, salt]).encode(), digest_size=20).digest()


def new_group() -> bytes:
    return secrets.token_bytes(16)
