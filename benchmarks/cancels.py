"""How many predictions run on after they were given up as soon as they were sent.

python -m benchmarks.cancels
"""

import tempfile
import time
from pathlib import Path

from tests.support.hub import model_folder
from tests.support.server import as_in_an_image, running_server

_COUNT = 100
_SECONDS = 0.5
_INPUTS = {"prompt": "Count.", "min_tokens": 900, "max_tokens": 900, "time_limit": _SECONDS}


def _cancel(server, id):
    server.send({"id": id, "input": _INPUTS}, {"Prefer": "respond-async"})
    server.cancel(id)


_WAYS = {
    "cancel": _cancel,
    "close a stream": lambda server, id: server.stream(id, **_INPUTS).close(),
    "close before the answer": lambda server, id: server.abandon(**_INPUTS).close(),
}


def measure(name, server):
    for way, give_up in _WAYS.items():
        before = _counts(server)
        for index in range(_COUNT):
            give_up(server, f"{len(way)}-{index}")
            time.sleep(0.02)
        time.sleep(2 * _SECONDS)
        server.wait_until_idle()
        total, canceled = (now - then for now, then in zip(_counts(server), before, strict=True))
        print(
            f"| {name} | {way} | {canceled:.0f} stopped | {total - canceled:.0f} ran on "
            f"| {_COUNT - total:.0f} not counted |",
            flush=True,
        )


def _counts(server):
    name = "predictions_total"
    return server.metric(name), server.metric(name, outcome="canceled")


def main():
    with running_server(model_folder()) as server:
        measure("tokenmill serve", server)
    with tempfile.TemporaryDirectory() as folder:
        start = as_in_an_image(Path(folder), Path(__file__).parents[1] / "predict.py")
        with running_server(model_folder(), **start) as server:
            measure("Cog's server alone", server)


if __name__ == "__main__":
    main()
