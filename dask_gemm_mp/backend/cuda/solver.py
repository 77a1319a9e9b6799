"""Triangular solves and Cholesky factors of single tiles, by cuBLAS and cuSOLVER.

On ROCm, CuPy passes the same calls on to hipBLAS and rocSOLVER. Its own `solve_triangular` and
`cholesky` copy their arguments, and the latter does not say where it failed.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.devices import Array, address_of, library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.gpu_blas import plain_handle
from dask_gemm_mp.tile.memory import blas_layout


def trsm(a: Array, x: Array, fmt: Format, upper: bool = False) -> None:
    """See `Backend.trsm`."""
    assert a.dtype == x.dtype == fmt.dtype
    if not x.size:
        return
    cuda = library("gpu").cuda
    cublas = cuda.cublas
    routine = cublas.dtrsm if fmt is FLOAT64 else cublas.strsm
    one = np.array(1, fmt.dtype)
    # cuBLAS is column-major, so it solves a @ y = xᵀ, and sees a row-major `a` as aᵀ.
    transpose, lda = blas_layout(a)
    _, ldb = blas_layout(x)
    with plain_handle(cuda) as handle:
        routine(
            handle,
            cublas.CUBLAS_SIDE_LEFT,
            cublas.CUBLAS_FILL_MODE_UPPER if upper == transpose else cublas.CUBLAS_FILL_MODE_LOWER,
            int(not transpose),
            cublas.CUBLAS_DIAG_NON_UNIT,
            x.shape[1],  # m
            x.shape[0],  # n
            one.ctypes.data,  # α
            address_of(a),
            lda,
            address_of(x),
            ldb,
        )


def potrf(a: Array) -> int:
    """See `Backend.potrf`.

    cuSOLVER does not say what `a` holds after a failure. So the minor before the one that failed
    is then factored by itself, and the pivot is worked out from that.
    """
    original = a.copy()
    order = len(a)
    failed = 0
    while info := _factor_minor(a, order):
        a[...] = original
        failed = info
        order = info - 1
    if failed:
        # The pivot is a[n, n] - ‖U⁻ᵀ a[:n, n]‖², where U is the factor of the minor of order n.
        row = original[:order, order].copy()[None]
        trsm(a[:order, :order].T, row, FLOAT64 if a.dtype == np.float64 else FLOAT32)
        a[order:failed, order] -= (row * row).sum()
    return failed


def _factor_minor(a: Array, order: int) -> int:
    """Run `potrf` on the leading `order` rows and columns. This waits for the device."""
    if not order:
        return 0
    cupy = library("gpu")
    cuda = cupy.cuda
    name = "dpotrf" if a.dtype == np.float64 else "spotrf"
    find_work_size = getattr(cuda.cusolver, f"{name}_bufferSize")
    factor = getattr(cuda.cusolver, name)
    info = cupy.empty(1, np.int32)
    handle = cuda.device.get_cusolver_handle()
    lower = cuda.cublas.CUBLAS_FILL_MODE_LOWER
    address = address_of(a)
    lda = len(a)
    work = cupy.empty(find_work_size(handle, lower, order, address, lda), a.dtype)
    factor(handle, lower, order, address, lda, address_of(work), work.size, address_of(info))
    return int(info.item())
