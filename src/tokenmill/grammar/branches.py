"""Takes a prepared schema apart, for values that are not written as one piece of JSON."""

from typing import Any

from tokenmill.grammar.dialects import (
    JSON_TYPES,
    SCHEMA_MAPS,
    Fuel,
    Schema,
    UnenforceableError,
    target_of,
)

_MAX_BRANCHES = 1000
_MAX_DEPTH = 64


class SchemaReader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._fuel = Fuel()

    def branches(self, node: Any) -> list[Schema]:
        """Schemas of one type each, with no `$ref`, `anyOf` or `const`. A value fits one of them.

        `allOf` is left in one, as true, where its parts could not all be kept.
        """
        typed = []
        for branch in self._flat(node, 0):
            for kind in _types_in(branch):
                if "enum" not in branch:
                    typed.append(branch | {"type": kind})
                elif values := [value for value in branch["enum"] if _is_a(value, kind)]:
                    typed.append(branch | {"type": kind, "enum": values})
        return typed

    def standalone(self, node: Any) -> Schema:
        """The node as a schema of its own, with the definitions that it reaches."""
        names: dict[str, str] = {}
        pending: list[str] = []

        def copy(value: Any, is_map: bool = False) -> Any:
            if isinstance(value, list):
                return [copy(item) for item in value]
            if not isinstance(value, dict):
                return value
            self._fuel.spend()
            if is_map:
                return {name: copy(item) for name, item in value.items()}
            copied = {
                key: item if key in ("const", "enum") else copy(item, key in SCHEMA_MAPS)
                for key, item in value.items()
            }
            if isinstance(reference := value.get("$ref"), str):
                if reference not in names:
                    names[reference] = str(len(names))
                    pending.append(reference)
                copied["$ref"] = f"#/$defs/{names[reference]}"
            return copied

        schema: Schema = {"allOf": [copy(node)], "x-guidance": self._root["x-guidance"]}
        for reference in pending:
            schema.setdefault("$defs", {})[names[reference]] = copy(
                target_of(reference, self._root)
            )
        return schema

    def _flat(self, node: Any, depth: int) -> list[Schema]:
        self._fuel.spend()
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if depth > _MAX_DEPTH:
            raise UnenforceableError("its $refs go round in a circle, or too deep")
        own = {k: v for k, v in node.items() if k not in ("$ref", "allOf", "anyOf")}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        choices = [[part] for part in node.get("allOf", ())]
        choices += [node["anyOf"]] if "anyOf" in node else []
        choices += [[target_of(node["$ref"], self._root)]] if "$ref" in node else []
        flat = [own]
        for choice in choices:
            options = [option for part in choice for option in self._flat(part, depth + 1)]
            if len(flat) * len(options) > _MAX_BRANCHES:
                raise UnenforceableError(f"a value has more than {_MAX_BRANCHES} alternatives")
            flat = [_both(one, other) for one in flat for other in options]
        return flat


def _types_in(branch: Schema) -> list[str]:
    kinds = branch.get("type", dict.fromkeys(JSON_TYPES.values()))
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _is_a(value: Any, kind: str) -> bool:
    return JSON_TYPES[type(value)] == kind or (kind == "integer" and type(value) is int)


def _both(one: Schema, other: Schema) -> Schema:
    both = other | one
    for key in one.keys() & other.keys():
        ours, theirs = one[key], other[key]
        if key == "type":
            kinds = [_types_in(side) for side in (one, other)]
            kinds = [[*side, "integer"] if "number" in side else side for side in kinds]
            both[key] = [kind for kind in dict.fromkeys(kinds[0]) if kind in kinds[1]]
        elif key == "required":
            both[key] = [*ours, *theirs]
        elif key == "properties":
            shared = {
                name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs
            }
            both[key] = ours | theirs | shared
        elif ours != theirs:
            both["allOf"] = True
    return both
