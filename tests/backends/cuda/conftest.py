"""Triton either interprets or compiles, for a whole process.

So `on_device/` runs here if there is a card, and again under the interpreter in a child process,
along with `on_simulator/`. To run those directly:

    TRITON_INTERPRET=1 pytest tests/backends/cuda/on_device tests/backends/cuda/on_simulator
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.backends.cuda.support.cards import IS_INTERPRETING
from tests.backends.cuda.support.children import COMPILED_GROUPS, INTERPRETED_GROUPS

_ROOT = Path(__file__).parents[3]

collect_ignore = [] if IS_INTERPRETING else ["on_simulator"]


def pytest_itemcollected(item):
    if item.path.parent.name == "on_device" and not IS_INTERPRETING:
        item.add_marker(pytest.mark.gpu)
    if item.get_closest_marker("gpu") and (IS_INTERPRETING or not torch.cuda.is_available()):
        item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


@pytest.fixture(scope="session")
def finished_child(request, tmp_path_factory):
    """Starts at once the child processes that the selected tests name in their `children` marks.

    Gives a function that waits for one's output.
    """
    folder = tmp_path_factory.mktemp("children")
    # A machine that is borrowed for its card has none of these.
    for name in ("cog", "pydantic", "llguidance"):
        (folder / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(_ROOT / "src")]),
        "OMP_NUM_THREADS": "1",
    }
    commands = {"benchmark": ("0", "benchmarks.gpu", "--toy")}
    for name, capabilities in COMPILED_GROUPS.items():
        commands[name] = ("0", "tests.backends.cuda.support.compiling", *map(str, capabilities))
    for name, paths in INTERPRETED_GROUPS.items():
        options = ("-q", "-p", "no:cacheprovider", f"--basetemp={folder / name}")
        commands[name] = ("1", "pytest", *options, *map(str, paths))
    children = {}
    items = [item for item in request.session.items if not _is_skipped(item)]
    marks = (mark for item in items for mark in item.iter_markers("children"))
    for name in {name for mark in marks for name in mark.args}:
        interpret, *arguments = commands[name]
        with (folder / f"{name}.log").open("w") as log:
            children[name] = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=_ROOT,
                env=environment | {"TRITON_INTERPRET": interpret},
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def finish(name):
        code = children[name].wait()
        output = (folder / f"{name}.log").read_text()
        assert code == 0, output
        return output

    yield finish
    for child in children.values():
        child.kill()
        child.wait()
