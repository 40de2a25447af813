"""Rewrites tools' schemas for a chat template that writes them in a notation of its own, as Gemma 4's and gpt-oss's do.

Such a template knows `type`, `enum`, `nullable`, `properties` and `items`. It gives no type to a parameter that has
`$ref` or `anyOf`. Only the prompt is changed: the parser and the grammar keep the client's schema.
"""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxinfer.text.json_schema import TYPES, as_list, follow_references, listed_values, map_schemas, stated_types

Tool = Mapping[str, Any]
Schema = dict[str, Any]

NAME_SUFFIX = secrets.token_hex(8)  # hides a parameter's name from the template; remove it from the rendered text

_PROBE = "value9c1e"
_PROBE_STRING = {"type": "string", "enum": [_PROBE]}
_KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable")
_STRUCTURE = {"array": ("items",), "object": ("properties", "required")}  # the keywords that belong to each type
_MOST_NESTED_REFERENCES = 8
_MOST_GROWTH = 8  # times a schema's size; references to references can make it grow exponentially


class ToolFitter:
    """Learns which schemas one template cannot show by rendering a few made-up tools, and works around that."""

    def __init__(self, render: Callable[[Sequence[Tool]], str], template_text: str) -> None:
        """`render` gives "" if the template refuses the tools."""
        self._render = render
        # gpt-oss's template adds a tool's description to a string, but OpenAI's API lets a tool have none.
        self._needs_descriptions = "+ tool.description" in template_text

    def fit(self, tool: Tool) -> Tool:
        if not isinstance(tool.get("function"), Mapping):
            return tool
        function = dict(tool["function"])
        if self._needs_descriptions:
            function.setdefault("description", "")
        if isinstance(parameters := function.get("parameters"), Mapping) and self._loses_types:
            parameters = _Simplifier(parameters, shows_one_of=self._shows_one_of).simplify(parameters)
            function["parameters"] = (
                parameters if self._shows_keyword_names else map_schemas(_hide_keyword_names, parameters)
            )
        return {**tool, "function": function}

    @cached_property
    def _loses_types(self) -> bool:
        shows_any_of = self._shows({"x": {"anyOf": [_PROBE_STRING, {"type": "null"}]}})
        shows_reference = self._shows({"x": {"$ref": "#/$defs/X"}}, {"$defs": {"X": _PROBE_STRING}})
        return self._shows({"x": _PROBE_STRING}) and not (shows_any_of and shows_reference)

    @cached_property
    def _shows_one_of(self) -> bool:
        return self._shows({"x": {"oneOf": [_PROBE_STRING, {"type": "integer"}]}})

    @cached_property
    def _shows_keyword_names(self) -> bool:
        """Gemma 4's first templates leave out a parameter that is named like a keyword, such as `description`."""
        return self._shows({"description": _PROBE_STRING})

    def _shows(self, properties: Schema, other_keywords: Schema | None = None) -> bool:
        parameters = {"type": "object", "properties": properties, **(other_keywords or {})}
        function = {"name": "f", "description": "", "parameters": parameters}
        return _PROBE in self._render([{"type": "function", "function": function}])


class _Simplifier:
    """Inlines one schema's references, and turns its combinations into plain types."""

    def __init__(self, root: Mapping[str, Any], *, shows_one_of: bool) -> None:
        self._root = root
        self._shows_one_of = shows_one_of
        self._room = _MOST_GROWTH * len(str(root))  # characters that may yet be inlined

    def simplify(self, given: Any, open_references: tuple[str, ...] = ()) -> Schema:
        """`open_references` are the references that were followed on the way to this schema."""
        schema = dict(given) if isinstance(given, Mapping) else {}
        if isinstance(reference := schema.get("$ref"), str):
            schema = self._inline(schema, is_cyclic=reference in open_references, depth=len(open_references))
            open_references = (*open_references, reference)

        def simplify_child(child: Any) -> Schema:
            return self.simplify(child, open_references)

        if isinstance(schema.get("properties"), Mapping):
            schema["properties"] = {name: simplify_child(child) for name, child in schema["properties"].items()}
        if isinstance(schema.get("items"), Mapping):
            schema["items"] = simplify_child(schema["items"])
        if parts := as_list(schema.pop("allOf", None)):
            schema = _merge([*map(simplify_child, parts), schema])
        alternatives = list(map(simplify_child, as_list(schema.pop("anyOf", None) or schema.pop("oneOf", None))))
        if not alternatives:
            schema, alternatives = _split_by_type(schema)
        return _with_printable_default(self._with_alternatives(schema, alternatives) if alternatives else schema)

    def _inline(self, schema: Schema, *, is_cyclic: bool, depth: int) -> Schema:
        """Replaces the schema's `$ref` with its target. Too deep a target gives only its type."""
        if self._room <= 0:
            return {}
        resolved = dict(follow_references(schema, self._root))
        self._room -= len(str(resolved))
        if is_cyclic or depth >= _MOST_NESTED_REFERENCES:
            return {"type": resolved["type"]} if isinstance(resolved.get("type"), str) else {}
        return resolved

    def _with_alternatives(self, schema: Schema, alternatives: list[Schema]) -> Schema:
        if len(alternatives) == 1:
            return _merge([alternatives[0], schema])
        if "type" in schema:  # the alternatives only narrow that type, as by listing required properties
            return schema
        if all(option.get("type") == "string" and as_list(option.get("enum")) for option in alternatives):
            return {"type": "string", "enum": [value for option in alternatives for value in option["enum"]], **schema}
        return _as_one_of(schema, alternatives) if self._shows_one_of else _as_one_type(schema, alternatives)


