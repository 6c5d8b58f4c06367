"""What happens to an interpreted test in its child process is reported under its own name."""

import os
import re
import subprocess
import sys

from tests.backends.cuda.support.children import ROOT

_TESTS = """
import os
import pytest

@pytest.fixture
def untidy():
    yield
    raise ValueError("left a mess")

@pytest.mark.parametrize("number", [1, 2])
def test_numbers(number):
    assert os.environ["TRITON_INTERPRET"] == str(number)

def test_teardown(untidy): pass
def test_crash(): os._exit(9)
def test_after_the_crash(): pass
def test_not_chosen(): open(__file__ + ".ran", "w")
"""


def test_each_outcome_is_reported_and_a_crash_costs_one_test(tmp_path):
    (file := tmp_path / "on_simulator" / "test_made_up.py").parent.mkdir()
    file.write_text(_TESTS)
    options = ["-v", "-p", "tests.backends.cuda.conftest", "-k", "not chosen", "--tb=short"]
    (tmp_path / "pytest.ini").touch()
    output = subprocess.run(
        [sys.executable, "-m", "pytest", *options, file],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    ).stdout
    assert dict(re.findall(r"::test_(\S+) (PASSED|FAILED)", output)) == {
        "numbers[1]": "PASSED",
        "numbers[2]": "FAILED",
        "teardown": "FAILED",
        "crash": "FAILED",
        "after_the_crash": "PASSED",
    }, output
    assert "assert '1' == '2'" in output and "left a mess" in output and "ended with 9" in output
    assert not file.with_suffix(".py.ran").exists()
