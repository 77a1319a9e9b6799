"""Loops that read a narrow tile once, to multiply it by vectors.

This module needs Numba, and is imported on first use. The loops release the GIL, and Numba keeps
them on disk. The NumPy code in the tiles' methods is the reference. The loops form the same values
and products, and differ from it only in how their sums round.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import ml_dtypes
import numba
import numpy as np
from llvmlite import ir
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from dask_gemm_mp.tile import compiling
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import Format

#: How to move a narrow format into float32's fields: the shift that lines up the significands, and
#: the mask that keeps one copy of the sign.
Fields = tuple[int, int]
#: int8, float32 and float64 are read as they are.
NO_FIELDS = (0, 0)

#: Sums may be reordered, so that they run in vector registers. NaN and inf keep their meaning.
_REORDERED = {"reassoc", "contract"}
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_intrinsic: _Decorator = intrinsic


class _SharedCache(FunctionCache):
    """Numba's cache, in a folder that many processes share. A fault there costs only time."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            found = super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None
        # Two processes that save different signatures at once may give their files one name.
        return found if found is not None and found.signature.args == sig else None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # It reads the index too.
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


class _CompilerTimer(event.Listener, threading.local):
    """Times each thread while it holds or awaits the lock under which Numba loads and compiles."""

    def __init__(self) -> None:
        self._open: list[AbstractContextManager[None]] = []

    def on_start(self, _: Any) -> None:
        self._open.append(compiling.timed())
        self._open[-1].__enter__()

    def on_end(self, _: Any) -> None:
        if self._open:  # The thread may have taken the lock before this module was imported.
            self._open.pop().__exit__(None, None, None)


event.register("numba:compiler_lock", _CompilerTimer())  # type: ignore[no-untyped-call]


def compile_loop(function: Callable[..., Any], fastmath: Any = _REORDERED) -> Callable[..., Any]:
    """Make `function` a Numba loop that releases the GIL and is cached on disk."""
    loop: Any = numba.njit(nogil=True, fastmath=fastmath)(function)
    # ``cache=True`` does this with Numba's own class.
    loop._cache = _SharedCache(function)  # type: ignore[no-untyped-call]
    return loop  # type: ignore[no-any-return]


@_intrinsic
def read_entry(_: Any, data: Any, fields: Any, row: Any, col: Any) -> Any:
    """``data[row, col]`` as float64, for `data` whose rows are contiguous.

    Numba's own indexing does not vectorise over padded rows, and widens all integers to 64 bits.
    """

    def generate(context: Any, build: Any, signature: Any, values: Any) -> Any:
        array_value, fields_value, row_value, col_value = values
        array = context.make_array(data)(context, build, array_value)
        first_byte = build.bitcast(array.data, ir.IntType(8).as_pointer())
        row_offset = build.mul(row_value, build.extract_value(array.strides, 0))
        row_start = build.bitcast(build.gep(first_byte, [row_offset]), array.data.type)
        value = build.load(build.gep(row_start, [col_value]))
        if data.dtype == numba.int8:
            return build.sitofp(value, ir.DoubleType())
        if isinstance(value.type, ir.IntType):
            # Narrow floats are held as unsigned integers. Their bits are moved to make a float32.
            int32 = ir.IntType(32)
            shift = build.trunc(build.extract_value(fields_value, 0), int32)
            mask = build.trunc(build.extract_value(fields_value, 1), int32)
            shifted = build.shl(build.sext(value, int32), shift)
            value = build.bitcast(build.and_(shifted, mask), ir.FloatType())
        return build.fpext(value, ir.DoubleType())

    return numba.float64(data, fields, numba.intp, numba.intp), generate


@compile_loop
def dot_rows(data: Array, fields: Fields, x: Floats, out: Floats) -> None:
    """``out += data @ x``. Four rows at a time share each load of `x`."""
    height, width = data.shape
    for i in range(0, height - 3, 4):
        a = b = c = d = 0.0
        for j in range(width):
            a += read_entry(data, fields, i, j) * x[j]
            b += read_entry(data, fields, i + 1, j) * x[j]
            c += read_entry(data, fields, i + 2, j) * x[j]
            d += read_entry(data, fields, i + 3, j) * x[j]
        out[i] += a
        out[i + 1] += b
        out[i + 2] += c
        out[i + 3] += d
    for i in range(height - height % 4, height):
        for j in range(width):
            out[i] += read_entry(data, fields, i, j) * x[j]


