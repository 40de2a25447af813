"""Reads the rows of a Parquet file, each as a dict with None for its empty cells."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError, first_line
from jaxinfer.inputs.files import Located

_BATCH = 256  # rows


def parquet_rows(path: Path, *, as_stored: bool = False) -> Iterator[Located[Any]]:
    """With `as_stored`, the cells keep their empty strings and their null members. An empty row is always skipped."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise RequestError(f'reading {path} needs the parquet extra: pip install ".[parquet]"') from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in arrow_rows(batch))
            for number, row in enumerate(rows, start=1):
                cells = with_empty_as_none(row)
                if any(cell is not None for cell in cells.values()):
                    yield Located(f"{path}, row {number}", row if as_stored else cells)
    except (OSError, pyarrow.ArrowException) as error:
        raise RequestError(f"cannot read {path} as Parquet: {first_line(error)}") from error


def arrow_rows(table: Any) -> list[dict[str, Any]]:
    """Converts a table or a record batch. A time that Python's types cannot hold is given as text."""
    columns = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        has_nanoseconds = str(column.type).startswith("timestamp[ns")  # which would also depend on pandas being there
        try:
            columns[name] = (column.cast("string") if has_nanoseconds else column).to_pylist()
        except (OverflowError, ValueError):
            columns[name] = column.cast("string").to_pylist()
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def with_empty_as_none(row: dict[str, Any]) -> dict[str, Any]:
    """Gives a row of an Arrow table the form of the other formats' rows."""
    return dict.fromkeys(row) | {key: cell for key, cell in _without_nulls(row).items() if cell != ""}


def _without_nulls(value: Any) -> Any:
    """Drops the None and NaN members of dicts, at any depth.

    Parquet gives every struct in a column the same fields, and pandas writes NaN for a missing number.
    """
    if isinstance(value, dict):
        kept = (
            (key, member) for key, member in value.items() if not (isinstance(member, float) and math.isnan(member))
        )
        return {key: _without_nulls(member) for key, member in kept if member is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
