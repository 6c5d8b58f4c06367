"""Threads for validation, apart for each kind of slow work, so that no kind holds up another."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

_THREADS = {"plain": 8, "long": 8, "constraint": 64, "media": 64, "lora": 64}
"""The last three mostly wait, for a child process or for the network."""
_SLOW_INPUTS = {
    "lora": ("lora",),
    "media": ("image", "prompt_embeds"),
    "constraint": ("json_schema", "response_format", "regex", "choices", "tools"),
}
_IMAGE_IN_JSON = re.compile(r'^data:|"image|\\u006')
"""The text may be a file, or spell a key with escapes."""
_PLAIN_CHARACTERS = 50_000
_VALUE_CHARACTERS = 25
"""What one JSON value costs to validate, in characters of text."""


@cache
def lane(kind: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS[kind], f"tokenmill-validate-{kind}")


def kind_of(inputs: Mapping[str, object]) -> str:
    """Looks at a bounded part of the unchecked inputs, so the event loop may call it."""
    for kind, names in _SLOW_INPUTS.items():
        if any(inputs.get(name) for name in names):
            return kind
    size = 0
    pending = [(name, value) for name, value in inputs.items() if value is not None]
    while pending:
        name, value = pending.pop()
        if name in ("image_url", "images", "image"):
            return "media"
        if isinstance(value, str | list | dict):
            size += len(value) * (1 if isinstance(value, str) else _VALUE_CHARACTERS)
        if size > _PLAIN_CHARACTERS:
            return "long"
        if isinstance(value, dict):
            pending += [(key, item) for key, item in value.items() if item]
        elif isinstance(value, list):
            pending += [("", item) for item in value]
        elif name == "messages" and isinstance(value, str) and _IMAGE_IN_JSON.search(value):
            return "media"
    return "plain"