@compile_loop
def dot_rows_by_fours(data: Array, fields: Fields, x: Floats, out: Floats) -> None:
    """``out[:] = data @ x.T``, where 4 divides the rows of `x`. Eight sums share six loads."""
    height, width = data.shape
    for i in range(0, height, 2):
        k = min(i + 1, height - 1)  # An odd last row is paired with itself.
        for c in range(0, len(x), 4):
            x0, x1, x2, x3 = x[c], x[c + 1], x[c + 2], x[c + 3]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for j in range(width):
                a, b = read_entry(data, fields, i, j), read_entry(data, fields, k, j)
                a0, a1, a2, a3 = a0 + a * x0[j], a1 + a * x1[j], a2 + a * x2[j], a3 + a * x3[j]
                b0, b1, b2, b3 = b0 + b * x0[j], b1 + b * x1[j], b2 + b * x2[j], b3 + b * x3[j]
            out[i, c], out[i, c + 1], out[i, c + 2], out[i, c + 3] = a0, a1, a2, a3
            out[k, c], out[k, c + 1], out[k, c + 2], out[k, c + 3] = b0, b1, b2, b3


@compile_loop
def add_rows(data: Array, fields: Fields, x: Floats, out: Floats) -> None:
    """``out += x @ data``. Four rows at a time share each store to `out`."""
    height, width = data.shape
    for i in range(0, height - 3, 4):
        a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
        for j in range(width):
            out[j] += (
                read_entry(data, fields, i, j) * a
                + read_entry(data, fields, i + 1, j) * b
                + read_entry(data, fields, i + 2, j) * c
                + read_entry(data, fields, i + 3, j) * d
            )
    for i in range(height - height % 4, height):
        for j in range(width):
            out[j] += read_entry(data, fields, i, j) * x[i]


@compile_loop
def _scale_exactly(x: Floats, factor: float, out: Floats) -> bool:
    """``out[:] = x * factor``, and whether that stayed among float64's normal numbers."""
    exact = True
    for n in range(len(x)):
        out[n] = x[n] * factor
        size = abs(out[n])
        exact &= (x[n] == 0) | ((size >= 2.0**-1022) & (size < np.inf))
    return exact


@functools.cache
def fields_of(fmt: Format) -> tuple[Fields, int]:
    """Give a format's fields, and the power of two by which `read_entry` then reads too small."""
    if fmt.carrier == fmt.dtype:
        return NO_FIELDS, 0
    info = ml_dtypes.finfo(fmt.dtype)
    mask = -(2**31) | (2 ** (23 + int(info.nexp)) - 1)
    shift = 23 - int(info.nmant)
    return (shift, mask), 126 + int(info.minexp)


def multiply(data: Array, fmt: Format, exponent: int, x: Floats) -> Floats | None:
    """Compute ``data * 2**exponent @ x``, or give None if no loop suits the layout or the scale.

    In float16 and float8, `data` must be finite. The scale goes into `x`, which is far smaller.
    """
    count = x.shape[1]
    by_rows = data.strides[1] == data.itemsize
    by_columns = data.strides[0] == data.itemsize
    suits_one_vector = count == 1 and (by_rows or by_columns)
    suits_fours = count % 4 == 0 and by_rows
    if not (suits_one_vector or suits_fours) or len(x) != data.shape[1]:
        return None
    fields, bias = fields_of(fmt)
    exponent += bias
    x = np.ascontiguousarray(x.T, np.float64)
    if exponent:
        scaled = np.empty_like(x)
        if abs(exponent) > 1000 or not _scale_exactly(x.ravel(), 2.0**exponent, scaled.ravel()):
            return None
        x = scaled
    out = np.zeros((len(data), count))
    if count != 1:
        dot_rows_by_fours(data, fields, x, out)
    elif by_rows:
        dot_rows(data, fields, x.ravel(), out.ravel())
    else:
        add_rows(data.T, fields, x.ravel(), out.ravel())
    return out
