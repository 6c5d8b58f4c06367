"""Schemas of the kinds that callers send, written out and made by pydantic."""

from datetime import date, datetime
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, RootModel


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


BOOLEAN, INTEGER, STRING = ({"type": name} for name in ("boolean", "integer", "string"))

WRITTEN = {
    "anything": {},
    "boolean": BOOLEAN,
    "null or string": {"type": ["null", "string"]},
    "integer range": INTEGER | {"minimum": -17, "exclusiveMaximum": 230},
    "number range": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    "multiple": INTEGER | {"multipleOf": 7, "minimum": 10, "maximum": 999},
    "string length": STRING | {"minLength": 3, "maxLength": 6},
    "pattern": STRING | {"pattern": r"^[A-Z]{2}-\d{3}$"},
    "unanchored pattern": STRING | {"pattern": "@", "maxLength": 12},
    "mixed enum": {"enum": ["é🦩", 'a"b\n', 3, None, [1], {"a": False}]},
    "control spelling": {"const": "<|im_end|>"},
    "address": STRING | {"format": "ipv4"},
    "array bounds": {"type": "array", "items": BOOLEAN, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 2},
    "optional keys": closed(a=BOOLEAN, b=INTEGER, c=STRING) | {"required": ["b"]},
    "open object": {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]},
    "required but undeclared": {"type": "object", "required": ["a"]},
    "awkward keys": closed(**{"": BOOLEAN, 'q"/\\': BOOLEAN, "鱻": BOOLEAN, "$ref": BOOLEAN}),
    "map": {"type": "object", "additionalProperties": BOOLEAN, "maxProperties": 2},
    "one key at least": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1},
    "keyed by pattern": closed() | {"patternProperties": {"^x[0-9]$": INTEGER}},
    "any of": {"anyOf": [closed(a=BOOLEAN), {"type": "array", "items": INTEGER}]},
    "one of": {"oneOf": [BOOLEAN, STRING]},
    "all of": {"allOf": [INTEGER | {"minimum": 5}, {"maximum": 8}]},
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"flag": BOOLEAN},
        **closed(a={"$ref": "#/definitions/flag"}),
    },
}


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Person(BaseModel):
    name: str = Field(min_length=1, max_length=20, description="In full")
    age: int = Field(ge=0, le=120)
    colour: Colour = Colour.RED
    nickname: str | None = None


class Team(BaseModel):
    model_config = ConfigDict(extra="forbid")
    lead: Person
    members: list[Person] = Field(max_length=2)


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field(default=[], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    is_good: bool


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Event(BaseModel):
    id: UUID
    day: date
    at: datetime


class Measures(BaseModel):
    point: tuple[int, bool]
    scores: dict[str, Annotated[float, Field(ge=0, le=1)]]
    size: Literal[1, 2, "many"]


MADE = [Person, Team, Tree, Owner, Event, Measures, RootModel[list[Colour]]]

SCHEMAS = WRITTEN | {model.__name__: model.model_json_schema() for model in MADE}
