"""A job's columns in Arrow's types, and its output as Parquet."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxinfer.batch.cells import as_json, as_text
from jaxinfer.batch.columns import ColumnType, Table
from jaxinfer.batch.rows import Result

_ROWS_AT_ONCE = 1024
_BYTES_PER_ROW_GROUP = 2**25


def arrow_type(kind: ColumnType) -> Any:
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({name: arrow_type(member) for name, member in kind.items()})
    return pa.type_for_alias("string" if kind == "json" else kind)


def result_array(values: Sequence[Any], kind: ColumnType) -> Any:
    if kind == "json":
        return _text_array([None if value is None else as_json(value) for value in values])
    return _text_array(values) if kind == "string" else pa.array(values, arrow_type(kind))


def without_unfit(result: Result, columns: Mapping[str, ColumnType]) -> Result:
    """Makes a row's error of a value that its column's type cannot hold, such as a whole number of 65 bits."""
    for name, value in result.items():
        if columns[name] not in ("json", "string") and _array_or_none([value], arrow_type(columns[name])) is None:
            return {"error": f"{name} does not fit its column's type: {as_json(result)}"}
    return result


def write_parquet(table: Table, path: Path) -> None:
    """A column whose cells have no type in common is written as text."""
    types = _common_types(table)
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})

    def array(name: str, values: Sequence[Any]) -> Any:
        if types[name] is None:
            return _text_array(values)
        kind = table.columns[name]
        return _array_or_none(values, types[name]) if kind is None else result_array(values, kind)

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        group: list[Any] = []
        size = 0
        for chunk in _column_chunks(table):
            group.append(pa.record_batch(list(itertools.starmap(array, chunk.items())), schema))
            size += group[-1].nbytes
            if size > _BYTES_PER_ROW_GROUP:
                writer.write_table(pa.Table.from_batches(group))
                group = []
                size = 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _common_types(table: Table) -> dict[str, Any]:
    """Each column's Arrow type, or None if no type holds all of its cells."""
    stated = {name: arrow_type(kind) for name, kind in table.columns.items() if kind is not None}
    types = {name: stated.get(name, pa.null()) for name in table.columns}
    from_parquet = [field for path in table.parquet_inputs for field in pyarrow.parquet.read_schema(path)]
    for field in from_parquet:
        if field.name in types:
            types[field.name] = _joined(types[field.name], field.type)
    inferred = types.keys() - stated.keys() - {field.name for field in from_parquet}

    for chunk in _column_chunks(table):
        for name in inferred:
            found = _array_or_none(chunk[name], None)
            types[name] = None if found is None else _joined(types[name], found.type)
    # A type that was widened may not hold an earlier cell, as a float does not hold a large whole number.
    for chunk in _column_chunks(table):
        for name, kind in types.items():
            if kind is not None and table.columns[name] != "json" and _array_or_none(chunk[name], kind) is None:
                types[name] = None
    return {name: None if kind is None or "struct<>" in str(kind) else kind for name, kind in types.items()}


def _array_or_none(values: Sequence[Any], kind: Any) -> Any:
    try:
        if str(kind).startswith("timestamp[ns"):  # see `arrow_rows`
            return pa.array(values, pa.string()).cast(kind)
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None


def _joined(first: Any, other: Any) -> Any:
    if first is None:
        return None
    try:
        schemas = [pa.schema({"column": kind}) for kind in (first, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _text_array(values: Iterable[Any]) -> Any:
    texts = [None if value is None else as_text(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.string())


def _column_chunks(table: Table) -> Iterator[dict[str, list[Any]]]:
    rows = table.rows()
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield {name: [row.get(name) for row in chunk] for name in table.columns}
