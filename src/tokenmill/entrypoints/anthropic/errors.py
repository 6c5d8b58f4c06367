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
_LENGTHS = re.compile(r"\((\d+)\) exceeds maximum input length \((\d+)\)")


def error_body(error: ApiError, request_id: str | None = None) -> Json:
    """`param` and `code` are there too, as on the other routes."""
    fields = error.body["error"] | {"type": _TYPES.get(error.status, "invalid_request_error")}
    if lengths := lengths_in(error):
        # Agents shorten their history when they read these words.
        fields["message"] = "prompt is too long: {} tokens > {} maximum".format(*lengths)
    if fields["param"] == "thread":
        # By this the SDK's tool runner knows to go on without one.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields, "request_id": request_id}


def lengths_in(error: ApiError) -> tuple[int, int] | None:
    """The prompt's length and its limit, if the error is that the prompt is too long."""
    fields = error.body["error"]
    found = _LENGTHS.search(fields["message"]) if fields["code"] == TOO_LONG else None
    return (int(found[1]), int(found[2])) if found else None
