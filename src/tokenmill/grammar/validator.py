"""Validates JSON against schemas, in a process of its own.

The work holds the GIL, and a pattern or a nest of `$ref`s can make it last for ever or overflow the
stack. Here that costs one request alone. It imports nothing of Tokenmill's, to start quickly.

Stdin gets a line with a schema, and a line with a JSON string that holds the text to validate.
Stdout answers with a line: null, or the fault's kind and its place in the schema.
"""

import contextlib
import json
import resource
import signal
import sys
from functools import lru_cache

from jsonschema_rs import FancyRegexOptions, JsonTextValidator, ValidationError, ValidationErrorKind

MAX_SECONDS = 2
"""Of processor time, for each text."""
_MAX_MEMORY = 256 << 20


@lru_cache(8)
def _compiled(schema: bytes) -> JsonTextValidator:
    options = FancyRegexOptions(size_limit=32 << 20, syntax="engine")
    return JsonTextValidator(
        json.loads(schema), validate_formats=True, pattern_options=options, offline=True
    )


def _fault(schema: bytes, text: str | None) -> tuple[str, list[str | int]] | None:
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


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    for schema, text in zip(sys.stdin.buffer, sys.stdin.buffer, strict=False):
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal ends the process.
        print(json.dumps(_fault(schema, json.loads(text))), flush=True)


if __name__ == "__main__":
    _main()
