"""A request's id, and how its failure is told: to the caller in its API's words, and to the log."""

import logging
import re
import secrets
from collections import Counter
from time import monotonic

from starlette.requests import Request
from starlette.types import Scope

from tokenmill.entrypoints.anthropic.errors import error_body
from tokenmill.entrypoints.anthropic.translation import MESSAGES_PATH
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.runtime.completions import Json

ID_HEADERS = ("x-request-id", "request-id")
"""OpenAI's clients read the first, and Anthropic's the second."""
MAX_LINES_A_MINUTE = 60
"""For each status, so that nobody can fill the log, or hide a fault behind wrong keys."""

_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_MAX_QUOTED_PATH = 80

log = logging.getLogger(__name__)
_lines = Counter[tuple[int, int]]()


def request_id_for(request: Request) -> str:
    """The caller's or its proxy's, if that is fit for a log."""
    given = request.headers.get(ID_HEADERS[0], "")
    return given if _ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def path_of(scope: Scope) -> str:
    """Without the prefix under which Ray Serve may run the application."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def is_anthropics(scope: Scope) -> bool:
    return path_of(scope).startswith(MESSAGES_PATH)


def body_for(scope: Scope, error: ApiError) -> Json:
    return error_body(error, scope.get("request_id")) if is_anthropics(scope) else error.body


def log_failure(scope: Scope, error: ApiError) -> None:
    """Leaves out the message, which may quote a schema or a name of the caller's."""
    minute = int(monotonic() // 60)
    for old in [key for key in _lines if key[0] != minute]:
        del _lines[old]
    _lines[minute, error.status] += 1
    if (count := _lines[minute, error.status]) > MAX_LINES_A_MINUTE:
        return
    fields = error.body["error"]
    log.info(
        "Request %s failed: %s %a, %d%s%s.%s",
        scope["request_id"],
        scope["method"][:10],
        path_of(scope)[:_MAX_QUOTED_PATH],
        error.status,
        f" {fields['code']}" if fields["code"] else "",
        f" in {fields['param'][:_MAX_QUOTED_PATH]!a}" if fields["param"] else "",
        " More of this status go unlogged this minute." if count == MAX_LINES_A_MINUTE else "",
    )
