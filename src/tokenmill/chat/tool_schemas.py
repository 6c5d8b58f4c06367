"""A tool's schema for a template that rewrites schemas, and so drops what it does not know.

The schema is first spelled in the keywords that such templates read. The template then prints a
copy with marks in place of its values. What is missing there is added to the tool's description.
"""

import json
from collections.abc import Callable
from typing import Any

from tokenmill.chat.template import MARK, ChatTemplate, JsonObject, mark, to_json
from tokenmill.inputs.references import References

_Path = tuple[str | int, ...]

_UNIONS = ("anyOf", "oneOf", "allOf")
_NULL = {"type": "null"}
_SCALARS = ("string", "integer", "number", "boolean")
_BASIC = ("type", "description", "properties", "required", "items", "enum", "nullable", *_UNIONS)
_MAX_REPEATED = 20_000
"""Characters of definitions that one tool may repeat. Each level of `$ref`s can double them."""


def shown_whole(
    definition: JsonObject, template: ChatTemplate, render: Callable[[JsonObject], str]
) -> JsonObject:
    """`render` prints a chat with one tool, and gives "" if the template fails."""
    function = definition["function"]

    def tool(schema: Any, **fields: str) -> JsonObject:
        return definition | {"function": function | fields | {"parameters": schema}}

    try:
        schema = _Inliner(function.get("parameters") or {}).schema()
        tries = (schema, _basic(schema))
        given = next((each for each in tries if render(with_descriptions(tool(each)))), {})
        marks = _Marks(template)
        marked = marks.marked(given, (), None)
        missing = _missing(schema, (), marks.shown_in(render(with_descriptions(tool(marked)))))
    except RecursionError:
        given, missing = {}, function["parameters"]
    if not missing:
        return tool(given) if given else definition
    note = f"More of its parameters' schema: {to_json(missing)}"
    return tool(given, description=f"{function.get('description') or ''} {note}".lstrip())


def with_descriptions(definition: JsonObject) -> JsonObject:
    """Keeps the order of the keys that are there, since templates print them."""
    function = _described(definition["function"])
    schema = dict(function.get("parameters") or {"type": "object"})
    if isinstance(properties := schema.get("properties", {}), dict):
        schema["properties"] = {key: _described(node) for key, node in properties.items()}
    return definition | {"function": function | {"parameters": schema}}


def _described(node: Any) -> JsonObject:
    fields = node if isinstance(node, dict) else {}
    return fields | {"description": fields.get("description") or ""}


def _with_children(node: JsonObject, change: Callable[[Any, _Path], Any]) -> JsonObject:
    """Changes each schema directly inside a schema. `change` gets the steps to it too."""
    changed = dict(node)
    for key, value in node.items():
        if key == "properties" and isinstance(value, dict):
            changed[key] = {name: change(child, (key, name)) for name, child in value.items()}
        elif key in (*_UNIONS, "prefixItems") and isinstance(value, list):
            changed[key] = [change(child, (key, index)) for index, child in enumerate(value)]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            changed[key] = change(value, (key,))
    return changed


class _Inliner:
    """Puts each `$ref`'s target in its place, and spells a union with null as `nullable`."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._references = References(root)
        self._open = {id(root)}
        self._sizes: dict[int, int] = {}
        self._num_repeated = 0
        self._has_unresolved = False

    def schema(self) -> JsonObject:
        schema: JsonObject = self._node(self._root)
        kept = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return schema | kept if self._has_unresolved else schema

    def _node(self, given: Any, _: _Path = ()) -> Any:
        if not isinstance(given, dict):
            return given
        node = _with_children(given, self._node)
        node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        if isinstance(reference := node.pop("$ref", None), str):
            node = _merged(self._target(reference, given), node)
        for key in _UNIONS:
            if isinstance(options := node.get(key), list):
                others = [option for option in options if option != _NULL]
                if len(others) == 1 and isinstance(others[0], dict):
                    del node[key]
                    node = _merged(
                        others[0], node | {"nullable": True} if _NULL in options else node
                    )
        kinds = node.get("type")
        if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
            node |= {"type": kinds[kinds[0] == "null"], "nullable": True}
        return node

    def _target(self, reference: str, holder: JsonObject) -> JsonObject:
        if isinstance(target := self._references.target(reference, holder), dict):
            self._num_repeated += (size := self._sizes.get(id(target), 0))
            if id(target) in self._open or (size and self._num_repeated > _MAX_REPEATED):
                return {"$ref": reference}
            self._sizes[id(target)] = size or len(json.dumps(target))
            self._open.add(id(target))
            node: JsonObject = self._node(target)
            self._open.remove(id(target))
            return node
        self._has_unresolved = True
        return {"$ref": reference}


def _merged(inner: JsonObject, outer: JsonObject) -> JsonObject:
    """Where both have a keyword, the inner one's is kept apart, so that neither text is lost."""
    apart = {
        key: value
        for key, value in inner.items()
        if outer.get(key, value) != value and key != "title"
    }
    return inner | outer | ({"allOf": [apart, *outer.get("allOf", ())]} if apart else {})


