"""Whether a value might fit two branches of a `oneOf`. If none can, it is an `anyOf`."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from tokenmill.grammar.dialects import JSON_TYPES, Fuel, Node, UnenforceableError, target_of

_MAX_PARTS = 16


def may_overlap(node: Node, root: Node, fuel: Fuel) -> bool:
    """Looks at types, constants, and the constants of required keys. In doubt, they may."""
    try:
        outlines = [_Outline([node, way], root, fuel, has_keys=True) for way in node["oneOf"]]
        return not all(one.excludes(other) for one, other in combinations(outlines, 2))
    except UnenforceableError:
        return True


class _Outline:
    """What is sure of a value that fits all of some schemas."""

    def __init__(self, schemas: list[Any], root: Node, fuel: Fuel, has_keys: bool = False) -> None:
        self._fuel = fuel
        self.types = set(JSON_TYPES.values())
        self.values: set[Any] | None = None
        self.required: set[str] = set()
        self.closed_to: set[str] | None = None
        properties: dict[str, list[Any]] = {}
        for part in _parts(schemas, root):
            fuel.spend(*map(part.get, ("enum", "required", "properties")))
            if "type" in part:
                kinds = part["type"] if isinstance(part["type"], list) else [part["type"]]
                self.types &= {kind.replace("integer", "number") for kind in kinds}
            if (values := [part["const"]] if "const" in part else part.get("enum")) is not None:
                self.types &= {JSON_TYPES[type(value)] for value in values}
                self.values = {None if isinstance(v, dict | list) else v for v in values}
            if part.get("additionalProperties") is False and "patternProperties" not in part:
                self.closed_to = set(part.get("properties", ()))
            self.required.update(part.get("required", ()))
            for key, child in part.get("properties", {}).items() if has_keys else ():
                properties.setdefault(key, []).append(child)
        self.keys = {key: _Outline(children, root, fuel) for key, children in properties.items()}

    def excludes(self, other: "_Outline") -> bool:
        self._fuel.spend(self.values, self.required, other.required)
        if self.values is not None and other.values is not None:
            return self.values.isdisjoint(other.values)
        if (shared := self.types & other.types) != {"object"}:
            return not shared
        for one, two in ((self, other), (other, self)):
            if two.closed_to is not None and not one.required <= two.closed_to:
                return True
        keys = (self.required | other.required) & self.keys.keys() & other.keys.keys()
        return any(self.keys[key].excludes(other.keys[key]) for key in keys)


def _parts(schemas: list[Any], root: Node) -> Iterator[Node]:
    pending = schemas[:_MAX_PARTS]
    for part in pending:
        if isinstance(part, Node):
            yield part
            more = [target_of(part.get("$ref", ""), root), *part.get("allOf", ())[:_MAX_PARTS]]
            pending += more[: _MAX_PARTS - len(pending)]
