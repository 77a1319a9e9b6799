"""The functions that make a `MixedArray`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_gemm_mp.array.copying import CopiedFunction
from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.labels import labels_of
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.backend.integers import largest_integer
from dask_gemm_mp.fitting.formats import from_source
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import FLOAT64, INT8, ZERO, exact_format
from dask_gemm_mp.tile.table import diagonal_entries


def asarray(
    x: Any, chunks: Any = None, precision: Any = None, *, tol: float | None = None, seed: int = 0
) -> MixedArray:
    """A matrix as a lazy `MixedArray`.

    Parameters
    ----------
    x
        A 2-D NumPy, CuPy, dask, Zarr or h5py array, a `MixedArray`, a sparse matrix, a DataFrame,
        a DataArray or nested lists.
    chunks
        DenseTile sizes, in any of Dask's forms. By default a dask array's own, else a fast size.
    precision
        A format's name or dtype; a mix such as "80D:20S"; a 2-D array of names; or a
        `PrecisionMap`. By default the values are kept exactly, and integers take int8 where
        they fit.
    tol
        Store `x` in as few bytes as can be found with ‖stored − x‖ ≤ tol·‖x‖ in the Frobenius
        norm. The call then blocks while it measures `x`.
    seed
        Places the formats of a mix.

    Examples
    --------
    >>> mp.asarray(np.ones((4, 4)), chunks=2, precision="75D:25H").nbytes
    104
    >>> mp.asarray(np.eye(4), chunks=2, tol=1e-12).nbytes
    8
    """
    if isinstance(x, MixedArray) and chunks is None and precision is None and tol is None:
        return x.copy()
    return MixedArray(to_matrix(array_like(x), chunks, precision, tol, seed), labels_of(x))


def from_function(
    f: Callable[[slice, slice], Any],
    shape: Sequence[int],
    chunks: Any = None,
    precision: Any = None,
    *,
    tol: float | None = None,
    seed: int = 0,
    dtype: Any = np.float64,
) -> MixedArray:
    """A matrix whose tiles are made on the workers by ``f(rows, cols)``.

    `f` gets two slices and returns that part of the matrix, in a dtype that `dtype` holds. It may
    be called more than once for a tile, and must give the same values each time. It is copied at
    the call, with the variables that it reads. The other arguments are those of `asarray`.

    Examples
    --------
    >>> x = np.arange(3.0)
    >>> mp.from_function(lambda r, c: np.outer(x[r], x[c]), (3, 3), chunks=2).compute()
    array([[0., 0., 0.],
           [0., 1., 2.],
           [0., 2., 4.]])
    """
    if not callable(f):
        raise TypeError(f"f must be a function of two slices, not {type(f).__name__}")
    fmt = exact_format(np.dtype(dtype), narrow=precision is not None)
    copy = CopiedFunction(f, "f")
    source = Source(
        "from_function", tokenize(copy.token, fmt.name, str(np.dtype(dtype))), fmt, copy
    )
    source = replace(source, largest_integer=largest_integer(np.dtype(dtype)))
    tiles = resolve_chunks(chunks, shape, tol is not None)
    return MixedArray(from_source(source, tiles, precision, tol, seed))


def standard_normal(
    shape: Sequence[int], chunks: Any = None, precision: Any = None, *, seed: int = 0
) -> MixedArray:
    """A matrix of standard normal values, drawn on the workers in float64.

    The values depend on `seed` and `chunks`, but not on `precision`, the workers or their device.

    Examples
    --------
    >>> A = mp.standard_normal((64, 64), chunks=32, precision="50D:50S", seed=1)
    >>> exact = mp.standard_normal((64, 64), chunks=32, seed=1)
    >>> bool((A - exact).norm().compute() < 1e-5)
    True
    """
    seed = maps.check_seed(seed)
    draw = functools.partial(_draw, seed)
    source = Source("standard_normal", str(seed), FLOAT64, draw, cheap=True)
    return MixedArray(from_source(source, resolve_chunks(chunks, shape), precision, None, seed))


def _draw(seed: int, rows: slice, cols: slice) -> Any:
    sequence = np.random.SeedSequence(seed, spawn_key=(rows.start, cols.start))
    generator = np.random.Generator(np.random.SFC64(sequence))
    return generator.standard_normal((rows.stop - rows.start, cols.stop - cols.start))


def eye(
    n: int, chunks: Any = None, precision: Any = None, *, dtype: Any = np.float64
) -> MixedArray:
    """The n×n identity. Its tiles off the diagonal take no memory; the others take `precision`.

    Examples
    --------
    >>> mp.eye(4, chunks=2).precision.names.tolist()
    [['float64', 'zero'], ['zero', 'float64']]
    """
    fmt = exact_format(np.dtype(dtype), narrow=precision is not None)
    tiles = resolve_chunks(chunks, (n, n))
    ones = diagonal_entries(tiles)
    largest = 1 if np.dtype(dtype).kind in "biu" else None
    own = fmt if largest is None else INT8
    codes = maps.resolve(own.name if precision is None else precision, ones.shape)
    codes = np.where(ones > 0, codes, np.uint8(ZERO.code))
    identity = functools.partial(_identity, own.name)
    source = Source("eye", own.name, fmt, identity, cheap=True, largest_integer=largest)
    # The table holds log2 of each tile's norm, which is the root of its count of ones.
    with np.errstate(divide="ignore"):
        norms = np.log2(np.where(codes == ZERO.code, 0, ones)) / 2
    matrix = from_source(source, tiles, maps.from_codes(codes))
    named = precision is not None and matrix.table.named
    return MixedArray(matrix.with_table(norms=norms, structure="diagonal", named=named))


def _identity(dtype: str, rows: slice, cols: slice) -> Any:
    height = rows.stop - rows.start
    width = cols.stop - cols.start
    return np.eye(height, width, k=rows.start - cols.start, dtype=dtype)
