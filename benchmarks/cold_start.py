"""From `docker run` to ready: a new container against one that has kept all that it compiled.

python -m benchmarks.cold_start IMAGE    # one that `make push` made
"""

import sys

from benchmarks.timing import ratios, seconds_of, spread
from tests.support.docker import container_of, docker, layers_of

_TARGET = 1.2
_ROUNDS = 5


def main(image):
    seconds = {"new": [], "kept": []}

    def start(kind, container):
        seconds[kind].append(seconds_of(container.start))
        assert container.health() == "READY", container.log()
        docker("stop", container.name)
        return seconds[kind][-1]

    def start_new(_):
        with container_of(image) as container:
            return start("new", container)

    with container_of(image) as kept:
        kept.start()
        docker("stop", kept.name)
        measured = ratios(start_new, lambda _: start("kept", kept), _ROUNDS)
    print(f"New {spread(seconds['new'])} s, kept {spread(seconds['kept'])} s")
    print(f"Ratio {spread(measured)}, target at most {_TARGET}")
    for size, step in layers_of(image):
        print(f"{size / 1e6:8.1f} MB  {step[:90]}")


if __name__ == "__main__":
    main(sys.argv[1])
