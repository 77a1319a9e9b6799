"""Find the files behind a memmap, an h5py dataset or a Zarr array that the user has opened.

Each opener returns None if a worker could not read the same values from the files, or if a later
write could go unnoticed. The caller then copies the array.

The values are those that indexing the array gives. So NetCDF's attributes and MATLAB's
transposition, which `load` applies, are not applied here.
"""

import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from dask_gemm_mp.array.on_disk import OnDisk
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers import hdf5, zarr
from dask_gemm_mp.storage.readers.contents import TiledMatrix, TileReader
from dask_gemm_mp.storage.readers.matrix_file import MatrixFile
from dask_gemm_mp.storage.readers.raw import StridedView
from dask_gemm_mp.storage.stamps import ChunkStamps, settle


def open_memmap(view: NDArray[Any]) -> OnDisk | None:
    """A `numpy.memmap`, or any view of one."""
    root = view
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    # The mode "c" is copy-on-write, whose changes never reach the file.
    if root.mode == "c" or root.filename is None:
        return None
    path = Path(root.filename)
    if not path.exists() or path.stat().st_size < root.offset + root.nbytes:
        return None
    if root.mode != "r" and _is_in_memory(path):
        return None
    root.flush()

    offset = root.offset + view.ctypes.data - root.ctypes.data
    in_file = StridedView(str(path), offset, view.shape, view.strides, view.dtype)
    # The name may by now be that of another file, so a grid of entries is compared.
    rows, cols = (slice(0, n, n // 8 + 1) for n in view.shape)
    if in_file.read(rows, cols).tobytes() != view[rows, cols].tobytes():
        return None
    return _watch_file(view, _locate(path), "memmap", in_file.read)


def _is_in_memory(path: Path) -> bool:
    """Whether a file is in a place like /dev/shm, where a write to a map leaves its times alone."""
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if path.resolve().is_relative_to(mount.mountpoint)]
    above.sort(key=lambda mount: len(mount.mountpoint))
    return bool(above) and above[-1].fstype in ("tmpfs", "ramfs", "hugetlbfs")


def open_h5py_dataset(dataset: Any) -> OnDisk | None:
    """A dataset that lies in one ordinary file, which is open for reading only."""
    file = getattr(dataset, "file", None)
    # HDF5 locks a file that is open for writing. It also buffers writes, so no stamp shows them.
    if file is None or file.mode != "r" or file.driver != "sec2":
        return None
    if dataset.is_virtual or dataset.external:
        return None
    path = Path(file.filename).absolute()
    # The name may by now be that of another file.
    if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.id.get_vfd_handle())):
        return None
    location = _locate(path)
    return _watch_file(dataset, location, "HDF5", hdf5.make_reader(location, file, dataset.name))


def _locate(path: Path) -> Location:
    return Location(str(path), is_local=True, options={})


def _watch_file(array: Any, location: Location, kind: str, read: TileReader) -> OnDisk:
    """Read `array` by `read`, for as long as its one file stays as it is now."""
    settle(location.path)
    contents = TiledMatrix(array.shape, array.dtype, read)
    matrix = MatrixFile(location.path, kind, contents, watched=(location, location.stamp()))
    return OnDisk(matrix.shape, matrix.dtype, matrix)


def open_zarr_array(array: Any) -> OnDisk | None:
    """An array in a local folder, or a read-only one behind a URL."""
    from zarr import open_array
    from zarr.storage import FsspecStore, LocalStore

    store = array.store
    if isinstance(store, LocalStore):
        root = store.root.absolute()
        if root != store.root:  # Workers may have another working directory.
            array = open_array(root, path=array.path, mode="r")
        folder = str(root / array.path)
        filesystem = None
    elif isinstance(store, FsspecStore) and array.read_only:
        folder = f"{store.path.rstrip('/')}/{array.path}".rstrip("/")
        filesystem = _make_blocking(store.fs)
    else:
        return None
    stamps = ChunkStamps.take(array, folder, filesystem)
    read = partial(zarr.read_unchanged, array, folder, filesystem, stamps)
    # The array carries its own metadata, so only its chunks need watching, which `read` does.
    matrix = MatrixFile(folder, "Zarr", TiledMatrix(array.shape, array.dtype, read), watched=None)
    return OnDisk(matrix.shape, matrix.dtype, matrix)


def _make_blocking(filesystem: Any) -> Any:
    """A blocking twin of one of Zarr's file systems, which work only in Zarr's own event loop."""
    if hasattr(filesystem, "sync_fs"):
        return filesystem.sync_fs
    options = {**filesystem.storage_options, "asynchronous": False}
    return type(filesystem)(*filesystem.storage_args, **options)
