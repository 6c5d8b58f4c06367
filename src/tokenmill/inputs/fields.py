"""The types that inputs are made of, and how a value that does not fit one is reported."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from tokenmill.errors import Code, RequestError
from tokenmill.inputs.json_values import require_unicode

_MAX_QUOTED_NAME = 40


class Strict(BaseModel):
    """No coercion: `true` is not a number, and `"3"` is not 3."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def _whole_float_as_int(value: Any) -> Any:
    """JSON does not tell 3.0 from 3."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]
Text = Annotated[str, AfterValidator(require_unicode)]


def invalid(detail: str) -> RequestError:
    return RequestError(Code.INVALID_ARGUMENT, detail)


def explain(error: ValidationError) -> RequestError:
    """Names the first bad value. Quotes it only if it is a number, since text may be private."""
    first = error.errors(include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    name = "".join(steps).removeprefix(".")
    if first["type"] == "extra_forbidden":
        return invalid(f"There is no input named {name[:_MAX_QUOTED_NAME]!a}. Check its spelling.")
    if first["type"] == "missing":
        return invalid(f"{name} is missing. Add it.")
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "model_type":
        problem = "should be an object"
    else:
        problem = (
            first["msg"][first["msg"].find("should") :] if "should" in first["msg"] else "is bad"
        )
        value = first["input"]
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
            problem += f", but is {value}"
    return invalid(f"{name} {problem}. Correct it and send the request again.")
