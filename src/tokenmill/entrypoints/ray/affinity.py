"""Names the conversation that a request belongs to, from what stays the same in every turn."""

import json
from hashlib import blake2b

_PROMPT_CHARACTERS = 1024
_PROMPT_TOKENS = 256


def session_of(body: object) -> str | None:
    """None if any replica is as good as another. The body has not been validated."""
    match body:
        case {"prompt_cache_key": str(start)} if start:
            return _digest(start)
        case {"messages": list(messages)}:
            # Past the system prompt, or all of one application's users would meet on one replica.
            roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
            return _digest(messages[: roles.index("user") + 1] if "user" in roles else messages[:1])
        case {"prompt": str(text)}:
            return _digest(text[:_PROMPT_CHARACTERS])
        case {"prompt": [int(), *_] as token_ids}:
            return _digest(token_ids[:_PROMPT_TOKENS])
    return None


def _digest(start: object) -> str:
    return blake2b(json.dumps(start, sort_keys=True).encode(), digest_size=16).hexdigest()
