"""A schema in any draft, or in OpenAPI's dialect, as one in draft 2020-12.

The grammar and the validator both start from the result, so they read the caller's schema alike.
It has only keywords that constrain, and each `$ref` names the root or one of its `$defs`.
"""

import re
from collections.abc import Sized
from typing import Any

from tokenmill.grammar.patterns import exact_pattern
from tokenmill.inputs.references import References, below

Schema = dict[str, Any]

DEFINITIONS = "#/$defs/"
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    type(None): "null",
    float: "number",
    int: "number",
    list: "array",
    dict: "object",
}

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS_BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*_BOUNDS, "multipleOf"),
    "integer": (*_BOUNDS, "multipleOf"),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "boolean": (),
    "null": (),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_FOR_ANY_TYPE = (
    *("type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *_REFERENCES,
)
_KEYWORD = re.compile(
    r"type|enum|const|\$\w*[rR]ef|(any|all|one)Of|not|if|required|format|pattern|multipleOf|contains"
    r"|(min|max|exclusiveM|dependen)\w+|\w*([pP]roperties|[iI]tems)|propertyNames"
)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_ONE_SCHEMA = (
    *("items", "additionalItems", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_ANNOTATIONS = ("default", "examples", "title", "description")
_COUNT = re.compile("(min|max)(Length|Items|Properties|Contains)")
_META_SCHEMA = re.compile(r"https?://json-schema\.org/draft(-0[467]|/20(19-09|20-12))/schema")
_MAX_STEPS = 200_000
_MAX_QUOTED = 200


class UnenforceableError(Exception):
    """Says why a schema cannot be enforced, in words that follow its name."""


class Fuel:
    """Bounds a walk through a schema, whose parts may share large definitions."""

    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, *collections: Sized | None) -> None:
        self._left -= 1 + sum(len(each or ()) for each in collections)
        if self._left < 0:
            raise UnenforceableError("it is too complex")


class Node(dict[str, Any]):
    """A schema that knows where the caller wrote it."""

    def __init__(self, path: str, keywords: Schema | None = None) -> None:
        super().__init__(keywords or {})
        self.path = path
        self.spellings: dict[str, str] = {}
        """The caller's names for the keywords that have been renamed."""

    def path_of(self, keyword: str) -> str:
        return f"{self.path}/{self.spellings.get(keyword, keyword)}"


def standard_schema(schema: Schema) -> Node:
    require_keyword(schema)
    return _Reader(schema).read()


def require_keyword(schema: Schema) -> None:
    """An example such as `{"name": "string"}` is a valid schema, and allows any JSON at all."""
    keys = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if keys and not any(map(_KEYWORD.fullmatch, schema)):
        raise UnenforceableError(
            'it has no JSON Schema keyword, such as "type", and would allow anything'
        )


def target_of(reference: str, root: Schema) -> Any:
    """What a `$ref` of a standard schema names, or None for a draft's meta-schema."""
    if reference.startswith(DEFINITIONS):
        return root["$defs"][reference.removeprefix(DEFINITIONS)]
    return root if reference == "#" else None


def caller_s_path(root: Node, steps: list[str | int]) -> str:
    """Where the caller wrote what `steps` lead to."""
    node: Any = root
    path = root.path
    for step in steps:
        path = node.path_of(str(step)) if isinstance(node, Node) else below(path, step)
        try:
            node = node[step if isinstance(node, list) else str(step)]
        except (LookupError, TypeError):
            break
    return quoted(path)


def quoted(path: str) -> str:
    return path if len(path) <= _MAX_QUOTED else f"...{path[-_MAX_QUOTED:]}"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references = References(root)
        self._numbers: dict[int, int] = {}
        self._targets: list[tuple[Any, str]] = []
        self._fuel = Fuel()

    def read(self) -> Node:
        root = self._node(self._root, "#")
        definitions = {str(i): self._schema(*target) for i, target in enumerate(self._targets)}
        if definitions:
            root["$defs"] = definitions
        return root

    def _schema(self, value: Any, path: str) -> Node | bool:
        _require(isinstance(value, dict | bool), path, "a schema")
        return value if isinstance(value, bool) else self._node(value, path)

    def _node(self, given: Schema, path: str) -> Node:
        self._fuel.spend()
        node = Node(path)
        for keyword, value in _constraints(given, path).items():
            where = f"{path}/{keyword}"
            if keyword in _REFERENCES:
                node.spellings["$ref"] = keyword
                node["$ref"] = self._reference(value, where, given)
                is_fixed = keyword == "$ref" or not self._references.may_vary(value)
                _require(is_fixed, where, "a $ref, since several anchors have its name")
            elif keyword == "dependencies":
                _require(isinstance(value, dict), where, "an object")
                for key, item in value.items():
                    name = (
                        "dependentRequired" if isinstance(item, list | str) else "dependentSchemas"
                    )
                    node.spellings[name] = keyword
                    node.setdefault(name, {}).update(self._value(name, {key: item}, where))
            else:
                name = _modern_name(keyword, given)
                node.spellings[name] = keyword
                node[name] = self._value(name, value, where)
        if flagged := _flagged_as_required(given) if "properties" in node else []:
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *flagged]))
        if given.get("nullable") is True and node:
            return Node(path, {"anyOf": [node, Node(path, {"type": "null"})]})
        return node

    def _value(self, keyword: str, value: Any, path: str) -> Any:
        if keyword in _ONE_SCHEMA:
            return self._schema(value, path)
        if keyword in _SCHEMA_LISTS:
            _require(isinstance(value, list), path, "a list of schemas")
            return [self._schema(item, f"{path}/{i}") for i, item in enumerate(value)]
        if keyword in SCHEMA_MAPS:
            _require(isinstance(value, dict), path, "an object")
            spell = exact_pattern if keyword == "patternProperties" else str
            return {spell(k): self._schema(v, below(path, k)) for k, v in value.items()}
        return _plain_value(keyword, value, path)

    def _reference(self, reference: Any, path: str, holder: Schema) -> str:
        _require(isinstance(reference, str), path, "a string")
        if (target := self._references.target(reference, holder)) is None:
            if _META_SCHEMA.fullmatch(reference.partition("#")[0]):
                return str(reference)  # The validator has its own copies.
            raise UnenforceableError(
                f"{quoted(path)} names nothing in the schema, and the server does not fetch others"
            )
        if target is self._root:
            return "#"
        number = self._numbers.setdefault(id(target), len(self._targets))
        if number == len(self._targets):
            self._targets.append((target, self._references.path_of(target, reference)))
        return f"{DEFINITIONS}{number}"


