"""cuBLAS, or hipBLAS on ROCm: ``out += a @ b`` in place, on strided views.

`cupy.matmul` cannot add to its output, rounds 16-bit products to 16 bits, and lets ``CUPY_TF32``
decide what float32 means. So this calls ``gemmEx``, which names every type.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dask_gemm_mp.tile.devices import Array, address_of, library
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, TF32, Format
from dask_gemm_mp.tile.memory import blas_layout, is_aligned

#: Values of cudaDataType_t.
DATA_TYPES = {FLOAT64: 1, FLOAT32: 0, TF32: 0, FLOAT16: 2, BFLOAT16: 14, INT8: 3}
INT32_TYPE = 10
#: Values of cublasComputeType_t: 64F, 32F, 32F_FAST_TF32 and 32I.
COMPUTE_TYPES = {FLOAT64: 70, FLOAT32: 68, TF32: 77, FLOAT16: 68, BFLOAT16: 68, INT8: 72}
#: The variants that rule out every shortcut. They may be slower, so they are used only at need.
PEDANTIC_TYPES = {FLOAT64: 71, FLOAT32: 69}
#: The variables with which cuBLAS replaces a format's arithmetic by another.
_OVERRIDES = {
    FLOAT64: ("CUBLAS_EMULATE_DOUBLE_PRECISION",),
    FLOAT32: ("CUBLAS_EMULATE_SINGLE_PRECISION", "NVIDIA_TF32_OVERRIDE"),
}
#: The first compute capability with bfloat16 and TF32.
_AMPERE = 80
#: The first compute capability with int8 products.
_FIRST_WITH_INT8 = 61
#: The sides of an int8 product are padded to multiples of this. cuBLAS needs multiples of 4 in its
#: m, k, addresses and leading dimensions, and its fastest kernels need multiples of 16 bytes.
_INT8_STEP = 16
#: A shorter side is padded whole, as a copy of it costs less than a further call.
_LEAST_SPLIT_SIDE = 512


def formats() -> tuple[Format, ...]:
    """Return the formats that the current GPU multiplies in."""
    cuda = library("gpu").cuda
    # AMD's GPUs have bfloat16, but CuPy's layer over hipBLAS does not pass that type on.
    if cuda.runtime.is_hip or int(cuda.Device().compute_capability) < _AMPERE:
        return FLOAT64, FLOAT32, FLOAT16
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return FLOAT64, FLOAT32, FLOAT16, BFLOAT16
    return FLOAT64, FLOAT32, FLOAT16, BFLOAT16, TF32


def flushes_half_subnormals() -> bool:
    """Whether float16 products may read subnormals as zero, as those of AMD's MI200 series do."""
    return bool(library("gpu").cuda.runtime.is_hip)


def runs_as(fmt: Format) -> Format:
    """Return the format in which this device runs a product planned in `fmt`."""
    if fmt.itemsize == 1:
        return FLOAT16
    return fmt if fmt in formats() else FLOAT32


def gemm(a: Array, b: Array, out: Array, fmt: Format, alpha: float = 1.0) -> None:
    """``out += alpha * a @ b``, for arrays in `fmt` and a row-major `out` of float32 at least.

    CuPy queues the call on the current stream. Nothing here waits for it.
    """
    total = FLOAT64 if fmt is FLOAT64 else FLOAT32
    assert a.dtype == b.dtype == fmt.carrier
    assert out.dtype == total.dtype
    assert out.shape == (a.shape[0], b.shape[1])
    assert a.shape[1] == b.shape[0]
    if not (a.size and b.size):
        return
    cuda = library("gpu").cuda
    transpose_a, lda = blas_layout(a)
    transpose_b, ldb = blas_layout(b)
    _, ldc = blas_layout(out)
    weight = np.array(alpha, total.dtype)
    one = np.array(1, total.dtype)
    compute_type = DATA_TYPES[total] if cuda.runtime.is_hip else _compute_type(fmt)
    with plain_handle(cuda) as handle:
        # cuBLAS is column-major, so it computes outᵀ += α bᵀaᵀ.
        cuda.cublas.gemmEx(
            handle,
            int(transpose_b),
            int(transpose_a),
            b.shape[1],  # m
            a.shape[0],  # n
            a.shape[1],  # k
            weight.ctypes.data,  # α
            address_of(b),
            DATA_TYPES[fmt],
            ldb,
            address_of(a),
            DATA_TYPES[fmt],
            lda,
            one.ctypes.data,  # β
            address_of(out),
            DATA_TYPES[total],
            ldc,
            compute_type,
            cuda.cublas.CUBLAS_GEMM_DEFAULT,
        )


