"""Inputs that have OpenAI's name as well as ours."""

from typing import Any

from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import Inputs

_ALIASES = {"stop": "stop_sequences", "response_format": "json_schema"}


def resolve_aliases(inputs: Inputs) -> Inputs:
    """Moves each alias's value to our own input. `token_limits` reads the limits' aliases."""
    moved: dict[str, Any] = {}
    for alias, name in _ALIASES.items():
        value, own = getattr(inputs, alias), getattr(inputs, name)
        if value in (None, []):
            continue
        if own not in (None, [], value):
            raise invalid(f"{name} and its alias {alias} disagree. Send only one of them.")
        moved[name] = value
    return inputs.model_copy(update=moved)
