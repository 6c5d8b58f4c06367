"""Waiting for what no event announces."""

import time


def wait_until(condition, what="the condition", seconds=30):
    deadline, pause = time.monotonic() + seconds, 0.002
    while not condition():
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain for {what}."
        time.sleep(pause)
        pause = min(1.2 * pause, 0.05)