def _constraints(given: Schema, path: str) -> Schema:
    """The schema without the keywords that cannot apply, which are often malformed too."""
    kinds = given.get("type", list(_KEYWORDS_BY_TYPE))
    kinds = kinds if isinstance(kinds, list) else [kinds]
    are_known = all(isinstance(kind, str) and kind in _KEYWORDS_BY_TYPE for kind in kinds)
    _require(are_known, f"{path}/type", f"one or more of {', '.join(_KEYWORDS_BY_TYPE)}")
    apply = set(_FOR_ANY_TYPE).union(*(_KEYWORDS_BY_TYPE[kind] for kind in kinds))
    if not isinstance(given.get("items"), list):
        apply.discard("additionalItems")
    if "if" not in given or given.keys().isdisjoint(("then", "else")):
        apply -= {"if", "then", "else"}
    kept = {}
    for keyword, value in given.items():
        if keyword.startswith("exclusiveM") and value is True:  # Draft 4
            value = given.get(keyword.removeprefix("exclusive").lower())
        is_flag = isinstance(value, bool) and keyword in ("required", *_BOUNDS)
        is_unset = value is None and keyword != "const"
        is_empty = value == [] and keyword in ("allOf", "prefixItems")
        is_off = value is False and keyword == "uniqueItems"
        if keyword in apply and not (is_flag or is_unset or is_empty or is_off):
            kept[keyword] = value
    return kept


def _modern_name(keyword: str, given: Schema) -> str:
    if keyword == "items" and isinstance(given["items"], list):
        return "prefixItems"
    return "items" if keyword == "additionalItems" else keyword


def _flagged_as_required(given: Schema) -> list[str]:
    """Draft 3 says so inside the property, and so do many people."""
    children = given["properties"].items()
    return [k for k, child in children if isinstance(child, dict) and child.get("required") is True]


def _plain_value(keyword: str, value: Any, path: str) -> Any:
    if _COUNT.fullmatch(keyword):
        _require(is_number(value) and value == int(value) >= 0, path, "a whole number, 0 or more")
        return int(value)
    if keyword in (*_BOUNDS, "multipleOf"):
        _require(is_number(value), path, "a number")
    elif keyword in ("pattern", "format"):
        _require(isinstance(value, str), path, "a string")
        return exact_pattern(value) if keyword == "pattern" else value
    elif keyword == "enum":
        _require(isinstance(value, list), path, "a list")
    elif keyword == "required" or (keyword == "type" and isinstance(value, list)):
        are_strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
        _require(are_strings, path, "a list of strings")
        return list(dict.fromkeys(value))
    elif keyword == "dependentRequired":
        _require(isinstance(value, dict), path, "an object")
        lists = {key: [item] if isinstance(item, str) else item for key, item in value.items()}
        return {key: _plain_value("required", item, path) for key, item in lists.items()}
    return value


def _require(is_met: bool, path: str, wanted: str) -> None:
    if not is_met:
        raise UnenforceableError(f"{quoted(path)} should be {wanted}")
