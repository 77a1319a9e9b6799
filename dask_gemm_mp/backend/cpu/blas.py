"""BLAS on the CPU: ``out += a @ b`` in place, on strided views, without the GIL.

NumPy cannot add a product to its output, and SciPy's Python wrappers hold the GIL and copy views.
So this calls the function pointers that SciPy publishes in `scipy.linalg.cython_blas`.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable

import numpy as np
from scipy.linalg import cython_blas

from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import blas_layout

#: Sizes from this one up do not fit BLAS's 32-bit integers.
INT_LIMIT = 2**31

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
def function(name: str) -> Callable[..., None] | None:
    """Return a BLAS routine, or None if this SciPy does not declare it with C ints."""
    capsule = getattr(cython_blas, "__pyx_capi__", {}).get(name)
    signature = _capsule_name(capsule) if capsule else b""
    if not re.match(rb"void \((char \*, )+int \*, int \*, ", signature):
        return None
    # Fortran takes every argument by pointer.
    pointers = [ctypes.c_void_p] * signature.count(b"*")
    prototype = ctypes.CFUNCTYPE(None, *pointers)
    return prototype(_capsule_pointer(capsule, signature))


def c_int(value: int) -> object:
    """Return a pointer to a C int, which is how BLAS takes a size."""
    return ctypes.byref(ctypes.c_int(value))


def prefix_and_one(out: Array) -> tuple[str, object]:
    """Return BLAS's letter for the dtype of `out`, and a pointer to 1 in that dtype."""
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
    transpose_a, lda = blas_layout(a)
    transpose_b, ldb = blas_layout(b)
    _, ldc = blas_layout(out)
    if routine is None or alpha != 1 or max(lda, ldb, ldc, *a.shape, *b.shape) >= INT_LIMIT:
        out += alpha * (a @ b)
        return
    # BLAS is column-major, so it computes outᵀ += bᵀaᵀ.
    routine(
        b"T" if transpose_b else b"N",
        b"T" if transpose_a else b"N",
        c_int(b.shape[1]),  # m
        c_int(a.shape[0]),  # n
        c_int(a.shape[1]),  # k
        one,  # α
        b.ctypes.data,
        c_int(ldb),
        a.ctypes.data,
        c_int(lda),
        one,  # β
        out.ctypes.data,
        c_int(ldc),
    )


def syrk(a: Array, out: Array) -> None:
    """Add ``a @ a.T`` to at least the upper triangle of a row-major `out`."""
    assert a.dtype == out.dtype
    assert out.shape == (len(a), len(a))
    prefix, one = prefix_and_one(out)
    routine = function(prefix + "syrk")
    transpose, lda = blas_layout(a)
    _, ldc = blas_layout(out)
    if routine is None or max(lda, *a.shape) >= INT_LIMIT:
        out += a @ a.T
        return
    routine(
        b"L",  # The upper triangle by rows is the lower one by columns.
        b"N" if transpose else b"T",
        c_int(a.shape[0]),  # n
        c_int(a.shape[1]),  # k
        one,  # α
        a.ctypes.data,
        c_int(lda),
        one,  # β
        out.ctypes.data,
        c_int(ldc),
    )
