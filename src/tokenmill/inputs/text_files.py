"""Text inputs that come from files, saved in whatever way an editor chose."""

import base64
import json
import re
from collections.abc import Mapping

from tokenmill.errors import Code, RequestError

BINARY_INPUTS = ("image", "prompt_embeds")
_PROSE_INPUTS = ("prompt", "system_prompt", "prompt_template")
_MAY_BE_EMPTY = ("prompt", "system_prompt", "stop_sequences", "stop")
"""For any other input, an empty file would pass for none, and a constraint would be lost."""

_MAX_FILES = 10_000
_TEXT_FILE_URL = re.compile(r"data:(?:text|application)/[^,]{0,100};base64,")


def decode_text(content: bytes, name: str, path: str = "") -> str:
    """The value that the input `name` takes from a file. Cog does not pass on a file's path."""
    file = f"The file {path[:200]!r} for {name}" if path else f"The file for {name}"
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        # Older encodings cannot be told apart, and a wrong guess would garble the text silently.
        raise _not_text(file, f"byte {error.start} is not valid {error.encoding.upper()}") from None
    if "\0" in text:
        raise _not_text(file, "it has NUL bytes")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # An editor's final newline is no part of a pattern or a stop sequence.
    text = text if name in _PROSE_INPUTS else text.removesuffix("\n")
    if name not in _MAY_BE_EMPTY and not (text if name == "regex" else text.strip()):
        raise RequestError(Code.INVALID_ARGUMENT, f"{file} is empty. Fill it, or leave it out.")
    return text


def with_text_files_read(inputs: Mapping[str, object]) -> dict[str, object]:
    """`cog predict -i prompt=@file` sends the file as a `data:` URL, even for a string input."""
    return {name: _read_urls(name, value) for name, value in inputs.items()}


def _read_urls(name: str, value: object) -> object:
    if name in BINARY_INPUTS:
        return value
    # A repeated flag makes a list. A very long one is not from flags, and is slow to walk.
    if isinstance(value, list) and len(value) <= _MAX_FILES:
        return [_read_url(name, item) for item in value]
    return _read_url(name, value)


def _read_url(name: str, value: object) -> object:
    if not isinstance(value, str) or (header := _TEXT_FILE_URL.match(value)) is None:
        return value
    try:
        content = base64.b64decode(value[header.end() :], validate=True)
    except ValueError:
        return value  # text that only begins like such a URL
    return decode_text(content, name)


def _not_text(file: str, reason: str) -> RequestError:
    return RequestError(
        Code.INVALID_ARGUMENT, f"{file} cannot be read as text: {reason}. Save it as UTF-8."
    )
