"""Whether a tool's schema is JSON Schema 2020-12, the only draft that the API takes.

The draft's meta-schema is written as types, which msgspec checks far faster than `jsonschema` does. That
matters because every tool is checked on every request. A test holds the two to the same answers.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

type _Schema = bool | _Keywords
type _Type = Literal["array", "boolean", "integer", "null", "number", "object", "string"]
type _Count = Annotated[float, Meta(ge=0, multiple_of=1)]
type _Several = Annotated[tuple[_Schema, ...], Meta(min_length=1)]


class _Keywords(msgspec.Struct, rename="camel"):
    """Those that tools use. Any other keyword is allowed, whatever it holds."""

    type: _Type | Annotated[tuple[_Type, ...], Meta(min_length=1)] = "object"
    title: str = ""
    description: str = ""
    ref: str = field(default="", name="$ref")
    defs: dict[str, _Schema] = field(default_factory=dict, name="$defs")
    definitions: dict[str, _Schema] = {}
    enum: tuple[Any, ...] = ()
    examples: tuple[Any, ...] = ()
    deprecated: bool = False
    read_only: bool = False

    properties: dict[str, _Schema] = {}
    pattern_properties: dict[str, _Schema] = {}
    additional_properties: _Schema = True
    unevaluated_properties: _Schema = True
    property_names: _Schema = True
    required: tuple[str, ...] = ()
    dependent_required: dict[str, tuple[str, ...]] = {}
    dependent_schemas: dict[str, _Schema] = {}
    min_properties: _Count = 0
    max_properties: _Count = 0

    items: _Schema = True
    prefix_items: _Several = ()
    contains: _Schema = True
    unique_items: bool = False
    min_items: _Count = 0
    max_items: _Count = 0

    format: str = ""
    pattern: str = ""
    min_length: _Count = 0
    max_length: _Count = 0

    minimum: float = 0
    maximum: float = 0
    exclusive_minimum: float = 0
    exclusive_maximum: float = 0
    multiple_of: Annotated[float, Meta(gt=0)] = 1

    all_of: _Several = ()
    any_of: _Several = ()
    one_of: _Several = ()
    negated: _Schema = field(default=True, name="not")
    condition: _Schema = field(default=True, name="if")
    then: _Schema = True
    otherwise: _Schema = field(default=True, name="else")

    def __post_init__(self) -> None:
        for name, values in ("required", self.required), ("type", self.type):
            if isinstance(values, tuple) and len(set(values)) < len(values):
                raise ValueError(f"Expected each value of `{name}` once")


def schema_fault(schema: object) -> str | None:
    try:
        msgspec.convert(schema, _Keywords)
    except msgspec.ValidationError as error:
        return str(error)
    except RecursionError:
        return "It is nested too deeply"
    return None
