"""Keeps the simulated runtime honest: what it answers to, the installed torch must have."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.runtime import Runtime
from tokenmill.backends.cuda import device

RUNTIME = Runtime(CARDS[90])
USED = sorted(set(re.findall(r"\bcuda\.(\w+)\(", Path(device.__file__).read_text())))


def parameters(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", USED)
def test_torch_takes_what_the_simulation_takes(name):
    real = getattr(torch.cuda, name)
    if name in ("Stream", "Event"):
        real = real.__new__
    assert parameters(getattr(RUNTIME, name)) <= parameters(real)


def test_torch_has_the_methods_that_are_simulated():
    graph = RUNTIME.CUDAGraph()
    for name in ("capture_begin", "capture_end", "pool", "replay", "reset"):
        assert parameters(getattr(graph, name)) <= parameters(getattr(torch.cuda.CUDAGraph, name))
    assert set(vars(RUNTIME.Event(True))) <= set(dir(torch.cuda.Event))
    assert hasattr(torch.cuda.Stream, "query")


def test_torch_has_the_device_properties_that_are_read():
    # A CPU build lacks the class. Its stubs declare most properties, and Inductor reads the rest.
    root = Path(torch.__file__).parent
    stubs = (root / "_C" / "__init__.pyi").read_text()
    declared = stubs.split("class _CudaDeviceProperties:")[1].split("\n\n")[0]
    known = set(re.findall(r"(\w+): ", declared))
    for path in (root / "_inductor").glob("**/triton.py"):
        known.update(re.findall(r"\bprops\.(\w+)", path.read_text()))
    read = set(re.findall(r"\bfacts\.(\w+)", Path(device.__file__).read_text()))
    assert read == set(vars(RUNTIME.get_device_properties(0)))
    assert read <= known
