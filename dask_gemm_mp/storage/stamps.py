"""Notice that a file, or the chunks of a Zarr array, have changed since they were opened.

A stamp is a file's size and version. It is taken on opening, and compared at each read.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import socket
import time
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: File times advance in ticks of up to this many seconds.
_TICK = 0.02
# File systems have different keys for a file's version, and the first one found is used. Their
# whole record cannot serve, since some include the time of the last read.
_TAGS = ("ETag", "etag", "generation", "CRC", "sha", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created")
_REQUESTS_AT_ONCE = 32
_CHUNK_KEY = re.compile(r"(?:c[./])?([0-9]+)[./]([0-9]+)")
#: Checksums travel with every task, so beyond this many, neighbouring chunks share one.
_MOST_CHECKSUMS = 2**16


@dataclass(frozen=True)
class Stamp:
    """The size and version of a file at one time. Compare two with `matches`."""

    size: int
    version: str
    #: For a local file: the host that took the stamp, and the file's inode on that host.
    inode: tuple[str, int] | None = field(default=None, compare=False)

    @classmethod
    def from_status(cls, found: os.stat_result) -> Stamp:
        # `cp -p`, `rsync -t` and `tar` set a file's mtime, but nothing can set its ctime.
        version = f"{found.st_mtime_ns} {found.st_ctime_ns}"
        return cls(found.st_size, version, (socket.gethostname(), found.st_ino))

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Stamp:
        """The stamp in fsspec's record of a remote file."""
        version = next((info[key] for key in (*_TAGS, *_TIMES) if info.get(key)), "")
        return cls(info["size"], str(version).strip('"'))

    def matches(self, other: Stamp | None) -> bool:
        """Whether both are of the same, unchanged file."""
        if other is None or self != other:
            return False
        # Mounted buckets and shares number their files anew on each host.
        if self.inode and other.inode and self.inode[0] == other.inode[0]:
            return self.inode == other.inode
        return True


