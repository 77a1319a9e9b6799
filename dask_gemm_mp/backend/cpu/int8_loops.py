"""The passes of `int8` as compiled loops, which read each entry once. This module needs Numba.

Numba vectorises only over contiguous arrays. So a loop gets all memory of a strided array as one
flat array, with its strides, and cuts its rows from that.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dask_gemm_mp.tile.compiled import compile_loop
from dask_gemm_mp.tile.devices import Array, Floats

#: Adding this to a float64 below 2⁵¹ rounds it to an integer, and leaves that in its last bits.
_ROUNDER = 1.5 * 2.0**52

_exact_loop = functools.partial(compile_loop, fastmath=False)
_finite_loop = functools.partial(compile_loop, fastmath={"reassoc", "contract", "nnan", "nsz"})


def flatten(array: Array, writeable: bool = False) -> tuple[Array, tuple[int, ...]]:
    """Give the memory that `array` spans, and its strides in entries."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    length = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, strides, strict=True))
    return as_strided(array, (length,), (array.itemsize,), writeable=writeable), strides


def _has_contiguous_rows(array: Array) -> bool:
    return bool(array.strides[-1] == array.itemsize or array.shape[-1] == 1)


@_finite_loop
def _measure_across(data: Array, pitch: int, width: int, peaks: Floats, squares: Floats) -> None:
    # Magnitudes order like their bits, and only a maximum of integers is vectorised.
    peak_bits = peaks.view(np.int64)
    for i in range(len(peaks)):
        row = data[i * pitch : i * pitch + width]
        peak = np.int64(0)
        total = 0.0
        for j in range(width):
            x = np.float64(row[j])
            peak = max(peak, np.float64(abs(x)).view(np.int64))
            total += x * x
        peak_bits[i] = peak
        squares[i] = total


@_finite_loop
def _measure_down(data: Array, pitch: int, height: int, peaks: Floats, squares: Floats) -> None:
    width = len(peaks)
    for i in range(height):
        row = data[i * pitch : i * pitch + width]
        for j in range(width):
            x = abs(np.float64(row[j]))
            peaks[j] = x if x > peaks[j] else peaks[j]
            squares[j] += x * x


def measure_rows(values: Array) -> tuple[Floats, Floats]:
    """Find the largest magnitude and the sum of squares of each row."""
    height, width = values.shape
    peaks, squares = np.zeros(height), np.zeros(height)
    data, (down, across) = flatten(values)
    if _has_contiguous_rows(values):
        _measure_across(data, down, width, peaks, squares)
    else:
        _measure_down(data, across, width, peaks, squares)
    return peaks, squares


@_exact_loop
def _cut(
    data: Array,
    pitch: int,
    factors: Floats,
    by_rows: bool,
    offset: int,
    out: Array,
    shape: tuple[int, int, int],
    strides: tuple[int, int, int],
) -> None:
    count, height, width = shape
    # With 128 added to each digit, they are the bytes of the number, and need no carries.
    bias = -offset
    for p in range(count):
        bias += 128 << (8 * p)
    numbers = np.empty(width)
    bits = numbers.view(np.int64)
    for i in range(height):
        row = data[i * pitch : i * pitch + width]
        if by_rows:
            factor = factors[i]
            for j in range(width):
                numbers[j] = row[j] * factor + _ROUNDER
        else:
            for j in range(width):
                numbers[j] = row[j] * factors[j] + _ROUNDER
        for p in range(count):
            start = p * strides[0] + i * strides[1]
            digits = out[start : start + width]
            shift = 8 * (count - 1 - p)
            for j in range(width):
                digits[j] = ((bits[j] + bias) >> shift) ^ 128


def cut(values: Array, factors: Floats, offset: int, out: Array) -> None:
    """Do a `Cut`. The loop follows the memory order of `values`."""
    by_rows = _has_contiguous_rows(values)
    if not by_rows:
        values, out = values.T, out.swapaxes(1, 2)
    target = out if _has_contiguous_rows(out) else np.empty(out.shape, np.int8)
    data, (pitch, _) = flatten(values)
    flat, strides = flatten(target, writeable=True)
    _cut(data, pitch, factors, by_rows, offset, flat, out.shape, strides)
    if target is not out:
        out[...] = target


@_exact_loop
def _add(
    out: Array,
    pitch: int,
    sums: Array,
    levels: int,
    strides: tuple[int, int, int],
    row_scales: Floats,
    col_scales: Floats,
) -> None:
    width = len(col_scales)
    lower = np.zeros(width)  # The levels after the first, in the units of the first.
    for i in range(len(row_scales)):
        for level in range(levels - 1, 0, -1):
            start = level * strides[0] + i * strides[1]
            part = sums[start : start + width]
            carried = 0.0 if level == levels - 1 else 1.0
            for j in range(width):
                lower[j] = (lower[j] * carried + part[j]) * (1 / 256)
        first = sums[i * strides[1] : i * strides[1] + width]
        row = out[i * pitch : i * pitch + width]
        scale = row_scales[i]
        for j in range(width):
            row[j] += (lower[j] + first[j]) * scale * col_scales[j]


def add(out: Array, sums: Array, row_scales: Floats, col_scales: Floats) -> None:
    """Do an `Addition`."""
    flat_out, (pitch, _) = flatten(out, writeable=True)
    flat_sums, strides = flatten(sums)
    _add(flat_out, pitch, flat_sums, len(sums), strides, row_scales, col_scales)
