"""Atomic replacement of files and folders, and checks on who else can read or write them."""

import contextlib
import ctypes
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Arguments of Linux's renameat2.
_RELATIVE_TO_CWD = -100
_EXCHANGE = 2


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which then replaces `path` atomically.

    A power cut leaves the old file or the new. Of several writers, the last wins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder) / path.name
        move_file(Path(folder) / path.name, path)


def move_file(source: Path, target: Path) -> None:
    """Renames a file within one file system. A power cut leaves the old `target` or the whole of the new."""
    _flush(source)
    source.replace(target)
    _flush(target.parent)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which then replaces `path`.

    Clears what a killed writer left. Raises `BlockingIOError` while another process is writing the same folder.
    """
    from filelock import FileLock, Timeout

    work = path.with_name(f".{path.name}.partial")
    fresh = work / "new"
    old = work / "old"
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(0, "another process is writing it") from None
    with lock:
        try:
            _restore_old_folder(old, path)
            for leftover in (fresh, old):
                shutil.rmtree(leftover, ignore_errors=True)
            fresh.mkdir()
            if path.is_dir():
                shutil.copymode(path, fresh)  # a private folder stays private
            yield fresh
            _flush(*fresh.rglob("*"), fresh)
            if not (path.exists() and _exchange(fresh, path)):
                if path.exists():
                    path.rename(old)
                fresh.rename(path)
            _flush(path.parent)
        finally:
            _restore_old_folder(old, path)
            shutil.rmtree(work, ignore_errors=True)


def _restore_old_folder(old: Path, path: Path) -> None:
    """Restores the old folder if a writer stopped between the two renames that stand in for an atomic exchange."""
    if old.exists() and not path.exists():
        old.rename(path)


def _exchange(first: Path, other: Path) -> bool:
    """Swaps two paths atomically. Returns False if the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_RELATIVE_TO_CWD, bytes(first), _RELATIVE_TO_CWD, bytes(other), _EXCHANGE) == 0


def _flush(*paths: Path) -> None:
    if os.name == "posix":
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def make_private(folder: Path) -> None:
    """Makes the folder if it is missing, and closes it to all but this user."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
        raise PermissionError(0, f"{folder.name} there belongs to another user")
    folder.chmod(0o700)


def writable_by_others(folder: Path) -> Path | None:
    """Finds a path above or inside the folder through which another user could have changed its contents, or None."""
    if os.name != "posix":
        return None
    folder = folder.resolve()
    trusted_uids = {os.geteuid(), 0, Path(folder.anchor).stat().st_uid}  # in a user namespace, root has another number
    is_private = not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    ancestors = set(folder.parents)
    for path in (*folder.parents, folder, *folder.rglob("*")):
        try:
            owner = path.lstat().st_uid
            status = path.stat()
        except OSError:  # another process has just replaced it
            continue
        # In a sticky folder such as /tmp, other users can add entries, and cannot replace ours.
        is_shielded = status.st_mode & stat.S_ISVTX if path in ancestors else is_private and not path.is_symlink()
        if not {owner, status.st_uid} <= trusted_uids or (_lets_others_write(status) and not is_shielded):
            return path
    return None


def _lets_others_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(gid: int) -> bool:
    """Whether only this user is in the group. Many systems make such a group, and give it write access by default."""
    import grp
    import pwd

    try:
        group = grp.getgrgid(gid)
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