def has_int8() -> bool:
    """Whether `gemm_int8` may be called.

    hipBLAS has such products, but CuPy's layer over it does not know the type int32. It would
    throw a C++ exception, which ends the process.
    """
    cuda = library("gpu").cuda
    return not cuda.runtime.is_hip and int(cuda.Device().compute_capability) >= _FIRST_WITH_INT8


def pad_side(length: int) -> int:
    """Round a side of an int8 product up to a multiple of `_INT8_STEP`."""
    return length + -length % _INT8_STEP


def gemm_int8(a: Array, b: Array, out: Array, add: bool = False) -> None:
    """``out = a @ b.T``, or with `add` ``out += a @ b.T``, for int8 operands and an int32 `out`.

    Matrices that `suits_int8` accepts are used as they lie, but for a ragged edge. That edge, and
    any other matrix, goes through a copy that is padded with zeros.
    """
    assert a.dtype == b.dtype == np.int8
    assert out.dtype == np.int32
    assert out.shape == (len(a), len(b))
    assert a.shape[1] == b.shape[1]
    if not (a.size and b.size):
        if not add:
            out[...] = 0
        return
    for cols, inner in itertools.product(_split_off_edge(len(b)), _split_off_edge(a.shape[1])):
        _call_int8(a[:, inner], b[cols, inner], out[:, cols], add or inner.start > 0)


def suits_int8(matrix: Array) -> bool:
    """Whether `matrix` is row-major and aligned, as all three of an int8 product must be."""
    down, across = matrix.strides
    return across == matrix.itemsize and down >= matrix.shape[1] * across and is_aligned(matrix)


def _split_off_edge(length: int) -> list[slice]:
    """Cut a long side into a part that needs no padding, and the rest."""
    edge = length % _INT8_STEP
    if not edge or length < _LEAST_SPLIT_SIDE:
        return [slice(0, length)]
    return [slice(0, length - edge), slice(length - edge, length)]


def _call_int8(a: Array, b: Array, out: Array, add: bool) -> None:
    """Run `gemm_int8` in one call. Only the number of rows of `a` may be anything."""
    height = len(a)
    width, depth = map(pad_side, b.shape)
    left = _pad_for_int8(a, (height, depth))
    right = _pad_for_int8(b, (width, depth))
    sums = _pad_for_int8(out, (height, width))
    one = np.array(1, np.int32)
    beta = np.array(add, np.int32)
    cuda = library("gpu").cuda
    with plain_handle(cuda) as handle:
        # cuBLAS is column-major, so it computes outᵀ = b·aᵀ. Its int8 matrix cores take only
        # this pair of layouts, in which both operands are contiguous along k.
        cuda.cublas.gemmEx(
            handle,
            cuda.cublas.CUBLAS_OP_T,
            cuda.cublas.CUBLAS_OP_N,
            width,  # m
            height,  # n
            depth,  # k
            one.ctypes.data,  # α
            address_of(right),
            DATA_TYPES[INT8],
            right.strides[0],
            address_of(left),
            DATA_TYPES[INT8],
            left.strides[0],
            beta.ctypes.data,
            address_of(sums),
            INT32_TYPE,
            sums.strides[0] // sums.itemsize,
            COMPUTE_TYPES[INT8],
            cuda.cublas.CUBLAS_GEMM_DEFAULT,
        )
    if sums is not out:
        out[...] = sums[:, : out.shape[1]]


