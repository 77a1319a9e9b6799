"""Zarr arrays, h5py datasets and memmaps, which workers read from their files a tile at a time."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dask_gemm_mp.array.stamps import ChunkStamps, Stamp, settle, stamp_file
from dask_gemm_mp.matrix.loading import TileFunction

#: Tells whether the files that hold some rows and columns are as they were.
Watch = Callable[[slice, slice], bool]


@dataclass(frozen=True)
class OnDisk:
    """A matrix that is read later, and so must notice writes to its files."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    read: TileFunction
    is_unchanged: Watch

    def __call__(self, rows: slice, cols: slice) -> Any:
        values = self.read(rows, cols)
        if not self.is_unchanged(rows, cols):
            raise ValueError("the input changed on disk after it was passed in; pass it again")
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self(*(slice(0, n) for n in self.shape)), dtype)


def on_disk(x: Any) -> OnDisk | None:
    """The 2-D array `x` by its files, or None if another process could not read it from there."""
    package = type(x).__module__.partition(".")[0]
    find = _memmap if isinstance(x, np.ndarray) else {"zarr": _zarr, "h5py": _hdf5}.get(package)
    if find is None or (found := find(x)) is None:
        return None
    return OnDisk(x.shape, x.dtype, *found)


def _watch_file(path: Path) -> Watch:
    settle(path)
    return partial(_has_stamp, path, Stamp.from_status(path.stat()))


def _has_stamp(path: Path, stamp: Stamp, rows: slice, cols: slice) -> bool:
    return stamp.matches(stamp_file(path))


def _memmap(x: Any) -> tuple[TileFunction, Watch] | None:
    root = x
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or root.mode == "c":
        return None
    if root.filename is None or not (path := Path(root.filename)).exists():
        return None
    if root.mode != "r" and _is_in_memory(path):
        return None
    root.flush()
    offset = root.offset + x.ctypes.data - root.ctypes.data
    read = partial(_read_mapped, path, (x.shape, x.dtype), (offset, x.strides))
    # The name may by now be that of another file.
    rows, cols = (slice(0, n, n // 8 + 1) for n in x.shape)
    if path.stat().st_size < root.offset + root.nbytes or (
        read(rows, cols).tobytes() != x[rows, cols].tobytes()
    ):
        return None
    return read, _watch_file(path)


def _is_in_memory(path: Path) -> bool:
    """Whether a file is on one such as /dev/shm, where writes to a map leave its times alone."""
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if path.resolve().is_relative_to(mount.mountpoint)]
    above.sort(key=lambda mount: len(mount.mountpoint))
    return bool(above) and above[-1].fstype in ("tmpfs", "ramfs", "hugetlbfs")


def _read_mapped(path: Path, kind: Any, place: Any, rows: slice, cols: slice) -> Any:
    whole: Any = np.ndarray(kind[0], kind[1], np.memmap(path, np.uint8, "r"), *place)
    return whole[rows, cols].copy()


def _hdf5(x: Any) -> tuple[TileFunction, Watch] | None:
    # HDF5 locks a file that is open for writing, and holds writes back, where none would show.
    file = getattr(x, "file", None)
    if file is None or file.mode != "r" or file.driver != "sec2" or x.is_virtual or x.external:
        return None
    path = Path(file.filename).absolute()
    if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.id.get_vfd_handle())):
        return None
    return partial(_read_dataset, path, x.name), _watch_file(path)


def _read_dataset(path: Path, name: str, rows: slice, cols: slice) -> Any:
    import h5py

    with h5py.File(path, "r") as file:
        return file[name][rows, cols]


def _zarr(x: Any) -> tuple[TileFunction, Watch] | None:
    import zarr
    from zarr.storage import FsspecStore, LocalStore

    if isinstance(x.store, LocalStore):
        if not x.store.root.is_absolute():  # Workers may have another working directory.
            return _zarr(zarr.open_array(x.store.root.absolute(), path=x.path, mode="r"))
        folder, filesystem = str(x.store.root / x.path), None
    elif isinstance(x.store, FsspecStore) and x.read_only:
        folder = f"{x.store.path.rstrip('/')}/{x.path}".rstrip("/")
        filesystem = _make_blocking(x.store.fs)
    else:
        return None
    stamps = ChunkStamps.take(x, folder, filesystem)
    return partial(_read_zarr, x), partial(stamps.hold, x, folder, filesystem)


def _make_blocking(filesystem: Any) -> Any:
    """The twin of one of Zarr's file systems, which work only in Zarr's own event loop."""
    if hasattr(filesystem, "sync_fs"):
        return filesystem.sync_fs
    options = {**filesystem.storage_options, "asynchronous": False}
    return type(filesystem)(*filesystem.storage_args, **options)


def _read_zarr(x: Any, rows: slice, cols: slice) -> Any:
    return x[rows, cols]
