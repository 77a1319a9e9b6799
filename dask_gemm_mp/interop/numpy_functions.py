"""The functions of NumPy that run on our own algorithms when they are given a `MixedArray`.

They give dask arrays. Their products run in NumPy's result dtype, whatever the operands' formats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum

from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.array.numpy_dispatch import OURS, as_dask
from dask_gemm_mp.cholesky.driver import cholesky
from dask_gemm_mp.interop.einsum import einsum, tensordot
from dask_gemm_mp.statistics.driver import corrcoef, cov


def _cholesky(a: Any, *, upper: bool = False) -> Any:
    # Like NumPy, read only the triangle that the factor replaces.
    return as_dask(cholesky(a.T).L.T if upper else cholesky(a).L)


def _as_plain_array(x: Any) -> Any:
    """Return `x` as an array of plain numbers with a known shape, or None if it is not one."""
    if isinstance(x, MixedArray):
        return x
    if isinstance(x, list | tuple) or np.isscalar(x):
        x = np.asarray(x)
    sample = x._meta if isinstance(x, da.Array) else x
    if type(sample) is not np.ndarray or math.isnan(x.size):
        return None
    has_numbers = x.dtype.kind in "biufc" and np.can_cast(x.dtype, np.complex128)
    return x if has_numbers else None


def _multiply_in_result_dtype(
    product: Callable[..., Any], operands: Sequence[Any], stacked: bool = False, **options: Any
) -> Any:
    """Return ``product(*operands)`` as a dask array, or `NotImplemented` for other kinds."""
    arrays = [_as_plain_array(x) for x in operands]
    if any(x is None for x in arrays):
        return NotImplemented
    dtypes = [x.dtype for x in arrays]
    dtypes += [x._tiles.working_dtype for x in arrays if isinstance(x, MixedArray)]
    dtype = np.result_type(np.float32, *dtypes)
    real = np.finfo(dtype).dtype
    if stacked:  # With `precision`, `gemm` would plan each member, however small.
        wide = (x.astype(dtype if x.dtype.kind == "c" else real) for x in as_dask(arrays))
        return as_dask(product(*wide, **options))
    # NumPy rounds the integers that `gemm` would refuse.
    arrays = [x.astype(real) if x.dtype.kind in "biu" else x for x in arrays]
    return as_dask(product(*arrays, precision=real.name, **options)).astype(dtype)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return _multiply_in_result_dtype(tensordot, (a, b), axes=axes)


def _inner(a: Any, b: Any) -> Any:
    if np.ndim(a) and np.ndim(b):
        return _tensordot(a, b, (-1, -1))
    return da.multiply(*(da.asarray(as_dask(x)) for x in (a, b)))


def numpy_einsum(*operands: Any, optimize: Any = None, **options: Any) -> Any:
    """Serve `np.einsum` if it sums over an axis that operands share, and has no options."""
    inputs, output, arrays = opt_einsum.parser.parse_einsum_input(list(operands))
    terms = inputs.split(",")
    counts = {s: sum(s in term for term in terms) for s in "".join(terms)}
    is_product = any(count > 1 and s not in output for s, count in counts.items())
    if not is_product or any(value is not None for value in options.values()):
        return NotImplemented
    # A subscript in three places, such as two operands and the result, is the axis of a stack.
    stacked = any(count + (s in output) > 2 for s, count in counts.items())
    return _multiply_in_result_dtype(partial(einsum, f"{inputs}->{output}"), arrays, stacked)


def _join_variables(m: Any, y: Any, rowvar: bool) -> Any:
    """Return the variables of `m` and `y` as the rows of one array, or None if Dask must."""
    parts = [_as_plain_array(m)] if y is None else [_as_plain_array(m), _as_plain_array(y)]
    for part in parts:
        if part is None or part.ndim not in (1, 2) or not part.size:
            return None
        if len(part) == 1 and not rowvar:
            return None  # NumPy's versions differ on whether a single row is transposed.
    if y is None and isinstance(m, MixedArray):
        return m if rowvar else m.T
    rows = [da.atleast_2d(x if rowvar else x.T) for x in map(da.asarray, as_dask(parts))]
    return da.concatenate([part.astype(np.result_type(part.dtype, np.float64)) for part in rows])


def _cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, **others: Any
) -> Any:
    x = _join_variables(m, y, rowvar)
    if x is None or any(value is not None for value in others.values()):
        return NotImplemented
    if ddof is None:
        ddof = 0 if bias else 1
    if ddof != int(ddof) or ddof >= x.shape[1]:
        return NotImplemented
    if x.dtype.kind != "c":
        return as_dask(cov(x, ddof=int(ddof))).squeeze()
    x = x - x.mean(axis=1, keepdims=True)
    return as_dask(gemm(x, x.T.conj(), alpha=1 / (x.shape[1] - ddof))).squeeze()


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, **others: Any) -> Any:
    rows = _join_variables(x, y, rowvar)
    if rows is None or rows.dtype.kind == "c" or any(v is not None for v in others.values()):
        return NotImplemented
    return as_dask(corrcoef(rows)).squeeze()


def _matmul(a: Any, b: Any) -> Any:
    return _multiply_in_result_dtype(gemm, (a, b))


OURS.update(
    {
        np.corrcoef: _corrcoef,
        np.cov: _cov,
        np.einsum: numpy_einsum,
        np.inner: _inner,
        np.tensordot: _tensordot,
        np.linalg.cholesky: _cholesky,
        np.linalg.matmul: _matmul,
        np.linalg.tensordot: _tensordot,
    }
)
