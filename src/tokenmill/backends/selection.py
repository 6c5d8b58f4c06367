"""Chooses the back end. `auto` falls back to `reference` and says why; a named one fails."""

import logging

import torch

from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.errors import SetupError
from tokenmill.weights.weight import Quantization

logger = logging.getLogger(__name__)


def open_backend(options: BackendOptions, quantize: Quantization | None = None) -> Backend:
    """`quantize` says which matmul the `cuda` back end's self-check tries."""
    if options.name == "reference":
        return _open_reference(options)
    name = options.device.type if options.name == "auto" else options.name
    try:
        # Imported here so that neither back end's start-up pays for the other.
        if name == "cuda":
            from tokenmill.backends.cuda.loader import open_cuda

            return open_cuda(options, quantize)
        from tokenmill.backends.cpu.backend import open_cpu

        return open_cpu(options)
    except SetupError as error:
        return fall_back(options, name, error)


def fall_back(options: BackendOptions, name: str, error: SetupError) -> Backend:
    """For when back end `name` turns out to be unusable. Raises `error` if it was asked for."""
    if options.name != "auto":
        raise error
    logger.warning("Serving on the slower reference back end. %s", error)
    return _open_reference(options, f"; {name} is not usable: {error}")


def _open_reference(options: BackendOptions, remark: str = "") -> Backend:
    # Left alone, torch counts the host's cores and not the container's.
    torch.set_num_threads(options.threads or available_threads())
    return ReferenceBackend(options.device, remark)
