"""Errors as OpenAI's API reports them."""

import re
from collections.abc import Mapping

from tokenmill.chat.conversation import prompt_required
from tokenmill.errors import Code, RequestError, as_request_error, log_server_fault
from tokenmill.inputs.schema import Inputs
from tokenmill.runtime.completions import Json

TOO_LONG = "context_length_exceeded"

_STATUSES = {
    Code.LORA_NOT_FOUND: 404,
    Code.ENGINE_ERROR: 500,
    Code.OVERLOADED: 429,
    Code.OUT_OF_MEMORY: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SUBJECTS = {
    Code.PROMPT_REQUIRED: "prompt",
    Code.PROMPT_TOO_LONG: "prompt",
    Code.WRONG_TASK: "model",
    Code.INVALID_MIN_TOKENS: "min_tokens",
    Code.IMAGE_TOO_LARGE: "image",
    Code.IMAGE_UNREADABLE: "image",
    Code.IMAGE_FETCH_FAILED: "image",
    Code.IMAGES_NOT_SUPPORTED: "image",
    Code.BAD_PROMPT_EMBEDS: "prompt_embeds",
    Code.BAD_CONSTRAINT: "json_schema",
}
"""The input at fault, for a sentence that does not begin with its name."""
_LEADING_PATH = re.compile(r"(\w+)(\[\d+\]|)((?:\[\d+\]|\.\w+)*)")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: Json = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def bad_field(param: str | None, message: str) -> ApiError:
    return ApiError(400, message, param, Code.INVALID_ARGUMENT.value)


def as_api_error(error: Exception, field_names: Mapping[str, str] | None = None) -> ApiError:
    """`field_names` has the body's name for each input, or item of one, that it calls otherwise."""
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, RequestError):
        error = as_request_error(error, "answering the request")
        log_server_fault(error, may_quote_caller=True)
    names, message = field_names or {}, error.detail
    param = None
    path = _LEADING_PATH.match(message)
    if path and path[1] in Inputs.model_fields:
        param = names.get(path[1] + path[2], names.get(path[1], path[1]) + path[2]) + path[3]
        message = param + message[path.end() :]
    elif subject := _SUBJECTS.get(error.code):
        param = names.get(subject, subject)
    code = error.code.value
    if message == prompt_required().detail:  # Its advice names fields that a route may not have.
        message = f"There is nothing to continue from. Put some text in {param}."
    if error.code is Code.PROMPT_TOO_LONG:
        # LangChain and LiteLLM know this error by these words, not by its code.
        code, message = TOO_LONG, f"The prompt is too long. {message}"
    status = _STATUSES.get(error.code, 500 if error.code.is_server_fault else 400)
    return ApiError(status, message, param, code)
