"""Interpreting and compiling are slow, so most cards and shapes wait for `SLOW=1`."""

import os

import pytest

from tests.backends.cuda.support.cards import IS_SIMULATED

RUNS_SLOW = bool(os.environ.get("SLOW"))

slow = pytest.mark.only_if(RUNS_SLOW)
slow_to_interpret = pytest.mark.only_if(RUNS_SLOW or not IS_SIMULATED)


def cases(all_cases, *usual):
    """For `parametrize`. Without `SLOW=1`, the interpreter runs only the `usual` ones."""
    assert all(each in all_cases for each in usual)
    return [each if each in usual else slow_case(each) for each in all_cases]


def slow_case(*values, **named):
    return pytest.param(*values, marks=slow_to_interpret, **named)
