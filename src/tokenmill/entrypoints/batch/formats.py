"""What a line asks for, and its line of the output, in our format or in OpenAI's."""

import json
import math
from dataclasses import dataclass, field

from tokenmill.entrypoints.batch.input_file import MAX_LINE_CHARACTERS, OPENAI_FIELDS, Line
from tokenmill.errors import RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.json_values import parse_document
from tokenmill.inputs.schema import Inputs
from tokenmill.runtime.completions import Json

_OPENAI_ID = "batch_req_"
_READ_IF_KEPT = ("id", "custom_id", "prompt", "messages")
"""Any other column that is kept is no input, even if it has one's name, as `choices` may."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """A line of the output, in ASCII, so that no reader takes U+2028 for its end."""
    is_error: bool
    lora: object = None
    """Whatever the request names as its adapter."""


@dataclass(slots=True)
class LineRequest:
    line: Line
    is_openai: bool
    id: object = None
    fields: Json = field(default_factory=dict)
    """The inputs, or OpenAI's `url` and `body`."""
    columns: Json = field(default_factory=dict)
    error: RequestError | None = None
    """Why the line cannot be run."""

    @property
    def head(self) -> Json:
        """How its line of the output begins."""
        if self.is_openai:
            return {"id": _OPENAI_ID + self.line.hash, "custom_id": self.id}
        return {"id": self.line.number if self.id is None else self.id} | {
            "input_hash": self.line.hash
        }

    def answer(self, fields: Json, is_error: bool = False) -> Answer:
        body = self.fields.get("body") if self.is_openai else self.fields
        lora = body.get("lora") or body.get("model") if isinstance(body, dict) else None
        columns = {"columns": self.columns} if self.line.kept else {}
        return Answer(json.dumps(self.head | columns | fields) + "\n", is_error, lora)

    def response(self, status: int, body: Json) -> Answer:
        response = {"status_code": status, "request_id": f"req_{self.line.hash}", "body": body}
        return self.answer({"response": response, "error": None}, status != 200)

    def refusal(self, error: RequestError) -> Answer:
        if self.is_openai:
            reason = {"code": error.code.value, "message": error.detail}
            return self.answer({"response": None, "error": reason}, is_error=True)
        return self.answer({"error": str(error)}, is_error=True)


def read_request(line: Line) -> LineRequest:
    request = LineRequest(line, line.is_in_openai_file)
    try:
        request.fields = fields = _parse(line)
        request.columns = _take_columns(fields, line.kept)
        request.is_openai = bool(fields.keys() & OPENAI_FIELDS)
        request.id = _take_id(fields, "custom_id" if request.is_openai else "id")
        _check_encoding(line)
        if request.is_openai:
            _check_openai_fields(fields)
        elif unknown := [
            name
            for name in fields
            if name not in Inputs.model_fields and fields[name] not in (None, "")
        ]:
            raise invalid(
                f"There is no input named {unknown[0][:40]!a}. Check its spelling, or name it "
                "with --keep to carry it to the output."
            )
    except RequestError as error:
        request.error = error.with_traceback(None)
    return request


def read_answer(content: bytes, line: Line) -> tuple[bool, Json | None] | None:
    """Whether it is an error, and what made it, which the first release did not record.

    None unless this line of an output was written for that line of the input.
    """
    try:
        record = json.loads(content.decode())
    except (ValueError, RecursionError):
        return None
    match record:
        case {"input_hash": line.hash}:
            return "error" in record, record.get("made_by")
        case {"id": given, "response": response} if given == _OPENAI_ID + line.hash:
            return not response or response["status_code"] != 200, record.get("made_by")
    return None


def is_cut_off_answer(content: bytes, line: Line) -> bool:
    head = json.dumps(read_request(line).head).removesuffix("}").encode()
    # After a power cut, a file may end in zeros.
    return head.startswith(content.rstrip(b"\0")[: len(head)])


def _parse(line: Line) -> Json:
    if len(line.text) > MAX_LINE_CHARACTERS:
        raise invalid(
            f"Line {line.number} has more than {MAX_LINE_CHARACTERS} characters. "
            "Give images by URL."
        )
    fields = parse_document(line.text.encode(errors="replace"), f"Line {line.number}")
    if not isinstance(fields, dict):
        raise invalid(f'Line {line.number} should be a JSON object, such as {{"prompt": "Hi"}}.')
    return fields


def _take_columns(fields: Json, kept: tuple[str, ...]) -> Json:
    """A data set may have NaN for a missing value, which is not JSON."""
    columns = {n: fields.get(n) if n in _READ_IF_KEPT else fields.pop(n, None) for n in kept}
    return dict(json.loads(json.dumps(columns), parse_constant=lambda _: None)) if kept else {}


def _take_id(fields: Json, name: str) -> object:
    given = fields.pop(name, None)
    if isinstance(given, str | int | None) or (isinstance(given, float) and math.isfinite(given)):
        return given
    raise invalid(f"{name} should be a string or a number.")


def _check_encoding(line: Line) -> None:
    try:
        line.text.encode()
    except UnicodeEncodeError as error:
        # Older encodings cannot be told apart, and a wrong guess would garble the text silently.
        raise invalid(
            f"Line {line.number} is not valid UTF-8 at column {error.start + 1}. "
            "Save the file as UTF-8."
        ) from None


def _check_openai_fields(fields: Json) -> None:
    if unknown := fields.keys() - OPENAI_FIELDS:
        raise invalid(
            "A line in OpenAI's format has only custom_id, method, url and body, "
            f"but this one has {min(unknown)[:40]!a}. Put inputs in body, or name it with --keep."
        )
    if missing := {"url", "body"} - fields.keys():
        raise invalid(f"{min(missing)} is missing. A line in OpenAI's format needs it.")
    if fields.get("method", "POST") != "POST":
        raise invalid("method should be POST.")
