"""Threads for validation and long replies, apart by kind, so that no kind holds up another."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from threading import Semaphore
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_THREADS = {
    "plain": 8,
    "long": 8,
    "reply": 2,
    "texts": 2,
    "constraint": 1024,
    "media": 64,
    "lora": 64,
}
"""The last three mostly wait, for a child process or for the network."""
_TURNS = 4
"""Threads of one kind that compute at once. Hundreds would keep the GIL from all the others."""
_SLOW_INPUTS = {
    "constraint": ("json_schema", "response_format", "regex", "choices", "tools"),
    "lora": ("lora",),
    "media": ("image", "prompt_embeds"),
}
_IMAGE_IN_JSON = re.compile(r'^data:|"image|\\u006')
"""The text may be a file, or spell a key with escapes."""
_PLAIN_CHARACTERS = 50_000
_VALUE_CHARACTERS = 25
"""What one JSON value costs to validate, in characters of text."""
_HEAD_START_SECONDS = 0.005
_gates: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


@cache
def _lane(kind: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS[kind], f"tokenmill-{kind}")


async def on_a_thread(kind: str | None, work: Callable[[], T]) -> T:
    """Runs `work` in the lane of its kind, or with no kind on the caller's own thread."""
    if kind is None:
        return work()
    try:
        future = _lane(kind).submit(work)
    except RuntimeError:  # The interpreter is exiting, and running predictions may finish.
        return work()
    return await asyncio.wrap_future(future)


async def in_turn(kind: str | None, work: Callable[[], T], caller: str | None = None) -> T:
    """As `on_a_thread`, but slow work starts when its caller's last has had a head start.

    A burst would otherwise run on hundreds of threads, with which the engine shares the GIL.
    """
    if kind not in _SLOW_INPUTS:
        return await on_a_thread(kind, work)
    with ExitStack() as stack:
        async with _gates.setdefault((asyncio.get_running_loop(), kind, caller), asyncio.Lock()):
            task = asyncio.create_task(on_a_thread(kind, work))
            stack.callback(task.cancel)
            await asyncio.wait([task], timeout=_HEAD_START_SECONDS)
        return await task


def lane_and_turns(inputs: Mapping[str, object]) -> tuple[str, Semaphore]:
    """Looks at a bounded part of the unchecked inputs, so the event loop may call it."""
    content = _kind_of_content(inputs)
    slow = (kind for kind, names in _SLOW_INPUTS.items() if any(map(inputs.get, names)))
    kind = next(slow, content)
    return kind, _turns(kind, content)


@cache
def _turns(kind: str, content: str) -> Semaphore:
    return Semaphore(_TURNS)


def _kind_of_content(inputs: Mapping[str, object]) -> str:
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
