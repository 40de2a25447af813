"""Writes a job's output as JSON Lines, CSV or Parquet."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxinfer.batch.cells import as_json, as_text
from jaxinfer.batch.columns import Table
from jaxinfer.errors import RequestError, needing_extra

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


Writer = Callable[[Table, Path], None]


def writer_for(name: str) -> Writer:
    suffix = Path(name).suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _write_json_lines
    if suffix == ".csv":
        return _write_csv
    if suffix not in (".parquet", ".pq"):
        raise RequestError(f"the output's name must end in .jsonl, .csv or .parquet, and {name} does not")
    with needing_extra("parquet", "a Parquet file"):
        from jaxinfer.batch.arrow_tables import write_parquet

    return write_parquet


def _write_json_lines(table: Table, path: Path) -> None:
    # JSON may hold half a surrogate pair, which then keeps its escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(as_json(row) + "\n" for row in table.rows())


def _write_csv(table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_inert_text, table.columns))
        writer.writerows([_as_inert_text(row.get(name)) for name in table.columns] for row in table.rows())


def _as_inert_text(cell: Any) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
