"""cuBLAS's trsm and cuSOLVER's potrf as CuPy exposes them, on raw column-major memory."""

from types import SimpleNamespace

import numpy as np
import scipy.linalg

from support.fake_cupy import blas
from support.fake_cupy.arrays import ndarray, unwrap
from support.fake_cupy.blas import _matrix, _require
from support.fake_cupy.hardware import Gpu

_TYPES = {"s": 0, "d": 1}
_HANDLE = -1
_WORK = 7


def _trsm(data_type):
    def trsm(handle, side, uplo, trans, diag, m, n, alpha, Aarray, lda, Barray, ldb):
        modes = Gpu.current.modes[handle]
        _require(side == diag == 0 and {uplo, trans} <= {0, 1}, "INVALID_VALUE")
        _require(modes.pointer == blas.CUBLAS_POINTER_MODE_HOST, "EXECUTION_FAILED")
        assert modes.math == blas.CUBLAS_DEFAULT_MATH, "this would not run in its own precision"
        a = _matrix(Aarray, data_type, (m, m), lda)
        b = _matrix(Barray, data_type, (m, n), ldb)
        weight = np.ctypeslib.as_ctypes_type(a.dtype).from_address(alpha).value
        Gpu.current.launched()
        b[...] = scipy.linalg.get_blas_funcs("trsm", [a])(weight, a, b, 0, not uplo, trans)

    return trsm


def _buffer_size(handle, uplo, n, A, lda):
    return 0 if Gpu.current.is_hip else _WORK


def _potrf(data_type):
    def potrf(handle, uplo, n, A, lda, work, lwork, devInfo):
        _require(handle == _HANDLE and uplo in (0, 1), "INVALID_VALUE")
        if not Gpu.current.is_hip:
            _require(lwork >= _WORK, "INVALID_VALUE")
            _matrix(work, data_type, (lwork, 1), lwork)[...] = np.nan
        a = _matrix(A, data_type, (n, n), lda)
        Gpu.current.launched()
        factor, info = scipy.linalg.get_lapack_funcs("potrf", [a])(a, not uplo, clean=False)
        # The manual promises nothing of the matrix after a failure.
        a[...] = np.nan if info else factor
        _matrix(devInfo, 0, (1, 1), 1).view(np.int32)[...] = info

    return potrf


def tril(m, k=0):
    Gpu.current.launched()
    return ndarray(np.tril(unwrap(m), k))


CUBLAS = {
    **{f"{prefix}trsm": _trsm(code) for prefix, code in _TYPES.items()},
    "CUBLAS_SIDE_LEFT": 0,
    "CUBLAS_FILL_MODE_LOWER": 0,
    "CUBLAS_FILL_MODE_UPPER": 1,
    "CUBLAS_DIAG_NON_UNIT": 0,
}
CUSOLVER = {
    **{f"{prefix}potrf": _potrf(code) for prefix, code in _TYPES.items()},
    **{f"{prefix}potrf_bufferSize": _buffer_size for prefix in _TYPES},
}


def extend(cupy, gpu):
    vars(cupy.cuda.cublas).update(CUBLAS)
    cupy.cuda.cusolver = SimpleNamespace(**CUSOLVER)
    cupy.cuda.device = SimpleNamespace(get_cusolver_handle=lambda: _HANDLE)
    cupy.tril = tril
