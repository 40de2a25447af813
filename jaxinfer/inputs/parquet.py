"""Reads the rows of a Parquet file, each as a dict with None for its empty cells."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError, first_line
from jaxinfer.inputs.files import Located

_BATCH = 256  # rows


def parquet_rows(path: Path) -> Iterator[Located[Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RequestError(f'reading {path} needs the parquet extra: pip install ".[parquet]"') from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                if cells := {key: cell for key, cell in _without_nulls(row).items() if cell != ""}:
                    yield Located(f"{path}, row {number}", dict.fromkeys(row) | cells)
    except (OSError, pyarrow.ArrowException) as error:
        raise RequestError(f"cannot read {path} as Parquet: {first_line(error)}") from error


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
