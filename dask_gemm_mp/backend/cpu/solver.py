"""Triangular solves and Cholesky factors of single tiles, on the CPU."""

from __future__ import annotations

import scipy.linalg

from dask_gemm_mp.backend.cpu.blas import c_int, function, prefix_and_one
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
    (flip, lda), (_, ldb) = blas_layout(a), blas_layout(x)
    if routine is None or max(ldb, *x.shape) >= 2**31:
        x[...] = scipy.linalg.solve_triangular(a, x.T, lower=not upper, check_finite=False).T
        return
    routine(
        b"L", b"U" if upper == flip else b"L", b"N" if flip else b"T", b"N",
        c_int(x.shape[1]), c_int(x.shape[0]),
        one, a.ctypes.data, c_int(lda), x.ctypes.data, c_int(ldb),
    )  # fmt: skip


def potrf(a: Array) -> int:
    """See `Backend.potrf`."""
    (factor,) = scipy.linalg.get_lapack_funcs(["potrf"], [a])
    return int(factor(a.T, lower=True, overwrite_a=True)[1])
