"""Turns a schema's references, `allOf` and `anyOf` into a list of plain schemas, any of which a value may fit."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.text.json_schema import COMBINATORS, as_list, constraining_keywords, target_of, types_of

Plain = dict[str, Any]  # a schema with no combinator at its top, and no annotation

_MOST_STEPS = 2000
_LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_LIMITS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# The keywords within each set depend on one another, so two schemas cannot be merged keyword by keyword.
_ITEM_KEYWORDS = {"items", "prefixItems", "additionalItems"}
_PROPERTY_KEYWORDS = {"properties", "patternProperties", "additionalProperties"}


class NotFlat(Exception):
    """The schema has no short list of plain alternatives."""


def flatten_schema(schema: Any, root: Mapping[str, Any]) -> list[Plain]:
    """Returns plain schemas such that a value fits `schema` if it fits any of them. Raises `NotFlat` if it cannot.

    `oneOf` is read as `anyOf`, so the caller must know that its branches do not overlap.
    """
    steps = iter(range(_MOST_STEPS))

    def step() -> None:
        if next(steps, None) is None:
            raise NotFlat

    def alternatives(schema: Any, references: tuple[str, ...]) -> list[Plain]:
        step()
        if isinstance(schema, bool):
            return [{}] if schema else []
        if not isinstance(schema, Mapping) or schema.get("$ref") in references:
            raise NotFlat
        result: list[Plain] = [{}]
        for options in option_lists(schema, references):
            for _ in range(len(result) * len(options)):
                step()
            result = [_merged(first, second) for first in result for second in options]
        return [plain for plain in result if types_of(plain)]

    def option_lists(schema: Mapping[str, Any], references: tuple[str, ...]) -> list[list[Plain]]:
        """Returns lists of options. A value must fit one option from each list.

        The lists follow the order of the schema's keywords, which sets the order of the merged properties.
        """
        plain_keywords = constraining_keywords(schema).difference(COMBINATORS)
        plain = {keyword: value for keyword, value in schema.items() if keyword in plain_keywords}
        found = [] if "properties" in plain else [[plain]]
        for keyword, value in schema.items():
            if keyword == "properties":
                found.append([plain])
            elif keyword == "$ref":
                found.append(alternatives(target_of(value, root), (*references, value)))
            elif keyword in COMBINATORS and not isinstance(value, list):
                raise NotFlat
            elif keyword == "allOf":
                found += [alternatives(part, references) for part in value]
            elif keyword in COMBINATORS:
                found.append([plain for option in value for plain in alternatives(option, references)])
        return found

    return alternatives(schema, ())


def _merged(first: Plain, second: Plain) -> Plain:
    """The schema of the values that fit both `first` and `second`."""
    merged = first | second
    for keyword in first.keys() & second.keys():
        values = first[keyword], second[keyword]
        if keyword == "type":
            merged[keyword] = sorted(types_of(first) & types_of(second))
        elif keyword == "required":
            merged[keyword] = [*as_list(values[0]), *as_list(values[1])]
        elif keyword == "pattern":
            merged[keyword] = [*patterns_of(first), *patterns_of(second)]
        elif keyword in _LOWER_LIMITS + _UPPER_LIMITS and all(isinstance(value, int | float) for value in values):
            merged[keyword] = max(values) if keyword in _LOWER_LIMITS else min(values)
        elif keyword not in _PROPERTY_KEYWORDS and repr(values[0]) != repr(values[1]):  # to `==`, 1 is True
            raise NotFlat
    arrays = [_select_keywords(_ITEM_KEYWORDS, plain) for plain in (first, second)]
    objects = [_select_keywords(_PROPERTY_KEYWORDS, plain) for plain in (first, second)]
    if all(arrays) and arrays[0] != arrays[1]:
        raise NotFlat
    return merged | _merged_properties(*objects) if all(objects) else merged


def _select_keywords(keywords: set[str], plain: Plain) -> Plain:
    return {keyword: plain[keyword] for keyword in keywords & plain.keys()}


def _merged_properties(first: Plain, second: Plain) -> Plain:
    property_schemas = [plain.get("properties", {}) for plain in (first, second)]
    if "patternProperties" in first | second or not all(isinstance(schemas, Mapping) for schemas in property_schemas):
        raise NotFlat
    additional = [plain.get("additionalProperties", True) for plain in (first, second)]
    properties = {
        name: _intersection(property_schemas[0].get(name, additional[0]), property_schemas[1].get(name, additional[1]))
        for name in property_schemas[0] | property_schemas[1]
    }
    return {"properties": properties, "additionalProperties": _intersection(*additional)}


def _intersection(first: Any, second: Any) -> Any:
    if first is True or second is False:
        return second
    return first if second is True or first is False else {"allOf": [first, second]}


def patterns_of(plain: Plain) -> list[str]:
    """Returns a plain schema's patterns. Its `pattern` is a list if several merged schemas each had a pattern."""
    return [plain["pattern"]] if isinstance(plain.get("pattern"), str) else as_list(plain.get("pattern"))


def as_standard_schema(plain: Plain) -> dict[str, Any]:
    """Converts to standard JSON Schema: a list of patterns becomes one `pattern` and an `allOf`."""
    if not isinstance(plain.get("pattern"), list):
        return plain
    first, *others = plain["pattern"]
    return plain | {"pattern": first, "allOf": [{"pattern": pattern} for pattern in others]}
