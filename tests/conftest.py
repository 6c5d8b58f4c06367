import signal

import pytest

from tests.support.hub import model_folder
from tests.support.tiny_models import save_tiny_model


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # What cannot apply on this machine is deselected, so that a skip always means a gap.
    applies = {item: all(mark.args[0] for mark in item.iter_markers("only_if")) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not applies[item]])
    items[:] = filter(applies.get, items)
    # Each folder's tests stay in one process, since they share servers and models.
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            folders = item.path.parent.relative_to(config.rootpath).parts
            item.add_marker(pytest.mark.xdist_group("-".join(folders[:3])))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights behind a real tokenizer, with a context that takes long to fill."""
    folder = tmp_path_factory.mktemp("tiny")
    return save_tiny_model(folder, tokenizer_from=model_folder(), max_position_embeddings=65536)
