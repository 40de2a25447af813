"""Rewrites a JSON Schema into the form that the grammar and the validator both read."""

import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.json_schema import (
    ASSERTIONS,
    DEPENDENCIES,
    KEYWORDS_BY_TYPE,
    as_list,
    constraining_keywords,
    has_only_pointers,
    map_schemas,
    schemas_in,
    types_of,
)
from jaxinfer.text.schema.formats import PATTERNS

_TEXTS = ("title", "description", "$comment")
_IDENTIFIERS = ("$id", "id")
_ANNOTATIONS = {*_TEXTS, "id", "default", "examples", "definitions", "deprecated", "readOnly", "writeOnly"}
_BY_SNAKE_CASE = {
    re.sub("([A-Z])", r"_\1", keyword).lower(): keyword for keyword in ASSERTIONS if not keyword.islower()
}
_INTEGER_FORMATS: dict[str, dict[str, Any]] = {  # OpenAPI's
    **{f"int{bits}": {"minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1} for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": {"minimum": 0, "maximum": 2**bits - 1} for bits in (8, 16, 32, 64)},
}


def check_keywords(root: Mapping[str, Any], description: str) -> None:
    """Raises on an unknown keyword that was surely meant to constrain. A validator would ignore it in silence."""
    unknown = [key for key in root if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if unknown and not constraining_keywords(root):
        raise RequestError(
            f"{description} cannot be enforced: {unknown[0]!r:.80} is no keyword of JSON Schema, "
            'and nothing else constrains it; an object\'s fields go under "properties"'
        )
    for schema in schemas_in(root):
        if isinstance(schema.get("type"), str) and (misspelled := schema.keys() & _BY_SNAKE_CASE.keys()):
            key = min(misspelled)
            raise RequestError(
                f"{description} cannot be enforced: {key!r} is no keyword; write {_BY_SNAKE_CASE[key]!r}"
            )


def normalized(root: Mapping[str, Any]) -> dict[str, Any]:
    """Drops keywords that rule nothing out, turns formats into patterns or bounds, and updates old-style bounds."""
    unneeded = _TEXTS + _IDENTIFIERS if has_only_pointers(root) else _TEXTS

    def rewrite(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        kept = {
            keyword: value
            for keyword, value in schema.items()
            if not (keyword in unneeded and isinstance(value, str)) and not _rules_nothing_out(keyword, schema)
        }
        if "not" in kept and _takes_anything(kept["not"]):
            del kept["not"]
            kept["allOf"] = [*as_list(kept.get("allOf")), False]
        return _with_format_spelled_out(_with_numeric_bounds(kept))

    return map_schemas(rewrite, root)


def _takes_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, Mapping) and not constraining_keywords(schema))


def _rules_nothing_out(keyword: str, schema: Mapping[str, Any]) -> bool:
    value = schema[keyword]
    types = types_of(schema)
    if keyword == "format" and isinstance(value, str) and value in _INTEGER_FORMATS:
        return "integer" not in types
    if any(keyword in KEYWORDS_BY_TYPE[name] and name not in types for name in ("string", "array", "object")):
        return keyword != "properties"  # a reference may point into `properties`
    match keyword:
        case "deprecated" | "contentSchema":
            return True
        case "format":
            return isinstance(value, str) and value not in PATTERNS
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _takes_anything(value) or (constraining_keywords(value) == {"type"} and "string" in types_of(value))
        case "unevaluatedProperties" | "unevaluatedItems":
            return _takes_anything(value)
        case "not":
            return value is False
        case "if" | "then" | "else":
            return "if" not in schema or all(_takes_anything(schema.get(branch, True)) for branch in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "maxProperties":
            is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
            properties = schema.get("properties")
            return is_closed and isinstance(properties, Mapping) and isinstance(value, int) and value >= len(properties)
    if keyword in DEPENDENCIES and isinstance(value, Mapping):
        return all(demand == [] or _takes_anything(demand) for demand in value.values())
    return False


def _with_format_spelled_out(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema.get("format"), str):
        return schema
    name = schema.pop("format")
    constraints = _INTEGER_FORMATS.get(name) or {"pattern": f"^(?:{PATTERNS[name]})$"}
    if constraints.keys() & schema.keys():
        return schema | {"allOf": [*as_list(schema.get("allOf")), constraints]}
    return schema | constraints


def _with_numeric_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """Turns a boolean `exclusiveMinimum` or `exclusiveMaximum`, as JSON Schema draft 4 has them, into a number."""
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    return schema
