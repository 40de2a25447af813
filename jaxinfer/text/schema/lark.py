"""The grammar of the JSON that fits a schema.

llguidance compiles most schemas whole. Where it would get a number wrong, or keep a call's arguments in one order, the
rules down to that place are written here, and llguidance compiles the rest.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import GrammarBuilder, schema_fault
from jaxinfer.text.json_schema import (
    BOUNDS,
    KEYWORDS_BY_TYPE,
    TYPES,
    as_list,
    has_only_pointers,
    listed_values,
    map_schemas,
    part_of,
    references_in,
    schemas_in,
    types_of,
)
from jaxinfer.text.schema.flatten import NotFlat, Plain, as_standard_schema, flatten_schema
from jaxinfer.text.schema.members import Counts, Member, can_count, members_grammar
from jaxinfer.text.schema.numbers import EXACT_IN_FLOAT, multiples_terminal, number_terminal
from jaxinfer.text.schema.one_of import with_exclusive_branches
from jaxinfer.text.schema.patterns import as_whole_match
from jaxinfer.text.schema.validation import Validator

# JSON on one line, as chat templates write it. Given free whitespace, a small model can write it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_KEY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'  # with one spelling for each text
_UNESCAPED = r'/[^"\\\x00-\x1F\x7F]*/'
_MOST_DEPTH = 100  # of nested rules; merging recursive schemas may make new schemas for ever
_WRITTEN_KEYWORDS = {"type", "enum", "const", "items", "prefixItems", "minItems", "maxItems"}.union(
    {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    KEYWORDS_BY_TYPE["number"],
    KEYWORDS_BY_TYPE["string"],
)


def can_enforce(schema: Mapping[str, Any]) -> bool:
    try:
        return not _fault(schema, "the schema")
    except RequestError:
        return False


class JsonGrammar:
    """Writes the rules for a normalized schema, and for parts of it.

    With `any_order`, an object that has optional properties takes its properties in any order. In a fixed order, a
    model that writes a later property first could no longer write an earlier property.
    """

    def __init__(
        self, builder: GrammarBuilder, root: Mapping[str, Any], description: str, *, any_order: bool = False
    ) -> None:
        self._builder = builder
        self._description = description
        self._any_order = any_order
        if "oneOf" in (fault := _fault(root, description)):
            root = with_exclusive_branches(root)
            fault = _fault(root, description)
        if fault:
            raise builder.refusal(description, fault)
        self.root = root
        self.validator = Validator(root)
        self._rules: dict[str, str | None] = {}
        self._depth = 0

        style = _with_json_style(root)["x-guidance"]
        space = style.get("whitespace_pattern") or (r"[ \t\r\n]+" if style["whitespace_flexible"] else "")
        self._space = f"{builder.pattern(space)}?" if space else ""
        self._comma = f"{self._space} {builder.pattern(style['item_separator'])} {self._space}"
        self._colon = f"{self._space} {builder.pattern(style['key_separator'])} {self._space}"

    def whole(self) -> str:
        if not (self._needs_rules(self.root) and has_only_pointers(self.root)):
            return self._builder.json_schema(_with_json_style(_clamp_bounds(self.root)), self._description)
        if (expression := self.value(self.root)) is None:
            raise self._builder.refusal(self._description, "no value fits it")
        return expression

    def value(self, schema: Any) -> str | None:
        """The expression for a part of the schema. None if no value fits that part."""
        if (key := json.dumps(schema)) in self._rules:
            return self._rules[key]
        self._rules[key] = name = self._builder.new_name()  # before its rule, which may refer to it
        self._depth += 1
        try:
            if self._depth > _MOST_DEPTH or not (references_in(schema) or self._needs_rules(schema)):
                raise NotFlat
            options = [option for plain in flatten_schema(schema, self.root) for option in self.options(plain)]
        except NotFlat:
            options = self._via_llguidance(schema)
        self._depth -= 1
        self._builder.define(name, " | ".join(options) or name)
        self._rules[key] = name if options else None
        return self._rules[key]

    def options(self, plain: Plain, types: set[str] = TYPES) -> list[str]:
        """The expressions for the values of a plain schema whose type is among `types`."""
        types = types & types_of(plain)
        if not types:
            return []
        narrowed = plain | {"type": sorted(types)}
        if plain.keys() - _WRITTEN_KEYWORDS or isinstance(plain.get("items"), list):
            return self._via_llguidance(as_standard_schema(narrowed))
        if plain.keys() & {"enum", "const"}:
            return self._enum_options(narrowed)
        options = []
        if simple_types := types & {"string", "boolean", "null"}:
            keywords = {key: plain[key] for key in plain if key in KEYWORDS_BY_TYPE["string"]}
            options += self._via_llguidance(as_standard_schema(keywords | {"type": sorted(simple_types)}))
        if "integer" in types:
            options += self._number(plain, "number" if "number" in types else "integer")
        if "array" in types:
            options += self._array(plain)
        if "object" in types:
            options += self._object(plain)
        return options

    def values_listed_in(self, plain: Plain) -> list[Any]:
        """The values in the schema's `enum` or `const` that fit its other keywords."""
        other_keywords = {
            key: value for key, value in as_standard_schema(plain).items() if key != "enum" or "const" in plain
        }
        return self.validator.filter_valid(listed_values(plain), other_keywords)

    def _needs_rules(self, schema: Any) -> bool:
        return any(
            _has_inexact_number(inner) or (self._any_order and _has_optional_property(inner))
            for inner in schemas_in(schema)
        )

    def _via_llguidance(self, schema: Any) -> list[str]:
        """Has llguidance compile the schema. Returns one expression, or an empty list if no value fits the schema."""
        standalone = _with_json_style(_clamp_bounds(part_of(self.root, schema)))
        if "Unsatisfiable" in schema_fault(standalone, self._description):
            return []
        return [self._builder.json_schema(standalone, self._description)]

    def _enum_options(self, plain: Plain) -> list[str]:
        values = self.values_listed_in(plain)
        options = [self._constant(value) for value in values if _is_inexact(value)]
        exact = [value for value in values if not _is_inexact(value)]
        return options + self._via_llguidance({"enum": exact, "type": plain["type"]}) if exact else options

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return self._in_brackets("[]", f" {self._comma} ".join(map(self._constant, value)))
        if isinstance(value, dict):
            members = (f"{self._constant(key)} {self._colon} {self._constant(value[key])}" for key in value)
            return self._in_brackets("{}", f" {self._comma} ".join(members))
        return self._builder.literal(json.dumps(value, ensure_ascii=False))

    def _number(self, plain: Plain, kind: str) -> list[str]:
        keywords = {key: plain[key] for key in plain if key in KEYWORDS_BY_TYPE["number"]}
        if plain.keys() & BOUNDS and "multipleOf" not in plain:
            terminal = number_terminal(plain, is_integer=kind == "integer")
            return [self._builder.terminal(terminal)] if terminal else []
        if plain.keys() & BOUNDS and kind == "number" and plain["multipleOf"] > 0:
            terminal = multiples_terminal(plain)
            return [self._builder.terminal(terminal)] if terminal else self._via_llguidance(keywords | {"type": kind})
        return self._via_llguidance(keywords | {"type": kind})

    def _array(self, plain: Plain) -> list[str]:
        least = plain.get("minItems", 0)
        most = plain.get("maxItems")
        prefix = []
        later_item = self.value(plain.get("items", True))
        for schema in as_list(plain.get("prefixItems"))[:most]:
            if (item := self.value(schema)) is None:
                later_item = None
                break
            prefix.append(item)
        if later_item is None:
            most = len(prefix)
        if most is not None and least > most:
            return []
        if not prefix and most != 0:
            prefix = [str(later_item)]
        # Each item after the first has a comma before it, and may be left out with all that follow it.
        most_extra = "" if most is None else most - len(prefix)
        items = f"({self._comma} {later_item}){{{max(least - len(prefix), 0)},{most_extra}}}" if most_extra != 0 else ""
        for index, item in reversed(list(enumerate(prefix))):
            items = self._builder.rule(f"{self._comma if index else ''} {item} {items}")
            items += "?" if index >= least else ""
        return [self._in_brackets("[]", items)]

    def _object(self, plain: Plain) -> list[str]:
        schemas, required = properties_and_required(plain)
        members = []
        for name, schema in schemas.items():
            patterns = plain.get("patternProperties", {})
            if by_pattern := [patterns[pattern] for pattern in patterns if self.validator.matches(pattern, name)]:
                schema = {"allOf": [plain.get("properties", {}).get(name, True), *by_pattern]}
            if (value := self.value(schema)) is not None:
                members.append(Member(f"{self._constant(name)} {self._colon} {value}", name in required))
            elif name in required:
                return []
        other = self._other_member(plain, list(schemas))
        counts = Counts(plain.get("minProperties", 0), plain.get("maxProperties"))
        if not can_count(members, other, counts, any_order=self._any_order):
            return self._via_llguidance(as_standard_schema(plain | {"type": "object"}))
        inside = members_grammar(self._builder, members, other, self._comma, any_order=self._any_order, counts=counts)
        return [self._in_brackets("{}", inside)]

    def _other_member(self, plain: Plain, names: Sequence[str]) -> str | None:
        """The expression for a property whose name is not among `names`. None if the schema allows no such property.

        llguidance has checked that no two patterns overlap.
        """
        builder = self._builder
        patterns = plain.get("patternProperties", {})
        keys = [f'"\\"" ({builder.pattern(as_whole_match(pattern))} & {_UNESCAPED}) "\\""' for pattern in patterns]
        if not patterns:
            keys.append(_ANY_KEY)
        else:
            matching = [builder.pattern(as_whole_match(pattern, at_most=False)) for pattern in patterns]
            keys.append(f'"\\"" ({terminal_except(_UNESCAPED, matching)}) "\\""')
        options = []
        taken = list(map(self._constant, names))
        for key, schema in zip(keys, [*patterns.values(), plain.get("additionalProperties", True)], strict=True):
            if (value := self.value(schema)) is not None:
                options.append(f"{builder.terminal(terminal_except(f'({key})', taken))} {self._colon} {value}")
        return f"({' | '.join(options)})" if options else None

    def _in_brackets(self, brackets: str, inside: str) -> str:
        return f'("{brackets[0]}" {self._space} {inside} {self._space} "{brackets[1]}")'


