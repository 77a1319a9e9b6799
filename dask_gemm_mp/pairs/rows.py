"""A panel of rows, in the form in which it is compared with others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.integer_units import Kernel
from dask_gemm_mp.pairs.dots import cut_for_pass, dot_pairs, find_loops
from dask_gemm_mp.tile import devices, parallel
from dask_gemm_mp.tile.devices import Array, Floats, Mask
from dask_gemm_mp.tile.formats import INT8

METRICS = ("dot", "cosine", "correlation")

#: Float64 holds every integer up to this.
LARGEST_EXACT = 2**53
#: Between this and its inverse, magnitudes can be squared and summed in float64.
LEAST_MAGNITUDE = 2.0**-400
#: Rows are rounded to the first of these magnitudes. AVX2's fastest kernel needs the second.
_FULL_DIGIT = 127
_HALF_DIGIT = 64
#: Where the metric ignores a row's scale, its largest entry is kept within 2 to ± this power.
_LARGEST_EXPONENT = 30


class Rounding(NamedTuple):
    """Rows as ``scales[:, None] * digits``."""

    digits: Array  #: int8
    largest: int  #: No digit is larger in magnitude.
    scales: Floats
    errors: Floats  #: The norm of what each row lost.


@dataclass(frozen=True, eq=False)
class Rows:
    """Consecutive rows of an operand, on the host.

    With s = ``values[i] @ values[j]``, a pair's value is s for "dot", and else
    s / √(squares[i]·squares[j]). Integers cannot be centred exactly, so for their correlation
    depth·s − totals[i]·totals[j] takes the place of s.
    """

    start: int  #: The number of the first row.
    metric: str
    dtype: np.dtype[Any]  #: The `common_dtype` of the operands.
    values: Array
    norms: Floats  #: Those of `values`, or inf if they are too large to work with.
    squares: Floats
    totals: Floats | None
    roundings: tuple[Rounding, ...]  #: The finest is first.

    def __len__(self) -> int:
        return len(self.values)

    def __sizeof__(self) -> int:
        arrays = [self.values, self.norms, self.squares, self.totals]
        for digits, _, scales, errors in self.roundings:
            arrays += [digits, scales, errors]
        return sum({id(x): x.nbytes for x in arrays if x is not None}.values())

    @property
    def depth(self) -> int:
        return int(self.values.shape[1])

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind == "i"


def common_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """Give the dtype in which operands are compared: float32, float64, or int64 for integers."""
    if all(np.dtype(dtype).kind in "biu" for dtype in dtypes):
        return np.dtype(np.int64)
    return np.dtype(np.float32 if all(np.can_cast(x, np.float32) for x in dtypes) else np.float64)


def value_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Give the dtype of the values of pairs, for operands of this `common_dtype`."""
    return np.dtype(np.float32 if dtype == np.float32 else np.float64)


def float_rate(dtype: DTypeLike) -> float:
    """Give about the rate of BLAS in `dtype` over that in float64."""
    return 2.0 if dtype == np.float32 else 1.0


def find_kernel(largest: int) -> Kernel | None:
    """Give the kernel for digits up to `largest`, if it runs on the integer units."""
    kernel = interface.current().int8.kernel(largest)
    return kernel if kernel is not None and kernel.format is INT8 else None


def prepare(
    values: Array, start: int, metric: str, dtype: DTypeLike | None = None, name: str = "X"
) -> Rows:
    """Make a panel of the rows of operand `name` from row `start` on, in the `common_dtype`."""
    dtype = common_dtype(values.dtype) if dtype is None else np.dtype(dtype)
    with meter.timed("convert", INT8.name), parallel.on_host_cores(values.size):
        values = devices.move(values, "cpu")
        if dtype.kind == "i":
            values = np.ascontiguousarray(values, np.int8 if values.dtype == bool else None)
        else:
            values = np.ascontiguousarray(values, dtype)
        lows, highs = _find_ranges(values)
        _check(lows, highs, metric, start, name)
        if dtype.kind == "i":
            values, peaks = _store_integers(values, lows, highs, metric, start, name)
        else:
            values, peaks = _store_floats(values, lows, highs, metric)

        each_row = np.arange(len(values), dtype=np.int32)
        squares = dot_pairs(values, values, each_row, each_row)
        norms = np.where(peaks < 1 / LEAST_MAGNITUDE, np.sqrt(squares), np.inf)
        totals = None
        if dtype.kind == "i" and metric == "correlation":
            totals = values.sum(1, dtype=np.float64)
            squares = values.shape[1] * squares - totals * totals
        roundings = _round(values, peaks)
    return Rows(start, metric, dtype, values, norms, squares, totals, roundings)


def _find_ranges(values: Array) -> tuple[Array, Array]:
    """Give each row's least and largest entry, which are NaN if it holds one."""
    lows, highs = np.zeros((2, len(values)), values.dtype)

    def find(part: slice) -> None:
        lows[part] = values[part].min(1)
        highs[part] = values[part].max(1)

    if values.size:
        parallel.each(find, cut_for_pass(values.shape, compiled=False), values.size)
    return lows, highs


def _find_peaks(lows: Array, highs: Array) -> Floats:
    peaks: Floats = np.maximum(-lows.astype(np.float64), highs)
    return peaks


