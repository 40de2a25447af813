"""A job's input files, as one table."""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.batch.rows import Row, is_openai_line
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.batch.storage import download_all, is_data, is_url, without_secrets
from jaxinfer.digests import file_digest
from jaxinfer.errors import RequestError
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.files import Located

_ROWS_PER_CHECK = 64


class Survey(NamedTuple):
    rows: int
    columns: list[str]  # in the order in which they first appear
    is_openai: bool  # the first row is a line of OpenAI's batch format


class JobInputs:
    """Reads the files as often as it is asked, so that no row stays in memory."""

    def __init__(self, names: Sequence[str], settings: BatchSettings, output: str, download_folder: Path) -> None:
        """Each name is a file, a folder or a pattern, as a path or a URL. A folder's copy of `output` is left out."""
        self.files: dict[str, DataFile] = {}
        self._settings = settings
        self._wanted = settings.wanted_columns
        seen: set[Path] = set()
        for index, name in enumerate(names):
            if is_url(name):
                found = download_all(name, download_folder / str(index))
                found = [(url, path) for url, path in found if url != without_secrets(output)]
            else:
                found = [(str(path), path) for path in _local_files(name, Path(output).resolve())]
            if not found:
                raise RequestError(f"there is no data file in {without_secrets(name)}")
            for label, path in found:
                if label in self.files or path.resolve() in seen:
                    raise RequestError(f"{label} is among the inputs twice")
                seen.add(path.resolve())
                self.files[label] = DataFile(path, **settings.fields)
        self._stamps = {file: _stamp(file.path) for file in self.files.values()}

    def digests(self) -> list[tuple[str, str]]:
        return [(label, file_digest(file.path)) for label, file in self.files.items()]

    def survey(self) -> Survey:
        """Reads every row, and raises at any fault that would spoil more than a row."""
        rows = 0
        all_columns: dict[str, Any] = {}
        is_openai = None
        for label, file in self.files.items():
            columns: dict[str, Any] = {}
            for _, cells in self._records(file):
                rows += 1
                if isinstance(cells, dict):
                    columns |= cells
                    is_openai = is_openai_line(cells) if is_openai is None else is_openai
            if columns:
                self._settings.check_columns(columns, label)
            all_columns |= columns
        if not rows:
            raise RequestError(f"there are no rows in {', '.join(list(self.files)[:3])}")
        return Survey(rows, list(all_columns), bool(is_openai))

    def rows(self) -> Iterator[Row | RequestError]:
        """Yields each row, or the error in the place of a row that cannot be read."""
        folders = {file: file.path.parent.absolute() for file in self.files.values()}
        records = ((file, record) for file in self.files.values() for record in self._records(file))
        for number, (file, (place, cells)) in enumerate(records):
            if isinstance(cells, RequestError):
                # Without the folder, so that the output does not depend on where the job ran.
                yield RequestError(f"{file.path.name}{place.removeprefix(str(file))}: {cells}")
            else:
                yield Row(number, cells, folders[file])

    def stored_cells(self) -> Iterator[dict[str, Any]]:
        """Yields each row's cells for the output. A row that cannot be read has none."""
        for file in self.files.values():
            for _, cells in self._records(file, as_stored=True):
                yield cells if isinstance(cells, dict) else {}

    def _records(self, file: DataFile, *, as_stored: bool = False) -> Iterator[Located[dict[str, Any]]]:
        """Yields no row that was read after the file changed, so that every result belongs to the file's digest."""
        records = file.records(self._wanted, as_stored=as_stored)
        while True:
            chunk = list(itertools.islice(records, _ROWS_PER_CHECK))
            if _stamp(file.path) != self._stamps[file]:
                raise RequestError(f"{file} was changed while the job ran; with the file as it was, the job goes on")
            if not chunk:
                return
            yield from chunk


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _local_files(name: str, output: Path) -> list[Path]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises at a name such as ~1.csv
    if path.is_file():
        if path.resolve() == output:
            raise RequestError(f"{name} is both an input and the output")
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if is_data(file.relative_to(path))]
    elif name == "-" or path.exists():
        raise RequestError(
            f"{name} can be read only once, and a job reads its inputs again to go on; save it as a file"
        )
    elif not (found := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207 - it may be absolute
        raise RequestError(f"there is no file {name}")
    return sorted(file for file in found if file.is_file() and file.resolve() != output)
