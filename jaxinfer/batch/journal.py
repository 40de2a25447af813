"""A job's record on disk, in SQLite: what the job is, and the results so far."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxinfer.batch.rows import Result
from jaxinfer.errors import JaxinferError

FORMAT_VERSION = 1

_TABLES = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE results (row INTEGER PRIMARY KEY, failed INTEGER NOT NULL, result TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ROWS_PER_READ = 1000


class Journal:
    """Each method that writes is one transaction, which survives a kill or a full disk whole or not at all."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def fact(self, name: str) -> Any:
        found = self._connection.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return found and json.loads(found[0])

    def record(self, *, drops_results: bool = False, **facts: Any) -> None:
        with self._connection:
            pairs = [(name, json.dumps(value)) for name, value in facts.items()]
            self._connection.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", pairs)
            if drops_results:
                self._connection.execute("DELETE FROM results")
        if drops_results:
            self._connection.execute("VACUUM")

    def add(self, results: Sequence[tuple[int, Result]]) -> None:
        """Keeps a row's first result, as a retry may deliver the row again."""
        with self._connection:
            rows = ((number, "error" in result, json.dumps(result)) for number, result in results)
            self._connection.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", rows)

    @property
    def is_empty(self) -> bool:
        return next(self.numbers(), None) is None

    def counts(self) -> tuple[int, int]:
        """The number of rows with a result, and of those that failed."""
        return self._connection.execute("SELECT count(*), coalesce(sum(failed), 0) FROM results").fetchone()

    def numbers(self) -> Iterator[int]:
        """Yields the numbers of the rows that have a result, in order. Results may be added meanwhile."""
        last = -1
        query = "SELECT row FROM results WHERE row > ? ORDER BY row LIMIT ?"
        while found := self._connection.execute(query, [last, _ROWS_PER_READ]).fetchall():
            yield from (number for (number,) in found)
            (last,) = found[-1]

    def results(self) -> Iterator[Result]:
        return (json.loads(text) for (text,) in self._connection.execute("SELECT result FROM results ORDER BY row"))


@contextlib.contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    try:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise JaxinferError(f"{path} has format {version}, from a newer jaxinfer; upgrade to go on with it")
            if not version:
                connection.executescript(_TABLES)
            yield Journal(connection)
    except sqlite3.OperationalError as error:  # such as a full disk
        raise JaxinferError(f"cannot write {path} ({error}); once that is mended, the same command goes on") from error
    except sqlite3.DatabaseError as error:
        raise JaxinferError(f"{path} is damaged ({error}); delete its folder to start the job again") from error
