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
    lines = iter(lines)
    has_bare_quote = False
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
    """`has_bare_quote` tells of an earlier cell with a quote and no quotes around it, which no quoting writer makes."""
    width = len(_split(header, delimiter))
    plain_rows = [_split(line, delimiter) for line in lines if line.strip()]
    are_all_rows = all(len(row) == width for row in plain_rows)
    try:
        cells = [cell for row in csv.reader(lines, delimiter=delimiter, strict=True) for cell in row]
    except csv.Error:
        return not are_all_rows  # if so, the reader names the line

    spanning = [cell for cell in cells if "\n" in cell or "\r" in cell]
    if not spanning:  # both readings have the same rows
        has_bare_quote |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for row in plain_rows for cell in row)
        return not (are_all_rows and has_bare_quote)

    # Excel and `csv.writer` end a row with CR LF, and a line inside a cell with LF.
    has_two_line_ends = header.endswith("\r\n") and not any("\r\n" in cell for cell in spanning)
    inner_lines = [line for cell in spanning for line in re.split("\r\n?|\n", cell)[1:]]
    inner_rows = [_split(line, delimiter) for line in inner_lines if line]
    may_be_rows = inner_rows and all(row[0] and (width == 1 or len(row) > 1) for row in inner_rows)
    if has_two_line_ends or (not may_be_rows and not has_bare_quote) or any(len(row) > width for row in plain_rows):
        return True
    if are_all_rows and (width > 1 or has_bare_quote):
        return False
    if any('"' in cell for cell in spanning):  # it was written twice, as quoting writers do
        return True
    raise RequestError(
        f"{place}: a quote here or below may open a cell of several lines, or be part of a row's text; "
        + ("name the file .csv if it quotes its cells" if width == 1 else "save the file as CSV or JSON Lines")
    )


def _split(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)
