"""Tells the two kinds of TSV apart. Spreadsheets and `csv.writer` quote cells; other writers take a quote for text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxinfer.errors import RequestError

_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


def as_quoted_tsv(lines: Iterable[str], header: str, delimiter: str, name: str, first_line: int) -> Iterator[str]:
    """Yields the lines in the quoted kind of TSV, adding quotes if the file is of the other kind.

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
    """Whether the lines come from a writer that quotes cells. Raises if both readings are plausible.

    `has_bare_quote` says that an earlier cell held a quote without being quoted, which no quoting writer produces.
    """
    width = len(_split(header, delimiter))
    plain_rows = [_split(line, delimiter) for line in lines if line.strip()]
    all_match_header = all(len(row) == width for row in plain_rows)
    try:
        cells = [cell for row in csv.reader(lines, delimiter=delimiter, strict=True) for cell in row]
    except csv.Error:
        return not all_match_header  # if taken as quoted, the CSV reader reports the bad line

    multiline_cells = [cell for cell in cells if "\n" in cell or "\r" in cell]
    if not multiline_cells:  # both readings have the same rows
        has_bare_quote |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for row in plain_rows for cell in row)
        return not (all_match_header and has_bare_quote)

    # Excel and `csv.writer` end a row with CR LF, and a line inside a cell with LF.
    has_two_line_ends = header.endswith("\r\n") and not any("\r\n" in cell for cell in multiline_cells)
    inner_lines = [line for cell in multiline_cells for line in re.split("\r\n?|\n", cell)[1:]]
    inner_rows = [_split(line, delimiter) for line in inner_lines if line]
    may_be_rows = inner_rows and all(row[0] and (width == 1 or len(row) > 1) for row in inner_rows)
    if has_two_line_ends or (not may_be_rows and not has_bare_quote) or any(len(row) > width for row in plain_rows):
        return True
    if all_match_header and (width > 1 or has_bare_quote):
        return False
    if any('"' in cell for cell in multiline_cells):  # the quote was doubled, as quoting writers do
        return True
    raise RequestError(
        f"{place}: a quote here or below may open a cell of several lines, or be part of a row's text; "
        + ("name the file .csv if it quotes its cells" if width == 1 else "save the file as CSV or JSON Lines")
    )


def _split(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)
