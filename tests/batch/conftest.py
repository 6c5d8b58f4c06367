from contextlib import closing

import pytest

from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings


@pytest.fixture(scope="package")
def service(tiny_model):
    with closing(Service(tiny_model, Settings(threads=1))) as service:
        yield service
