"""Text inputs that come from files, saved in whatever way an editor chose."""

import base64
import json
import re
from collections.abc import Mapping

from tokenmill.errors import Code, RequestError

BINARY_INPUTS = ("image", "prompt_embeds")
_PROSE_INPUTS = ("prompt", "system_prompt", "prompt_template")

_TEXT_FILE_URL = re.compile(r"data:(?:text|application)/[^,]{0,100};base64,")


def decode_text(content: bytes, name: str) -> str:
    """The value that the input `name` takes from a file."""
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # Older encodings cannot be told apart, and a wrong guess would garble the text silently.
        raise _not_text(name, f"byte {error.start} is not valid {error.encoding.upper()}") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise _not_text(name, "it has NUL bytes, as UTF-16 without a byte-order mark does")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # An editor's final newline is no part of a pattern or a stop sequence.
    return text if name in _PROSE_INPUTS else text.removesuffix("\n")


def with_text_files_read(inputs: Mapping[str, object]) -> dict[str, object]:
    """`cog predict -i prompt=@file` sends the file as a `data:` URL, even for a string input."""
    return {name: _read_url(name, value) for name, value in inputs.items()}


def _read_url(name: str, value: object) -> object:
    if name in BINARY_INPUTS or not isinstance(value, str):
        return value
    header = _TEXT_FILE_URL.match(value)
    if header is None:
        return value
    try:
        content = base64.b64decode(value[header.end() :], validate=True)
    except ValueError:
        return value  # text that only begins like such a URL
    return decode_text(content, name)


def _not_text(name: str, reason: str) -> RequestError:
    return RequestError(
        Code.INVALID_ARGUMENT,
        f"The file for {name} cannot be read as text: {reason}. Save it as UTF-8.",
    )
