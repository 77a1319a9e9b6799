"""Tile products by cuBLAS's fixed-point emulation of float64, which runs on int8 matrix cores.

cuBLAS scales each row of A and each column of B by a power of two, and cuts the entries into slices
of 8 bits. So errors are relative to the largest entry of a row or column, and the time grows with
the square of the slices. There is a method for each number of slices, and ``tol`` picks among them.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import cuda
from dask_gemm_mp.backend.method import Facts, Method, Step
from dask_gemm_mp.backend.methods.dense import DENSE, multiply
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile.devices import Array, Floats, address_of, library, synchronize
from dask_gemm_mp.tile.formats import FLOAT64, Format
from dask_gemm_mp.tile.memory import blas_layout

#: This is the first cuBLAS that has this arithmetic. It came with CUDA 13.0 Update 2.
_FIRST_VERSION = (13, 1)
#: Cards need at least this compute capability.
_FIRST_CAPABILITY = 80
_R_64F = 1  #: It is a value of cudaDataType_t.
_FIXED_MANTISSA = 1  #: It is a value of cudaEmulationMantissaControl.
_ALL_SPECIAL_VALUES = 0xFFFF  #: It is a value of cudaEmulationSpecialValuesSupport.
#: The side of the product that is timed. Calls that are smaller than that run natively.
_TIMED_SIDE = 4096
#: Longer sides are cut, which keeps the workspace at about 3 GiB or less.
_LONGEST_SIDE = 8192
#: A smaller gain could be noise in the timing, and would not pay for the checks.
_LEAST_RATE = 1.15
#: A row's scale squared over its mean square, as it is for some thousands of normal numbers.
_PEAK = 32


class FixedPoint(Method):
    """Each entry keeps a sign and ``8·slices - 1`` bits below the scale of its row or column."""

    format = FLOAT64
    all_or_nothing = True
    note = "some float64 products run in cuBLAS's fixed-point arithmetic"

    def __init__(self, slices: int) -> None:
        self.slices = slices
        self.digits = 8 * slices - 1
        self.name = f"fixed:{self.digits}"

    def timed_rate(self) -> float | None:
        cublas = _bindings()
        rate = _timed_rates(cublas).get(self, 0.0) if cublas else 0.0
        return rate if rate >= _LEAST_RATE else None

    def suits(self, facts: Facts) -> bool:
        """Tiles that are held as factors would cut the calls into small ones."""
        if facts.ranks is not None and any((ranks >= 0).any() for ranks in facts.ranks):
            return False
        m, k, n = (int(sizes.sum()) for sizes in facts.sizes)
        return _is_large(m, k, n)

    def squared_error(self, facts: Facts) -> Floats | float:
        """(4·peak·typical² + slices/2 · peak² · the largest bounds²/k) / 4^bits, for inner size k.

        The first term is for cutting the operands, which may all be cut in one direction. The
        second is for the products of low slices, which are left out. Both factors are empirical.
        Norms do not show the peaks within a tile, so higher ones are left to the checks.
        """
        inner = np.maximum(facts.sizes[1], 1)[:, None]
        # All inner tiles may share one call, and then have the scale of the largest among them.
        largest = inner * np.square(facts.bounds / inner).max(1, keepdims=True)
        left_out = self.slices / 2 * _PEAK**2 * largest
        errors: Floats = (4 * _PEAK * facts.typical**2 + left_out) / 4.0**self.digits
        return errors

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for step in steps:
            multiply(step, FLOAT64, sums, self.gemm)

    def run_exactly(self, steps: Sequence[Step], sums: Sums) -> None:
        DENSE[FLOAT64].run_exactly(steps, sums)

    def gemm(self, a: Array, b: Array, out: Array, fmt: Format, alpha: float = 1.0) -> None:
        """`Backend.gemm` for float64. It runs natively unless this card is known to gain."""
        m, k = a.shape
        n = b.shape[1]
        if not (_is_large(m, k, n) and self.timed_rate()):
            cuda.gemm(a, b, out, fmt, alpha)
            return
        for rows, inner, cols in itertools.product(_cut_side(m), _cut_side(k), _cut_side(n)):
            left = a[rows, inner]
            right = b[inner, cols]
            try:
                self.emulate(left, right, out[rows, cols], alpha)
            except MemoryError:  # The plan has not set memory aside for the workspace.
                cuda.gemm(left, right, out[rows, cols], fmt, alpha)

    def emulate(self, a: Array, b: Array, out: Array, alpha: float = 1.0) -> None:
        """Queue ``out += alpha * a @ b`` on the current stream, in one call of cuBLAS."""
        cupy = library("gpu")
        cublas = _bindings()
        m, k = a.shape
        n = b.shape[1]
        # Left to itself, cuBLAS would ask the driver for memory that CuPy's pool has taken.
        workspace = cupy.empty(_workspace_bytes(m, k, n, self.slices), np.uint8)
        handle = _handle(cublas, cupy.cuda.runtime.getDevice(), threading.get_ident())
        cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)  # This drops any workspace.
        cublas.set_workspace(handle, workspace.data.ptr, workspace.nbytes)
        cublas.set_fixed_point_emulation_max_mantissa_bit_count(handle, self.digits)
        flip_a, lda = blas_layout(a)
        flip_b, ldb = blas_layout(b)
        _, ldc = blas_layout(out)
        weight = np.array(alpha, np.float64)
        one = np.array(1.0)
        # cuBLAS is column-major, so it computes outᵀ += α·bᵀ·aᵀ.
        cublas.gemm_ex(
            handle,
            int(flip_b),
            int(flip_a),
            n,
            m,
            k,
            weight.ctypes.data,
            address_of(b),
            _R_64F,
            ldb,
            address_of(a),
            _R_64F,
            lda,
            one.ctypes.data,
            address_of(out),
            _R_64F,
            ldc,
            cublas.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT,
            cublas.GemmAlgo.DEFAULT,
        )


def _is_large(m: int, k: int, n: int) -> bool:
    """Whether a product has as many flops for each entry to convert as the one that is timed."""
    return 3 * m * k * n >= _TIMED_SIDE * max(m * k + k * n + m * n, 1)


def _cut_side(length: int) -> list[slice]:
    """Cut a side into nearly equal parts. They start at even entries, so that they stay aligned."""
    parts = math.ceil(length / _LONGEST_SIDE)
    step = 2 * math.ceil(length / parts / 2)
    return [slice(start, start + step) for start in range(0, length, step)]


def _workspace_bytes(m: int, k: int, n: int, slices: int) -> int:
    """The bound of cuBLAS's manual: int8 operands, int32 scales and sums, and a margin."""
    m = 1024 * math.ceil(m / 1024)
    k = 128 * math.ceil(k / 128)
    n = 1024 * math.ceil(n / 1024)
    operands = slices * (m * k + k * n)
    sums = 4 * slices * m * n
    scales = 4 * (m + n)
    return (operands + sums + scales) * 5 // 4 + 2**27


