"""For tolerances that are finer than bfloat16, which some processors compute in."""

from contextlib import contextmanager
from unittest.mock import patch

from tokenmill.backends.cpu.paths import runnable_paths


@contextmanager
def without_bf16():
    """Models loaded meanwhile get the kernels and the tower of a processor that lacks it."""
    paths = [path for path in runnable_paths() if not path.has_bf16]
    with (
        patch("tokenmill.backends.cpu.backend.runnable_paths", return_value=paths),
        patch("torch.cpu._is_avx512_bf16_supported", return_value=False),
    ):
        yield
