"""cuBLAS's batched products, which take arrays of pointers and count as one call."""

import ctypes
from types import SimpleNamespace

from numpy.lib.array_utils import byte_bounds

from support.fake_cupy import blas
from support.fake_cupy.arrays import allocations
from support.fake_cupy.hardware import Gpu


def _pointers(array, count):
    """The pointers in an array on the device. Each must be aligned, and point into live memory."""
    blas._matrix(array, 1, (count, 1), count)
    pointers = (ctypes.c_int64 * count).from_address(array)[:]
    roots = {byte_bounds(root): root for root in list(allocations.values())}
    for pointer in pointers:
        blas._require(not pointer % 16, "EXECUTION_FAILED")
        for (low, high), root in roots.items():
            if low <= pointer < high:
                allocations[pointer] = root
    return pointers


def _run(handle, transa, transb, m, n, k, alpha, a, b, beta, c, count, compute, algo):
    """`a`, `b` and `c` are each an array of pointers, a type and a leading dimension."""
    products = Gpu.current.products
    with Gpu.current.lock:
        calls = len(products)
        pointers = [_pointers(x[0], count) for x in (a, b, c)]
        # A GPU runs the products at the same time, so no two may add to the same matrix.
        blas._require(len(set(pointers[2])) == count > 0, "INVALID_VALUE")
        for x, y, z in zip(*pointers, strict=True):
            matrices = x, *a[1:], y, *b[1:], beta, z, *c[1:]
            blas.gemmEx(handle, transa, transb, m, n, k, alpha, *matrices, compute, algo)
        del products[calls + 1 :]


def gemmBatchedEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    B,
    Btype,
    ldb,
    beta,
    C,
    Ctype,
    ldc,
    batchCount,
    computeType,
    algo,
):
    a = (A, Atype, lda)
    b = (B, Btype, ldb)
    c = (C, Ctype, ldc)
    _run(handle, transa, transb, m, n, k, alpha, a, b, beta, c, batchCount, computeType, algo)


def _typed(data_type, compute_type):
    def gemmBatched(
        handle,
        transa,
        transb,
        m,
        n,
        k,
        alpha,
        Aarray,
        lda,
        Barray,
        ldb,
        beta,
        Carray,
        ldc,
        batchCount,
    ):
        a = (Aarray, data_type, lda)
        b = (Barray, data_type, ldb)
        c = (Carray, data_type, ldc)
        compute = data_type if Gpu.current.is_hip else compute_type
        _run(handle, transa, transb, m, n, k, alpha, a, b, beta, c, batchCount, compute, -1)

    return gemmBatched


FUNCTIONS = {
    "dgemmBatched": _typed(1, blas.CUBLAS_COMPUTE_64F),
    "sgemmBatched": _typed(0, blas.CUBLAS_COMPUTE_32F),
    "gemmBatchedEx": gemmBatchedEx,
}


def extend(cupy, gpu):
    cupy.cuda.cublas = SimpleNamespace(**vars(cupy.cuda.cublas), **FUNCTIONS)
    if gpu.is_hip:
        del cupy.cuda.cublas.gemmBatchedEx
