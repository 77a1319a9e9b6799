"""HDF5, and the formats built on it: NetCDF-4 and MATLAB 7.3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.stamps import settle
from dask_gemm_mp.storage.atomic import status
from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location, locate
from dask_gemm_mp.storage.readers.contents import (
    ArrayInfo,
    TiledMatrix,
    TileReader,
    WholeMatrix,
    pick_matrix,
)
from dask_gemm_mp.storage.readers.netcdf import as_variable
from dask_gemm_mp.storage.readers.raw import RawMatrix
from dask_gemm_mp.storage.readers.sparse_groups import read_sparse, sparse_info

# NetCDF stores a variable under this prefix if a dimension has taken its name.
_RENAMED = "_nc4_non_coord_"


def open_hdf5(location: Location, name: str | None) -> TiledMatrix | WholeMatrix:
    with _opened(location) as file:
        name = _find(file, name)
        dataset = file[name]
        if info := sparse_info(dataset):
            return read_sparse(dataset, info, name)
        shape = _array_info(dataset).check(name)
        _check_filters(dataset, name)
        read = _reader(location, file, name)
        files = [locate(path, None) for path in sorted(set(_other_files(dataset, file)))]
        others = [(other, other.stamp()) for other in files]
        for other in files:
            settle(other.path)
        stored = TiledMatrix(shape, dataset.dtype, read, name, others, repr(others))
        if "MATLAB_class" in dataset.attrs:
            # MATLAB's column-major matrix is the transpose of the dataset.
            return replace(stored, read=partial(_read_transposed, read))
        return as_variable(stored, dataset)


def _h5py(subject: str = "") -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            f"{subject}HDF5, NetCDF-4 and MATLAB 7.3 files need h5py; "
            "install it with: pip install 'dask-gemm-mp[hdf5]'"
        ) from error
    return h5py


@contextmanager
def _opened(location: Location) -> Iterator[Any]:
    opening = nullcontext(location.path) if location.is_local else location.open(scattered=True)
    with opening as source, _h5py(f"{location.path}: ").File(source, "r") as file:
        yield file


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape") or sparse_info(node) is not None


def _find(file: Any, name: str | None) -> str:
    # Asking for the name first follows links, and spares a walk through a large file.
    if name:
        folder, slash, last = name.rpartition("/")
        for key in (folder + slash + _RENAMED + last, name):
            if _is_array(file.get(key)):
                return key.strip("/")
    entries: dict[str, ArrayInfo] = {}

    def note(key: str, node: Any) -> None:
        if _is_array(node) and not key.startswith(("#refs#", "#subsystem#")):
            entries[key] = _array_info(node)

    file.visititems(note)
    return pick_matrix(entries, name)


def _array_info(node: Any) -> ArrayInfo:
    attributes = node.attrs
    if info := sparse_info(node):
        return info
    shape, dtype = node.shape or (), node.dtype
    if dtype.names == ("real", "imag"):
        dtype = np.dtype(complex)
    elif _h5py().check_string_dtype(dtype) or attributes.get("MATLAB_class") in (b"char", "char"):
        dtype = np.dtype(str)
    elif "MATLAB_object_decode" in attributes:
        dtype = np.dtype(object)
    return ArrayInfo(shape[::-1] if "MATLAB_class" in attributes else shape, dtype)


def _check_filters(dataset: Any, name: str) -> None:
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code = properties.get_filter(index)[0]
        if not _h5py().h5z.filter_avail(code):
            raise Refusal(
                f"{name!r} is compressed with filter {code}, which h5py lacks; "
                "set HDF5_PLUGIN_PATH to its plugin, or repack the file with gzip"
            )


def _other_files(dataset: Any, file: Any, within: tuple[Any, ...] = ()) -> Iterator[str]:
    """The other files that hold a dataset. HDF5 would read a missing part as zeros."""
    yield from _external_files(dataset)
    if dataset.file != file:
        yield os.path.abspath(dataset.file.filename)
    if dataset in within:
        raise Refusal(f"the virtual dataset {dataset.name!r} draws on itself; write it again")
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    for source, key in {(part.file_name, part.dset_name) for part in parts}:
        path = os.path.join(os.path.dirname(dataset.file.filename), source)
        missing = f"{dataset.name!r} draws on {key!r} in {source!r}, which is missing; put it back"
        if source != "." and not status(path):
            raise Refusal(missing)
        with nullcontext(dataset.file) if source == "." else _h5py().File(path, "r") as holder:
            if not hasattr(holder.get(key), "shape"):
                raise Refusal(missing)
            yield from _other_files(holder[key], file, (*within, dataset))


def _external_files(dataset: Any) -> Iterator[str]:
    """The files of raw bytes that a dataset is stored in, each of which must hold its share."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    left = dataset.nbytes
    for source, offset, size in dataset.external or ():
        path, share = os.path.join(prefix, source), min(size, left)
        if not share:
            continue
        if not (found := status(path)) or found.st_size < offset + share:
            raise Refusal(
                f"{dataset.name!r} is stored in {source!r}, which is missing or truncated; "
                "put it back"
            )
        left -= share
        yield os.path.abspath(path)


def _reader(location: Location, file: Any, name: str) -> TileReader:
    dataset = file[name]
    offset = dataset.id.get_offset()
    is_plain = (
        offset is not None
        and dataset.file == file
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_type() == _h5py().h5t.py_create(dataset.dtype)
    )
    if not is_plain:
        return partial(_read_tile, location, name)
    # h5py lets one thread read at a time. Contiguous data is read directly, by many at once.
    return RawMatrix(offset, dataset.shape, dataset.dtype).in_file(location).read


def _read_tile(location: Location, name: str, rows: slice, cols: slice) -> NDArray[Any]:
    with _opened(location) as file:
        return np.asarray(file[name][rows, cols])


def _read_transposed(read: TileReader, rows: slice, cols: slice) -> NDArray[Any]:
    return read(cols, rows).T
