"""Opens the `cuda` back end, if there is a card that it can serve on."""

import torch

from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.errors import SetupError
from tokenmill.weights.weight import Quantization

_OLDEST_CAPABILITY = 75


def open_cuda(options: BackendOptions, quantize: Quantization | None = None) -> Backend:
    """Raises `SetupError` with the reason when the back end cannot be used here.

    Waits for no kernel: they are compiled in the background, and tried by `Backend.check`.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if options.device_index >= count:
        raise SetupError(
            f"The cuda back end needs GPU {options.device_index}, and torch {torch.__version__} "
            f"sees {count}. Give the container a GPU and a CUDA build of torch, or set "
            "TOKENMILL_BACKEND=auto."
        )
    try:
        # Imported here so that a missing Triton is one more reason to fall back.
        from tokenmill.backends.cuda.kernel_cache import use_portable_cache
        from tokenmill.backends.cuda.startup_check import CheckedBackend

        use_portable_cache()
        device, spare = Device(options.device_index), Device(options.device_index)
        card = device.card
        if card.capability >= _OLDEST_CAPABILITY:
            return CheckedBackend(device, spare, options, sizes_for(card), quantize)
    except Exception as error:
        raise SetupError(
            f"The cuda back end failed to start with {type(error).__name__}: {error} "
            "It needs Triton, a C compiler and Python's headers."
        ) from error
    raise SetupError(
        f"The cuda back end needs sm_{_OLDEST_CAPABILITY} or later, and {card.name} is "
        f"sm_{card.capability}. TOKENMILL_BACKEND=reference runs on it."
    )
