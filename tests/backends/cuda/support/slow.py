"""Interpreting and compiling are slow, so most cards and shapes wait for `SLOW=1`."""

import os

import pytest

from tests.backends.cuda.support.cards import IS_INTERPRETING

RUNS_SLOW = bool(os.environ.get("SLOW"))
_REASON = "only in `make test-cuda`"

slow = pytest.mark.skipif(not RUNS_SLOW, reason=_REASON)
slow_to_interpret = pytest.mark.skipif(IS_INTERPRETING and not RUNS_SLOW, reason=_REASON)


def cases(all_cases, *usual):
    """For `parametrize`. Without `SLOW=1`, the interpreter runs only the `usual` ones."""
    assert all(each in all_cases for each in usual)
    return [each if each in usual else slow_case(each) for each in all_cases]


def slow_case(*values, **named):
    return pytest.param(*values, marks=slow_to_interpret, **named)
