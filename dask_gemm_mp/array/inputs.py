"""Accepting what users pass as a matrix: arrays, tables, lists and sparse matrices."""

from __future__ import annotations

import hashlib
import math
import uuid
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.base import is_dask_collection
from dask.tokenize import tokenize

from dask_gemm_mp.array.on_disk import OnDisk, on_disk
from dask_gemm_mp.backend.integers import LARGEST_EXACT, largest_integer
from dask_gemm_mp.fitting.formats import change_formats, from_source
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.integer_formats import format_for_bound, is_int8, measure_array
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.loading import check_integers, check_unmasked
from dask_gemm_mp.matrix.recipes import Source, SparseEntries
from dask_gemm_mp.matrix.retile import rechunk_matrix
from dask_gemm_mp.runtime.collection import sample_of
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.formats import Format, exact_format
from dask_gemm_mp.tile.maps import Chunks

#: Larger arrays get a random name, as hashing them would take a good part of a product's time.
_HASHED_BYTES = 2**22
#: Smaller arrays on disk are read at the call, which frees them from their files.
_READ_BYTES = 2**22


def array_like(x: Any, *, allow_complex: bool = False) -> Any:
    """Return `x` as a `LazyMatrix`, or as an array with a known shape and a supported dtype."""
    if isinstance(x, LazyMatrix):
        return x
    if not isinstance(x, da.core.Array | da.Array) and is_dask_collection(x):
        # Dask's tables convert themselves, and xarray's objects wrap an array.
        x = x.to_dask_array(lengths=True) if hasattr(x, "to_dask_array") else getattr(x, "data", x)
    # This is a `MixedArray`, whose module imports this one.
    if hasattr(type(x), "_matrix"):
        return x._matrix
    if type(x).__module__.partition(".")[0] == "sparse":
        x = _from_pydata(x)
    if isinstance(x, da.Array):
        _check_dtype(x.dtype, allow_complex)
        x = x.copy()  # Assignments and compute_chunk_sizes change a dask array in place.
        return x.compute_chunk_sizes() if any(map(math.isnan, x.shape)) else x
    check_unmasked(x)
    if isinstance(x, list | tuple):
        x = _from_list(x)
    elif hasattr(type(x), "iloc"):
        x = _from_pandas(x)
    elif not scipy.sparse.issparse(x) and devices.device_of(x) == "cpu":
        x = _from_host(x)
    _check_dtype(x.dtype, allow_complex)
    return x


def _from_host(x: Any) -> Any:
    """Leave a large matrix on disk for the workers to read, and make anything else an ndarray."""
    is_large = getattr(x, "ndim", 0) == 2 and getattr(x, "nbytes", 0) > _READ_BYTES
    stored = on_disk(x) if is_large else None
    return np.asarray(x) if stored is None else stored


def _check_dtype(dtype: np.dtype[Any], allow_complex: bool) -> None:
    """Raise an error if no format holds `dtype`."""
    if allow_complex and dtype.kind == "c":
        dtype = np.finfo(dtype).dtype
    exact_format(dtype)


def as_chunks(x: Any) -> da.Array:
    """Turn a `MixedArray` or a result of `array_like` into a dask array, chunked like tiles."""
    if hasattr(type(x), "_matrix"):
        return x.to_dask()  # type: ignore[no-any-return]
    if isinstance(x, da.Array):
        return x
    # The last two axes are cut like a matrix, and a vector like one row. Dask cuts any others.
    ndim = len(x.shape)
    matrix_shape = (1, 1, *x.shape)[-2:]
    tiles = resolve_chunks(None, matrix_shape)[2 - min(ndim, 2) :]
    leading = "auto" if math.prod(x.shape) else -1
    chunks = (leading,) * (ndim - 2) + tiles
    if isinstance(x, OnDisk):
        meta = np.empty((0, 0), x.dtype)
        return da.from_array(x, chunks, name=False, getitem=_read, meta=meta)  # type: ignore[no-any-return]
    # Dask copies a dense array itself.
    x = x.tocsr(copy=True) if scipy.sparse.issparse(x) else devices.move(x, "cpu")
    meta = np.empty((0,) * x.ndim, x.dtype)
    return da.from_array(x, chunks, name=False, asarray=False, meta=meta)  # type: ignore[no-any-return]


def _read(x: OnDisk, index: tuple[slice, slice]) -> Any:
    return x(*index)


def chunk_values(chunk: Any) -> Any:
    """Return a chunk as a NumPy array, or raise an error if float64 cannot stand for it."""
    check_unmasked(chunk)
    dense = chunk.todense() if hasattr(chunk, "todense") else devices.move(chunk, "cpu")
    values = np.asarray(dense)
    check_integers(values)
    return values


def _from_pydata(x: Any) -> Any:
    """Convert an array of the package `sparse`, which `np.asarray` refuses."""
    if x.ndim < 2:
        return x.todense()
    if x.ndim > 2:
        return da.from_array(x, asarray=False)
    coo = x.asformat("coo")
    if x.fill_value == 0:
        return coo.to_scipy_sparse()
    return da.from_array(coo.copy(), 1024, asarray=False)


