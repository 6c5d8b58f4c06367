"""Refuses a model that cannot fit, before any of it is loaded."""

from tokenmill.errors import SetupError


def check_fits(needed: float, free: int, device_type: str, cures: list[str]) -> None:
    """`cures` are those that the caller's situation allows; a larger machine always helps."""
    if needed <= free:
        return
    memory = "GPU memory" if device_type == "cuda" else "memory"
    advice = ", or ".join([*cures, f"use a smaller model or a machine with more {memory}"])
    raise SetupError(
        f"The model is too large: its weights need {_size(needed)} of {memory}, "
        f"and {_size(free)} is free. To serve it, {advice}."
    )


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.2f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"
