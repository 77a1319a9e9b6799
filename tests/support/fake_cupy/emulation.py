"""nvmath-python's bindings to cuBLAS, with fixed-point products that really drop their low bits.

The library is cuBLAS 12, which has no such products, until a test calls `upgrade`.
"""

import ctypes
import enum
import math
import sys
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from support.fake_cupy import blas

NAME = "nvmath.bindings.cublas"
FIXED, SPECIAL_VALUES = 1, 0xFFFF


class ComputeType(enum.IntEnum):
    COMPUTE_64F_EMULATED_FIXEDPOINT = 79


class EmulationStrategy(enum.IntEnum):
    EAGER = 2


class GemmAlgo(enum.IntEnum):
    DEFAULT = -1


class cuBLASError(Exception):
    pass


@dataclass
class Handle:
    """Its defaults are cuBLAS's, but for special values, which a variable may have switched off."""

    strategy: int = 0
    control: int = 0
    bits: int = 79
    special_values: int = 0
    stream: int | None = None
    workspace: tuple[int, int] | None = None


def extend(cupy, gpu):
    gpu.cublas_version = (12, 9)
    gpu.own_handles = []

    def state(handle):
        """CuPy's handles are refused, as their settings are shared with the user's own calls."""
        assert 1 <= handle <= len(gpu.own_handles)
        if gpu.cublas_version < (13, 1):
            raise RuntimeError("function is not found")
        return gpu.own_handles[handle - 1]

    def get_property(type):
        return gpu.cublas_version[type]

    def create():
        gpu.own_handles.append(Handle())
        return len(gpu.own_handles)

    def set_stream(handle, stream_id):
        state(handle).stream, state(handle).workspace = stream_id, None

    def set_workspace(handle, workspace, workspace_size_in_bytes):
        state(handle).workspace = workspace, workspace_size_in_bytes

    def set_emulation_strategy(handle, emulation_strategy):
        state(handle).strategy = emulation_strategy

    def set_emulation_special_values_support(handle, mask):
        state(handle).special_values = mask

    def set_fixed_point_emulation_mantissa_control(handle, mantissa_control):
        state(handle).control = mantissa_control

    def set_fixed_point_emulation_max_mantissa_bit_count(handle, max_mantissa_bit_count):
        state(handle).bits = max_mantissa_bit_count

    def gemm_ex(
        handle,
        transa,
        transb,
        m,
        n,
        k,
        alpha,
        a,
        atype,
        lda,
        b,
        btype,
        ldb,
        beta,
        c,
        ctype,
        ldc,
        compute_type,
        algo,
    ):
        settings = state(handle)
        if int(gpu.capability) < 80:
            raise cuBLASError("NOT_SUPPORTED (15)")
        assert (atype, btype, ctype, compute_type, algo) == (1, 1, 1, 79, -1)
        assert (settings.strategy, settings.control) == (EmulationStrategy.EAGER, FIXED)
        assert settings.stream == cupy.cuda.get_current_stream().ptr
        slices = math.ceil((settings.bits + 1) / 8)
        _check_workspace(*settings.workspace, m, n, k, slices)
        a = blas._matrix(a, 1, (k, m), lda).T if transa else blas._matrix(a, 1, (m, k), lda)
        b = blas._matrix(b, 1, (n, k), ldb).T if transb else blas._matrix(b, 1, (k, n), ldb)
        c = blas._matrix(c, 1, (m, n), ldc)
        alpha, beta = (ctypes.c_double.from_address(address).value for address in (alpha, beta))
        gpu.products.append(f"fixed{8 * slices - 1}")
        with np.errstate(all="ignore"):
            product = sliced_product(a, b, slices)
            if settings.special_values == SPECIAL_VALUES:
                product = np.where(np.isfinite(native := a @ b), product, native)
            c[...] = alpha * product + (beta * c if beta else 0)

    module = ModuleType(NAME)
    functions = (
        get_property,
        create,
        set_stream,
        set_workspace,
        gemm_ex,
        set_emulation_strategy,
        set_emulation_special_values_support,
        set_fixed_point_emulation_mantissa_control,
        set_fixed_point_emulation_max_mantissa_bit_count,
    )
    for member in (*functions, ComputeType, EmulationStrategy, GemmAlgo, cuBLASError):
        setattr(module, member.__name__, member)
    cupy.cuda.Stream.ptr = 7
    return {NAME: module}


def _check_workspace(pointer, nbytes, m, n, k, slices):
    """It must be live memory that holds the operands' slices, and an int32 sum for each slice."""
    blas._matrix(pointer, 1, (nbytes // 8, 1), nbytes // 8)
    assert nbytes >= slices * (m * k + k * n + 4 * m * n)


def sliced_product(a, b, slices):
    """The products of the slices p of `a` and q of `b` with p + q < `slices`, added up.

    NVIDIA does not publish how it rounds. This way comes within a fifth of the errors that have
    been reported for cuBLAS 13.3 on an H800.
    """
    left, rows = _slices(a, slices)
    right, cols = _slices(b.T, slices)
    pairs = ((p, q) for p in range(slices) for q in range(slices - p))
    return np.ldexp(sum(left[p] @ right[q].T for p, q in pairs), rows + cols.T)


def _slices(x, count):
    """Signed digits of 8 bits, the largest first, and the exponent that each row shares."""
    x = np.where(np.isfinite(x), x, 0)
    exponents = np.frexp(abs(x).max(1, keepdims=True))[1] + 1
    rest = np.floor(np.ldexp(x, 8 * count - 1 - exponents))
    digits = []
    for place in range(count):
        digit = (rest + 128) % 256 - 128
        rest = (rest - digit) / 256
        digits.insert(0, np.ldexp(digit, 8 * (place - count) + 1))
    return digits, exponents


def upgrade(gpu, speedups):
    """Give `gpu` cuBLAS 13.1, and events that count only its products.

    A float64 product takes a second, and a fixed-point one is ``speedups[bits]`` times as fast.
    """
    gpu.cublas_version = (13, 1)
    seconds = {f"fixed{bits}": 1 / speedup for bits, speedup in speedups.items()}

    def record(event):
        event.time = sum(seconds.get(arithmetic, 1) for arithmetic in gpu.products)
        event.waits = gpu.waits

    sys.modules["cupy"].cuda.Event.record = record
