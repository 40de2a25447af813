"""The columns that a job adds to its input's, and their types."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxinfer.batch.settings import BatchSettings
from jaxinfer.inputs.tables import column_key
from jaxinfer.tasks import Task

Scalar = Literal["string", "int64", "float64", "float32", "int32", "bool"]  # as Arrow names them
ColumnType = Scalar | Literal["json"] | list[Any] | dict[str, Any]  # a list holds its items' type, a dict its members'

OPENAI_COLUMNS: dict[str, ColumnType] = {"id": "string", "custom_id": "json", "response": "json", "error": "json"}
OTHER_FIELDS = "other_fields"

_EXTRA_TYPES: dict[str, ColumnType] = {"reasoning": "string", "token_ids": ["int32"], "logprobs": ["float32"]}
_SCALARS: dict[Any, ColumnType] = {"string": "string", "integer": "int64", "number": "float64", "boolean": "bool"}
_SCALARS |= {str: "string", int: "int64", float: "float64", bool: "bool"}
_OWN_NAMES = {"finish_reason", "error", "tool_calls", OTHER_FIELDS, *_EXTRA_TYPES}
_DEEPEST_TYPE = 8  # a schema may refer to itself


class Table(NamedTuple):
    """A job's output."""

    rows: Callable[[], Iterator[dict[str, Any]]]  # may be called more than once
    columns: Mapping[str, ColumnType | None]  # None for an input's column
    parquet_inputs: Sequence[Path]  # whose columns keep their types


def result_columns(settings: BatchSettings, task: Task, input_columns: Collection[str]) -> dict[str, ColumnType]:
    """The keys of a row's `Result`, in the output's order."""
    extras = {name: kind for name, kind in _EXTRA_TYPES.items() if name in settings.include}
    if task == "embed":
        return {"embedding": ["float32"], "error": "string"}
    if task == "rerank":
        return {"score": "float32", "error": "string"}
    if settings.score:
        return {"logprob": "float64", "tokens": "int64", **extras, "error": "string"}
    schema: Any = settings.params.json_schema
    columns: dict[str, ColumnType] = {"answer": "string"}
    if names := field_columns(schema):
        stated = _resolved(schema, schema)
        columns = {column: _type_of(stated["properties"][name], schema) for name, column in names.items()}
        if not _is_closed(stated):
            columns[OTHER_FIELDS] = "json"
    if settings.template is None and "tools" in map(column_key, input_columns):
        columns["tool_calls"] = "json"
    return {**columns, **extras, "finish_reason": "string", "error": "string"}


def field_columns(schema: Any) -> dict[str, str]:
    """Maps each property of an object's schema to its column. Empty if the answer is not sure to be such an object."""
    stated = _resolved(schema, schema) if schema else {}
    if stated.get("type") != "object" or not isinstance(stated.get("properties"), dict):
        return {}
    return _apart_from(_OWN_NAMES, stated["properties"], "answer_")


def output_names(columns: Collection[str], input_columns: Collection[str]) -> dict[str, str]:
    """Maps each result's column to its name in the output, where the input's columns keep theirs."""
    return _apart_from(input_columns, columns, "output_")


def _apart_from(taken: Collection[str], names: Collection[str], prefix: str) -> dict[str, str]:
    """Prefixes each of the names that is taken, in any spelling, until it is free."""
    taken_keys = set(map(column_key, taken))
    used_keys = taken_keys | set(map(column_key, names))
    renamed = {name: name for name in names}
    for name in [name for name in names if column_key(name) in taken_keys]:
        while column_key(renamed[name]) in used_keys:
            renamed[name] = prefix + renamed[name]
        used_keys.add(column_key(renamed[name]))
    return renamed


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows a reference into the root's definitions. Gives {}, which allows anything, for what it cannot follow."""
    match str(schema.get("$ref", "")).split("/") if isinstance(schema, dict) else None:
        case ["#", "$defs" | "definitions" as section, name] if isinstance(root.get(section), dict):
            schema = root[section].get(name)
    return schema if isinstance(schema, dict) else {}


def _is_closed(schema: Mapping[str, Any]) -> bool:
    return schema.get("additionalProperties") is False and "patternProperties" not in schema


def _type_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> ColumnType:
    """The one type of all that the schema allows besides null, or else "json"."""
    schema = _resolved(schema, root) if depth <= _DEEPEST_TYPE else {}
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        types = [_type_of(other, root, depth + 1) for other in alternatives if other != {"type": "null"}]
        return types[0] if types and all(kind == types[0] for kind in types) else "json"

    stated = schema.get("type", [])
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    kinds: set[Any] = ({stated} if isinstance(stated, str) else set(stated)) or set(map(type, values))
    match list(kinds - {"null", type(None)}):
        case ["array"] if "prefixItems" not in schema:
            items = _type_of(schema.get("items"), root, depth + 1)
            return "json" if items == "json" else [items]
        case ["object"] if schema.get("properties") and _is_closed(schema):
            members = {name: _type_of(member, root, depth + 1) for name, member in schema["properties"].items()}
            return "json" if "json" in members.values() else members
        case [kind]:
            return _SCALARS.get(kind, "json")
    return "json"
