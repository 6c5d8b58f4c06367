"""Names the conversation that a request belongs to, from what stays the same in every turn."""

import json
import re
from hashlib import blake2b

_PROMPT_CHARACTERS = 1024
_PROMPT_TOKENS = 256
_RESPONSE_ID = re.compile("resp_[0-9a-f]{32}([0-9a-f]{32})$")


def session_of(body: object) -> str | None:
    """None if any replica is as good as another. The body has not been validated."""
    match body:
        case {"previous_response_id": str(earlier)} if earlier:
            return session_of_response(earlier)
        case {"prompt_cache_key": str(key)} if key:
            start: object = key
        case {"messages": list(messages)} | {"input": [{}, *_] as messages}:
            # Past the system prompt, or all of one application's users would meet on one replica.
            roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
            start = messages[: roles.index("user") + 1] if "user" in roles else messages[:1]
        case {"input": str(text)}:
            start = [{"role": "user", "content": text}]
        case {"prompt": str(text)}:
            start = text[:_PROMPT_CHARACTERS]
        case {"prompt": [int(), *_] as token_ids}:
            start = token_ids[:_PROMPT_TOKENS]
        case _:
            return None
    return blake2b(json.dumps(start, sort_keys=True).encode(), digest_size=16).hexdigest()


def session_of_response(text: str) -> str | None:
    """Only the replica that made a response holds it, so its id ends in its session."""
    found = _RESPONSE_ID.search(text[-100:])
    return found[1] if found else None
