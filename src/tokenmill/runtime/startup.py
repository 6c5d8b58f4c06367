"""For programs of our own, whose collector is ours to tune."""

import gc


def import_torch() -> None:
    """Its objects last as long as the process. The collector would walk them again and again."""
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
