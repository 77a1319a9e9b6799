"""The ways to estimate all pairs of two panels by a matrix product, each with a proven bound.

If x̂ stands in for the row x, and eₓ = ‖x − x̂‖, then |x·y − x̂·ŷ| ≤ eₓ‖y‖ + ‖x̂‖e_y. Every other
rounding is at most some multiple of ‖x‖‖y‖, or a tiny constant, and so it can be added to eₓ.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.integer_units import Kernel
from dask_gemm_mp.backend.slices import MOST_DEPTH
from dask_gemm_mp.pairs.dots import cut
from dask_gemm_mp.pairs.rows import (
    LEAST_MAGNITUDE,
    Rounding,
    Rows,
    find_kernel,
    float_rate,
    value_dtype,
)
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format
from dask_gemm_mp.tile.memory import temporary

#: BLAS gets this many inner indices at a time, as its bound grows with their number.
_BLAS_DEPTH = 4096


class Terms(NamedTuple):
    """Four numbers for each row, which turn the sum s of a pair (i, j) into bounds on its value.

    The value is within errors[i]·norms[j] + norms[i]·errors[j] of
    s·scales[i]·scales[j] − shifts[i]·shifts[j], even if these are computed in float64.
    Where that gives NaN, nothing is known.
    """

    scales: Floats
    shifts: Floats
    errors: Floats
    norms: Floats

    def of(self, rows: slice) -> Terms:
        return Terms(*(x[rows] for x in self))


class Estimator(NamedTuple):
    """One way to multiply two panels: on the integer units if it has a `kernel`, else by BLAS."""

    format: Format
    rate: float  #: Over that of float64.
    is_exact: bool  #: Whether the sums are the dot products themselves.
    kernel: Kernel | None = None
    roundings: tuple[Rounding, Rounding] | None = None

    def operands(self, x: Rows, y: Rows) -> tuple[Array, Array]:
        if self.roundings is None:
            return x.values, y.values
        return self.roundings[0].digits, self.roundings[1].digits

    def terms(self, x: Rows, y: Rows) -> tuple[Terms, Terms]:
        if self.roundings is not None:
            left, right = self.roundings
            return _find_terms(x, left.scales, left.errors), _find_terms(
                y, right.scales, right.errors
            )
        relative, tiny = (0, 0) if self.is_exact else _bound_blas(self.format.dtype, x.depth)
        on_left, on_right = (_find_terms(r, 1.0, relative * r.norms + tiny) for r in (x, y))
        return on_left, on_right

    def multiply(self, a: Array, b: Array) -> Array:
        """Give ``a @ b.T`` for rows of the `operands`, valid until this thread's next call."""
        depth = a.shape[1]
        meter.count("flops", self.format.name, 2 * len(a) * len(b) * depth)
        runs = cut(depth, _BLAS_DEPTH if self.kernel is None else MOST_DEPTH)
        with meter.timed("kernel", self.format.name), np.errstate(all="ignore"):
            if len(runs) == 1:
                return self._multiply_run(a, b)
            total = temporary("pair totals", a, np.float64, (len(a), len(b)))
            total[...] = 0
            for run in runs:
                total += self._multiply_run(a[:, run], b[:, run])
            return total

    def _multiply_run(self, a: Array, b: Array) -> Array:
        backend = interface.current()
        if self.kernel is not None:
            sums: Array = backend.int8.new_sums((1, len(a), len(b)))[0]
            self.kernel.gemm(a, b, sums, False)
            return sums
        dtype = self.format.dtype
        sums = temporary("pair sums", a, dtype, (len(a), len(b)))
        sums[...] = 0
        backend.gemm(_convert(a, dtype, "left"), _convert(b, dtype, "right").T, sums, self.format)
        return sums


def _convert(rows: Array, dtype: np.dtype[Any], side: str) -> Array:
    if rows.dtype == dtype:
        return rows
    converted = temporary(f"{side} rows", rows, dtype, rows.shape)
    converted[...] = rows
    return converted


def _bound_blas(dtype: np.dtype[Any], depth: int) -> tuple[float, float]:
    """Give r and t such that errors of r·‖x‖ + t in both rows cover the rounding of BLAS.

    A sum of n products, in any order, is within γₙ‖x‖‖y‖, where γₙ = nu / (1 − nu). Each operation
    may also flush a subnormal number to zero.
    """
    info = np.finfo(dtype)
    nu = (min(depth, _BLAS_DEPTH) + 2) * float(info.eps) / 2
    return nu / (1 - nu) / 2, math.sqrt(2 * depth * float(info.tiny))


def _find_terms(rows: Rows, scales: Floats | float, errors: Floats) -> Terms:
    """Give the terms of rows that are multiplied as ``scales * digits``, with these `errors`."""
    weights = np.ones(len(rows)) if rows.metric == "dot" else 1 / np.sqrt(rows.squares)
    shifts = np.zeros(len(rows))
    if rows.totals is not None:
        shifts = rows.totals * weights
        weights = weights * math.sqrt(rows.depth)
    # The norms, the errors and the redone product are float64 sums, each within depth·2⁻⁵³.
    # The 32 covers the steps of the test itself. The value is then rounded to its dtype.
    info = np.finfo(value_dtype(rows.dtype))
    relative = 4 * (rows.depth + 32) * 2.0**-53 + float(info.eps) / 2
    # This covers what underflows in those sums, and a subnormal value.
    tiny = math.sqrt(rows.depth + 1) * LEAST_MAGNITUDE + math.sqrt(float(info.smallest_subnormal))
    # A GPU may flush subnormal entries as it widens them.
    errors = errors + math.sqrt(rows.depth) * float(info.tiny)
    norms = (rows.norms + errors) * weights * (1 + relative) + tiny  # ‖x̂‖ ≤ ‖x‖ + eₓ
    return Terms(scales * weights, shifts, errors * weights + relative * norms + tiny, norms)


def list_estimators(x: Rows, y: Rows) -> list[Estimator]:
    """Give the ways to multiply two panels that this device has, the fastest first."""
    found = []
    if x.roundings:
        is_exact = x.values.dtype == y.values.dtype == np.int8
        for rounding in y.roundings:
            if kernel := find_kernel(rounding.largest):
                roundings = x.roundings[0], rounding
                found.append(Estimator(INT8, kernel.rate, is_exact, kernel, roundings))
    # No partial sum is larger than ‖x‖‖y‖. Halving a limit allows for all rounding.
    peaks = [max(float(rows.norms.max()), 1.0) for rows in (x, y)]
    for fmt in (FLOAT32, FLOAT64):
        info = np.finfo(fmt.dtype)
        fits = x.dtype != np.float64 and math.prod(peaks) < float(info.max) / 2
        if fits or fmt is FLOAT64:
            is_exact = x.is_integer and math.prod(peaks) <= 2.0**info.nmant
            found.append(Estimator(fmt, float_rate(fmt.dtype), is_exact))
    return sorted(found, key=lambda estimator: -estimator.rate)