def _check(lows: Array, highs: Array, metric: str, start: int, name: str) -> None:
    def refuse(bad: Mask, fault: str) -> None:
        if bad.any():
            raise ValueError(f"Row {start + int(bad.argmax())} of {name} {fault}.")

    refuse(~(np.isfinite(lows) & np.isfinite(highs)), "holds NaN or an infinity")
    if metric == "cosine":
        refuse((lows == 0) & (highs == 0), "has no norm, and so no cosine with any other")
    if metric == "correlation":
        refuse(lows == highs, "has no variance, and so no correlation with any other")


def _store_floats(values: Array, lows: Array, highs: Array, metric: str) -> tuple[Array, Floats]:
    """Give the rows for `metric`, and the largest magnitude in each."""
    peaks = _find_peaks(lows, highs)
    _, exponents = np.frexp(peaks)
    exponents[abs(exponents) <= _LARGEST_EXPONENT] = 0
    if metric == "dot" or (metric == "cosine" and not exponents.any()):
        return values, peaks
    stored = np.empty_like(values)

    def store(part: slice) -> None:
        wide = values[part].astype(np.float64)
        with np.errstate(under="ignore"):
            if exponents[part].any():
                wide = np.ldexp(wide, -exponents[part, None])
            if metric == "correlation":
                wide -= wide.mean(1, keepdims=True)
                wide -= wide.mean(1, keepdims=True)  # This is what rounding took from the mean.
            stored[part] = wide

    parallel.each(store, cut_for_pass(values.shape, compiled=False), values.size)
    return stored, _find_peaks(*_find_ranges(stored))


def _store_integers(
    values: Array, lows: Array, highs: Array, metric: str, start: int, name: str
) -> tuple[Array, Floats]:
    """Give the rows for `metric` in a dtype that holds them, and the largest magnitude in each."""
    too_large = (lows < -LARGEST_EXACT) | (highs > LARGEST_EXACT)
    if metric == "correlation":
        too_large = highs.astype(np.uint64) - lows.astype(np.uint64) > LARGEST_EXACT
    if metric != "cosine" and too_large.any():
        raise OverflowError(
            f"Row {start + int(too_large.argmax())} of {name} holds integers beyond 2**53, which "
            "float64 cannot hold exactly. Convert an operand to float to accept rounding."
        )
    if metric == "correlation":
        return _centre_integers(values, lows, highs)
    return values.astype(_choose_storage(lows, highs), copy=False), _find_peaks(lows, highs)


def _choose_storage(lows: Array, highs: Array) -> type:
    low, high = int(lows.min(initial=0)), int(highs.max(initial=0))
    fitting = (x for x in (np.int8, np.int16) if np.iinfo(x).min <= low and high <= np.iinfo(x).max)
    return next(fitting, np.float64)


def _centre_integers(values: Array, lows: Array, highs: Array) -> tuple[Array, Floats]:
    """Take from each row the integer nearest its mean, or the nearest that lets it fit in int8."""
    # uint64 may wrap around here, and its differences are right all the same.
    lows = lows.astype(np.int64)
    spans = highs.astype(np.int64) - lows
    parts = cut_for_pass(values.shape, compiled=False)
    centres = np.empty(len(values), np.int64)  # These count from the lows.

    def find_centres(part: slice) -> None:
        centres[part] = np.rint((values[part].astype(np.int64) - lows[part, None]).mean(1))

    def store(part: slice) -> None:
        stored[part] = values[part].astype(np.int64) - (lows + centres)[part, None]

    parallel.each(find_centres, parts, values.size)
    np.copyto(centres, np.clip(centres, spans - 127, 128), where=spans < 256)
    stored: Array = np.empty(values.shape, _choose_storage(-centres, spans - centres))
    parallel.each(store, parts, values.size)
    return stored, _find_peaks(-centres, spans - centres)


def _round(values: Array, peaks: Floats) -> tuple[Rounding, ...]:
    """Give the roundings that this device multiplies faster than the rows themselves."""
    if values.dtype == np.int8:
        largest = int(peaks.max(initial=0))
        return (Rounding(values, largest, np.ones(len(values)), np.zeros(len(values))),)
    full, half = (x.rate if x else 0 for x in map(find_kernel, (_FULL_DIGIT, _HALF_DIGIT)))
    if half <= float_rate(values.dtype):
        return ()
    wanted = (_FULL_DIGIT, _HALF_DIGIT) if half > full else (_FULL_DIGIT,)
    return tuple(round_to(values, peaks, largest) for largest in wanted)


def round_to(values: Array, peaks: Floats, largest: int) -> Rounding:
    """Round each row so that its peak becomes the digit `largest`."""
    scales = np.maximum(peaks, LEAST_MAGNITUDE) / largest
    digits = np.empty(values.shape, np.int8)
    squares = np.empty(len(values))
    loops = find_loops(values.size)
    round_rows = loops.round_rows if loops else _round_rows
    parallel.each(
        lambda part: round_rows(values[part], scales[part], digits[part], squares[part]),
        cut_for_pass(values.shape, compiled=bool(loops)),
        values.size,
    )
    return Rounding(digits, largest, scales, np.sqrt(squares))


def _round_rows(values: Array, scales: Floats, digits: Array, squares: Floats) -> None:
    """Fill in the digits, and each row's sum of squared errors."""
    with np.errstate(all="ignore"):
        rounded = np.rint(values / scales[:, None])
        digits[...] = rounded
        errors = values - rounded * scales[:, None]
        squares[...] = np.einsum("ij,ij->i", errors, errors)