def _bindings() -> Any:
    """nvmath-python's bindings to cuBLAS, or None if this worker cannot emulate."""
    cupy = library("gpu")
    if cupy.cuda.runtime.is_hip or int(cupy.cuda.Device().compute_capability) < _FIRST_CAPABILITY:
        return None
    try:
        cublas = importlib.import_module("nvmath.bindings.cublas")
        version = cublas.get_property(0), cublas.get_property(1)
    except (ImportError, RuntimeError):  # The second says that it found no library.
        return None
    return cublas if version >= _FIRST_VERSION else None


@functools.cache
def _handle(cublas: Any, device: int, thread: int) -> int:
    """A handle of our own, so that these settings never reach the products of CuPy's."""
    handle: int = cublas.create()
    cublas.set_emulation_strategy(handle, cublas.EmulationStrategy.EAGER)
    cublas.set_fixed_point_emulation_mantissa_control(handle, _FIXED_MANTISSA)
    cublas.set_emulation_special_values_support(handle, _ALL_SPECIAL_VALUES)
    return handle


@functools.cache
def _timed_rates(cublas: Any) -> dict[FixedPoint, float]:
    """Each method's rate over native float64's, by the fastest of three runs that take turns."""
    cupy = library("gpu")
    shape = _TIMED_SIDE, _TIMED_SIDE
    calls = [functools.partial(cuda.gemm, fmt=FLOAT64), *(method.emulate for method in METHODS)]
    try:
        a = cupy.random.default_rng(0).standard_normal(shape)
        out = cupy.zeros(shape)
        times = [[_milliseconds(call, a, out) for call in calls] for _ in range(3)]
    except (MemoryError, cublas.cuBLASError):
        return {}
    native, *emulated = np.min(times, 0).tolist()
    return {method: native / time for method, time in zip(METHODS, emulated, strict=True)}


def _milliseconds(gemm: Any, a: Array, out: Array) -> float:
    cupy = library("gpu")
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    gemm(a, a, out)
    end.record()
    synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end))


#: Two slices are less accurate than float16, and seven would serve only float64's own rounding.
METHODS = tuple(FixedPoint(slices) for slices in range(3, 7))