def _from_pandas(x: Any) -> Any:
    """Convert a DataFrame or a Series.

    pandas joins nullable columns as objects, and rounds integers to join them with floats.
    """
    dtypes = x.dtypes if x.ndim == 2 else [x.dtype]
    kinds = [dtype.kind for dtype in dtypes]
    if not set(kinds) <= set("biuf"):
        return np.asarray(x)
    for n, kind in enumerate(kinds):
        if kind in "iu":
            column = x.iloc[:, n] if x.ndim == 2 else x
            check_integers(column.dropna().to_numpy())
    values = np.asarray(x)
    return x.to_numpy(np.float64, na_value=np.nan) if values.dtype == object else values


def _from_list(rows: Any) -> Any:
    for row in rows:
        check_unmasked(row)
    values = np.asarray(rows)
    if values.dtype.kind in "Of":
        # NumPy rounds large integers among floats, and keeps larger ones as objects.
        large = [n for n in np.asarray(rows, object).flat if isinstance(n, int) and abs(n) > 2**53]
        if large:
            raise ValueError(f"the integer {large[0]} is past 2**53, where float64 is not exact")
    return values


def is_complex(x: Any) -> bool:
    """Whether `x` is a complex number, or an array of them."""
    return isinstance(x, complex) or getattr(getattr(x, "dtype", None), "kind", "") == "c"


def in_chunks(x: da.Array, chunks: Any) -> Any:
    """Rechunk `x`, even if it is an array without entries, which Dask leaves as it is."""
    return x.rechunk(chunks) if x.size else da.zeros(x.shape, chunks=chunks, dtype=x.dtype)


def to_matrix(
    x: Any, chunks: Any = None, precision: object = None, tol: Any = None, seed: int = 0
) -> LazyMatrix:
    """Return `x`, which came from `array_like`, in the given tiles and formats."""
    if len(x.shape) != 2:
        raise ValueError(f"a matrix has 2 axes, but this input has {len(x.shape)}: shape {x.shape}")
    own = x.chunks if isinstance(x, LazyMatrix | da.Array) else None
    wanted = own if chunks is None else chunks
    tiles = resolve_chunks(wanted, x.shape, tol is not None, previous=own)
    if isinstance(x, LazyMatrix):
        matrix = rechunk_matrix(x, tiles)
        if precision is None and tol is None:
            return matrix
        return change_formats(matrix, precision, tol, seed)
    fmt = exact_format(x.dtype, narrow=precision is not None)
    return from_source(_make_source(x, tiles, fmt), tiles, precision, tol, seed)


def _make_source(x: Any, tiles: Chunks, fmt: Format) -> Source:
    """Describe where tasks find the entries of `x`, as they are now."""
    data: Any
    known = None
    largest = largest_integer(x.dtype)
    wide = None if largest is None else format_for_bound(largest)
    sample = None  # This is an array on the device that has the entries.
    token = uuid.uuid4().hex
    if isinstance(x, da.Array):
        data = in_chunks(x, tiles)
        sample = sample_of(x)
        token = x.name
    elif scipy.sparse.issparse(x):
        data = SparseEntries(x, tiles)
        if wide is not None:
            known = data.measure_integers(wide)
    elif isinstance(x, OnDisk):
        data = x
    else:
        # A scheduler need not have CuPy, so arrays that go to one inside a graph go as NumPy's.
        placed = devices.move(x, "cpu") if live_client() else x
        if wide is not None and isinstance(placed, np.ndarray):
            known = measure_array(placed, tiles, wide)
        # It is read later. Even a read-only array is copied, as other views may write to it.
        dtype = np.int8 if known is not None and is_int8(known.codes) else placed.dtype
        data = placed.astype(dtype, order="K")
        sample = data
        if isinstance(x, np.ndarray) and x.nbytes <= _HASHED_BYTES:
            # Dask's own tokens do not tell the float8 dtypes apart.
            token = tokenize(hashlib.sha256(x.tobytes()).hexdigest(), x.shape, str(x.dtype))
    source = Source("asarray", token, fmt, data, devices.device_of(sample))
    if known is None:
        return replace(source, largest_integer=largest)
    # Tasks refuse larger integers, and say in which tile they are.
    largest = min(known.largest, LARGEST_EXACT)
    return replace(source, largest_integer=largest, integer_codes=known.codes)


def are_transposes(a: Any, b: Any) -> bool:
    """Whether two results of `array_like` are known to be each other's transpose."""
    if isinstance(a, da.Array) and isinstance(b, da.Array):
        return bool(a.ndim == b.ndim == 2 and (a.T.name == b.name or b.T.name == a.name))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim == b.ndim == 2:
        return a.dtype == b.dtype and a.T.__array_interface__ == b.__array_interface__
    return False