def _split_by_type(schema: Schema) -> tuple[Schema, list[Schema]]:
    """Turns a list of types, or of values, into an alternative for each type. Also returns the other keywords."""
    values = listed_values(schema)
    if values:
        types = list(dict.fromkeys(map(_type_of, values)))
    elif isinstance(schema.get("type"), list):
        types = [name for name in dict.fromkeys(map(str, schema["type"])) if name in TYPES]
    else:
        return schema, []
    if values and isinstance(schema.get("type"), str) and len(types) == 1:
        return {key: value for key, value in schema.items() if key != "const"} | {"enum": values}, []
    alternatives = []
    for name in types:
        option: Schema = {"type": name}
        option |= {key: schema[key] for key in _STRUCTURE.get(name, ()) if key in schema}
        if values and name != "null":
            option["enum"] = [value for value in values if _type_of(value) == name]
        alternatives.append(option)
    moved = {"type", "enum", "const", *_STRUCTURE["array"], *_STRUCTURE["object"]}
    return {key: value for key, value in schema.items() if key not in moved}, alternatives


def _type_of(value: Any) -> str:
    (name,) = stated_types({"const": value}, {})
    return name


def _as_one_of(schema: Schema, alternatives: list[Schema]) -> Schema:
    """A union for gpt-oss's template, which writes `null` only from a list of types."""
    if all(
        isinstance(option.get("type"), str) and not option.keys() & {"enum", "items", "properties"}
        for option in alternatives
    ):
        return {**schema, "type": [option["type"] for option in alternatives]}
    options = [{"type": ["null"]} if option.get("type") == "null" else option for option in alternatives]
    return {**schema, "oneOf": options}


def _as_one_type(schema: Schema, alternatives: list[Schema]) -> Schema:
    """A union for Gemma 4's template, which has `nullable` and no other union. The description gets the details."""
    options = [option for option in alternatives if option.get("type") != "null"] or alternatives[:1]
    if len(options) < len(alternatives):
        schema = {**schema, "nullable": True}
    if len(options) == 1:
        return _merge([options[0], schema])
    types = " | ".join(dict.fromkeys(str(option.get("type", "any")) for option in options))
    details = " | ".join(map(_outline, options))
    if details != types:
        schema = {**schema, "description": f"{schema.get('description', '')} One of: {details}".strip()}
    return {**schema, "type": types}


def _outline(schema: Any) -> str:
    """A simplified schema's type, as TypeScript writes it."""
    if not isinstance(schema, Mapping):
        return "any"
    if values := as_list(schema.get("enum")):
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    if isinstance(properties := schema.get("properties"), Mapping):
        return "{" + ", ".join(f"{name}: {_outline(child)}" for name, child in properties.items()) + "}"
    return f"({_outline(schema['items'])})[]" if "items" in schema else str(schema.get("type", "any"))


def _merge(parts: Sequence[Schema]) -> Schema:
    """The keywords of all the parts. A later part wins a conflict, and an object gets the properties of all."""
    merged = {key: value for part in parts for key, value in part.items()}
    objects = [part for part in parts if isinstance(part.get("properties"), Mapping)]
    if len(objects) > 1:
        merged["properties"] = {name: child for part in objects for name, child in part["properties"].items()}
        merged["required"] = [name for part in parts for name in as_list(part.get("required"))]
    return merged


def _with_printable_default(schema: Schema) -> Schema:
    """gpt-oss's template adds the default of an `enum` or a `oneOf` to a string."""
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _hide_keyword_names(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(properties := schema.get("properties"), Mapping):
        return schema
    renamed = {f"{name}{NAME_SUFFIX}" if name in _KEYWORD_NAMES else name: child for name, child in properties.items()}
    return {**schema, "properties": renamed}
