"""Finds the part of a schema that a grammar can enforce, for a tool that is not strict."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from jaxinfer.text.schema.one_of import with_exclusive_branches
from jaxinfer.text.schema.reading import constraining_keywords, map_children, map_schemas, part_of, target_of

CanEnforce = Callable[[Mapping[str, Any]], bool]

# Without the first keyword, the second would apply to more than the schema meant.
_DEPENDS_ON = {"additionalProperties": {"properties", "patternProperties"}, "items": {"prefixItems"}}


def enforceable_part(root: dict[str, Any], can_enforce: CanEnforce) -> dict[str, Any]:
    """Takes an object's normalized schema. Every value that fits it also fits the result."""
    if can_enforce(root):
        return root
    relaxed = map_schemas(lambda schema: _without_faulty_keywords(schema, root, can_enforce), root)
    if relaxed == root and can_enforce(exclusive := with_exclusive_branches(root)):
        return exclusive
    relaxed = map_schemas(_with_any_of, relaxed)
    if can_enforce(relaxed):
        return relaxed
    # The fault is in how some keywords combine, or in their size.
    listed = relaxed.get("properties", {})
    kept = {name: schema if can_enforce(part_of(relaxed, schema)) else True for name, schema in listed.items()}
    if can_enforce(by_property := relaxed | {"properties": kept}):
        return by_property
    return {"type": "object", "properties": dict.fromkeys(listed, True), "required": relaxed.get("required", [])}


def _without_faulty_keywords(schema: Mapping[str, Any], root: Mapping[str, Any], can_enforce: CanEnforce) -> Any:
    """Tries the schema's own keywords, with the schemas inside them left open."""
    shallow = map_children(_left_open, schema)
    keywords = [keyword for keyword in schema if keyword in constraining_keywords(schema) - {"$ref", "oneOf"}]
    dropped = {"$ref"} if target_of(schema.get("$ref", "#"), root) is None else set()
    if keywords and not can_enforce({keyword: shallow[keyword] for keyword in keywords}):
        kept: dict[str, Any] = {}
        for keyword in keywords:
            if can_enforce(kept | {keyword: shallow[keyword]}):
                kept[keyword] = shallow[keyword]
            else:
                dropped.add(keyword)
    return without_keywords(schema, dropped)


def without_keywords(schema: Mapping[str, Any], keywords: Set[str]) -> dict[str, Any]:
    dropped = keywords | {keyword for keyword, others in _DEPENDS_ON.items() if others & keywords}
    return {keyword: value for keyword, value in schema.items() if keyword not in dropped}


def _left_open(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_left_open, value))
    return {} if isinstance(value, Mapping) else value


def _with_any_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Branches that have lost a keyword may overlap."""
    if not isinstance(schema.get("oneOf"), list):
        return schema
    rest = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    if "anyOf" not in rest:
        return rest | {"anyOf": schema["oneOf"]}
    return rest | {"allOf": [*rest.get("allOf", ()), {"anyOf": schema["oneOf"]}]}
