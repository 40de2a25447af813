"""The one reader of data files: for prompts, calibration, evaluation and training."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.files import Located, format_suffix, name_of, raise_errors, read_lines
from jaxinfer.inputs.json_items import MAX_DEPTH, Lookahead, json_items, nests_too_deep
from jaxinfer.inputs.layouts import COLUMNS, KNOWN_COLUMNS, MAIN_COLUMNS, DataRow, read_row, read_text_row
from jaxinfer.inputs.messages import map_parts
from jaxinfer.inputs.parquet import parquet_rows
from jaxinfer.inputs.tables import Columns, column_key, delimited_rows

logger = logging.getLogger(__name__)

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".zst", ".tar", ".tgz", ".7z", ".rar")


class DataFile(PathLike[str]):
    """A data file, with the names of any columns that are not named as usual. Accepted wherever `data` takes a path.

    Args:
        path: JSON Lines, JSON, CSV, TSV, Parquet or plain text.
        field: the main column. It is the prompt where a prompt is wanted or the row has a reply, and otherwise a text.
        columns: the name of the column for any of prompt, reply, text, messages, system, context, image and id.
    """

    def __init__(self, path: str | PathLike[str], /, field: str | None = None, **columns: str) -> None:
        if unknown := columns.keys() - COLUMNS.keys():
            raise RequestError(f"a column cannot be named as {min(unknown)!r}; choose {', '.join(COLUMNS)}")
        self.path = Path(path).expanduser()
        self.columns = columns | ({} if field is None else {"field": field})
        if len(main := sorted(self.columns.keys() & {"field", "prompt", "messages", "text"})) > 1:
            raise RequestError(f"a row has one main column; name it as {main[0]} or as {main[1]}, and not both")

    @classmethod
    def of(cls, data: str | PathLike[str]) -> "DataFile":
        return data if isinstance(data, DataFile) else cls(data)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return name_of(self.path)

    def rows(self, *, as_prompts: bool) -> Iterator[Located[DataRow]]:
        """Reads rows as they are needed. Plain text is a prompt on each line if `as_prompts`, or else one text."""

        def convert(item: Any, place: str, columns: Mapping[str, str]) -> DataRow:
            return with_full_paths(read_row(item, place, columns, as_prompts), self.path.parent)

        return self._read(convert, by_line=as_prompts)

    def texts(self) -> Iterator[Located[DataRow]]:
        """Reads rows that each give one column as a text. Plain text has a text on each line."""
        return self._read(read_text_row, by_line=True)

    @property
    def is_parquet(self) -> bool:
        return format_suffix(self.path) in (".parquet", ".pq")

    def records(self, wanted: Collection[str] = (), *, as_stored: bool = False) -> Iterator[Located[dict[str, Any]]]:
        """Reads each row's cells by their columns' names. A line of plain text is the one cell of a column "text".

        A table's header is known by the `wanted` columns too. See `parquet_rows` for `as_stored`.
        """
        items = parquet_rows(self.path, as_stored=as_stored) if self.is_parquet else self._items(wanted, by_line=True)
        for place, item in items:
            if isinstance(item, str):
                item = {"text": item}
            elif isinstance(item, list) and item and all(isinstance(element, dict) for element in item):
                item = {"messages": item}
            elif not isinstance(item, dict | RequestError):
                item = RequestError(f"expected a text or an object, and found {item!r:.80}")
            if nests_too_deep(item):
                item = RequestError(f"the row nests deeper than {MAX_DEPTH} levels")
            yield Located(place, item)

    def _read(self, convert: Callable[..., DataRow], *, by_line: bool) -> Iterator[Located[DataRow]]:
        for place, item in self._items(by_line=by_line):
            try:
                row = item if isinstance(item, RequestError) else convert(item, place, self.columns)
            except RequestError as error:
                row = error
            yield Located(place, row)

    def _items(self, wanted: Collection[str] = (), *, by_line: bool) -> Iterator[Located[Any]]:
        path = self.path
        suffix = format_suffix(self.path)
        if suffix in _SPREADSHEETS:
            raise RequestError(f"{path} is a spreadsheet; save it as CSV")
        if suffix in _ARCHIVES:
            raise RequestError(f"{path} is an archive; unpack it, or compress the one file with gzip")
        if self.is_parquet:
            return parquet_rows(path)
        lines = Lookahead(read_lines(path))
        is_table = suffix in (".csv", ".tsv", ".tab")
        if not is_table and (items := json_items(lines, path)) is not None:
            return items
        named = {column_key(name) for name in (*self.columns.values(), *wanted)}
        if is_table or self.columns or named - {"text"}:  # plain text has no other column to name
            return delimited_rows(lines, path, Columns(named, MAIN_COLUMNS | named, KNOWN_COLUMNS | named))
        if not by_line:
            return iter([Located(str(self), text)] if (text := lines.whole()).strip() else [])
        stripped = (Located(place, line.strip() if isinstance(line, str) else line) for place, line in lines)
        return (line for line in stripped if line.item)


def with_full_paths(row: DataRow, folder: Path) -> DataRow:
    """A picture's path in a data file starts from that file's folder."""

    def with_full_path(part: dict[str, Any]) -> dict[str, Any]:
        picture = part.get("image")
        if not isinstance(picture, str) or picture.lower().startswith("data:") or "://" in picture:
            return part
        return part | {"image": folder / os.path.expanduser(picture)}  # noqa: PTH111 - Path's raises at ~1.png

    return row if isinstance(row.content, str) else replace(row, content=map_parts(row.content, with_full_path))


def all_rows(rows: Iterable[Located[DataRow]], file: DataFile) -> list[DataRow]:
    """Collects the rows in a list. Raises the first error among them, and warns of columns that nothing reads."""
    collected = [row for _, row in raise_errors(rows)]
    if unknown := sorted({name for row in collected for name in row.unknown}):
        logger.warning("Ignoring %s in %s; see --field", ", ".join(f"{name!a:.80}" for name in unknown[:20]), file)
    return collected
