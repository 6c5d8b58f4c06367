"""Answers lines on one engine."""

from collections.abc import Generator, Iterable

from tokenmill.entrypoints.batch.formats import Answer, LineRequest, read_request
from tokenmill.entrypoints.batch.input_file import Line
from tokenmill.entrypoints.openai.completion import respond
from tokenmill.entrypoints.python.results import answer
from tokenmill.errors import RequestError, SetupError
from tokenmill.runtime.service import Service
from tokenmill.runtime.text_prediction import prediction_class
from tokenmill.runtime.window import concurrency_of, map_in_order

_ATTEMPTS = 3
# What Python needs to hold a line, beside its text.
_OVERHEAD_BYTES = 2048


class _ServerFault(Exception):
    """No answer to the line: another attempt may well give one."""


def answer_lines(service: Service, lines: Iterable[Line]) -> Generator[Answer, None, None]:
    return map_in_order(
        lambda line: answer_line(service, line), lines, concurrency_of(service), _size_of
    )


async def answer_line(service: Service, line: Line) -> Answer:
    """Raises `SetupError` if the server is at fault, which ends the job before this line."""
    request = read_request(line)
    if request.error:
        return request.refusal(request.error)
    for _ in range(_ATTEMPTS):
        try:
            return await (_respond if request.is_openai else _predict)(service, request)
        except _ServerFault as fault:
            reason = str(fault)
        if engine_fault := service.fault():
            raise SetupError(f"The job stopped at line {line.number}. {engine_fault}")
    raise SetupError(
        f"The job stopped at line {line.number}, which failed {_ATTEMPTS} times. {reason} "
        "If it stops there again, change or remove that line."
    )


async def _predict(service: Service, request: LineRequest) -> Answer:
    prediction = prediction_class(request.fields)(service)
    try:
        result = await answer(prediction, request.fields)
    except RequestError as error:
        if error.code.is_server_fault:
            raise _ServerFault(error) from None
        return request.refusal(error)
    reasoning = {"reasoning_content": result.reasoning} if result.reasoning else {}
    return request.answer({"text": result.text, **reasoning, "metrics": result.metrics})


async def _respond(service: Service, request: LineRequest) -> Answer:
    status, body = await respond(service, request.fields["url"], request.fields["body"])
    if status == 429 or status >= 500:
        raise _ServerFault(body["error"]["message"])
    return request.response(status, body)


def _size_of(held: Line | Answer) -> int:
    return len(held.text) + _OVERHEAD_BYTES