def _basic(node: Any, _: _Path = ()) -> Any:
    """gpt-oss's template, for one, fails on an enum's default unless that is a string."""
    if not isinstance(node, dict):
        return node
    return _with_children({key: value for key, value in node.items() if key in _BASIC}, _basic)


def _says_something(key: str, node: JsonObject) -> bool:
    """Whether a keyword is worth its tokens. The grammar sees to the keys that are required."""
    value = node[key]
    if key == "title":  # pydantic makes one of every name.
        return isinstance(value, str) and " " in value and not value.istitle()
    if key == "type":
        return value not in ("object", "array") and "enum" not in node
    is_idle = value in (None, "", [], {}) or (isinstance(value, bool) and key != "default")
    return (
        value is True if key == "nullable" else not is_idle and key not in ("required", "$schema")
    )


class _Marks:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._paths: list[_Path] = []
        self._words: list[tuple[_Path, int | None, str]] = []
        """Values that a template has to recognize. Each shows as a word after its owner's name."""

    def marked(self, node: Any, path: _Path, owner: int | None) -> Any:
        if not isinstance(node, dict):
            return node
        names: dict[str | int, str] = {}

        def child(value: Any, steps: _Path) -> Any:
            if steps[0] != "properties":
                return self.marked(value, path + steps, owner)
            names[steps[1]] = f"{steps[1]}{self._mark(path + steps)}"
            return self.marked(value, path + steps, len(self._paths) - 1)

        marked = _with_children(node, child)
        if names:
            fields = marked["properties"].items()
            marked["properties"] = {names[k]: v for k, v in fields if self._template.prints_name(k)}
        for key, value in node.items():
            if marked[key] is not value or not _says_something(key, node):
                continue
            if key == "type" and value in _SCALARS:
                marked[key] = "boolean"
                self._words.append(((*path, key), owner, "bool"))
            elif key == "nullable" or (key, value) == ("type", "null"):
                self._words.append(((*path, key), owner, "null"))
            else:
                text = self._mark((*path, key))
                marked[key] = [text, text] if isinstance(value, list) else text
        return marked

    def shown_in(self, rendered: str) -> set[_Path]:
        _, *pieces = MARK.split(rendered)
        owners = {owner for _, owner, _ in self._words}
        shown, found, owner = set(), set(), None
        for number, text in zip(map(int, pieces[::2]), pieces[1::2], strict=True):
            shown.update(self._paths[number : number + 1])
            owner = number if number in owners else owner
            found |= {(owner, word) for word in ("bool", "null") if word in text.lower()}
        return shown | {path for path, *word in self._words if tuple(word) in found}

    def _mark(self, path: _Path) -> str:
        self._paths.append(path)
        return mark(len(self._paths) - 1)


def _missing(node: Any, path: _Path, shown: set[_Path]) -> JsonObject:
    """The part of a schema that is not shown."""
    if not isinstance(node, dict):
        return {}
    inner = _with_children(node, lambda child, steps: _missing(child, path + steps, shown))
    missing = {}
    for key, value in inner.items():
        if value is node[key]:
            is_missing = _says_something(key, node) and (*path, key) not in shown
        elif key == "properties":
            value = {k: v for k, v in value.items() if v or (*path, key, k) not in shown}
            is_missing = bool(value)
        else:
            is_missing = any(value) if isinstance(value, list) else bool(value)
        if is_missing:
            missing[key] = value
    return missing
