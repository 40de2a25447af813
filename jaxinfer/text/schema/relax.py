"""Finds the part of a schema that a grammar can enforce, for a tool that is not strict."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from jaxinfer.text.json_schema import constraining_keywords, map_children, map_schemas, part_of, target_of
from jaxinfer.text.schema.one_of import with_exclusive_branches

CanEnforce = Callable[[Mapping[str, Any]], bool]

# If a keyword in the set is dropped, so is the key, which would otherwise apply to more than the schema meant.
_DEPENDS_ON = {"additionalProperties": {"properties", "patternProperties"}, "items": {"prefixItems"}}


def enforceable_part(root: dict[str, Any], can_enforce: CanEnforce) -> dict[str, Any]:
    """Relaxes an object's normalized schema until it can be enforced. Every value that fits `root` fits the result."""
    if can_enforce(root):
        return root
    relaxed = map_schemas(lambda schema: _without_faulty_keywords(schema, root, can_enforce), root)
    if relaxed == root and can_enforce(exclusive := with_exclusive_branches(root)):
        return exclusive
    relaxed = map_schemas(_with_any_of, relaxed)
    if can_enforce(relaxed):
        return relaxed
    # The fault is in how some keywords combine, or in their size.
    properties = relaxed.get("properties", {})
    kept = {name: schema if can_enforce(part_of(relaxed, schema)) else True for name, schema in properties.items()}
    if can_enforce(by_property := relaxed | {"properties": kept}):
        return by_property
    return {"type": "object", "properties": dict.fromkeys(properties, True), "required": relaxed.get("required", [])}


def _without_faulty_keywords(schema: Mapping[str, Any], root: Mapping[str, Any], can_enforce: CanEnforce) -> Any:
    """Drops those of the schema's own keywords that cannot be enforced. Each is tried with its subschemas emptied."""
    shallow = map_children(_with_empty_schemas, schema)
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
    dropped = keywords | {keyword for keyword, dependencies in _DEPENDS_ON.items() if dependencies & keywords}
    return {keyword: value for keyword, value in schema.items() if keyword not in dropped}


def _with_empty_schemas(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_empty_schemas, value))
    return {} if isinstance(value, Mapping) else value


def _with_any_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turns `oneOf` into `anyOf`, as branches that have lost a keyword may overlap."""
    if not isinstance(schema.get("oneOf"), list):
        return schema
    rest = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    if "anyOf" not in rest:
        return rest | {"anyOf": schema["oneOf"]}
    return rest | {"allOf": [*rest.get("allOf", ()), {"anyOf": schema["oneOf"]}]}
