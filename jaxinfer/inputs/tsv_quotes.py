"""Tells the two kinds of TSV apart. Spreadsheets and `csv.writer` quote cells; other writers take a quote for text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxinfer.errors import RequestError

_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


def as_quoted_tsv(lines: Iterable[str], header: str, delimiter: str, name: str, first_line: int) -> Iterator[str]:
    """The lines as a writer that quotes would have them.

    Both kinds read alike up to the first cell that begins with a quote. The whole file then decides, so that a row's
    place never changes how it is read.
    """
    lines, has_bare_quote = iter(lines), False
    for number, line in enumerate(lines, start=first_line):
        if not any(cell.startswith('"') for cell in _split(line, delimiter)):
            has_bare_quote |= '"' in line
            yield line
            continue
        rest = [line, *lines]
        if _is_quoted(rest, header, delimiter, has_bare_quote, f"{name}, line {number}"):
            yield from rest
        else:
            for plain in rest:
                yield delimiter.join('"' + cell.replace('"', '""') + '"' for cell in _split(plain, delimiter)) + "\n"


def _is_quoted(lines: Sequence[str], header: str, delimiter: str, has_bare_quote: bool, place: str) -> bool:
    width = len(_split(header, delimiter))
    plain_rows = [_split(line, delimiter) for line in lines if line.strip()]
    are_lines_rows = all(len(row) == width for row in plain_rows)
    try:
        cells = [cell for row in csv.reader(lines, delimiter=delimiter, strict=True) for cell in row]
    except csv.Error:
        return not are_lines_rows  # then the reader names the line
    spanning = [cell for cell in cells if "\n" in cell or "\r" in cell]
    if not spanning:
        has_bare_quote |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for row in plain_rows for cell in row)
        return not (are_lines_rows and has_bare_quote)
    if header.endswith("\r\n") and not any("\r\n" in cell for cell in spanning):  # as Excel and `csv.writer` have it
        return True
    if are_lines_rows and (width > 1 or has_bare_quote):
        return False
    # With one column, or with rows that leave out their last cells, the lines inside a cell may still be rows.
    inner_lines = [line for cell in spanning for line in cell.splitlines()[1:]]
    may_be_rows = all(len(row) <= width for row in plain_rows) and all(
        width == 1 or delimiter in line for line in inner_lines
    )
    if may_be_rows and inner_lines and not any('"' in cell for cell in spanning):
        raise RequestError(
            f"{place}: a quote here or below may open a cell of several lines, or be part of a row's text; "
            "save the file as CSV or JSON Lines"
        )
    return True


def _split(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)
