"""cuBLAS as CuPy exposes it: raw pointers, column-major matrices, and modes on a handle."""

import ctypes
import os

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from support.fake_cupy.arrays import allocations as _allocations
from support.fake_cupy.hardware import Gpu as _Gpu

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE = 0, 1
CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH = 0, 1
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
CUBLAS_COMPUTE_32I = 72

_TF32_MATH, _FP32_EMULATED_MATH, _FP64_EMULATED_MATH = 3, 4, 8
_DTYPES = {
    0: np.float32,
    1: np.float64,
    2: np.float16,
    3: np.int8,
    10: np.int32,
    14: ml_dtypes.bfloat16,
}
#: The compute types that go with each type of A and B, and of C.
_CUDA = {
    (1, 1): (70, 71),
    (0, 0): (68, 69, 77),
    (2, 0): (68, 69),
    (14, 0): (68, 69),
    (3, 10): (72,),
}
_ROCM = {(1, 1): (1,), (0, 0): (0,), (2, 0): (0,)}


class CUBLASError(RuntimeError):
    pass


def _require(condition, status):
    if not condition:
        raise CUBLASError(f"CUBLAS_STATUS_{status}")


def getPointerMode(handle):
    return _Gpu.current.modes[handle].pointer


def setPointerMode(handle, mode):
    _Gpu.current.modes[handle].pointer = mode


def getMathMode(handle):
    _require(not _Gpu.current.is_hip, "NOT_SUPPORTED")
    return _Gpu.current.modes[handle].math


def setMathMode(handle, mode):
    _require(not _Gpu.current.is_hip, "NOT_SUPPORTED")
    _Gpu.current.modes[handle].math = mode


def gemmEx(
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
    computeType,
    algo,
):
    gpu = _Gpu.current
    if gpu.is_hip and Ctype == 10:
        raise SystemExit(
            "CuPy's layer over hipBLAS throws 'unrecognized type', and none catches it"
        )
    allowed = (_ROCM if gpu.is_hip else _CUDA).get((Atype, Ctype), ())
    _require(Atype == Btype and computeType in allowed, "NOT_SUPPORTED")
    _require(algo == CUBLAS_GEMM_DEFAULT, "NOT_SUPPORTED")
    _require(Atype != 14 or int(gpu.capability) >= 80, "ARCH_MISMATCH")
    _require({transa, transb} <= {CUBLAS_OP_N, CUBLAS_OP_T}, "INVALID_VALUE")
    # The scalars given here are always on the host, where a GPU cannot read them.
    _require(getPointerMode(handle) == CUBLAS_POINTER_MODE_HOST, "EXECUTION_FAILED")
    a = _matrix(A, Atype, (k, m), lda).T if transa else _matrix(A, Atype, (m, k), lda)
    b = _matrix(B, Btype, (n, k), ldb).T if transb else _matrix(B, Btype, (k, n), ldb)
    c = _matrix(C, Ctype, (m, n), ldc)
    if computeType == CUBLAS_COMPUTE_32I:
        # The manual's rules for the int8 matrix cores. Some cards have no other int8 kernels.
        _require(int(gpu.capability) >= 61, "ARCH_MISMATCH")
        _require((transa, transb) == (CUBLAS_OP_T, CUBLAS_OP_N), "NOT_SUPPORTED")
        _require(not any(x % 4 for x in (m, k, A, lda, B, ldb, C, ldc)), "NOT_SUPPORTED")
        gpu.multiplied("int8")
        gpu.misaligned += any(x % 16 for x in (k, A, lda, B, ldb, C, 4 * ldc))
        _multiply_integers(a, b, c, alpha, beta)
        return
    arithmetic = _arithmetic(gpu, gpu.modes[handle].math, a.dtype, computeType)
    gpu.multiplied(arithmetic)
    gpu.misaligned += any(x.ctypes.data % 16 or max(x.strides) % 16 for x in (a, b, c))
    if gpu.is_hip and a.itemsize == 2:  # The matrix instructions of the MI250X flush subnormals.
        a, b = (np.where(abs(x) < ml_dtypes.finfo(x.dtype).tiny, 0 * np.sign(x), x) for x in (a, b))
    a, b = (_to_tf32(x) if arithmetic == "tf32" else x.astype(c.dtype) for x in (a, b))
    scalar = ctypes.c_double if c.dtype == np.float64 else ctypes.c_float
    alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))
    with np.errstate(all="ignore"):
        # One layout, so that the bits do not depend on the strides.
        product = np.ascontiguousarray(a) @ np.ascontiguousarray(b)
        c[...] = alpha * product + (beta * c if beta else 0)


def _multiply_integers(a, b, c, alpha, beta):
    """The scalars are int32 too, and may only be 0 or 1. Sums wrap."""
    alpha, beta = (ctypes.c_int32.from_address(address).value for address in (alpha, beta))
    _require({alpha, beta} <= {0, 1}, "NOT_SUPPORTED")
    product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    c[...] = (alpha * product + beta * c).astype(np.int32)


def _matrix(pointer, data_type, shape, leading):
    dtype = np.dtype(_DTYPES[data_type])
    height, width = shape
    _require(min(shape) > 0 and leading >= height, "INVALID_VALUE")
    nbytes = ((width - 1) * leading + height) * dtype.itemsize
    allocation = _allocations.get(pointer)
    inside = allocation is not None and pointer + nbytes <= byte_bounds(allocation)[1]
    _require(inside and not pointer % dtype.itemsize, "EXECUTION_FAILED")
    memory = (ctypes.c_char * nbytes).from_address(pointer)
    return np.ndarray(shape, dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize))


def _arithmetic(gpu, math, dtype, compute):
    def switched_on(name):
        return os.environ.get(name) == "1"

    if compute == CUBLAS_COMPUTE_64F and (
        math & _FP64_EMULATED_MATH or switched_on("CUBLAS_EMULATE_DOUBLE_PRECISION")
    ):
        return "emulated"
    if dtype != np.float32 or gpu.is_hip or compute == CUBLAS_COMPUTE_32F_PEDANTIC:
        return dtype.name
    wanted = compute == CUBLAS_COMPUTE_32F_FAST_TF32 or math == _TF32_MATH
    possible = int(gpu.capability) >= 80 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    if possible and (wanted or switched_on("NVIDIA_TF32_OVERRIDE")):
        return "tf32"
    emulated = math & _FP32_EMULATED_MATH or switched_on("CUBLAS_EMULATE_SINGLE_PRECISION")
    return "emulated" if emulated else "float32"


def _to_tf32(x):
    rounded = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(x), rounded.view(np.float32), x)