def stamp_file(path: str | os.PathLike[str]) -> Stamp | None:
    """The stamp of a local file, or None if it is absent."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return Stamp.from_status(os.stat(path))
    return None


def settle(path: str | os.PathLike[str]) -> None:
    """Make sure that the next write to a local file changes its stamp."""
    # A write through a memory map changes the file's time only if it is to a clean page.
    with suppress(OSError), open(path, "rb") as file:
        os.fsync(file.fileno())
    if abs(time.time() - os.stat(path).st_ctime) < _TICK:
        time.sleep(_TICK)


#: The stamps of the chunks that have a file, by their row and column.
StampsByChunk = dict[tuple[int, int], Stamp]


@dataclass(frozen=True, eq=False)
class ChunkStamps:
    """Checksums of the stamps that the files of a Zarr array had, for each group of its chunks.

    An absent chunk counts too, since Zarr deletes one that holds only the fill value.
    """

    checksums: NDArray[np.uint32]
    #: The number of chunks along each side of a group.
    group_side: int

    @classmethod
    def take(cls, array: Any, folder: str, filesystem: Any = None) -> ChunkStamps:
        """Stamp the Zarr `array` in `folder`, which is local or on an fsspec `filesystem`."""
        down, across = _count_chunks(array)
        side = 1
        while math.ceil(down / side) * math.ceil(across / side) > _MOST_CHECKSUMS:
            side *= 2
        if filesystem is None:
            time.sleep(_TICK)  # Otherwise the next write might get the time of the last.
        found = _list_chunks(array, folder, filesystem)
        if found is None:
            found = _stamp_chunks(array, folder, filesystem, range(down), range(across))
        groups = range(math.ceil(down / side)), range(math.ceil(across / side))
        return cls(_checksum_groups(found, groups, side), side)

    def match(self, array: Any, folder: str, filesystem: Any, rows: slice, cols: slice) -> bool:
        """Whether the chunks of a tile are as they were."""
        if filesystem is None and stamp_file(folder) is None:  # Zarr would read the fill value.
            raise FileNotFoundError(
                f"the Zarr array {folder} is gone, or this worker cannot see it"
            )
        side = self.group_side
        # These are the groups that the tile touches. A sharded array has a file for each shard.
        height, width = (size * side for size in array.shards or array.chunks)
        down = range(rows.start // height, math.ceil(rows.stop / height))
        across = range(cols.start // width, math.ceil(cols.stop / width))
        chunks_down, chunks_across = _count_chunks(array)
        chunk_rows = range(down.start * side, min(down.stop * side, chunks_down))
        chunk_cols = range(across.start * side, min(across.stop * side, chunks_across))
        found = _stamp_chunks(array, folder, filesystem, chunk_rows, chunk_cols)
        now = _checksum_groups(found, (down, across), side)
        then = self.checksums[down.start : down.stop, across.start : across.stop]
        return np.array_equal(now, then)


def _count_chunks(array: Any) -> list[int]:
    sizes = array.shards or array.chunks
    return [math.ceil(n / max(size, 1)) for n, size in zip(array.shape, sizes, strict=True)]


def _checksum_groups(
    found: StampsByChunk, groups: tuple[range, range], side: int
) -> NDArray[np.uint32]:
    down, across = groups
    checksums = np.zeros((len(down), len(across)), np.uint32)
    for (row, col), stamp in sorted(found.items()):
        group = row // side - down.start, col // side - across.start
        text = f"{row} {col} {stamp.size} {stamp.version};"
        checksums[group] = zlib.crc32(text.encode(), int(checksums[group]))
    return checksums


def _stamp_chunks(
    array: Any, folder: str, filesystem: Any, rows: range, cols: range
) -> StampsByChunk:
    chunks = list(itertools.product(rows, cols))
    paths = [f"{folder}/{array.metadata.encode_chunk_key(chunk)}" for chunk in chunks]
    stamps = _stamp_each(filesystem, paths)
    return {chunk: stamp for chunk, stamp in zip(chunks, stamps, strict=True) if stamp}


def _stamp_each(filesystem: Any, paths: Sequence[str]) -> list[Stamp | None]:
    if filesystem is None:
        return [stamp_file(path) for path in paths]

    def request_stamp(path: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return Stamp.from_info(filesystem.info(path))
        return None

    filesystem.invalidate_cache()
    # Only the asynchronous file systems are known to be safe for threads.
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE if filesystem.async_impl else 1) as pool:
        return list(pool.map(request_stamp, paths))


def _list_chunks(array: Any, folder: str, filesystem: Any) -> StampsByChunk | None:
    """The stamps of all chunks from one listing, or None if listings lack the versions."""
    listed = _list_local(folder) if filesystem is None else _list_remote(array, folder, filesystem)
    if listed is None:
        return None
    down, across = _count_chunks(array)
    found = {}
    for key, stamp in listed.items():
        numbers = _CHUNK_KEY.fullmatch(key)
        if stamp is None or numbers is None:
            continue
        row, col = map(int, numbers.groups())
        if row < down and col < across and key == array.metadata.encode_chunk_key((row, col)):
            found[row, col] = stamp
    return found


def _list_local(folder: str) -> Mapping[str, Stamp | None]:
    walk = os.walk(folder, followlinks=True)
    paths = (os.path.join(parent, name) for parent, _, names in walk for name in names)
    return {path[len(folder) + 1 :].replace(os.sep, "/"): stamp_file(path) for path in paths}


def _list_remote(array: Any, folder: str, filesystem: Any) -> Mapping[str, Stamp | None] | None:
    """The stamps in a remote folder by key, or None if its listing lacks the versions.

    A bucket lists versions and a web server does not. To tell which this is, the listed stamp of
    the metadata is compared with the one that a request for that file gives.
    """
    metadata = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    [asked] = _stamp_each(filesystem, [f"{folder}/{metadata}"])
    files = filesystem.find(folder, detail=True)
    listed = {path[len(folder) + 1 :]: Stamp.from_info(info) for path, info in files.items()}
    return listed if asked and asked.matches(listed.get(metadata)) else None
