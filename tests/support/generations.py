"""Reading what an engine gives."""

import time


def drain(generation):
    """All tokens, and why they ended."""
    updates = list(generation)
    return [token for update in updates for token in update.tokens], updates[-1].finish_reason


def ids_of(generation):
    return [token.id for token in drain(generation)[0]]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
