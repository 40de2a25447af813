"""A job's files, at a path or at a URL. Cloud storage goes through Arrow's file systems, as it does in Ray Data."""

import contextlib
import fnmatch
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.digests import file_digest, stream_digest
from jaxinfer.errors import RequestError, first_line, needing_extra
from jaxinfer.filesystem import move_file
from jaxinfer.inputs.files import format_suffix

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet", ".pq", ".txt")
_WILDCARD = re.compile(r"[*\[]")  # a question mark starts a URL's options


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", name))


def without_secrets(url: str) -> str:
    """Drops the URL's user, password and options, for messages and for the journal."""
    return re.sub(r"://([^/:]*:.*|[^/]*)@", "://", url.partition("?")[0]) if is_url(url) else url


def download_all(url: str, folder: Path) -> list[tuple[str, Path]]:
    """Copies a file, a folder's files, or the files that match a pattern. Returns each one's URL and its copy."""
    address, question_mark, options = url.partition("?")
    wildcard = _WILDCARD.search(address)
    root_end = address.rindex("/", 0, wildcard.start()) if wildcard else len(address)
    pattern = address[root_end + 1 :].split("/")
    with _opening(address[:root_end] + question_mark + options) as (arrow, filesystem, root):
        paths = [root]
        if filesystem.get_file_info(root).type == arrow.FileType.Directory:
            found = filesystem.get_file_info(arrow.FileSelector(root, recursive=True))
            inner = (info.path.removeprefix(root).lstrip("/") for info in found if info.is_file)
            wanted = (path for path in inner if (_matches(path.split("/"), pattern) if wildcard else is_data(path)))
            paths = [f"{root.rstrip('/')}/{path}" for path in sorted(wanted, key=Path)]
        copies = []
        for index, path in enumerate(paths):
            copy = folder / str(index) / path.rpartition("/")[2]
            copy.parent.mkdir(parents=True, exist_ok=True)
            with filesystem.open_input_stream(path, compression=None) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            copies.append((f"{url.partition('://')[0]}://{path}", copy))
        return copies


def is_data(relative_path: str | Path) -> bool:
    """Whether a file inside a folder is part of its data, and not such as a README or Spark's _SUCCESS."""
    path = Path(relative_path)
    return format_suffix(path) in _DATA_SUFFIXES and not any(part.startswith((".", "_")) for part in path.parts)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As in `glob`: a wildcard stays within a name and skips hidden names, and ** is any number of folders."""
    if not (parts and pattern):
        return not (parts or pattern)
    is_visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or (is_visible and _matches(parts[1:], pattern))
    return is_visible and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def stored_digest(name: str) -> str | None:
    """The digest of the file at a path or a URL, or None if nothing is there."""
    if not is_url(name):
        return file_digest(Path(name)) if os.path.lexists(name) else None
    with _opening(name) as (arrow, filesystem, path):
        if filesystem.get_file_info(path).type == arrow.FileType.NotFound:
            return None
        with filesystem.open_input_stream(path, compression=None) as stream:
            return stream_digest(stream)


def store(file: Path, name: str) -> None:
    """Moves a file to a path or a URL, where it appears whole or not at all."""
    if not is_url(name):
        move_file(file, Path(name))
        return
    with _opening(name) as (_, filesystem, path):
        # An object appears only once it is complete. Other file systems need a rename.
        target = f"{path}.{uuid.uuid4().hex}.partial" if filesystem.type_name in ("local", "hdfs") else path
        stream = filesystem.open_output_stream(target, compression=None)
        try:
            with stream, file.open("rb") as source:
                shutil.copyfileobj(source, stream)
        except BaseException:  # closing the stream has stored what it had
            with contextlib.suppress(OSError):
                filesystem.delete_file(target)
            raise
        if target != path:
            filesystem.move(target, path)


@contextlib.contextmanager
def _opening(url: str) -> Iterator[tuple[Any, Any, str]]:
    """Yields `pyarrow.fs`, the URL's file system, and its path there."""
    with needing_extra("parquet", "a URL"):
        import pyarrow.fs

    try:
        yield pyarrow.fs, *pyarrow.fs.FileSystem.from_uri(url)
    except (OSError, pyarrow.ArrowException) as error:
        cause = first_line(error).replace(url, without_secrets(url))
        raise RequestError(f"cannot use {without_secrets(url)}: {cause}") from None
