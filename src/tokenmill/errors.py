"""The errors that callers and operators see."""

import logging
import traceback
from enum import StrEnum
from typing import Self

logger = logging.getLogger(__name__)


class Code(StrEnum):
    """E1xxx is the caller's to fix; E2xxx is the server's."""

    PROMPT_REQUIRED = "E1001", "PromptRequired"
    PROMPT_TOO_LONG = "E1002", "PromptTooLong"
    BAD_PROMPT_TEMPLATE = "E1003", "BadPromptTemplate"
    WRONG_TASK = "E1004", "WrongTask"
    INVALID_ARGUMENT = "E1100", "InvalidArgument"
    INVALID_MIN_TOKENS = "E1101", "InvalidArgumentMinTokens"
    INVALID_MAX_TOKENS = "E1102", "InvalidArgumentMaxTokens"
    IMAGE_TOO_LARGE = "E1301", "ImageTooLarge"
    IMAGE_UNREADABLE = "E1302", "ImageUnreadable"
    IMAGE_FETCH_FAILED = "E1303", "ImageFetchFailed"
    IMAGES_NOT_SUPPORTED = "E1304", "ImagesNotSupported"
    BAD_PROMPT_EMBEDS = "E1401", "BadPromptEmbeds"
    BAD_CONSTRAINT = "E1501", "BadConstraint"
    SCHEMA_VIOLATION = "E1502", "SchemaViolation"
    INCOMPLETE_ANSWER = "E1503", "IncompleteAnswer"
    LORA_NOT_FOUND = "E1601", "LoraNotFound"
    BAD_LORA = "E1602", "BadLora"
    ENGINE_ERROR = "E2000", "EngineError"
    OVERLOADED = "E2001", "Overloaded"
    OUT_OF_MEMORY = "E2002", "OutOfMemory"

    label: str

    def __new__(cls, number: str, label: str) -> Self:
        code = str.__new__(cls, number)
        code._value_, code.label = number, label
        return code

    @property
    def is_server_fault(self) -> bool:
        return self.value.startswith("E2")


class RequestError(Exception):
    """Fails one request.

    `code` is a string such as "E1002". `detail` says what was wrong, and what to do.
    """

    def __init__(self, code: Code, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.is_logged = False

    def __str__(self) -> str:
        return f"{self.code} {self.code.label}: {self.detail}"


class SetupError(Exception):
    """The server cannot start. The message names the cause and the cure."""


class DeviceLostError(Exception):
    """No further step can run: the CUDA context is gone, or a rank has died."""


def as_request_error(error: BaseException, doing: str) -> RequestError:
    """Gives any exception a code. Its text stays out, because it may quote a prompt.

    `doing` completes "while ...". The exception becomes the result's `__cause__`.
    """
    if isinstance(error, RequestError):
        return error
    if isinstance(error, MemoryError):
        coded = RequestError(
            Code.OUT_OF_MEMORY,
            f"The server ran out of memory while {doing}. "
            "A retry can help when it is less busy, as can a shorter prompt.",
        )
    else:
        coded = RequestError(
            Code.ENGINE_ERROR,
            f"The server failed while {doing}; its log has the details. A retry can help.",
        )
    coded.__cause__ = error
    return coded


def log_server_fault(error: RequestError, *, may_quote_caller: bool = False) -> None:
    """Logs the tracebacks behind an E2xxx, once; without their texts if those may be private."""
    # A full queue is no fault, and clients that retry would flood the log.
    if error.is_logged or not error.code.is_server_fault or error.code is Code.OVERLOADED:
        return
    error.is_logged = True
    lines = [f"{error}\n"]
    cause: BaseException | None = error.__cause__ or error
    seen: set[int] = set()
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        frames = traceback.format_tb(cause.__traceback__) or traceback.format_stack()
        text = "" if may_quote_caller else f": {cause}"
        lines += [
            "Traceback (most recent call last):\n",
            *frames,
            f"{type(cause).__name__}{text}\n",
        ]
        cause = cause.__cause__ if cause.__suppress_context__ else cause.__context__
    logger.error("%s", "".join(lines).rstrip())
