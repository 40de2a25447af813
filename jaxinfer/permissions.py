"""Folders that other users of the machine must not read, or must not have written."""

import os
import stat
from pathlib import Path


def make_private(folder: Path) -> None:
    """Makes the folder if it is missing, and closes it to all but this user."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
        raise PermissionError(0, f"{folder.name} there belongs to another user")
    folder.chmod(0o700)


def writable_by_others(folder: Path) -> Path | None:
    """A path above or inside the folder by which another user could have changed what it holds, if there is one."""
    if os.name != "posix":
        return None
    folder = folder.resolve()
    trusted = {os.geteuid(), 0, Path(folder.anchor).stat().st_uid}  # in a user namespace, root has another number
    is_closed = not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    above = set(folder.parents)
    for path in (*folder.parents, folder, *folder.rglob("*")):
        try:
            owner, status = path.lstat().st_uid, path.stat()
        except OSError:  # another process has just replaced it
            continue
        # In a sticky folder such as /tmp, others can add entries, and cannot replace ours.
        is_shielded = status.st_mode & stat.S_ISVTX if path in above else is_closed and not path.is_symlink()
        if not {owner, status.st_uid} <= trusted or (_lets_others_write(status) and not is_shielded):
            return path
    return None


def _lets_others_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of one, and let it write everything."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
