import re

import pytest

from tests.backends.cuda.support.children import INTERPRETED_GROUPS


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=pytest.mark.children(name)) for name in INTERPRETED_GROUPS]
)
def test_under_the_interpreter(finished_child, group):
    assert re.search(r"\b\d+ passed", finished_child(group))
