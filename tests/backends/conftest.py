import pytest

from tokenmill.backends.cpu.paths import PATHS, runnable_paths


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def path(request):
    if request.param not in runnable_paths():
        pytest.skip("this processor cannot run it")
    return request.param
