"""A request's bytes as JSON."""

from typing import Any

from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.errors import RequestError
from tokenmill.inputs.json_values import parse_document

MAX_BODY_BYTES = 64 * 2**20


def parse_body(content: bytes | bytearray) -> Any:
    try:
        return parse_document(content)
    except RequestError as error:
        raise bad_field(None, error.detail) from None
