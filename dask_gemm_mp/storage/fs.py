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

from dask_gemm_mp.storage.atomic import replace_atomically, status
from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.permissions import Permissions
from dask_gemm_mp.storage.stamps import Stamp

# This matches the schemes and the host of a URL, as in "zip::s3://bucket".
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
    options: Mapping[str, Any] = field(repr=False)  # They may hold credentials.

    def split_chain(self) -> list[str]:
        """The links of a chained URL such as ``zip://a::s3://b.zip``. The first names the file."""
        return [self.path] if self.is_local else self.path.split("::")

    def __truediv__(self, child: str) -> "Location":
        folder, *outer_links = self.split_chain()
        # The query of a web address, which may be its signature, stays at the end.
        query = ""
        if folder.startswith(("http://", "https://")) and "?" in folder:
            query = folder[folder.index("?") :]
            folder = folder.removesuffix(query)
        if not folder.endswith("/"):
            folder += "/"
        return replace(self, path="::".join([folder + child + query, *outer_links]))

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        if self.is_local:
            return LocalFileSystem(), self.path
        return cast("tuple[Any, str]", url_to_fs(self.path, **self.options))

    def info(self) -> Mapping[str, Any] | None:
        """fsspec's current record of the file or folder, or None if it is absent.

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
        info = self.info()
        return info is not None and info["type"] == "directory"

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
            raise _make_not_found(self.path)
        if self.is_local and info["type"] != "file":
            raise Refusal("this is not a regular file; write its content to one first")
        return info["stamp"] if self.is_local else Stamp.from_info(info)


def _make_not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def locate(text: str, options: Mapping[str, Any] | None) -> Location:
    """The location of a path or URL, made independent of the working directory."""
    if _URL_ROOT.match(text):
        filesystem, path = url_to_fs(text, **(options or {}))
        if not isinstance(filesystem, LocalFileSystem):
            return Location(text, is_local=False, options=dict(options or {}))
        text = path
    path = os.path.expanduser(text)
    # abspath would fold "link/.." into the wrong folder.
    absolute = os.path.realpath(path) if ".." in path else os.path.abspath(path)
    return Location(absolute, is_local=True, options={})


def split_name(text: str, options: Mapping[str, Any] | None) -> tuple[Location, str | None]:
    """Split `FILE:NAME` after the longest `FILE` that exists."""
    start = _find_path_start(text)
    colons = [n for n in range(start, len(text)) if text[n] == ":"]
    for end in [len(text), *reversed(colons)]:
        if end == 0:
            continue
        location = locate(text[:end], options)
        if location.exists():
            name = text[end + 1 :]
            return location, name or None
    raise _make_not_found(text)


def _find_path_start(text: str) -> int:
    """The position after the colons of any scheme, port, chained URL or drive."""
    roots = list(_URL_ROOT.finditer(text))
    if not roots:
        drive = os.path.splitdrive(text)[0]
        return len(drive)
    start = roots[-1].end()
    ends_in_port = re.search(r":\d+$", text)
    if "/" not in text[start:] and not ends_in_port:
        # In "memory://file:name", what looks like a host is the file and the name.
        return text.rindex("://") + len("://")
    return start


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
    """Write a file whole or not at all. Object stores do so by themselves.

    With `exclusive`, a file that is there stays, and `FileExistsError` is raised.
    """
    if file.is_local:
        with (
            replace_atomically(file.path, exclusive=exclusive, permissions=permissions) as draft,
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
    """Make a folder unless it exists. One with `permissions` is private until it has them."""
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
    """Sync a local folder, where the system can, so that its names survive a power cut."""
    if folder.is_local:
        with suppress(OSError):
            descriptor = os.open(folder.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def list_sizes(folder: Location) -> dict[str, int]:
    """The size of each entry of a folder, by name; nothing if there is no such folder."""
    filesystem, path = folder.filesystem()
    filesystem.invalidate_cache()
    try:
        entries = filesystem.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    found = {}
    for entry in entries:
        name = entry["name"].rstrip("/")
        if name != path.rstrip("/"):  # Some file systems list the folder itself.
            found[posixpath.basename(name)] = entry["size"]
    return found


def remove_file(file: Location) -> None:
    filesystem, path = file.filesystem()
    with suppress(FileNotFoundError):
        filesystem.rm_file(path)


def remove_tree(folder: Location) -> None:
    filesystem, path = folder.filesystem()
    with suppress(FileNotFoundError):
        if folder.is_local:
            # A writer that has not yet heard of a failure may add a file meanwhile.
            for attempts_left in reversed(range(10)):
                if folder.exists():
                    shutil.rmtree(path, ignore_errors=attempts_left > 0)
        elif not has_magic(path):
            filesystem.rm(path, recursive=True)
        else:
            # `rm` removes many files in one request, but would read "run[1]" as a glob.
            found = filesystem.find(path, withdirs=_has_folders(folder), detail=True)
            for name in sorted(found, reverse=True):
                is_folder = found[name]["type"] == "directory"
                with suppress(FileNotFoundError):
                    if is_folder:
                        filesystem.rmdir(name)
                    else:
                        filesystem.rm_file(name)


def remove_if_empty(folder: Location) -> None:
    if _has_folders(folder) and not list_sizes(folder):
        filesystem, path = folder.filesystem()
        with suppress(OSError):
            filesystem.rmdir(path)
