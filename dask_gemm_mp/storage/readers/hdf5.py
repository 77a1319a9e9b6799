"""HDF5, and the formats built on it: NetCDF-4 and MATLAB 7.3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from dask_gemm_mp.storage.readers.netcdf import apply_netcdf
from dask_gemm_mp.storage.readers.raw import RawMatrix
from dask_gemm_mp.storage.readers.sparse_groups import describe_sparse, read_sparse
from dask_gemm_mp.storage.stamps import Stamp, settle

# NetCDF stores a variable under this prefix if a dimension has taken its name.
_NETCDF_PREFIX = "_nc4_non_coord_"


def open_hdf5(location: Location, name: str | None) -> TiledMatrix | WholeMatrix:
    with _open_file(location) as file:
        name = _find(file, name)
        dataset = file[name]
        if info := describe_sparse(dataset):
            return read_sparse(dataset, info, name)
        shape = _describe_array(dataset).check(name)
        _check_filters(dataset, name)
        read = make_reader(location, file, name)
        others = _stamp_other_files(dataset, file)
        stored = TiledMatrix(shape, dataset.dtype, read, name, others, version=repr(others))
        if "MATLAB_class" in dataset.attrs:
            # MATLAB's column-major matrix is the transpose of the dataset.
            return replace(stored, read=partial(_read_transposed, read))
        return apply_netcdf(stored, dataset)


def _import_h5py(subject: str = "") -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            f"{subject}HDF5, NetCDF-4 and MATLAB 7.3 files need h5py; "
            "install it with: pip install 'dask-gemm-mp[hdf5]'"
        ) from error
    return h5py


@contextmanager
def _open_file(location: Location) -> Iterator[Any]:
    h5py = _import_h5py(subject=f"{location.path}: ")
    # h5py is fastest on a path, but needs a file object for a URL.
    opening = nullcontext(location.path) if location.is_local else location.open(scattered=True)
    with opening as source, h5py.File(source, "r") as file:
        yield file


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape") or describe_sparse(node) is not None


def _find(file: Any, name: str | None) -> str:
    """The key of the array called `name`, or else of the file's only matrix."""
    # Asking for the name first follows links, and spares a walk through a large file.
    if name:
        folder, slash, last = name.rpartition("/")
        for key in (folder + slash + _NETCDF_PREFIX + last, name):
            if _is_array(file.get(key)):
                return key.strip("/")
    entries: dict[str, ArrayInfo] = {}

    def add_entry(key: str, node: Any) -> None:
        # MATLAB keeps the parts of its cells and objects in these two groups.
        if _is_array(node) and not key.startswith(("#refs#", "#subsystem#")):
            entries[key] = _describe_array(node)

    file.visititems(add_entry)
    return pick_matrix(entries, name)


def _describe_array(node: Any) -> ArrayInfo:
    attributes = node.attrs
    if info := describe_sparse(node):
        return info
    shape = node.shape or ()  # An empty dataset has the shape None.
    dtype = node.dtype
    is_matlab_text = attributes.get("MATLAB_class") in (b"char", "char")
    if dtype.names == ("real", "imag"):
        dtype = np.dtype(complex)
    elif _import_h5py().check_string_dtype(dtype) or is_matlab_text:
        dtype = np.dtype(str)
    elif "MATLAB_object_decode" in attributes:
        dtype = np.dtype(object)
    return ArrayInfo(shape[::-1] if "MATLAB_class" in attributes else shape, dtype)


def _check_filters(dataset: Any, name: str) -> None:
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code = properties.get_filter(index)[0]
        if not _import_h5py().h5z.filter_avail(code):
            raise Refusal(
                f"{name!r} is compressed with filter {code}, which h5py lacks; "
                "set HDF5_PLUGIN_PATH to its plugin, or repack the file with gzip"
            )


def _stamp_other_files(dataset: Any, file: Any) -> list[tuple[Location, Stamp]]:
    paths = sorted(set(_list_other_files(dataset, file)))
    locations = [locate(path, None) for path in paths]
    stamped = [(location, location.stamp()) for location in locations]
    for location in locations:
        settle(location.path)
    return stamped


def _list_other_files(dataset: Any, file: Any, within: tuple[Any, ...] = ()) -> Iterator[str]:
    """The files besides `file` that hold a dataset. HDF5 would read a missing part as zeros.

    `within` has the virtual datasets that led to this one.
    """
    yield from _list_external_files(dataset)
    if dataset.file != file:
        yield os.path.abspath(dataset.file.filename)
    if dataset in within:
        raise Refusal(f"the virtual dataset {dataset.name!r} draws on itself; write it again")
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    for source, key in {(part.file_name, part.dset_name) for part in parts}:
        path = os.path.join(os.path.dirname(dataset.file.filename), source)
        missing = f"{dataset.name!r} draws on {key!r} in {source!r}, which is missing; put it back"
        is_same_file = source == "."
        if not is_same_file and not status(path):
            raise Refusal(missing)
        opening = nullcontext(dataset.file) if is_same_file else _import_h5py().File(path, "r")
        with opening as holder:
            if not hasattr(holder.get(key), "shape"):
                raise Refusal(missing)
            yield from _list_other_files(holder[key], file, (*within, dataset))


def _list_external_files(dataset: Any) -> Iterator[str]:
    """The files of raw bytes that a dataset is stored in, each of which must hold its share."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    left = dataset.nbytes
    for source, offset, size in dataset.external or ():
        path = os.path.join(prefix, source)
        share = min(size, left)
        if not share:
            continue
        found = status(path)
        if found is None or found.st_size < offset + share:
            raise Refusal(
                f"{dataset.name!r} is stored in {source!r}, which is missing or truncated; "
                "put it back"
            )
        left -= share
        yield os.path.abspath(path)


def make_reader(location: Location, file: Any, name: str) -> TileReader:
    """A function that reads tiles of the dataset `name`, also after `file` is closed."""
    dataset = file[name]
    offset = dataset.id.get_offset()
    is_plain = (
        offset is not None
        and dataset.file == file
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_type() == _import_h5py().h5t.py_create(dataset.dtype)
    )
    if not is_plain:
        return partial(_read_tile, location, name)
    # h5py lets one thread read at a time. Contiguous data is read directly, by many at once.
    return RawMatrix(offset, dataset.shape, dataset.dtype).in_file(location).read


def _read_tile(location: Location, name: str, rows: slice, cols: slice) -> NDArray[Any]:
    with _open_file(location) as file:
        return np.asarray(file[name][rows, cols])


def _read_transposed(read: TileReader, rows: slice, cols: slice) -> NDArray[Any]:
    return read(cols, rows).T
