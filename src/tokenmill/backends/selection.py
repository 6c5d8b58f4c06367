"""Chooses the back end. `auto` falls back to `reference` and says why; a named one fails."""

import logging

import torch

from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.errors import SetupError

logger = logging.getLogger(__name__)


def open_backend(options: BackendOptions) -> Backend:
    has_gpu = options.name != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", options.device_index) if has_gpu else torch.device("cpu")
    if options.name == "reference":
        return _open_reference(device, options)
    name = "cuda" if has_gpu or options.name == "cuda" else "cpu"
    try:
        return _open_tuned(name, options)
    except SetupError as error:
        if options.name != "auto":
            raise
        logger.warning("Serving on the slower reference back end. %s", error)
        return _open_reference(device, options, f"; {name} is not usable: {error}")


def _open_reference(device: torch.device, options: BackendOptions, remark: str = "") -> Backend:
    # Left alone, torch counts the host's cores and not the container's.
    torch.set_num_threads(options.threads or available_threads())
    return ReferenceBackend(device, options.quantize, remark)


def _open_tuned(name: str, options: BackendOptions) -> Backend:
    # Imported here so that neither back end's start-up pays for the other.
    if name == "cuda":
        from tokenmill.backends.cuda.loader import open_cuda

        return open_cuda(options)
    from tokenmill.backends.cpu.backend import open_cpu

    return open_cpu(options)
