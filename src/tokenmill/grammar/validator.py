"""Validates JSON against schemas, in a process of its own.

The work holds the GIL, and a pattern or a nest of `$ref`s can make it last for ever or overflow the
stack. Here that costs one request alone.
"""

import json
from functools import lru_cache
from multiprocessing.connection import Connection

from jsonschema_rs import FancyRegexOptions, JsonTextValidator, ValidationError, ValidationErrorKind

from tokenmill.children import Main, limit_memory, limit_time

Fault = tuple[str, list[str | int]]
"""A fault's kind, and its place in the schema."""

MAX_SECONDS = 2
"""The processor time that each text may take."""
_MAX_MEMORY = 256 << 20


@lru_cache(8)
def _compiled(schema: bytes) -> JsonTextValidator:
    options = FancyRegexOptions(size_limit=32 << 20, syntax="engine")
    return JsonTextValidator(
        json.loads(schema), validate_formats=True, pattern_options=options, offline=True
    )


def _fault(schema: bytes, text: str | None) -> Fault | None:
    try:
        validator = _compiled(schema)
    except ValidationError as error:
        return "malformed", error.instance_path
    try:
        if text is not None:
            validator.validate(text)
    except ValidationError as error:
        gave_up = isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded)
        return "costly" if gave_up else "broken", error.schema_path
    except ValueError:
        return "broken", []
    return None


def prepare() -> Main:
    """Runs once, in the process of which the others are copies. They share the metaschemas."""
    _fault(b"{}", "0")
    return _serve


def _serve(parent: Connection) -> None:
    """Answers each schema and text with a `Fault`, or None."""
    limit_memory(_MAX_MEMORY)
    while True:
        schema, text = parent.recv()
        limit_time(MAX_SECONDS)
        parent.send(_fault(schema, text))
