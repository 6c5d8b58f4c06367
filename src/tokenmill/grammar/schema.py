"""Makes of a standard schema one that llguidance compiles, and says what had to be left out.

It also closes the gaps in what llguidance takes and then gets wrong: it holds numbers as float64,
lets an object repeat a key, and knows no calendar.
"""

import math
from enum import Flag, auto
from typing import Any

from tokenmill.grammar.dialects import DEFINITIONS, Fuel, Node, Schema, is_number, target_of
from tokenmill.grammar.overlap import may_overlap
from tokenmill.grammar.patterns import regular_pattern

# One optional space after each comma and colon, and no other: given the chance, a model that
# favours white space writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# With \u escapes, a key could be spelled so that it evades the schema for that key.
_OPTIONS = _SPACING | {"json_allowed_escapes": 'nrbtf\\"'}

_LARGEST_EXACT = 2**53 - 1
_LARGEST_INT64 = 2**63 - 1
_EXCLUSIVE_MARGIN = 1e-12
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""The direction in which each bound tightens."""
_LONG = {"minLength": 100_000, "maxLength": 2**32 - 1, "minItems": 10_000, "maxItems": 100_000}
"""llguidance spells out each repetition, and would run out of memory past these."""
_SHORT = 32
_SHALLOW = 3
_MAX_COPIED_CHARACTERS = 1_000_000
_RANGES = (("minimum", "maximum"), *((f"min{of}", f"max{of}") for of in ("Length", "Items")))

_FORMATS = (
    *("date", "time", "date-time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_FREE_FORMATS = ("password", "path", "binary")
"""Any string fits these."""
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = f"^([1-9][0-9]{{3}}-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_STRICTER_FORMATS = {
    "date": _DATE,
    "time": f"^{_TIME}",
    "date-time": f"{_DATE}.*[Tt]{_TIME}",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
"""Rules out year 0, a 29 February in other years, and the leap seconds that parsers refuse."""


class Omit(Flag):
    """What llguidance can enforce in most schemas, but not in all."""

    NOTHING = 0
    KEY_COUNTS = auto()
    KEY_PATTERNS = auto()
    MULTIPLES = auto()
    LENGTHS = auto()
    PATTERNS = auto()
    BESIDE_REFERENCES = auto()
    RECURSION = auto()
    DEPTH = auto()


class Prepared:
    """As much of a schema as llguidance takes, and what became of each keyword."""

    def __init__(self, root: Node, omit: Omit) -> None:
        self.unenforced: list[str] = []
        """The paths of the keywords that a value may break, though it obeys `schema`."""
        self.paths: dict[str, list[str]] = {}
        """By keyword, the paths of the others."""
        self.impossible: list[str] = []
        """The paths of parts that plainly no value fits. That is no fault in an optional one."""
        self._root, self._omit = root, omit
        self._pending: list[tuple[str, int]] = []
        """Each definition that has been reached, and at what depth."""
        self._order = {"#": -1}
        self._current = -1
        self._fuel = Fuel()
        self._num_copied = 0

        schema = self._schema(root, 0)
        self.schema: Schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        for reference, depth in self._pending:
            self._current += 1
            definition = self._schema(target_of(reference, root), depth)
            self.schema.setdefault("$defs", {})[reference.removeprefix(DEFINITIONS)] = definition
        self.schema["x-guidance"] = _OPTIONS

    def _schema(self, node: Node | bool, depth: int) -> Any:
        if isinstance(node, Node) and _is_impossible(node):
            self.impossible.append(node.path)
        if isinstance(node, bool) or _is_never(node):
            return node is True
        if "$ref" in node and _is_never(target_of(node["$ref"], self._root)):
            return False  # llguidance refuses such a definition, even for an optional key.
        only = "$ref" if "$ref" in node and Omit.BESIDE_REFERENCES in self._omit else None
        only = "type" if depth > _SHALLOW and Omit.DEPTH in self._omit else only
        result: Schema = {}
        for keyword, value in node.items():
            if keyword == "$defs":
                continue
            is_kept = only in (None, keyword) and self._add(result, node, keyword, value, depth)
            paths = self.paths.setdefault(keyword, []) if is_kept else self.unenforced
            paths.append(node.path_of(keyword))
        if not only and "patternProperties" in node:
            self._settle_key_patterns(result, node)
        if not only and "propertyNames" in node and not self._name_keys(result, node):
            self.unenforced.append(node.path_of("propertyNames"))
        pattern = _STRICTER_FORMATS.get(node.get("format", ""))
        if pattern and not only and Omit.PATTERNS not in self._omit:
            result["allOf"] = [*result.get("allOf", ()), {"pattern": pattern}]
        return result

    def _add(self, result: Schema, node: Node, keyword: str, value: Any, depth: int) -> bool:
        """Adds as much of the keyword as llguidance takes, and says whether that is all of it."""
        omit = self._omit
        match keyword:
            case "properties" | "patternProperties":
                result[keyword] = {key: self._schema(v, depth + 1) for key, v in value.items()}
            case "items" | "additionalProperties":
                result[keyword] = self._schema(value, depth + 1)
            case "prefixItems":
                result[keyword] = [self._schema(item, depth + 1) for item in value]
            case "allOf":
                result.setdefault(keyword, []).extend(self._schema(part, depth) for part in value)
            case "anyOf" | "oneOf":
                ways = [self._schema(way, depth) for way in value]
                if "anyOf" in result:
                    result.setdefault("allOf", []).append({"anyOf": ways})
                result.setdefault("anyOf", ways)
                return keyword == "anyOf" or not may_overlap(node, self._root, self._fuel)
            case "$ref" if self._reaches(value, depth):
                result[keyword] = value
            case "type" | "required":
                result[keyword] = value
            case "const" | "enum" if _is_exact(value):
                result[keyword] = value
            case "multipleOf" if Omit.MULTIPLES not in omit:
                result[keyword] = value
            case "minProperties" | "maxProperties" if Omit.KEY_COUNTS not in omit:
                result[keyword] = value
                # A key that is written twice would count twice.
                return keyword == "maxProperties" or value <= max(1, len(node.get("required", ())))
            case "pattern" if Omit.PATTERNS not in omit:
                result[keyword] = regular_pattern(value)
                return bool(result[keyword] == value)
            case "format" if Omit.PATTERNS not in omit and value in _FORMATS:
                result[keyword] = value
            case "format":
                return value in _FREE_FORMATS or (
                    value in _STRICTER_FORMATS and Omit.PATTERNS not in omit
                )
            case _ if keyword in _BOUNDS:
                return _add_bound(result, keyword, value, node.get("type"))
            case _ if keyword in _LONG:
                if value > (_SHORT if Omit.LENGTHS in omit else _LONG[keyword]):
                    return False
                result[keyword] = value
            case _:
                return keyword == "propertyNames"
        return True

    def _reaches(self, reference: str, depth: int) -> bool:
        if not reference.startswith("#"):
            return False
        if reference not in self._order:
            self._order[reference] = len(self._pending)
            self._pending.append((reference, depth))
        # Every circle has a step that leads back.
        return Omit.RECURSION not in self._omit or self._order[reference] > self._current

    def _settle_key_patterns(self, result: Schema, node: Node) -> None:
        """llguidance needs patterns that are regular, and that no key matches two of."""
        patterns = result["patternProperties"]
        values = list(patterns.values())
        if Omit.PATTERNS in self._omit or any(regular_pattern(p) != p for p in patterns):
            del result["patternProperties"]
            values.append(result.get("additionalProperties", True))
            result["additionalProperties"] = {"anyOf": values}
        elif Omit.KEY_PATTERNS in self._omit and len(patterns) > 1:
            result["patternProperties"] = {"|".join(f"({p})" for p in patterns): {"anyOf": values}}
        else:
            return
        self.unenforced.append(node.path_of("patternProperties"))

    def _name_keys(self, result: Schema, node: Node) -> bool:
        """Puts `propertyNames` in other words, as far as it can, and says whether it is all."""
        names = node["propertyNames"]
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = target_of(names["$ref"], self._root)
        if not isinstance(names, dict):
            return names is True
        rules = {key: rule for key, rule in names.items() if (key, rule) != ("type", "string")}
        if not rules or result.get("properties") or "patternProperties" in node:
            return not rules
        value = result.get("additionalProperties", True)
        if "enum" in rules or "const" in rules:
            keys = rules.pop("enum") if "enum" in rules else [rules.pop("const")]
            # Each key gets a copy of the value's schema.
            self._num_copied += len(keys) * len(str(value))
            if self._num_copied > _MAX_COPIED_CHARACTERS:
                return False
            result["properties"] = {key: value for key in keys if isinstance(key, str)}
        elif (Omit.PATTERNS | Omit.KEY_PATTERNS) & self._omit:
            return False
        elif "pattern" in rules:
            result["patternProperties"] = {regular_pattern(rules["pattern"]): value}
            if rules["pattern"] in result["patternProperties"]:
                del rules["pattern"]
        elif rules.keys() & {"minLength", "maxLength"}:
            counts = f"{rules.pop('minLength', 0)},{rules.pop('maxLength', '')}"
            result["patternProperties"] = {f"^(?s:.{{{counts}}})$": value}
        else:
            return False
        # Last, so that llguidance reads it together with the keyword that was just added.
        result.pop("additionalProperties", None)
        result["additionalProperties"] = False
        return not rules


def _is_never(node: Any) -> bool:
    return node is False or (isinstance(node, dict) and node.get("not") in ({}, True))


def _is_impossible(node: Node) -> bool:
    is_empty = any(node.get(low, -math.inf) > node.get(high, math.inf) for low, high in _RANGES)
    return is_empty or node.get("enum") == [] or _is_never(node)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not is_number(value) or abs(value) <= _LARGEST_EXACT


def _add_bound(result: Schema, keyword: str, bound: float, kind: Any) -> bool:
    inwards = _BOUNDS[keyword]
    is_exclusive = keyword.startswith("exclusive")
    if abs(bound) <= _LARGEST_EXACT:
        # Between 0 (exclusive) and 0.5, llguidance lets "0" through.
        has_margin = is_exclusive and bound * inwards >= 0
        margin = inwards * max(_EXCLUSIVE_MARGIN, 2 * math.ulp(bound)) if has_margin else 0
        result[keyword] = bound + margin
        return True
    # llguidance rounds to float64, and then holds an integer's bound to 64 bits with a sign.
    last = int(bound) + inwards * is_exclusive
    kinds = kind if isinstance(kind, list) else [kind]
    if last * inwards > 0:
        near = inwards * _LARGEST_EXACT
    elif "integer" in kinds and "number" not in kinds and -(2**63) + 1024 <= last < 2**63:
        step = int(math.ulp(last))
        near = min(last * inwards // step * step * inwards, _LARGEST_INT64)
    else:
        return False
    result.setdefault("minimum" if inwards > 0 else "maximum", near)
    return near == last and result["minimum" if inwards > 0 else "maximum"] == near
