"""Telling which products are a plain matrix times a vector, and so need no plan."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import array_like
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.elementwise.integers import may_overflow
from dask_gemm_mp.matrix import matvec
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.runtime.collection import sample_of
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile.formats import FLOAT64, exact_format


def vector_product(a: Any, b: Any, options: ProductOptions) -> da.Array | None:
    """Return ``a @ b`` for a `MixedArray` and a 1-D array on CPUs, with no options.

    Anything else gives None, and is left to the general product and its errors.
    """
    array, other = (a, b) if isinstance(a, MixedArray) else (b, a)
    if not isinstance(array, MixedArray) or getattr(other, "ndim", 1) != 1:
        return None
    if options.precision is not None or not isinstance(options.seed, int):
        return None
    if array is not a:
        array = array.T
    x = array_like(other)
    if options.checked() != ProductOptions() or x.shape != array.shape[1:]:
        return None
    if not array.size or not _is_exact_in_float64(x) or may_overflow(array._tiles, x):
        return None
    dtype = FLOAT64.dtype if exact_format(x.dtype) is FLOAT64 else array.dtype
    if dtype != np.float64 and array.tol is not None:
        return None  # The planner decides whether float32 can hold the result to that tol.
    if not isinstance(x, da.Array):
        x = x.astype(np.float64)
    if not array._scales:
        return _multiply_on_cpus(array._tiles, x, dtype)
    if (sides := array._sides()) is None:
        return None
    rows, cols = sides
    product = _multiply_on_cpus(array._tiles, cols * x, FLOAT64.dtype)
    return None if product is None else (product * rows).astype(dtype)


def _multiply_on_cpus(matrix: LazyMatrix, x: Any, dtype: np.dtype[Any]) -> da.Array | None:
    """Return the lazy product, or None if the matrix lies on GPUs or would go there."""
    # Tiles that workers already hold stay there. Others go to the workers that are alive now.
    stays = matrix.is_held and matrix.workers.names
    if not stays and matrix.workers.device == "cpu":
        matrix = matrix.on(find_workers("auto"))
    return matvec.product(matrix, x, dtype) if matrix.workers.device == "cpu" else None


def _is_exact_in_float64(x: Any) -> bool:
    """Whether `x` is known to hold plain NumPy values that float64 keeps."""
    has_64_bit_integers = x.dtype.kind in "iu" and x.dtype.itemsize >= 8
    if isinstance(x, da.Array):
        return not has_64_bit_integers and type(sample_of(x)) is np.ndarray
    if type(x) is not np.ndarray:
        return False
    return not has_64_bit_integers or max(int(x.max()), -int(x.min())) <= 2**53
