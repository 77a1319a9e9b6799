"""cuBLAS, or hipBLAS on ROCm: ``out += a @ b`` in place, on strided views.

`cupy.matmul` cannot add to its output, rounds 16-bit products to 16 bits, and lets ``CUPY_TF32``
decide what float32 means. So this calls ``gemmEx``, which names every type.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dask_gemm_mp.tile.devices import Array, address_of, library
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format
from dask_gemm_mp.tile.memory import blas_layout

#: Values of cudaDataType_t.
DATA_TYPES = {FLOAT64: 1, FLOAT32: 0, TF32: 0, FLOAT16: 2, BFLOAT16: 14}
#: Values of cublasComputeType_t: 64F, 32F and 32F_FAST_TF32.
COMPUTE_TYPES = {FLOAT64: 70, FLOAT32: 68, TF32: 77, FLOAT16: 68, BFLOAT16: 68}
#: The variants that rule out every shortcut. They may be slower, so they are used only at need.
PEDANTIC_TYPES = {FLOAT64: 71, FLOAT32: 69}
#: The variables with which cuBLAS replaces a format's arithmetic by another.
_OVERRIDES = {
    FLOAT64: ("CUBLAS_EMULATE_DOUBLE_PRECISION",),
    FLOAT32: ("CUBLAS_EMULATE_SINGLE_PRECISION", "NVIDIA_TF32_OVERRIDE"),
}
#: The first compute capability with bfloat16 and TF32.
_AMPERE = 80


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
