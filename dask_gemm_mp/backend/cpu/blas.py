"""BLAS on the CPU: ``out += a @ b`` in place, on strided views, without the GIL.

NumPy cannot add a product to its output, and SciPy's Python wrappers hold the GIL and copy views.
So this calls the function pointers that SciPy publishes in `scipy.linalg.cython_blas`.
"""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

import numpy as np
from scipy.linalg import cython_blas

from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import blas_layout

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def runs_as(fmt: Format) -> Format:
    """The format in which this device runs a product planned in `fmt`."""
    return FLOAT64 if fmt is FLOAT64 else FLOAT32


@functools.cache
def function(name: str) -> Any:
    """A BLAS routine, or None if this SciPy does not declare it with C ints."""
    capsule = getattr(cython_blas, "__pyx_capi__", {}).get(name)
    signature = _capsule_name(capsule) if capsule else b""
    if not re.match(rb"void \((char \*, )+int \*, int \*, ", signature):
        return None
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * signature.count(b"*"))
    return prototype(_capsule_pointer(capsule, signature))


def c_int(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def prefix_and_one(out: Array) -> tuple[str, Any]:
    if out.dtype == np.float64:
        return "d", ctypes.byref(ctypes.c_double(1))
    return "s", ctypes.byref(ctypes.c_float(1))


def gemm(a: Array, b: Array, out: Array, fmt: Format, alpha: float = 1.0) -> None:
    """``out += alpha * a @ b``, for arrays in `fmt` and a row-major `out`."""
    assert a.dtype == b.dtype == out.dtype == fmt.dtype
    assert out.shape == (a.shape[0], b.shape[1])
    assert a.shape[1] == b.shape[0]
    prefix, one = prefix_and_one(out)
    routine = function(prefix + "gemm")
    (flip_a, lda), (flip_b, ldb), (_, ldc) = blas_layout(a), blas_layout(b), blas_layout(out)
    if routine is None or alpha != 1 or max(lda, ldb, ldc, *a.shape, *b.shape) >= 2**31:
        out += alpha * (a @ b)
        return
    routine(
        b"T" if flip_b else b"N", b"T" if flip_a else b"N",
        c_int(b.shape[1]), c_int(a.shape[0]), c_int(a.shape[1]),
        one, b.ctypes.data, c_int(ldb), a.ctypes.data, c_int(lda), one, out.ctypes.data, c_int(ldc),
    )  # fmt: skip


def syrk(a: Array, out: Array) -> None:
    """Add ``a @ a.T`` to at least the upper triangle of a row-major `out`."""
    assert a.dtype == out.dtype
    assert out.shape == (len(a), len(a))
    prefix, one = prefix_and_one(out)
    routine = function(prefix + "syrk")
    (flip, lda), (_, ldc) = blas_layout(a), blas_layout(out)
    if routine is None or max(lda, *a.shape) >= 2**31:
        out += a @ a.T
        return
    routine(
        b"L", b"N" if flip else b"T", c_int(a.shape[0]), c_int(a.shape[1]),
        one, a.ctypes.data, c_int(lda), one, out.ctypes.data, c_int(ldc),
    )  # fmt: skip
