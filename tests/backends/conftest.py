import os

import pytest

from tokenmill.backends.cpu.paths import runnable_paths

# Sanitized kernels are slow to build and to run, so `make test` takes only the best path.
PATHS = runnable_paths()[: 1 if os.environ.get("BEST_PATH") else None]


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def path(request):
    return request.param
