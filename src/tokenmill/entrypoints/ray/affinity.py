"""Names the conversation that a request belongs to, from what stays the same in every turn."""

import json
from hashlib import blake2b

_PROMPT_CHARACTERS = 1024
_PROMPT_TOKENS = 256


def session_of(body: object) -> str | None:
    """None if any replica is as good as another. The body has not been validated."""
    match body:
        case {"prompt_cache_key": str(key)} if key:
            start: object = key
        case {"messages": list(messages)}:
            # Past the system prompt, or all of one application's users would meet on one replica.
            roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
            start = messages[: roles.index("user") + 1] if "user" in roles else messages[:1]
        case {"prompt": str(text)}:
            start = text[:_PROMPT_CHARACTERS]
        case {"prompt": [int(), *_] as token_ids}:
            start = token_ids[:_PROMPT_TOKENS]
        case _:
            return None
    return blake2b(json.dumps(start, sort_keys=True).encode(), digest_size=16).hexdigest()
