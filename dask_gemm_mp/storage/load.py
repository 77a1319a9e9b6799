"""`load`: open a store or another file, and make a lazy matrix of it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.labels import with_labels
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.backend.integers import largest_integer
from dask_gemm_mp.fitting.formats import from_source
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.storage.fs import locate
from dask_gemm_mp.storage.manifest import is_store
from dask_gemm_mp.storage.readers import Labels, MatrixFile, open_matrix
from dask_gemm_mp.storage.readers.contents import EmptyCells, Table
from dask_gemm_mp.storage.store import Store
from dask_gemm_mp.tile.formats import exact_format

#: A matrix whose header has been read and checked. It belongs to no cluster yet.
Opened = Store | MatrixFile


def load(
    path: str | os.PathLike[str],
    chunks: Any = None,
    precision: Any = None,
    *,
    tol: float | None = None,
    seed: int = 0,
    name: str | None = None,
    header: bool | None = None,
    index: bool | int | None = None,
    empty: EmptyCells = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MixedArray:
    """The matrix in a store or a file, as a lazy `MixedArray`.

    Parameters
    ----------
    path
        A local path or an fsspec URL: a store from `save`, Zarr, npy, npz, HDF5, NetCDF-4,
        MATLAB, safetensors, Matrix Market or CSV. The format is told from the content. Workers
        read binary formats tile by tile, so they must see the same path.
    chunks, precision, tol, seed
        As in `asarray`. By default a store keeps its tiles, and all values are kept exactly.
        Tiles of integers that fit int8 get it as they are read.
    name
        Picks one matrix of several, as ``"FILE:NAME"`` does.
    header, index
        Whether a table's first row names its columns, and its first column its rows. By default
        the content decides, and an ambiguous table is refused. `index` may also count several
        columns of labels. Products and sums pair entries by these labels. Other formats ignore
        these options.
    empty
        "nan" reads a table's empty cells as NaN. "skip" leaves out its rows and outer columns
        that have no values. By default a cell that could be a missing value is refused.
    storage_options
        Passed to the URL's file system.

    Raises
    ------
    ValueError
        If the content is not one real matrix, or the store is incomplete or of a newer version.
        A lost or damaged tile, or a change to the file after this call, raises at compute.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/x.npy", np.eye(4))
    ...     A = mp.load(f"{folder}/x.npy", chunks=2, precision="float16")
    ...     A.nbytes, float(A.trace().compute())
    (32, 4.0)
    """
    opened = open_any(path, name, storage_options, Labels(header, index, empty))
    return as_array(opened, chunks, precision, tol, seed)


def open_any(
    path: str | os.PathLike[str],
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    labels: Labels | None = None,
) -> Opened:
    """Read and check the header of a store or file. This needs no cluster."""
    if name is None:
        location = locate(os.fspath(path), storage_options)
        if is_store(location):
            return Store.open(location)
    return open_matrix(path, name, storage_options, labels)


def as_array(
    opened: Opened,
    chunks: Any = None,
    precision: Any = None,
    tol: float | None = None,
    seed: int = 0,
) -> MixedArray:
    """The lazy matrix of an opened store or file, on the workers that there are now."""
    if isinstance(opened, Store):
        array = MixedArray(to_matrix(opened.matrix(), chunks, precision, tol, seed))
        return with_labels(array, *opened.manifest.labels)
    if isinstance(opened.in_memory, Table):
        table = opened.in_memory
        array = MixedArray(to_matrix(array_like(table.values), chunks, precision, tol, seed))
        return with_labels(array, table.rows, table.columns)
    if opened.in_memory is not None:
        return MixedArray(to_matrix(array_like(opened.in_memory), chunks, precision, tol, seed))
    fmt = exact_format(opened.dtype, narrow=precision is not None)
    source = Source(
        "load", opened.token, fmt, opened, largest_integer=largest_integer(opened.dtype)
    )
    tiles = resolve_chunks(chunks, opened.shape, tol is not None)
    return MixedArray(from_source(source, tiles, precision, tol, seed))
