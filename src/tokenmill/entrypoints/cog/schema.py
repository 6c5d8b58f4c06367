"""The OpenAPI schema that `cog build` makes from predict.py.

Like Cog, this parses the file and does not run it. It knows only the forms that predict.py uses,
and raises on any other, above all those that Cog would silently misread.
"""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

CLASS_NAME = "Predictor"

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: dict[str, Schema]
    concurrency: int
    streaming: bool


def predictor_file() -> Path:
    """A wheel has predict.py inside the package; a checkout has it at the root."""
    package = Path(__file__).resolve().parents[2]
    packaged = package / "predict.py"
    return packaged if packaged.exists() else package.parent.parent / "predict.py"


def read_signature(source: str | None = None) -> Signature:
    source = source or predictor_file().read_text(encoding="utf-8")
    predictor = _child(ast.parse(source), ast.ClassDef, CLASS_NAME)
    predict = _child(predictor, ast.AsyncFunctionDef, "run")
    if ast.unparse(predict.returns) != "ConcatenateIterator[str]":
        raise ValueError("run must be annotated to return ConcatenateIterator[str]")
    parameters = zip(predict.args.args[1:], predict.args.defaults, strict=True)
    inputs = {
        parameter.arg: _input(parameter, call, source) | {"x-order": order}
        for order, (parameter, call) in enumerate(parameters)
    }
    concurrency, streaming = 1, False
    for decorator in predict.decorator_list:
        if ast.unparse(decorator) == "cog.streaming":
            streaming = True
        elif isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "cog.concurrent":
            concurrency = _literal(decorator.keywords[0].value, source)
    return Signature(inputs, concurrency, streaming)


def openapi_schema(signature: Signature, cog_version: str) -> Schema:
    predict = _operation(
        "Predict", "predict_predictions_post", _ref("PredictionResponse"), validates=True
    )
    predict["description"] = "Run a single prediction on the model"
    predict["requestBody"] = _json_content(_ref("PredictionRequest"))
    if signature.streaming:
        predict["x-cog-streaming"] = True
    cancel = _operation("Cancel", "cancel_predictions__prediction_id__cancel_post", validates=True)
    identifier = _field("prediction_id", "string")
    cancel["parameters"] = [
        {"name": "prediction_id", "in": "path", "required": True, "schema": identifier}
    ]
    return {
        "openapi": "3.0.2",
        "info": {"title": "Cog", "version": cog_version},
        "paths": {
            "/": {"get": _operation("Root", "root__get")},
            "/health-check": {"get": _operation("Healthcheck", "healthcheck_health_check_get")},
            "/predictions": {"post": predict},
            "/predictions/{prediction_id}/cancel": {"post": cancel},
        },
        "components": {"schemas": _components(signature)},
    }


def _child(parent: ast.Module | ast.ClassDef, kind: type, name: str) -> Any:
    for node in parent.body:
        if isinstance(node, kind) and getattr(node, "name", None) == name:
            return node
    raise ValueError(f"predict.py must itself define {name}, as {kind.__name__}")


def _input(parameter: ast.arg, call: ast.expr, source: str) -> Schema:
    name = parameter.arg
    if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "Input") or call.args:
        raise ValueError(f"{name} must be declared as Input(default=..., description=...)")
    options = {keyword.arg: _literal(keyword.value, source) for keyword in call.keywords}
    if set(options) != {"default", "description"}:
        raise ValueError(f"{name} must have a default and a description, and nothing else")

    members = ast.unparse(parameter).partition(": ")[2].split(" | ")
    variants = [_type(member) for member in members if member != "None"]
    nullable = {"nullable": True} if len(variants) < len(members) else {}
    if options["default"] is None and not nullable:
        raise ValueError(f"Cog would make {name} required: add `| None` to its type")
    schema = variants[0] if len(variants) == 1 else {"anyOf": [v | nullable for v in variants]}
    return {"title": _title(name), **schema, **nullable, **options}  # type: ignore[dict-item]


def _literal(node: ast.expr, source: str) -> Any:
    # `ast.get_source_segment` would go through the whole source each time, a character at a time.
    lines = source.encode().splitlines(keepends=True)[node.lineno - 1 : node.end_lineno]
    text = b"".join([*lines[:-1], lines[-1][: node.end_col_offset]])[node.col_offset :].decode()
    if not isinstance(node, ast.Constant):
        raise ValueError(f"Cog reads only literals, not {text}")
    if isinstance(node.value, str) and text[1:-1] != node.value:
        raise ValueError(f"Cog reads only one plain string with no escapes, not {text}")
    return node.value


def _type(annotation: str) -> Schema:
    outer, _, inner = annotation.removesuffix("]").partition("[")
    if outer == "list" and not inner.startswith("list"):
        return {"type": "array", "items": _type(inner)}
    if outer not in _TYPES:
        raise ValueError(f"The input type {annotation!r} is not supported")
    return {"type": _TYPES[outer]}


def _components(signature: Signature) -> Schema:
    request = {"id": _field("id", "string"), "input": _ref("Input")}
    response = request | {"output": _ref("Output"), "metrics": _field("metrics", "object")}
    for name in ("version", "status", "error", "logs"):
        response[name] = _field(name, "string")
    for name in ("created_at", "started_at", "completed_at"):
        response[name] = _field(name, "string", format="date-time")
    location = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    fault = {
        "loc": _field("location", "array", items=location),
        "msg": _field("message", "string"),
        "type": _field("error_type", "string"),
    }
    faults = {"detail": _field("detail", "array", items=_ref("ValidationError"))}
    objects = {
        "Input": signature.inputs,
        "PredictionRequest": request,
        "PredictionResponse": response,
        "HTTPValidationError": faults,
        "ValidationError": fault,
    }
    components: Schema = {
        title: {"title": title, "type": "object", "properties": properties}
        for title, properties in objects.items()
    }
    components["ValidationError"]["required"] = list(fault)
    components["Output"] = _field("output", "array", items={"type": "string"}) | {
        "x-cog-array-type": "iterator",
        "x-cog-array-display": "concatenate",
    }
    statuses = ["starting", "processing", "succeeded", "canceled", "failed"]
    components["Status"] = _field("status", "string", description="An enumeration.", enum=statuses)
    return components


def _operation(
    summary: str, identifier: str, result: Schema | None = None, validates: bool = False
) -> Schema:
    responses = {"200": {"description": "Successful Response"} | _json_content(result or {})}
    if validates:
        fault = _json_content(_ref("HTTPValidationError"))
        responses["422"] = {"description": "Validation Error"} | fault
    return {"summary": summary, "operationId": identifier, "responses": responses}


def _json_content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _field(name: str, kind: str, **extra: Any) -> Schema:
    return {"title": _title(name), "type": kind, **extra}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _title(name: str) -> str:
    return name.replace("_", " ").title()
