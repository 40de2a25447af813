"""The little that jaxinfer reads of a JSON Schema itself. llguidance enforces it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_BOOKKEEPING = {"$schema", "$id", "$comment", "$defs", "definitions"}
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_MOST_REFERENCES = 16  # that are followed in a row, as they may form a cycle


def without_annotations(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what asserts nothing and llguidance would refuse: unknown formats, and `uniqueItems: false`."""

    def asserts(keyword: str, value: Any) -> bool:
        return value in _ENFORCED_FORMATS if keyword == "format" else (keyword, value) != ("uniqueItems", False)

    return map_schemas(lambda one: {key: value for key, value in one.items() if asserts(key, value)}, schema)


def as_list(value: Any) -> list[Any]:
    """A keyword's list. Schemas come from users, so it may be anything."""
    return value if isinstance(value, list) else []


def constraining_keywords(schema: Any) -> set[str]:
    return schema.keys() - _ANNOTATIONS - _BOOKKEEPING if isinstance(schema, Mapping) else set()


def resolved(schema: Any, root: Mapping[str, Any], *, keeps_siblings: bool = True) -> Mapping[str, Any]:
    """Follows references within `root`. Anything that is not an object, or leads nowhere, gives an empty schema."""
    siblings: dict[str, Any] = {}
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return {**schema, **siblings}
        siblings = {key: value for key, value in schema.items() if keeps_siblings and key != "$ref"} | siblings
        start, *steps = reference.split("/")
        schema = root if start == "#" else None
        for step in steps:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return {}


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = resolved(schema, schema).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def part_of(root: Mapping[str, Any], part: Any) -> dict[str, Any]:
    """A schema of its own for a part of `root`, whose references still lead into `root`."""

    def moved(one: Mapping[str, Any]) -> Mapping[str, Any]:
        is_local = isinstance(reference := one.get("$ref"), str) and reference.startswith("#")
        return {**one, "$ref": f"#/$defs/root{one['$ref'][1:]}"} if is_local else one

    return map_schemas(moved, {"$defs": {"root": root}, "allOf": [part]})


def schema_of_property(root: Mapping[str, Any], name: str) -> dict[str, Any]:
    """All that an object's schema says of one property, as alternatives."""
    objects = list(_alternatives(root, root))
    listed = [properties[name] for one in objects if name in (properties := properties_of(one))]
    patterns = [one.get("patternProperties") for one in objects]  # unmatched, as a user's pattern may never finish
    others = [schema for one in patterns if isinstance(one, Mapping) for schema in one.values()]
    return {"anyOf": listed or [*others, *(one.get("additionalProperties") for one in objects)]}


def may_be(value: str | type[str] | None, schema: Any, root: Mapping[str, Any]) -> bool:
    """Whether the schema says that it takes that string, or null. `str` asks whether it takes any string."""

    def takes(one: Mapping[str, Any]) -> bool:
        if listed := [one["const"]] if "const" in one else as_list(one.get("enum")):
            return value in listed
        return ("null" if value is None else "string") in (as_list(one.get("type")) or [one.get("type")])

    return any(map(takes, _alternatives(schema, root)))


def _alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and each that it combines, once."""
    waiting, seen = [schema], set()
    while waiting:
        yield (one := resolved(waiting.pop(), root))
        for options in (one.get(key) for key in ("anyOf", "oneOf", "allOf")):
            if isinstance(options, list) and id(options) not in seen:
                seen.add(id(options))
                waiting += options


def map_schemas(function: Callable[[Mapping[str, Any]], Mapping[str, Any]], schema: Any) -> Any:
    """Applies the function to a schema and to every schema inside it."""
    if isinstance(schema, list):
        return [map_schemas(function, one) for one in schema]
    if not isinstance(schema, Mapping):
        return schema
    mapped = dict(function(schema))
    for key, value in mapped.items():
        if key in _HOLD_NAMES and isinstance(value, Mapping):
            mapped[key] = {name: map_schemas(function, one) for name, one in value.items()}
        elif key not in _HOLD_DATA:
            mapped[key] = map_schemas(function, value)
    return mapped
