"""Opens the `cuda` back end, once it has shown on this very card that it can be trusted."""

import logging
from dataclasses import replace

import torch

from tokenmill.backends.cuda.card import Sizes, sizes_for
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.selfcheck import compare_with_reference
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.weights.weight import Quantization

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = 75
_CHECK_TOKENS = 160
"""Enough for a step to reach every kind of bucket and matmul tile, in few graphs."""


def open_cuda(options: BackendOptions, quantize: Quantization | None = None) -> Backend:
    """Raises `SetupError` with the reason when the back end cannot be used here."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if options.device_index >= count:
        raise SetupError(
            f"The cuda back end needs GPU {options.device_index}, and torch {torch.__version__} "
            f"sees {count}. Give the container a GPU and a CUDA build of torch, or set "
            "TOKENMILL_BACKEND=auto."
        )
    try:
        return _open_checked(options, quantize)
    except SetupError as error:
        if not isinstance(error.__cause__, DeviceLostError):
            raise
        raise _without_fallback(error.__cause__) from error
    except DeviceLostError as error:
        raise _without_fallback(error) from error
    except Exception as error:
        logger.warning("The cuda back end's self-check failed.", exc_info=True)
        raise SetupError(
            f"The cuda back end failed its self-check with {type(error).__name__}: {error} "
            "It needs Triton, a C compiler and Python's headers."
        ) from error


def _open_checked(options: BackendOptions, quantize: Quantization | None) -> Backend:
    # Imported here so that a missing Triton is one more reason to fall back.
    from tokenmill.backends.cuda.backend import CudaBackend

    device = Device(options.device_index)
    card = device.card
    if card.capability < _OLDEST_CAPABILITY:
        raise SetupError(
            f"The cuda back end needs sm_{_OLDEST_CAPABILITY} or later, and {card.name} is "
            f"sm_{card.capability}. TOKENMILL_BACKEND=reference runs on it."
        )
    sizes = _shrunk(sizes_for(card))
    checked = CudaBackend(device, options, sizes)
    agreement = compare_with_reference(checked, quantize, long_prompt=sizes.split_keys + 24)
    if not agreement.holds:
        raise SetupError(
            f"The cuda back end gives wrong results on {card.name}: {agreement}. "
            "TOKENMILL_BACKEND=reference serves without its kernels."
        )
    logger.info("The cuda back end passed its self-check: %s.", agreement)
    # On a stream of its own, so that it shares nothing with the graphs that were just freed.
    return CudaBackend(Device(options.device_index), options)


def _shrunk(sizes: Sizes) -> Sizes:
    limits = replace(sizes.limits, max_tokens=min(sizes.limits.max_tokens, _CHECK_TOKENS))
    return replace(sizes, limits=limits, spare_words=1 << 14)


def _without_fallback(error: DeviceLostError) -> DeviceLostError:
    """No `SetupError`, which would send the model to `reference` on the same dead context."""
    return DeviceLostError(
        f"{error} This happened in the cuda back end's self-check. "
        "Start again with TOKENMILL_BACKEND=reference."
    )
