"""The first pass over the data: each variable's mean and spread, and how to centre it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8
from dask_gemm_mp.statistics.strips import cut_strips, read_tile
from dask_gemm_mp.tile import Block, parallel
from dask_gemm_mp.tile.devices import Floats, Mask

Missing = Literal["propagate", "pairwise", "mean"]

#: Floats are scaled to a range of 2 to this power, and rounded to integers. That loses nothing,
#: and lets one product serve both kinds of data: a task of a product of integers goes by the
#: entries that it finds, and runs such large ones in float64. Sums of their squares stay finite.
FLOAT_BITS = 400


class Summary(NamedTuple):
    """What some observations tell of each variable. Only finite entries count."""

    number: Floats  #: The number of entries.
    low: Floats  #: The least entry, or inf if there is none.
    high: Floats
    total: Floats  #: The sum of the entries less `low`, which is exact for whole numbers.
    norm: Floats  #: The norm of the entries less their mean.
    is_whole: Mask
    has_inf: Mask


@dataclass(frozen=True)
class Variables:
    """How the variables enter the products: as z = (x − shift − residual)·2**exponent."""

    #: Whether all z are whole numbers whose sums of products are exact. Their mean is then not 0.
    exact: bool
    number: Floats  #: The number of finite entries.
    shift: Floats
    residual: Floats  #: What rounding left of the mean, in `shift`.
    exponent: NDArray[np.int32]
    total: Floats  #: The sum of z.
    norm: Floats  #: The norm of z less its mean.
    is_nan: Mask  #: The variables whose statistics are all NaN. Their z is 0.
    #: The variables whose mask is less 1, so that it marks their few gaps and is mostly zero.
    marks_gaps: Mask


def summarize_block(block: Block) -> Summary:
    """Summarize the rows of a block."""
    height, width = block.region.numblocks

    def summarize_row(i: int) -> Summary:
        return merge([_summarize_tile(read_tile(block, (i, j))) for j in range(width)])

    return _concatenate(parallel.each(summarize_row, range(height), block.nbytes))


def _concatenate(parts: Sequence[Summary]) -> Summary:
    return Summary(*map(np.concatenate, zip(*parts, strict=True)))


def _summarize_tile(x: NDArray[Any]) -> Summary:
    summarize = _summarize_int8 if x.dtype == np.int8 and x.size else _summarize
    return _concatenate([summarize(x[strip]) for strip, _ in cut_strips(x.shape)])


def _summarize_int8(x: NDArray[np.int8]) -> Summary:
    number = np.full(len(x), float(x.shape[1]))
    low = x.min(1).astype(np.float64)
    high = x.max(1).astype(np.float64)
    wide = x.astype(np.float64)
    total = wide.sum(1)
    # The squares are moved to the whole number nearest to the mean, which rounds nothing.
    whole = np.rint(total / number)
    rest = total - whole * number
    squares = np.einsum("ij,ij->i", wide, wide) - whole * (total + rest)
    norm = np.sqrt(squares - rest * rest / number)
    is_whole = np.ones(len(x), bool)
    return Summary(number, low, high, total - number * low, norm, is_whole, ~is_whole)


def _summarize(x: NDArray[Any]) -> Summary:
    x = np.ascontiguousarray(x, np.float64)
    low = np.fmin.reduce(x, 1, initial=np.inf)
    high = np.fmax.reduce(x, 1, initial=-np.inf)
    has_inf = (low == -np.inf) | (high == np.inf)
    if has_inf.any():
        return _summarize(np.where(np.isinf(x), np.nan, x))._replace(has_inf=has_inf)
    gaps = np.isnan(x)
    number = x.shape[1] - gaps.sum(1, dtype=np.int32).astype(np.float64)
    is_whole = ((np.rint(x) == x) | gaps).all(1)
    # Each entry is at least `low`, so this only turns NaN into 0.
    above = x - low[:, None]
    np.fmax(above, 0, out=above)
    total = above.sum(1)
    above -= _divide(total, number)[:, None]
    above *= ~gaps
    # Dividing by the range keeps the squares from overflow and underflow.
    spread = np.where(high > low, high - low, 1)
    above /= spread[:, None]
    norm = spread * np.sqrt(np.einsum("ij,ij->i", above, above))
    return Summary(number, low, high, total, norm, is_whole, has_inf)


def merge(parts: Sequence[Summary]) -> Summary:
    """Join summaries of the same variables over different observations."""
    each = Summary(*map(np.stack, zip(*parts, strict=True)))
    number = each.number.sum(0)
    low = each.low.min(0)
    totals = each.total + each.number * np.where(each.number > 0, each.low - low, 0)
    total = totals.sum(0)
    between = np.sqrt(each.number) * (_divide(totals, each.number) - _divide(total, number))
    norm = np.hypot.reduce(np.hypot(each.norm, between), 0)
    high = each.high.max(0)
    is_whole = np.logical_and.reduce(each.is_whole, 0)
    has_inf = np.logical_or.reduce(each.has_inf, 0)
    return Summary(number, low, high, total, norm, is_whole, has_inf)


def join_rows(rows: Sequence[NDArray[np.intp]], parts: Sequence[Summary]) -> Summary:
    """Join summaries of different variables, whose numbers are `rows`."""
    order = np.argsort(np.concatenate(rows))
    return Summary._make(field[order] for field in _concatenate(parts))


def choose_centres(summary: Summary, length: int, missing: Missing) -> Variables:
    """Keep whole numbers whole if all sums stay exact, and else centre the variables as floats."""
    is_nan = _find_nan(summary, length, missing)
    spread = np.where(is_nan, 0, summary.high - summary.low)
    # Moving the sums to another whole centre takes four terms of this size.
    fits = 4 * length * spread**2 < LARGEST_EXACT
    if not (is_nan | (summary.is_whole & fits)).all():
        return centre_floats(summary, length, missing, FLOAT_BITS)
    # The shift is the whole number nearest to the mean, of those that leave int8 if any does.
    above_low = np.rint(_divide(summary.total, summary.number))
    for_int8 = above_low.clip(spread - (LARGEST_INT8 - 1), LARGEST_INT8)
    above_low = np.where(spread < 2 * LARGEST_INT8, for_int8, above_low)
    shift = summary.low + above_low
    # Past 2⁵³ the shift has been rounded.
    total = summary.total - summary.number * (shift - summary.low)
    zeros = np.zeros(len(shift))
    exponent = zeros.astype(np.int32)
    none = zeros.astype(bool)
    return Variables(
        True, summary.number, shift, zeros, exponent, total, summary.norm, is_nan, none
    )


def centre_floats(summary: Summary, length: int, missing: Missing, bits: int | None) -> Variables:
    """Centre each variable on its mean, and scale it to a range of 2**bits unless that is None."""
    above_low = _divide(summary.total, summary.number)
    shift = summary.low + above_low
    residual = (summary.low - shift) + above_low
    _, magnitude = np.frexp(summary.high - summary.low)
    exponent = np.zeros_like(magnitude) if bits is None else bits - magnitude
    norm = np.ldexp(summary.norm, exponent)
    is_nan = _find_nan(summary, length, missing)
    total = np.zeros(len(shift))
    marks_gaps = 2 * summary.number > length
    return Variables(
        False, summary.number, shift, residual, exponent, total, norm, is_nan, marks_gaps
    )


def _find_nan(summary: Summary, length: int, missing: Missing) -> Mask:
    is_nan: Mask = (summary.number == 0) | ~np.isfinite(summary.total)
    if missing == "propagate":
        is_nan |= summary.number < length
    if missing == "mean":
        is_nan |= summary.has_inf
    return is_nan


def _divide(total: Floats, number: Floats) -> Floats:
    """Return a mean, which is 0 where there are no entries."""
    return total / np.maximum(number, 1)
