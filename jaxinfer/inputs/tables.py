"""Reads the rows of CSV and TSV files, each as a dict with None for its empty cells."""

import contextlib
import csv
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.inputs.files import Located, format_suffix, name_of, raise_errors, with_unix_line_ends
from jaxinfer.inputs.tsv_quotes import as_quoted_tsv

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
# For a file of one column. A spreadsheet whose delimiter is the semicolon leaves the commas in a cell unquoted.
_NO_DELIMITER = "\x1f"
_MOST_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 2**31 - 1
_CONVERSATION = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', re.IGNORECASE)
_SPACE_COUNTS = ("stop", "regex")  # the columns in which a cell of nothing but space is not empty


class Columns(NamedTuple):
    """The column names by which a header is recognised, as `column_key` spells them."""

    named: Set[str]  # the names that the user gave
    main: Set[str]  # a header has one of these
    known: Set[str]


class _Line(NamedTuple):
    """A line that may be the header, with the delimiter that finds the most known columns in it."""

    text: str
    delimiter: str
    known: int  # the number of known columns; 0 unless the line has a main column

    @classmethod
    def of(cls, text: str, columns: Columns) -> "_Line":
        readings = []
        for delimiter in _DELIMITERS:
            keys = set(map(column_key, _cells(text, delimiter)))
            readings.append(cls(text, delimiter, len(keys & columns.known) if keys & columns.main else 0))
        return max(readings, key=lambda reading: reading.known)

    def width(self, delimiter: str) -> int:
        """The number of non-empty cells."""
        return sum(map(bool, _cells(self.text, delimiter)))


def column_key(name: object) -> str:
    """Normalizes a column's name: lower case, with underscores for hyphens and spaces."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def delimited_rows(lines: Iterable[Located[str]], path: Path, columns: Columns) -> Iterator[Located[Any]]:
    """Yields the rows of a CSV or TSV file as dicts. Detects the delimiter, and the header, even below a title."""
    csv.field_size_limit(_LONGEST_CELL)
    texts = (line for _, line in raise_errors(lines))
    name = name_of(path)
    top = [_Line.of(text, columns) for text in itertools.islice(texts, _MOST_LINES_ABOVE_HEADER + 1)]
    if not any(line.text.strip() for line in top):
        return
    start = _find_header(top, columns, name)
    header_text, delimiter, _ = top[start]
    if any(line.text.strip() for line in top[:start]):
        logger.info("The header of %s is on line %d, and what stands above it is taken for a title", name, start + 1)
    header = _cells(header_text, delimiter)
    if len(keys := [column_key(cell) for cell in header if cell]) > len(set(keys)):
        raise RequestError(f"{name}, line {start + 1}: two columns are called {max(keys, key=keys.count)!r:.80}")

    body: Iterable[str] = itertools.chain((line.text for line in top[start + 1 :]), texts)
    if len(header) == 1:
        delimiter = _NO_DELIMITER
    if delimiter == "\t" or (len(header) == 1 and format_suffix(path) in (".tsv", ".tab")):
        body = as_quoted_tsv(body, header_text, delimiter, name, first_line=start + 2)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header_text, strict=True)
    while True:
        place = f"{name}, line {start + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # what follows may be inside a cell or not, so none of it can be trusted
            advice = 'put a cell that has quotes inside quotes, and write each of its own as ""'
            raise RequestError(f"{place}: the quotes do not match ({error}); {advice}") from None
        if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:  # joined files repeat it
            yield Located(place, _row(header, cells, delimiter))


def _find_header(top: Sequence[_Line], columns: Columns, name: str) -> int:
    """The index of the first line that names a main column, and is no title above a better header."""
    non_blank = [(index, line) for index, line in enumerate(top) if line.text.strip()]
    for (index, line), below in itertools.zip_longest(non_blank, non_blank[1:]):
        if line.known and not (line.width(line.delimiter) == 1 and below and below[1].known > 1):
            if not _may_be_row(top, index, columns):
                return index
            found = f"line {index + 1}, {line.text.strip()!r:.80}"
            raise RequestError(
                f"{name} has no header with a known column, unless that is {found}; "
                "if so, delete the lines above it or name its column with --field, and if not, add a header"
            )
    raise RequestError(
        f"{name} has no header with a known column, and starts with {non_blank[0][1].text.strip()!r:.80}; "
        'add a header such as "prompt" or "text", or name a column with --field'
    )


def _may_be_row(top: Sequence[_Line], index: int, columns: Columns) -> bool:
    """Whether a line with known names could as well be a row of a table that has no header."""
    line = top[index]
    if columns.named & set(map(column_key, _cells(line.text, line.delimiter))):
        return False
    width = line.width(line.delimiter)
    lines_above = [above for above in top[:index] if not above.text.startswith(("#", "sep="))]
    as_wide_lines = [above for above in lines_above if above.width(line.delimiter) >= width]
    is_blank = [not other.width(line.delimiter) for other in top]
    is_set_apart = index > 0 and is_blank[index - 1] and not any(is_blank[index + 1 : index + 2])
    # The more known names the line has, the more row-like lines above it are needed to doubt that it is the header.
    return not is_set_apart and len(as_wide_lines) >= line.known


def _row(header: Sequence[str], cells: Sequence[str], delimiter: str) -> dict[str, Any] | RequestError:
    row = {}
    for number, (key, cell) in enumerate(itertools.zip_longest(header, cells, fillvalue=""), start=1):
        is_index = not any(header[:number])  # as pandas and R write one
        if key:
            row[key] = _value(key, with_unix_line_ends(cell))
        elif cell.strip() and not is_index:
            fault = f"the row has {len(cells)} cells, and the header has no name for cell {number}, {cell!r:.40}"
            return RequestError(f"{fault}; name its column, or put quotes around a cell with {delimiter!r}")
    return row


def _value(key: str, cell: str) -> Any:
    """A cell's value: a parsed conversation if the cell holds one in JSON, None if it is empty, or else its text."""
    if _CONVERSATION.match(cell):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell if cell.strip() or (cell and column_key(key) in _SPACE_COUNTS) else None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
