"""Triangular solves and Cholesky factors of single tiles, on the CPU."""

from __future__ import annotations

import scipy.linalg

from dask_gemm_mp.backend.cpu.blas import INT_LIMIT, c_int, function, prefix_and_one
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import Format
from dask_gemm_mp.tile.memory import blas_layout


def trsm(a: Array, x: Array, fmt: Format, upper: bool = False) -> None:
    """See `Backend.trsm`."""
    assert a.dtype == x.dtype == fmt.dtype
    if not x.size:
        return
    prefix, one = prefix_and_one(x)
    routine = function(prefix + "trsm")
    transpose, lda = blas_layout(a)
    _, ldb = blas_layout(x)
    if routine is None or max(ldb, *x.shape) >= INT_LIMIT:
        x[...] = scipy.linalg.solve_triangular(a, x.T, lower=not upper, check_finite=False).T
        return
    # BLAS is column-major, so it solves a @ y = xᵀ, and sees a row-major `a` as aᵀ.
    routine(
        b"L",  # The triangle is on the left.
        b"U" if upper == transpose else b"L",
        b"N" if transpose else b"T",
        b"N",  # The diagonal is not a unit one.
        c_int(x.shape[1]),  # m
        c_int(x.shape[0]),  # n
        one,  # α
        a.ctypes.data,
        c_int(lda),
        x.ctypes.data,
        c_int(ldb),
    )


def potrf(a: Array) -> int:
    """See `Backend.potrf`."""
    (factor,) = scipy.linalg.get_lapack_funcs(["potrf"], [a])
    _, info = factor(a.T, lower=True, clean=False, overwrite_a=True)
    return int(info)
