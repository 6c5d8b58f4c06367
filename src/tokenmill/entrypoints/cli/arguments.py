"""A prediction's inputs from the command line, written as for `cog predict`."""

import base64
import difflib
import json
import mimetypes
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tokenmill.entrypoints.cog.schema import Schema
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.text_files import BINARY_INPUTS, decode_text

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def inputs_from_flags(flags: list[str], schemas: dict[str, Schema]) -> dict[str, object]:
    """Each flag is `name=value` or `name=@file`. A repeated name makes a list."""
    values: dict[str, list[str]] = defaultdict(list)
    for flag in flags:
        name, equals, value = flag.partition("=")
        if not equals:
            raise invalid("Each -i takes name=value, as in -i prompt=Hello.")
        _check_name(name, schemas)
        is_quoted = len(value) > 1 and value[0] == value[-1] == '"'
        values[name].append(_expand(name, value[1:-1] if is_quoted else value))
    return {
        name: _typed(name, texts[0], schemas[name]) if len(texts) == 1 else texts
        for name, texts in values.items()
    }


def inputs_from_json(source: str, schemas: dict[str, Schema]) -> dict[str, object]:
    """`source` is a JSON object, `@file`, or `@-` or `-` for standard input."""
    if source == "-" or source.startswith("@"):
        file = source.removeprefix("@")
        source = decode_text(_read("--json", file), "--json", file)
    try:
        inputs = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise invalid(f"--json is not valid JSON: {error}.") from None
    if not isinstance(inputs, dict):
        raise invalid('--json takes an object, as in {"prompt": "Hello"}.')
    for name, value in inputs.items():
        _check_name(name, schemas)
        if isinstance(value, str) and value.startswith("@"):
            inputs[name] = _typed(name, _expand(name, value), schemas[name])
        elif isinstance(value, list) and name in BINARY_INPUTS:
            inputs[name] = [_expand(name, v) if isinstance(v, str) else v for v in value]
    return inputs


def _check_name(name: str, schemas: dict[str, Schema]) -> None:
    if name not in schemas:
        close = difflib.get_close_matches(name, schemas, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The inputs are {', '.join(schemas)}."
        raise invalid(f"There is no input named {name[:40]!r}. {hint}")


def _expand(name: str, value: str) -> str:
    if not value.startswith("@"):
        return value
    content = _read(name, value[1:])
    if name not in BINARY_INPUTS:
        return decode_text(content, name, value[1:])
    media_type = mimetypes.guess_type(value[1:])[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _read(name: str, file: str) -> bytes:
    if file == "-":
        return sys.stdin.buffer.read()
    try:
        return Path(os.path.expanduser(file)).read_bytes()  # noqa: PTH111
    except OSError as error:
        raise invalid(
            f"{name} begins with @, so it names a file, but {file[:200]!r} cannot be read: "
            f"{error.strerror}."
        ) from None


def _typed(name: str, text: str, schema: Schema) -> object:
    kinds = {variant["type"] for variant in schema.get("anyOf", [schema])}
    if "string" in kinds:
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text) if len(kinds) > 1 else None
            if isinstance(parsed, list) and "array" in kinds:
                return parsed
            if isinstance(parsed, dict) and "object" in kinds:
                return parsed
        return text
    if "boolean" in kinds:
        if (word := text.strip().lower()) not in _BOOLEANS:
            raise invalid(f"{name} must be true or false.")
        return _BOOLEANS[word]
    with suppress(ValueError):
        return int(text)
    try:
        return float(text)
    except ValueError:
        raise invalid(f"{name} must be a number, written like 12 or 0.5.") from None
