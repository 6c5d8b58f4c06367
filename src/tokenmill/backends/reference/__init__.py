"""The back end in plain torch, for a CPU or a GPU: slow, and easy to believe."""

from tokenmill.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