def _pad_for_int8(matrix: Array, shape: tuple[int, int]) -> Array:
    """Return `matrix` if it has this shape and suits cuBLAS, or else a copy padded with zeros."""
    if matrix.shape == shape and suits_int8(matrix):
        return matrix
    padded: Array = library("gpu").zeros(shape, matrix.dtype)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


def can_batch(fmt: Format) -> bool:
    """Whether `gemm_batched` runs in `fmt`. The older calls cannot name their arithmetic."""
    if _has_batched_ex():
        return True
    return fmt in (FLOAT64, FLOAT32) and not _is_overridden(fmt)


def gemm_batched(
    a: Array, b: Array, ldc: int, addresses: Array, fmt: Format, alpha: float = 1.0
) -> None:
    """Run `gemm` for each column of `addresses`, which says where its two operands and its sum lie.

    Operands have the shapes and strides of `a` and `b`. The rows of sums are `ldc` entries apart.
    """
    cuda = library("gpu").cuda
    total = FLOAT64 if fmt is FLOAT64 else FLOAT32
    transpose_a, lda = blas_layout(a)
    transpose_b, ldb = blas_layout(b)
    weight = np.array(alpha, total.dtype)
    one = np.array(1, total.dtype)
    a_pointers, b_pointers, sum_pointers = (address_of(row) for row in addresses)
    count = addresses.shape[1]
    with plain_handle(cuda) as handle:
        if _has_batched_ex():
            cuda.cublas.gemmBatchedEx(
                handle,
                int(transpose_b),
                int(transpose_a),
                b.shape[1],  # m
                a.shape[0],  # n
                a.shape[1],  # k
                weight.ctypes.data,  # α
                b_pointers,
                DATA_TYPES[fmt],
                ldb,
                a_pointers,
                DATA_TYPES[fmt],
                lda,
                one.ctypes.data,  # β
                sum_pointers,
                DATA_TYPES[total],
                ldc,
                count,
                _compute_type(fmt),
                cuda.cublas.CUBLAS_GEMM_DEFAULT,
            )
        else:
            routine = cuda.cublas.dgemmBatched if fmt is FLOAT64 else cuda.cublas.sgemmBatched
            routine(
                handle,
                int(transpose_b),
                int(transpose_a),
                b.shape[1],  # m
                a.shape[0],  # n
                a.shape[1],  # k
                weight.ctypes.data,  # α
                b_pointers,
                ldb,
                a_pointers,
                lda,
                one.ctypes.data,  # β
                sum_pointers,
                ldc,
                count,
            )


def _has_batched_ex() -> bool:
    """CuPy has this call from 14.3 on. We have not seen how it passes it on to hipBLAS."""
    cuda = library("gpu").cuda
    return not cuda.runtime.is_hip and hasattr(cuda.cublas, "gemmBatchedEx")


def _is_overridden(fmt: Format) -> bool:
    return any(os.environ.get(name, "0") != "0" for name in _OVERRIDES.get(fmt, ()))


def _compute_type(fmt: Format) -> int:
    return PEDANTIC_TYPES[fmt] if _is_overridden(fmt) else COMPUTE_TYPES[fmt]


@contextmanager
def plain_handle(cuda: Any) -> Iterator[int]:
    """Lend this thread's handle, set to scalars on the host and to no TF32 or emulation."""
    cublas = cuda.cublas
    handle = cuda.get_cublas_handle()
    with ExitStack() as restore:

        def require(mode: int, read: Callable[[int], int], write: Callable[..., None]) -> None:
            if (before := read(handle)) != mode:
                write(handle, mode)
                restore.callback(write, handle, before)

        require(cublas.CUBLAS_POINTER_MODE_HOST, cublas.getPointerMode, cublas.setPointerMode)
        if not cuda.runtime.is_hip:  # There CuPy has no math modes, and asking is an error.
            require(cublas.CUBLAS_DEFAULT_MATH, cublas.getMathMode, cublas.setMathMode)
        yield handle
