"""Replicas on Ray. `build_openai_app` is public."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tokenmill.errors import SetupError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_openai_app"]

_MODULES_OF_THE_EXTRA = ("ray", "pyarrow", "pandas", "grpc", "aiohttp")


def build_openai_app(args: Mapping[str, Any]) -> "Application":
    """A Ray Serve application with replicas of one model behind one OpenAI endpoint.

    `args` has `replicas`, and settings in lower case, such as `model`. Raises `SetupError`.
    """
    require_ray()
    from tokenmill.entrypoints.ray.serve import build

    return build(args)


def require_ray() -> None:
    if missing := [name for name in _MODULES_OF_THE_EXTRA if find_spec(name) is None]:
        raise SetupError(
            f"Replicas run on Ray, and {missing[0]} is not installed. "
            "Run `pip install 'tokenmill[ray]'`."
        )