def properties_and_required(plain: Plain) -> tuple[dict[str, Any], set[str]]:
    """The schema of each property that a plain schema names, and the names that it requires."""
    required = as_list(plain.get("required"))
    schemas = dict(plain.get("properties", {}))
    schemas |= {name: plain.get("additionalProperties", True) for name in required if name not in schemas}
    return schemas, set(required)


def terminal_except(terminal: str, others: Sequence[str]) -> str:
    return f"{terminal} & ~({' | '.join(others)})" if others else terminal


def _with_json_style(schema: Mapping[str, Any]) -> dict[str, Any]:
    given = schema.get("x-guidance")
    return {**schema, "x-guidance": _STYLE | (given if isinstance(given, dict) else {})}


def _fault(schema: Mapping[str, Any], description: str) -> str:
    """Why llguidance cannot compile the schema, or "". Large bounds are left out, as llguidance never gets them."""

    def without_large_bounds(inner: Mapping[str, Any]) -> Mapping[str, Any]:
        return {key: value for key, value in inner.items() if not (key in BOUNDS and _is_large(value))}

    def without_large_values(inner: Mapping[str, Any]) -> Mapping[str, Any]:
        is_large = any(map(_is_large, listed_values(inner)))
        return {key: value for key, value in inner.items() if not (is_large and key in ("enum", "const"))}

    without_large = map_schemas(lambda inner: without_large_values(without_large_bounds(inner)), schema)
    return schema_fault(_with_json_style(without_large), description)


