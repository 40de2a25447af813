"""Reads the rows of CSV, TSV and Parquet files, each as a dict with None for its empty cells."""

import contextlib
import csv
import itertools
import json
import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError, first_line
from jaxinfer.inputs.files import Located, name_of, raise_errors

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas a spreadsheet that parts cells by semicolons leaves unquoted
_MOST_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 2**31 - 1
_CONVERSATION = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
_PARQUET_BATCH = 256  # rows


def column_key(name: object) -> str:
    """What two spellings of a column's name have in common."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def delimited_rows(
    lines: Iterable[Located[str]], path: Path, main_columns: Container[str], other_columns: Container[str]
) -> Iterator[Located[Any]]:
    """The header names one of `main_columns`. It may be below a title."""
    csv.field_size_limit(_LONGEST_CELL)
    texts, name = (line for _, line in raise_errors(lines)), name_of(path)
    top = list(itertools.islice(texts, _MOST_LINES_ABOVE_HEADER + 1))
    if not "".join(top).strip():
        return
    if (found := _find_header(top, main_columns, other_columns)) is None:
        first = next(line.strip() for line in top if line.strip())
        raise RequestError(
            f"{name} has no header with a known column, and starts with {first!r:.80}; "
            'add a header such as "prompt" or "text", or name a column with --field'
        )
    start, delimiter = found
    header = [cell.strip() for cell in _cells(top[start], delimiter)]
    if len(named := [column_key(cell) for cell in header if cell]) > len(set(named)):
        raise RequestError(f"{name}, line {start + 1}: two columns are called {max(named, key=named.count)!r:.80}")

    body = itertools.chain(top[start + 1 :], texts)
    reader = csv.reader(
        body,
        delimiter=delimiter if len(header) > 1 else _NO_DELIMITER,
        skipinitialspace=f"{delimiter} " in top[start],
        quoting=csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(top[start:]) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        place = f"{name}, line {start + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # what follows may be inside a cell or not, so none of it can be trusted
            advice = 'put a cell that has quotes inside quotes, and write each of its own as ""'
            raise RequestError(f"{place}: the quotes do not match ({error}); {advice}") from None
        if any(map(str.strip, cells[len(header) :])):
            counts = f"{len(cells)} cells, and the header {len(header)}"
            yield Located(place, RequestError(f"the row has {counts}; put quotes around a cell with {delimiter!r}"))
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:  # files that were joined
            yield Located(
                place, {key: _value(cell) for key, cell in itertools.zip_longest(header, cells, fillvalue="") if key}
            )


def _find_header(
    top: Sequence[str], main_columns: Container[str], other_columns: Container[str]
) -> tuple[int, str] | None:
    """The index of the first line that names a main column, and the delimiter that finds the most known ones in it."""

    def known(line: str, delimiter: str) -> int:
        keys = set(map(column_key, _cells(line, delimiter)))
        has_main = any(key in main_columns for key in keys)
        return sum(key in main_columns or key in other_columns for key in keys) if has_main else 0

    def width(line: str, delimiter: str) -> int:
        return sum(bool(cell.strip()) for cell in _cells(line, delimiter))

    lines = [(at, line, max(_DELIMITERS, key=partial(known, line))) for at, line in enumerate(top) if line.strip()]
    for (at, line, delimiter), (_, below, its_delimiter) in itertools.pairwise([*lines, (len(top), "", ",")]):
        count, cells = known(line, delimiter), width(line, delimiter)
        is_title = cells == 1 and known(below, its_delimiter) > 1
        if count and not is_title:
            # Under a line as wide, a lone known name is more likely a cell of a table whose header has none.
            is_cell = count == 1 and cells > 1 and any(width(above, delimiter) >= cells for above in top[:at])
            return None if is_cell else (at, delimiter)
    return None


def _has_bare_quotes(lines: Sequence[str]) -> bool:
    """Whether these lines of TSV are each a whole row, with a quote that only starts a cell's own text."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    opened = (cell for row in rows for cell in row if cell.startswith('"'))
    return len(set(map(len, rows))) == 1 and not all(map(_QUOTED_CELL.fullmatch, opened))


def _value(cell: str) -> Any:
    """A cell is text, unless it holds a conversation in JSON."""
    if _CONVERSATION.match(cell):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell if cell.strip() else None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def parquet_rows(path: Path) -> Iterator[Located[Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RequestError(f'reading {path} needs the parquet extra: pip install ".[parquet]"') from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_PARQUET_BATCH) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                if cells := {key: cell for key, cell in _without_nulls(row).items() if cell != ""}:
                    yield Located(f"{path}, row {number}", dict.fromkeys(row) | cells)
    except (OSError, pyarrow.ArrowException) as error:
        raise RequestError(f"cannot read {path} as Parquet: {first_line(error)}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct in a column the same fields, and pandas writes NaN for a missing number."""
    if isinstance(value, dict):
        kept = ((key, one) for key, one in value.items() if not (isinstance(one, float) and math.isnan(one)))
        return {key: _without_nulls(one) for key, one in kept if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
