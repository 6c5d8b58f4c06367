"""Asserting a coded error."""

from contextlib import contextmanager

import pytest

from tokenmill.errors import RequestError


@contextmanager
def refused(number, *phrases):
    with pytest.raises(RequestError) as caught:
        yield caught
    message = str(caught.value)
    assert message.startswith(number), message
    assert all(phrase in message for phrase in phrases), message
