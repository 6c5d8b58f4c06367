import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each folder's tests in one process, since they share servers and models."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            folder = item.path.relative_to(config.rootpath / "tests").parts[0]
            item.add_marker(pytest.mark.xdist_group(folder))
