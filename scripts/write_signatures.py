"""Writes predict.py's parameters and `LLM`'s keywords from the inputs' and settings' schemas.

Cog reads predict.py without running it, and type checkers read the keywords, so both need literals.
"""

import ast
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from datetime import date
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ByteSize, HttpUrl

from tokenmill.inputs.schema import Inputs
from tokenmill.runtime.settings import SERVER_SETTINGS, Settings

ROOT = Path(__file__).parent.parent
_GENERATED = re.compile(r"(?ms)^( *)(# Written by [^\n]*\n).*?(?=^    \)|^\n|\Z)")
_PATH = "os.PathLike[str]"
_CONVERTED = {
    Path: ["str", _PATH],
    date: ["date", "str"],
    ByteSize: ["int", "str"],
    HttpUrl: ["str"],
}
_ALSO_TAKES = {
    "base_model": _PATH,
    "draft_model": _PATH,
    "prefix_cache": "bool",
    "quantize": 'Literal["none"]',
}
"""What a setting's own validator converts."""


def fresh_files() -> dict[Path, str]:
    blocks = {
        ROOT / "predict.py": [_parameters()],
        ROOT / "src/tokenmill/entrypoints/python/keywords.py": [_keywords(), _setting_keywords()],
    }
    return {path: _with_blocks(path.read_text("utf-8"), each) for path, each in blocks.items()}


def _with_blocks(source: str, blocks: list[Iterator[str]]) -> str:
    filled = _GENERATED.sub(
        lambda m: m[1] + m[2] + "".join(f"{m[1]}{line}\n" for line in blocks.pop(0)), source
    )
    command = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(command, input=filled, cwd=ROOT, encoding="utf-8")


def _parameters() -> Iterator[str]:
    descriptions = _descriptions()
    for name, field in Inputs.model_fields.items():
        default = None if field.default_factory else field.default
        types = _types(field.annotation, for_cog=True) + ["None"] * (default is None)
        literal = json.dumps(default) if isinstance(default, str) else default
        given = f'default={literal}, description="{descriptions[name]}"'
        yield f"{name}: {' | '.join(types)} = Input({given}),"


def _keywords() -> Iterator[str]:
    for name, field in Inputs.model_fields.items():
        yield f"{name}: {' | '.join(_types(field.annotation, for_cog=False))} | None"


def _setting_keywords() -> Iterator[str]:
    for name, field in Settings.model_fields.items():
        if name not in ("model", *SERVER_SETTINGS):
            types = [*_types(field.annotation, for_cog=False), _ALSO_TAKES.get(name), "None"]
            yield f"{name}: {' | '.join(filter(None, types))}"


def _types(annotation: Any, for_cog: bool) -> list[str]:
    """What a caller may send, without None. A list or an object may come as text too."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _types(arguments[0], for_cog)
    if origin in (Union, UnionType):
        types = [t for each in arguments if each is not NoneType for t in _types(each, for_cog)]
        return [t for t in dict.fromkeys(types) if not ("Literal" in t and "str" in types)]
    if origin is Literal:
        return ["str" if for_cog else f"Literal{json.dumps(arguments)}"]
    if annotation in (str, int, float, bool):
        return [annotation.__name__]
    if annotation in _CONVERTED:
        return _CONVERTED[annotation]
    if origin is tuple:
        return ["str", f"list[str | {_PATH}]"]
    if origin is list:
        item = _types(arguments[0], for_cog)[-1]
        return ["str", f"list[{item if for_cog or item.isalpha() else 'Any'}]"]
    return ["str", "dict[str, Any]" if for_cog else "dict[Any, Any]"]


def _descriptions() -> dict[str, str]:
    """The docstring under each field."""
    (schema,) = ast.parse(inspect.getsource(Inputs)).body
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(schema.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


if __name__ == "__main__":
    for path, source in fresh_files().items():
        path.write_text(source, "utf-8")
