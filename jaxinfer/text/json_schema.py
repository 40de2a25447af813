"""Reads a JSON Schema: its keywords, its references and the schemas inside it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The keywords that constrain values of only one type.
KEYWORDS_BY_TYPE = {
    "number": {*BOUNDS, "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"}
    | {"minProperties", "maxProperties", "propertyNames", *DEPENDENCIES},
}
TYPES = {*KEYWORDS_BY_TYPE, "integer", "boolean", "null"}

ASSERTIONS = {"type", "enum", "const", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"}.union(
    COMBINATORS, *KEYWORDS_BY_TYPE.values()
)
_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", *DEPENDENCIES)
_MOST_REFERENCES = 16  # the longest chain of references that is followed, as a chain may be a cycle


def as_list(value: Any) -> list[Any]:
    """Returns a keyword's value if it is a list, and otherwise []. Users write schemas, so it may be anything."""
    return value if isinstance(value, list) else []


def constraining_keywords(schema: Any) -> set[str]:
    return schema.keys() & ASSERTIONS if isinstance(schema, Mapping) else set()


def types_of(schema: Mapping[str, Any]) -> set[str]:
    """The types that the schema's `type` allows. "number" implies "integer"."""
    stated = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
    if not isinstance(stated, list):
        return set(TYPES)
    types = set(map(str, stated))
    return types | {"integer"} if "number" in types else types


def target_of(reference: Any, root: Mapping[str, Any]) -> Any:
    """The schema that a JSON pointer into `root` names. None for any other reference."""
    start, *steps = unquote(str(reference)).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping | bool) else None


def follow_references(schema: Any, root: Mapping[str, Any], *, keeps_siblings: bool = True) -> Mapping[str, Any]:
    """Follows references within `root`. Anything that is not an object, or leads nowhere, gives an empty schema."""
    siblings: dict[str, Any] = {}
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return {**schema, **siblings}
        siblings = {key: value for key, value in schema.items() if keeps_siblings and key != "$ref"} | siblings
        schema = target_of(reference, root)
    return {}


def references_in(schema: Any) -> list[str]:
    return [inner["$ref"] for inner in schemas_in(schema) if isinstance(inner.get("$ref"), str)]


def has_only_pointers(root: Mapping[str, Any]) -> bool:
    """Whether every reference is a JSON pointer into the schema, and so depends on no `$id`."""
    return all(target_of(reference, root) is not None for reference in references_in(root))


def part_of(root: Mapping[str, Any], part: Any) -> dict[str, Any]:
    """Makes a standalone schema of a part of `root`. References in the part still reach their targets in `root`."""

    def rebase_reference(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        is_local = isinstance(reference := schema.get("$ref"), str) and reference.startswith("#")
        return {**schema, "$ref": f"#/$defs/root{schema['$ref'][1:]}"} if is_local else schema

    settings = {key: root[key] for key in ("$schema", "x-guidance") if key in root}
    definitions = {"$defs": {"root": root}} if references_in(part) else {}
    return settings | map_schemas(rebase_reference, definitions | {"allOf": [part]})


def schema_of_property(root: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The schemas that an object's schema gives the property `name`, as one `anyOf`."""
    objects = list(_schema_and_branches(root, root))
    tables = [schema["properties"] for schema in objects if isinstance(schema.get("properties"), Mapping)]
    if listed := [table[name] for table in tables if name in table]:
        return {"anyOf": listed}
    # The patterns are not matched against the name, as a match may never finish.
    patterns = [schema.get("patternProperties") for schema in objects]
    fallbacks = [schema for table in patterns if isinstance(table, Mapping) for schema in table.values()]
    fallbacks += [schema["additionalProperties"] for schema in objects if "additionalProperties" in schema]
    return {"anyOf": fallbacks or [True]}


def stated_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The types that `type` names, or that `enum` or `const` values have, in the schema or its combined schemas."""
    names = {str: "string", type(None): "null", list: "array", dict: "object", bool: "boolean"}
    types: set[str] = set()
    for inner in _schema_and_branches(schema, root):
        if values := listed_values(inner):
            types |= {names.get(type(value), "number") for value in values}
        elif "type" in inner:
            types |= types_of(inner)
    return types


def lists_string(text: str, schema: Any, root: Mapping[str, Any]) -> bool:
    """Whether the schema has `text` in its `enum` or `const`, or has the type "string" and neither keyword."""
    return any(
        text in values if (values := listed_values(inner)) else "type" in inner and "string" in types_of(inner)
        for inner in _schema_and_branches(schema, root)
    )


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def _schema_and_branches(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields the schema and, recursively, each branch of its `anyOf`, `oneOf` and `allOf`, with references followed."""
    waiting = [schema]
    seen = set()
    while waiting:
        inner = follow_references(waiting.pop(), root)
        yield inner
        for options in (inner.get(key) for key in ("anyOf", "oneOf", "allOf")):
            if isinstance(options, list) and id(options) not in seen:
                seen.add(id(options))
                waiting += options


def schemas_in(schema: Any) -> list[Mapping[str, Any]]:
    """The schema and every schema inside it."""
    found: list[Mapping[str, Any]] = []

    def collect(inner: Mapping[str, Any]) -> Mapping[str, Any]:
        found.append(inner)
        return inner

    map_schemas(collect, schema)
    return found


def map_schemas(function: Callable[[Mapping[str, Any]], Any], schema: Any) -> Any:
    """Applies the function to a schema, and then to every schema inside the result."""
    if isinstance(schema, list):
        return [map_schemas(function, item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return map_children(lambda child: map_schemas(function, child), function(schema))


def map_children(function: Callable[[Any], Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the function to each keyword's value that may be a schema, or a list of schemas."""
    mapped = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, Mapping):
            mapped[key] = {name: function(child) for name, child in value.items()}
        elif key not in _HOLD_DATA:
            mapped[key] = function(value)
    return mapped
