"""Errors as Anthropic's API reports them."""

import re

from tokenmill.entrypoints.openai.errors import TOO_LONG, ApiError
from tokenmill.runtime.completions import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_LENGTHS = re.compile(
    r"\((?P<length>\d+)\) exceeds maximum input length \((?P<limit>\d+)\)"
    r"(?P<caveat>\. The length is estimated [^.]*\.|)"
)


def error_body(error: ApiError, request_id: str | None = None) -> Json:
    """`param` and `code` are there too, as on the other routes."""
    fields = error.body["error"] | {"type": _TYPES.get(error.status, "invalid_request_error")}
    if lengths := _lengths_in(error):
        # Agents shorten their history when they read these words.
        fields["message"] = "prompt is too long: {} tokens > {} maximum{}".format(*lengths.groups())
    if fields["param"] == "thread":
        # By this the SDK's tool runner knows to go on without one.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields, "request_id": request_id}


def count_in(error: ApiError) -> int | None:
    """The length of a prompt that is too long, if it was counted and not estimated."""
    lengths = _lengths_in(error)
    return int(lengths["length"]) if lengths and not lengths["caveat"] else None


def _lengths_in(error: ApiError) -> re.Match[str] | None:
    fields = error.body["error"]
    return _LENGTHS.search(fields["message"]) if fields["code"] == TOO_LONG else None
