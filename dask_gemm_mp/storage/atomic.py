"""Create or replace a local file whole, or not at all."""

from __future__ import annotations

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dask_gemm_mp.storage.permissions import Permissions

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The last two errors come from text that cannot be a file's name.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)


def status(path: str) -> os.stat_result | None:
    """The status of a file, or None if there is none.

    `os.path.exists` would also call a file absent after a passing error, such as a stale handle.
    """
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
    return None


def check_replaceable(path: str) -> str:
    """The file that `path` names once links are followed, if it can be written."""
    real = os.path.realpath(os.path.expanduser(path))
    check_folder_of(real)
    old = status(real)
    if old and not stat.S_ISREG(old.st_mode):
        raise FileExistsError(f"{path} exists and is not a regular file; choose another name")
    # A rename needs only the right to change the folder, so it would replace a read-only file.
    if old and not os.access(real, os.W_OK):
        raise PermissionError(f"{path} is read-only; make it writable or choose another name")
    return real


def check_folder_of(path: str) -> None:
    """Raise unless the folder that holds `path` exists and is writable."""
    folder = os.path.dirname(path)
    found = status(folder)
    if found is None or not stat.S_ISDIR(found.st_mode):
        raise FileNotFoundError(f"there is no folder {folder} to write to; create it first")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {folder} is not writable; choose another")


@contextmanager
def replace_atomically(
    path: str, *, exclusive: bool = False, permissions: Permissions | None = None
) -> Iterator[str]:
    """Yield an empty file that takes the place of `path` if the block succeeds.

    By default it has the permissions of the file that it replaces, or else those of any new file.
    With `exclusive`, a file that has the name by then stays, and `FileExistsError` is raised.
    """
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:48]}.{uuid.uuid4().hex[:12]}.partial")
    if permissions is None and status(path):
        permissions = Permissions.read(path)
    try:
        # It starts private, since whoever opens a file can go on reading it after a chmod.
        _create(draft, 0o600 if permissions else 0o666)
        if permissions:
            permissions.apply(draft)
        yield draft
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())
        if exclusive:
            _rename_if_free(draft, path)
        else:
            os.replace(draft, path)
    except BaseException as error:
        with suppress(OSError):
            os.remove(draft)
        # Users know the file by its final name, so the error gets that one.
        if isinstance(error, OSError) and _is_about_draft(error, draft):
            raise OSError(error.errno, error.strerror, path) from error
        raise


def _is_about_draft(error: OSError, draft: str) -> bool:
    if error.filename is None:
        return error.errno in _NO_ROOM  # A write that finds no room names no file.
    return bool(error.filename == draft)


def _create(path: str, mode: int) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _rename_if_free(draft: str, path: str) -> None:
    """Rename `draft` unless `path` exists. Of several callers, only one succeeds."""
    try:
        os.link(draft, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        # FAT and mounted buckets have no hard links, so an empty file claims the name there.
        _create(path, 0o600)
        os.replace(draft, path)
    else:
        os.remove(draft)


def is_draft(name: str) -> bool:
    """Whether `replace_atomically` gives its files such a name."""
    return name.startswith(".") and name.endswith(".partial")
