"""Triangular solves and Cholesky factors of single tiles, by cuBLAS and cuSOLVER.

On ROCm, CuPy passes the same calls on to hipBLAS and rocSOLVER. Its own `solve_triangular` and
`cholesky` copy their arguments, and the latter does not say where it failed.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.devices import Array, library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.gpu_blas import plain_handle
from dask_gemm_mp.tile.memory import blas_layout


def trsm(a: Array, x: Array, fmt: Format, upper: bool = False) -> None:
    """See `Backend.trsm`."""
    assert a.dtype == x.dtype == fmt.dtype
    if not x.size:
        return
    cuda, one = library("gpu").cuda, np.array(1, fmt.dtype)
    cublas, (flip, lda), (_, ldb) = cuda.cublas, blas_layout(a), blas_layout(x)
    triangle = cublas.CUBLAS_FILL_MODE_UPPER if upper == flip else cublas.CUBLAS_FILL_MODE_LOWER
    with plain_handle(cuda) as handle:
        (cublas.dtrsm if fmt is FLOAT64 else cublas.strsm)(
            handle, cublas.CUBLAS_SIDE_LEFT, triangle, int(not flip), cublas.CUBLAS_DIAG_NON_UNIT,
            x.shape[1], x.shape[0], one.ctypes.data, a.data.ptr, lda, x.data.ptr, ldb,
        )  # fmt: skip


def potrf(a: Array) -> int:
    """See `Backend.potrf`.

    cuSOLVER does not say what `a` holds after a failure. So the minor before the one that failed
    is then factored by itself, and the pivot is worked out from that.
    """
    original, failed, order = a.copy(), 0, len(a)
    while info := _factor_minor(a, order):
        a[...], failed, order = original, info, info - 1
    if failed:
        row = original[:order, order].copy()[None]
        trsm(a[:order, :order].T, row, FLOAT64 if a.dtype == np.float64 else FLOAT32)
        a[order:failed, order] -= (row * row).sum()
    return failed


def _factor_minor(a: Array, order: int) -> int:
    """`potrf` of the leading rows and columns. This waits for the device."""
    if not order:
        return 0
    cupy, name = library("gpu"), "dpotrf" if a.dtype == np.float64 else "spotrf"
    cuda, info = cupy.cuda, cupy.empty(1, np.int32)
    handle, lower = cuda.device.get_cusolver_handle(), cuda.cublas.CUBLAS_FILL_MODE_LOWER
    matrix = handle, lower, order, a.data.ptr, len(a)
    work = cupy.empty(getattr(cuda.cusolver, f"{name}_bufferSize")(*matrix), a.dtype)
    getattr(cuda.cusolver, name)(*matrix, work.data.ptr, work.size, info.data.ptr)
    return int(info.item())