def _clamp_bounds(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Narrows a very wide range, such as that of int64, to one that llguidance takes."""

    def clamp(inner: Mapping[str, Any]) -> Mapping[str, Any]:
        limits = dict.fromkeys(BOUNDS[:2], -(EXACT_IN_FLOAT - 1)) | dict.fromkeys(BOUNDS[2:], EXACT_IN_FLOAT - 1)
        clamped_bounds = {
            key: limit for key, limit in limits.items() if _is_large(inner.get(key)) and inner[key] * limit > 0
        }
        return {**inner, **clamped_bounds}

    return map_schemas(clamp, schema)


def _is_large(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) >= EXACT_IN_FLOAT


def _is_inexact(value: Any) -> bool:
    """Whether the value is, or holds, a number that llguidance may change."""
    if isinstance(value, list | dict):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return (isinstance(value, float) and not value.is_integer()) or _is_large(value)


def _has_inexact_number(schema: Mapping[str, Any]) -> bool:
    bounds = [schema[key] for key in BOUNDS if key in schema]
    return _is_inexact([*bounds, *listed_values(schema)]) or bool(bounds and "number" in types_of(schema))


def _has_optional_property(schema: Mapping[str, Any]) -> bool:
    properties = schema.get("properties")
    required = as_list(schema.get("required"))
    return isinstance(properties, Mapping) and any(name not in required for name in properties)
