"""Plain Zarr arrays and groups, versions 2 and 3."""

import base64
import json
import posixpath
import re
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any
from zipfile import ZipFile

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from dask_gemm_mp.storage import fs
from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.manifest import is_store
from dask_gemm_mp.storage.readers.contents import (
    ArrayInfo,
    TiledMatrix,
    WholeMatrix,
    pick_matrix,
    refuse_name,
)
from dask_gemm_mp.storage.readers.netcdf import apply_packing
from dask_gemm_mp.storage.readers.sparse_groups import SPARSE_MEMBERS, describe_sparse, read_sparse
from dask_gemm_mp.storage.stamps import ChunkStamps

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
_PICKLE_CODEC = re.compile(r'"(?:id|name)": "(?:numcodecs\.)?pickle"')


def metadata_file(location: Location) -> Location | None:
    """The document that makes `location` a Zarr array or group, if it is one."""
    for key in _METADATA_FILES:
        file = location / key
        if file.exists():
            return file
    return None


def open_zipped_zarr(archive: Location, name: str | None) -> TiledMatrix | WholeMatrix:
    with archive.open(scattered=True) as file, ZipFile(file) as members:
        nodes = list_nodes(members.namelist())
    top = posixpath.commonpath(nodes)
    options = {"fo": archive.path, "target_options": dict(archive.options)}
    location = Location(f"zip://{top}", is_local=False, options=options)
    if is_store(location):
        raise Refusal(
            f"this is a zipped dask_gemm_mp store; unzip it, or load 'zip://{top}::{archive.path}'"
        )
    if not _read_array_metadata(location):
        # Zarr cannot list the groups at the top of an archive, so the archive's own list is used.
        keys = [node.removeprefix(top).lstrip("/") for node in nodes if node != top]
        name = _pick(location, ((key, _open_node(location / key)) for key in keys), name)
        return _open_array(location / name, name, watch=False)
    refuse_name(name)
    return _open_array(location, None, watch=False)


def list_nodes(members: Iterable[str]) -> list[str]:
    """The folders of an archive that are Zarr arrays or groups."""
    paths = (posixpath.split(member) for member in members)
    return sorted({folder for folder, file in paths if file in _METADATA_FILES})


def open_zarr(location: Location, name: str | None) -> TiledMatrix | WholeMatrix:
    if is_store(location):
        raise Refusal(
            "this is a dask_gemm_mp store, not a plain Zarr array; "
            "open it with mp.load, without a name"
        )
    if _read_array_metadata(location):
        refuse_name(name)
        return _open_array(location, None, watch=True)
    name = _find(location, name)
    return _open_array(location / name, name, watch=True)


def _open_array(location: Location, name: str | None, *, watch: bool) -> TiledMatrix | WholeMatrix:
    """Open an array or a sparse group.

    With `watch`, reads notice changes to its files. An archive needs none, as it is one file.
    """
    metadata = metadata_file(location)
    if metadata is None:
        raise Refusal(f"the group lists {name!r}, but it is missing; copy the store again")
    others = [(metadata, metadata.stamp())] if name and watch else []
    _refuse_pickle(location)
    array = _open_node(location)
    if info := _describe_sparse(location, array):
        return read_sparse(array, info, name)
    shape = ArrayInfo(array.shape, array.dtype).check(name)
    stamps = ChunkStamps.take(array, *_find_folder(location)) if watch else None
    checksums = stamps.checksums if stamps else None
    version = tokenize(checksums, repr([stamp for _, stamp in others]))
    read = partial(_read_tile, location, stamps)
    stored = TiledMatrix(shape, array.dtype, read, name, others, version)
    return apply_packing(stored, _read_cf_attributes(array))


def _find_folder(location: Location) -> tuple[str, Any]:
    """An array's folder and its file system, which is None for a local one."""
    filesystem, path = location.filesystem()
    return path.rstrip("/"), None if location.is_local else filesystem


def _refuse_pickle(array: Location) -> None:
    # A codec runs whatever the dtype, so an array of floats can hide a pickle too.
    if _PICKLE_CODEC.search(json.dumps(_read_array_metadata(array))):
        raise Refusal("the array is pickled, and is never unpickled; save plain numbers")


def _describe_sparse(location: Location, node: Any) -> ArrayInfo | None:
    if hasattr(node, "dtype") or node.attrs.get("encoding-type") not in _SPARSE_ENCODINGS:
        return None
    for key in (*SPARSE_MEMBERS, "shape", "ir", "jc"):
        _refuse_pickle(location / key)
    return describe_sparse(node)


def _read_array_metadata(location: Location) -> Any:
    """The metadata of `location`, or None if it is not an array."""
    metadata = metadata_file(location)
    document = json.loads(fs.read(metadata)) if metadata else {}
    return document if "shape" in document else None


def _open_node(location: Location) -> Any:
    import zarr
    from zarr.storage import LocalStore

    if location.is_local:
        return zarr.open(LocalStore(location.path, read_only=True), mode="r")
    return zarr.open(location.path, mode="r", storage_options=dict(location.options) or None)


def _find(group: Location, name: str | None) -> str:
    if name and _read_array_metadata(group / name.strip("/")):
        return name.strip("/")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such as a README
        members = _open_node(group).members(max_depth=None)
    return _pick(group, members, name)


def _pick(group: Location, members: Iterable[tuple[str, Any]], name: str | None) -> str:
    arrays = {}
    for key, node in members:
        if hasattr(node, "dtype"):
            arrays[key] = ArrayInfo(node.shape, node.dtype)
        elif info := _describe_sparse(group / key, node):
            arrays[key] = info
    return pick_matrix(arrays, None if name is None else name.strip("/"))


def _read_tile(
    location: Location, stamps: ChunkStamps | None, rows: slice, cols: slice
) -> NDArray[Any]:
    array = _open_node(location)
    if stamps is None:
        return np.asarray(array[rows, cols])
    folder, filesystem = _find_folder(location)
    return read_unchanged(array, folder, filesystem, stamps, rows, cols)


def read_unchanged(
    array: Any, folder: str, filesystem: Any, stamps: ChunkStamps, rows: slice, cols: slice
) -> NDArray[Any]:
    """Read a tile of a Zarr array, and refuse it if its chunks no longer match `stamps`."""
    try:
        return np.asarray(array[rows, cols])
    finally:
        if not stamps.match(array, folder, filesystem, rows, cols):
            raise Refusal("the array has changed on disk since it was opened; load it again")


def _read_cf_attributes(array: Any) -> dict[str, Any]:
    """The array's attributes, with `_FillValue` as NetCDF would have it."""
    attributes = dict(array.attrs)
    marker = attributes.get("_FillValue")
    # xarray keeps the marker in Zarr 2's own fill value, and as base64 of a float64 in Zarr 3.
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2:
        attributes.setdefault("_FillValue", array.fill_value)
    elif isinstance(marker, str) and re.fullmatch(r"[\w+/]{11}=", marker):
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(marker), "<f8")
    return attributes
