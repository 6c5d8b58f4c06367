"""The public name under which Ray Serve finds Tokenmill."""

from tokenmill.entrypoints.ray import build_openai_app

__all__ = ["build_openai_app"]
