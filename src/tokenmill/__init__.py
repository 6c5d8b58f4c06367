"""Tokenmill: a Cog predictor that streams from its own continuous-batching engine.

The names below are public. Every other name in this package is internal.
"""

from typing import TYPE_CHECKING

from tokenmill.errors import RequestError, SetupError

__all__ = ["LLM", "RequestError", "Result", "SetupError"]

if TYPE_CHECKING:
    from tokenmill.entrypoints.python.llm import LLM, Result
else:

    def __getattr__(name: str) -> object:
        """Late, because the engine must be importable where pydantic is not installed."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tokenmill.entrypoints.python import llm

        return getattr(llm, name)
