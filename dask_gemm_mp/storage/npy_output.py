"""A .npy file that workers fill in, tile by tile."""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.storage.atomic import check_replaceable, replace_atomically
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.load import load
from dask_gemm_mp.storage.readers.raw import RawMatrix
from dask_gemm_mp.storage.store import unseen
from dask_gemm_mp.tile import Block

if sys.platform != "win32":
    import fcntl

#: The largest page in which a node may cache a file.
_PAGE = 2**16
# Lustre and Cray's DVS (524) may be mounted without locks. They keep writers apart by themselves.
_NO_LOCKS = (errno.ENOSYS, errno.EOPNOTSUPP, 524)
# A process's threads share its file locks, and lose them all when one of them closes the file.
_THREAD_LOCK = threading.Lock()


@dataclass(frozen=True)
class NpyOutput:
    """A local .npy file that is to be written."""

    location: Location
    overwrite: bool
    #: How error messages spell `overwrite`, which is a flag on the command line.
    remedy: str = "overwrite=True"

    def __post_init__(self) -> None:
        if not self.location.is_local:
            raise ValueError(
                f"a .npy output must be a local path; to write to {self.location.path}, use .zarr"
            )

    def check(self) -> str:
        """Return the real path to write to, or raise if a file there may not be replaced."""
        real = check_replaceable(self.location.path)
        if self.location.exists() and not self.overwrite:
            raise self._make_exists_error()
        return real

    def _make_exists_error(self) -> FileExistsError:
        return FileExistsError(f"{self.location.path} exists; pass {self.remedy} to replace it")

    @contextmanager
    def stage(self, array: Any, watch: blockwise.Watch | None = None) -> Iterator[MixedArray]:
        """Write `array` and yield it as written. It becomes the file if the block succeeds."""
        matrix = to_matrix(array_like(array)).on_all_workers()
        path = self.check()
        try:
            with replace_atomically(path, exclusive=not self.overwrite) as draft:
                layout = _write_header(draft, matrix.shape, matrix.dtype)
                write = partial(_write_block, draft, layout)
                blockwise.map_blocks(matrix, "write", write, watch=watch)
                yield load(draft)
        except FileExistsError as error:
            if error.filename != path:
                raise
            # Another save has ended since ours began.
            raise self._make_exists_error() from None


def _write_header(path: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> RawMatrix:
    with open(path, "r+b") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        npy_format.write_array_header_1_0(file, header)
        layout = RawMatrix(file.tell(), shape, dtype)
        # This fills the file with zeros, so zero tiles need no writing.
        file.truncate(layout.offset + shape[0] * shape[1] * dtype.itemsize)
    return layout


def _write_block(path: str, layout: RawMatrix, block: Block) -> None:
    with _open_draft(path) as file:
        for at, index in block.region:
            if index in block.tiles:
                rows, cols = block.region.placed(at)
                values = block.values(at, layout.dtype)
                _write_tile(file, layout, rows.start, cols.start, values)
        os.fsync(file.fileno())


def _write_tile(file: BinaryIO, layout: RawMatrix, row: int, col: int, values: Any) -> None:
    if not values.size:
        return
    stride = layout.shape[1] * layout.dtype.itemsize
    start = layout.offset + row * stride + col * layout.dtype.itemsize
    # A tile of whole rows is one run of bytes in the file. Otherwise each of its rows is one.
    runs = values.reshape(1, values.size) if values.shape[1] == layout.shape[1] else values
    stop = start + (len(runs) - 1) * stride + runs[-1].nbytes
    with _lock_pages(file, start, stop):
        for n, run in enumerate(runs):
            file.seek(start + n * stride)
            file.write(run.data)
        file.flush()


@contextmanager
def _open_draft(path: str) -> Iterator[BinaryIO]:
    try:
        # The file is never created here: a private copy would leave zeros in the client's.
        file = open(path, "r+b")  # noqa: SIM115
    except FileNotFoundError:
        raise unseen(os.path.dirname(path)) from None
    try:
        yield file
    finally:
        with _THREAD_LOCK:
            file.close()


@contextmanager
def _lock_pages(file: BinaryIO, start: int, stop: int) -> Iterator[None]:
    """Keep other writers off the pages that hold some bytes of a file.

    Tiles share pages, and an NFS client may send back a whole page from its cache, with stale
    zeros for another node's entries. It drops that cache on locking, and writes back on unlocking.
    """
    first = start // _PAGE * _PAGE
    end = (stop + _PAGE - 1) // _PAGE * _PAGE
    length = end - first
    with _THREAD_LOCK:
        is_locked = _lock(file, first, length)
        try:
            yield
        finally:
            if is_locked:
                fcntl.lockf(file, fcntl.LOCK_UN, length, first)


def _lock(file: BinaryIO, start: int, length: int) -> bool:
    """Wait for a lock on some bytes. Return False if the file system has no need of locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.lockf(file, fcntl.LOCK_EX, length, start)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise OSError(
            f"workers must lock a .npy file to write it, but cannot in "
            f"{os.path.dirname(file.name)} ({error.strerror}); write a .zarr store instead"
        ) from error
    return True
