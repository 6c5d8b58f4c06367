"""A stream that is sent again and again beside other traffic, and must never change."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

WITNESS = {"prompt": "Describe the mill.", "seed": 7, "min_tokens": 24, "max_tokens": 24}
WITNESS |= {"logprobs": 2}

_VARYING = ("cached_token_count", "predict_time", "time_to_first_token", "tokens_per_second")


def fingerprint(result):
    """All of a result that load must not change."""
    metrics = {name: value for name, value in result.metrics.items() if name not in _VARYING}
    return result.status, result.text, metrics


@contextmanager
def witnessed(server):
    """Gives a list that gains one entry for each of the witness's predictions."""
    results = [fingerprint(server.stream(**WITNESS).finish())]
    assert results[0][0] == "succeeded"
    done = Event()

    def watch():
        while not done.wait(0.02):
            results.append(fingerprint(server.stream(**WITNESS).finish()))
            assert results[-1] == results[0]

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield results
        finally:
            done.set()
        watching.result()
    assert len(results) > 1
