"""The input of `cov`, as a matrix with a row for each variable and NaN for what is missing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import array_like, as_chunks, to_matrix
from dask_gemm_mp.backend.integers import largest_integer
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.loading import check_integers
from dask_gemm_mp.tile.formats import exact_format


@dataclass(frozen=True)
class Observations:
    """The data, with a row for each variable.

    The matrix has a recipe only if every pass is to make it anew, so that it is never held.
    """

    matrix: LazyMatrix
    #: If the entries that are there are known to be integers, a bound on their magnitude.
    largest_integer: int | None

    @property
    def may_have_gaps(self) -> bool:
        return self.matrix.table.largest_integer is None

    def on_all_workers(self) -> Observations:
        return replace(self, matrix=self.matrix.on_all_workers())


def read_observations(x: Any, rowvar: bool) -> Observations:
    """Describe `x`, without computing it."""
    x = _mask_nullable(x)
    largest = None
    if _is_masked(x):
        exact_format(x.dtype)  # This refuses what is not a real number.
        largest = largest_integer(x.dtype)
        x = _with_nan(x)
    x = array_like(x)
    if len(x.shape) not in (1, 2):
        raise ValueError(f"X must have 1 or 2 axes, but it has the shape {x.shape}")
    if len(x.shape) == 1:
        matrix = to_matrix(as_chunks(x)[None, :])
    else:
        matrix = to_matrix(x) if rowvar else to_matrix(x).T
    recipe = matrix.recipe
    if recipe is not None and not recipe.costly and recipe.by_tile is None:
        # Such a recipe may carry the entries themselves, and each pass would send them again.
        matrix = replace(matrix, recipe=None)
    return Observations(matrix, matrix.table.largest_integer if largest is None else largest)


def _mask_nullable(x: Any) -> Any:
    """Turn a pandas table of integers with gaps into a masked array, in place of float64."""
    if not hasattr(type(x), "isna") or not hasattr(type(x), "to_numpy") or x.ndim != 2:
        return x
    dtypes = {getattr(dtype, "numpy_dtype", dtype) for dtype in x.dtypes}
    is_nullable = any(hasattr(dtype, "numpy_dtype") for dtype in x.dtypes)
    if not is_nullable or any(dtype.kind not in "iu" for dtype in dtypes):
        return x
    common = np.result_type(*dtypes)
    if common.kind == "f":
        return x
    return np.ma.masked_array(x.to_numpy(common, na_value=0), x.isna().to_numpy())


def _is_masked(x: Any) -> bool:
    is_plain_dask = isinstance(x, da.Array) and not hasattr(type(x), "_matrix")
    return isinstance(x._meta if is_plain_dask else x, np.ma.MaskedArray)


def _with_nan(x: Any) -> Any:
    """Return a masked array as a lazy one with NaN. Its floats last only as long as a task."""
    if not isinstance(x, da.Array):
        chunks = resolve_chunks(None, x.shape) if x.ndim == 2 else -1
        x = da.from_array(x, chunks, name=False, asarray=False)
    dtype = np.result_type(x.dtype, np.float32)
    return x.map_blocks(_fill_with_nan, dtype, meta=np.empty((0,) * x.ndim, dtype))


def _fill_with_nan(chunk: Any, dtype: np.dtype[Any]) -> Any:
    if chunk.dtype.itemsize == 8:
        check_integers(np.ma.filled(chunk, 0))
    values = np.ma.getdata(chunk).astype(dtype)
    is_present = ~np.ma.getmaskarray(chunk)
    # A masked entry becomes 0/0, which is several times as fast as assigning by the mask.
    with np.errstate(invalid="ignore"):
        values *= is_present
        values /= is_present
    return values
