"""The folder that a new checkpoint or drafter goes to. Replacing a folder never deletes a file of the user's."""

import contextlib
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from jaxinfer.errors import ModelError
from jaxinfer.filesystem import replacing_folder
from jaxinfer.hub import Source, open_source
from jaxinfer.loading.checkpoint import COMPANIONS, DRAFTER_FILES, MANIFEST, Manifest, as_json

Kind = Literal["checkpoint", "drafter", "export"]

_MOST_NAMED = 10
_EXPORT_RECORD = "jaxinfer-export.json"
_EXPORT_VERSION = 1
_MARKS = {"checkpoint": MANIFEST, "drafter": DRAFTER_FILES[0], "export": _EXPORT_RECORD}


@contextlib.contextmanager
def new_checkpoint(
    out: Path, *, overwrite: bool, kind: Kind = "checkpoint", source: Source | None = None, option: str = "--overwrite"
) -> Iterator[Path]:
    """Yields a temporary folder to fill, which replaces `out` if the block succeeds.

    Problems with `out` are raised on entry, before any work is done. `source` is the model whose config and tokenizer
    the new checkpoint will copy. `option` is how the caller's users ask to overwrite.
    """

    def check_replaceable() -> None:
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
        if not (out / _MARKS[kind]).is_file():
            raise ModelError(f"{out} exists and is not a jaxinfer {kind}, so it is never replaced; choose another")
        if not overwrite:
            raise ModelError(f"{out} already holds a checkpoint; pass {option} to replace it")
        if kind == "checkpoint":
            own_files = _own_files(out, source)
        else:
            own_files = _own_drafter_files(out) if kind == "drafter" else _own_export_files(out)
        if user_files := sorted(set(files_under(out)) - own_files):
            named = ", ".join(user_files[:_MOST_NAMED]) + " and more" * (len(user_files) > _MOST_NAMED)
            raise ModelError(
                f"replacing {out} would delete {named}, which you may have added or changed; "
                "move that away, or choose another folder"
            )

    target = out.resolve()
    if kind != "export":
        check_orbax_can_write(target)
    if os.path.ismount(target):
        raise ModelError(f"{out} is a mount point, which cannot be replaced in one step; choose a folder inside it")
    try:
        check_replaceable()
        with replacing_folder(target) as folder:
            yield folder
            try:
                check_replaceable()  # again, as hours may have passed
            except ModelError as error:
                fallback = folder.rename(target.with_name(f"{target.name}-{uuid.uuid4().hex[:8]}"))
                raise ModelError(f"{error}. The new checkpoint is in {fallback}") from None
    except OSError as error:
        raise ModelError(f"cannot write {out}: {error.strerror or error}") from error


@contextlib.contextmanager
def new_export(out: Path, *, overwrite: bool, option: str) -> Iterator[Path]:
    """As `new_checkpoint`, for files in another library's format. It adds a record of which files jaxinfer wrote."""
    with new_checkpoint(out, overwrite=overwrite, kind="export", option=option) as folder:
        yield folder
        sums = {file: _crc32(folder / file) for file in sorted(files_under(folder))}
        (folder / _EXPORT_RECORD).write_bytes(as_json({"version": _EXPORT_VERSION, "crc32": sums}))


def check_orbax_can_write(path: Path) -> None:
    if "[" in str(path):  # Orbax would take it for a pattern, and write no index
        raise ModelError(f"Orbax cannot write under a path with [ in it, as {path} has; choose another, and move it")


def files_under(folder: Path) -> list[str]:
    """Lists the relative paths of all files and symlinks under `folder`, except macOS's .DS_Store files."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in paths if path.name != ".DS_Store"]


def _own_files(out: Path, source: Source | None) -> set[str]:
    """Lists the checkpoint's files that are still as jaxinfer wrote them."""
    try:
        manifest = Manifest.find(Source(str(out), out))
    except ModelError as error:
        raise ModelError(f"cannot tell which files of {out} are yours, so delete it yourself: {error}") from error
    assert manifest is not None
    present = {file: (out / file).read_bytes() for file in COMPANIONS if (out / file).is_file()}
    if manifest.companions is not None:
        unchanged = {file for file, content in present.items() if zlib.crc32(content) == manifest.companions.get(file)}
    else:  # with no checksums, a file may be deleted if a source model still has an identical copy
        unchanged = _copies(present, source) if source else set()
        if unchanged != present.keys():
            with contextlib.suppress(ModelError):
                unchanged |= _copies(present, open_source(_copied_from(manifest)))
    return {MANIFEST, *manifest.file_sizes, *unchanged}


def _own_drafter_files(out: Path) -> set[str]:
    manifest, config, weights = DRAFTER_FILES
    recorded = Source(str(out), out).read_json(manifest).get("config_crc32")
    is_unchanged = (out / config).is_file() and zlib.crc32((out / config).read_bytes()) == recorded
    return {manifest, weights, config} if is_unchanged else {manifest, weights}


def _own_export_files(out: Path) -> set[str]:
    sums = Source(str(out), out).read_json(_EXPORT_RECORD).get("crc32")
    recorded = [file for file in files_under(out) if isinstance(sums, dict) and file in sums]
    return {_EXPORT_RECORD, *(file for file in recorded if sums and _crc32(out / file) == sums[file])}


def _crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def _copies(contents: dict[str, bytes], source: Source) -> set[str]:
    """The names in `contents` whose bytes equal those of the same file in `source`."""
    return {file for file in filter(source.has, contents) if source.read_bytes(file) == contents[file]}


def _copied_from(manifest: Manifest) -> str:
    match manifest.made:
        case {"training": {"teacher": str(name)}} | {"source": str(name)}:
            return name
    return ""
