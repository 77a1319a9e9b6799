"""Files and folders, local or behind an fsspec URL: where they are, and operations on them."""

import errno
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from glob import has_magic
from typing import Any, BinaryIO, cast

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_gemm_mp.storage.atomic import replacing, status
from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.permissions import Permissions
from dask_gemm_mp.storage.stamps import Stamp

_URL_ROOT = re.compile(r"(?:[a-zA-Z]\w+::)*[a-zA-Z][\w+.-]+://[^/]*")
# Object stores have no folders. Asked to make or remove one, they may do so to the bucket.
_OBJECT_STORE = re.compile(r"(?:^|::)(?:s3a?|gc?s|abfss?|az|oss|oci)://")
# By default fsspec reads up to 50 MB ahead.
_SCATTERED_READS = {"cache_type": "readahead", "block_size": 2**13}
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL, with the options that open it."""

    path: str
    is_local: bool
    options: Mapping[str, Any] = field(repr=False)  # may hold credentials

    def __truediv__(self, child: str) -> "Location":
        # In a chained URL the first link is the one that names the file.
        first, *rest = [self.path] if self.is_local else self.path.split("::")
        # The query of a web address, which may be its signature, stays at the end.
        is_web = first.startswith(("http://", "https://"))
        folder, mark, query = first.partition("?") if is_web else (first, "", "")
        separator = "" if folder.endswith("/") else "/"
        return replace(self, path="::".join([folder + separator + child + mark + query, *rest]))

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        if self.is_local:
            return LocalFileSystem(), self.path
        return cast("tuple[Any, str]", url_to_fs(self.path, **self.options))

    def info(self) -> Mapping[str, Any] | None:
        """fsspec's record of it now, or None if it is absent.

        fsspec's `exists` and `isdir` take any error for absence, and a save would act on that.
        """
        if self.is_local:
            if (found := status(self.path)) is None:
                return None
            kind = _KINDS.get(stat.S_IFMT(found.st_mode), "other")
            return {"type": kind, "size": found.st_size, "stamp": Stamp.from_status(found)}
        filesystem, path = self.filesystem()
        filesystem.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            return dict(filesystem.info(path))
        return None

    def exists(self) -> bool:
        return self.info() is not None

    def is_directory(self) -> bool:
        return (info := self.info()) is not None and info["type"] == "directory"

    @contextmanager
    def open(self, *, scattered: bool = False) -> Iterator[BinaryIO]:
        """Open for reading. With `scattered`, little more is downloaded than is read."""
        options = _SCATTERED_READS if scattered else {}
        # Keep a reference to the file system: that of an archive closes it when it is collected.
        filesystem, path = self.filesystem()
        with open(path, "rb") if self.is_local else filesystem.open(path, "rb", **options) as file:
            yield file

    def stamp(self) -> Stamp:
        if (info := self.info()) is None:
            raise _not_found(self.path)
        if self.is_local and info["type"] != "file":
            raise Refusal("this is not a regular file; write its content to one first")
        return info["stamp"] if self.is_local else Stamp.from_info(info)


def _not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def locate(text: str, options: Mapping[str, Any] | None) -> Location:
    """The location of a path or URL, made independent of the working directory."""
    if _URL_ROOT.match(text):
        filesystem, path = url_to_fs(text, **(options or {}))
        if not isinstance(filesystem, LocalFileSystem):
            return Location(text, False, dict(options or {}))
        text = path
    path = os.path.expanduser(text)
    # abspath would fold "link/.." into the wrong folder.
    return Location(os.path.realpath(path) if ".." in path else os.path.abspath(path), True, {})


def split_name(text: str, options: Mapping[str, Any] | None) -> tuple[Location, str | None]:
    """Split `FILE:NAME` after the longest `FILE` that exists."""
    # The colons of a scheme, a port, a chained URL or a drive do not start a name.
    roots = [root.end() for root in _URL_ROOT.finditer(text)]
    start = roots[-1] if roots else len(os.path.splitdrive(text)[0])
    if roots and "/" not in text[start:] and not re.search(r":\d+$", text):
        start = text.rindex("://") + 3
    for end in (len(text), *(n for n in reversed(range(start, len(text))) if text[n] == ":")):
        if end and (location := locate(text[:end], options)).exists():
            return location, text[end + 1 :] or None
    raise _not_found(text)


def read(file: Location) -> bytes:
    filesystem, path = file.filesystem()
    return bytes(filesystem.cat_file(path))


def write(
    file: Location,
    data: bytes | memoryview,
    permissions: Permissions | None = None,
    *,
    exclusive: bool = False,
) -> None:
    """Write a file whole. Object stores do so by themselves.

    With `exclusive`, a file that is there stays, and `FileExistsError` is raised.
    """
    if file.is_local:
        with (
            replacing(file.path, exclusive=exclusive, permissions=permissions) as draft,
            open(draft, "r+b") as stream,
        ):
            stream.write(data)
    else:
        filesystem, path = file.filesystem()
        condition = {"mode": "create"} if exclusive else {}
        try:
            filesystem.pipe_file(path, bytes(data), **condition)
        except (FileNotFoundError, PermissionError) as error:
            # A missing bucket or a refusal is reported without the path.
            raise type(error)(f"cannot write {file.path}: {error}") from error


def _has_folders(location: Location) -> bool:
    return location.is_local or not _OBJECT_STORE.search(location.path)


def make_folder(
    folder: Location, permissions: Permissions | None = None, *, parents: bool = False
) -> None:
    if folder.is_local:
        with suppress(FileExistsError):
            make = os.makedirs if parents else os.mkdir
            make(folder.path, 0o700 if permissions else 0o777)
            if permissions:
                permissions.apply(folder.path)
    elif _has_folders(folder):
        filesystem, path = folder.filesystem()
        filesystem.makedirs(path, exist_ok=True)


def flush_folder(folder: Location) -> None:
    """Have the names in a local folder survive a power cut, where the system can."""
    if folder.is_local:
        with suppress(OSError):
            descriptor = os.open(folder.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def sizes(folder: Location) -> dict[str, int]:
    """The size of each entry of a folder, by name; nothing if there is no such folder."""
    filesystem, path = folder.filesystem()
    filesystem.invalidate_cache()
    try:
        entries = filesystem.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    named = ((entry["name"].rstrip("/"), entry["size"]) for entry in entries)
    return {posixpath.basename(name): size for name, size in named if name != path.rstrip("/")}


def remove_file(file: Location) -> None:
    filesystem, path = file.filesystem()
    with suppress(FileNotFoundError):
        filesystem.rm_file(path)


def remove_tree(folder: Location) -> None:
    filesystem, path = folder.filesystem()
    with suppress(FileNotFoundError):
        if folder.is_local:
            # A writer that has not yet heard of a failure may add a file behind our back.
            for attempts_left in reversed(range(10)):
                if folder.exists():
                    shutil.rmtree(path, ignore_errors=attempts_left > 0)
        elif not has_magic(path):
            filesystem.rm(path, recursive=True)
        else:
            # `rm` removes many files in one request, but takes run[1] for a pattern that is run1.
            found = filesystem.find(path, withdirs=_has_folders(folder), detail=True)
            for name in sorted(found, reverse=True):
                is_folder = found[name]["type"] == "directory"
                with suppress(FileNotFoundError):
                    (filesystem.rmdir if is_folder else filesystem.rm_file)(name)


def remove_if_empty(folder: Location) -> None:
    if _has_folders(folder) and not sizes(folder):
        filesystem, path = folder.filesystem()
        with suppress(OSError):
            filesystem.rmdir(path)
