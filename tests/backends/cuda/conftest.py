"""Triton either interprets or compiles, for a whole process.

So `on_simulator/` runs in a child process, and so does `on_device/` where there is no card. With
TRITON_INTERPRET=1 both run in this one, where a debugger can reach them.
"""

import pytest

from tests.backends.cuda.support.cards import IS_INTERPRETING, IS_SIMULATED
from tests.backends.cuda.support.children import InterpretedTest, Interpreter


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.only_if(not IS_SIMULATED))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if IS_INTERPRETING:
        return
    folders = ("on_simulator", "on_device") if IS_SIMULATED else ("on_simulator",)
    interpreter = Interpreter()
    config.add_cleanup(interpreter.close)
    for index, item in enumerate(items):
        if item.path.parent.name in folders:
            items[index] = InterpretedTest.in_place_of(item, interpreter)
