"""The model that a command runs on."""

from contextlib import AbstractContextManager, closing

from tokenmill.hub.locate import find_model
from tokenmill.hub.names import served_name
from tokenmill.runtime.logs import loading
from tokenmill.runtime.service import MAX_QUEUE, Service
from tokenmill.runtime.settings import Settings
from tokenmill.runtime.startup import import_torch


def loaded(settings: Settings, max_queue: int = MAX_QUEUE) -> AbstractContextManager[Service]:
    folder = find_model(settings.model)
    with loading(served_name(folder)):
        import_torch()
        return closing(Service(folder, settings, max_queue))
