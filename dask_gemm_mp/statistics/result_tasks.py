"""The tasks that turn sums of products into covariances or correlations.

Every formula is symmetric in its two variables, in its roundings too, and so is the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.statistics.strips import cut_strips
from dask_gemm_mp.statistics.variables import Variables
from dask_gemm_mp.tile import Block, DenseTile, Region, devices
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, move
from dask_gemm_mp.tile.formats import FLOAT64

#: The products hold their sums times this.
SHARE_OF_SUMS = 0.5
#: It marks the pairs that `redo` must compute from the data.
TO_REDO = np.inf
#: A pair is redone if a variance is below this share of the sum of squares that it came from.
_LEAST_SHARE = 2.0**-10


class Statistic(NamedTuple):
    """What is asked for."""

    ddof: float | None  #: None for correlations.
    length: int  #: The number of observations.


#: It finishes the entries in some rows and columns, given their part of each sum.
Formula = Callable[..., Floats]


def finish_block(
    region: Region,
    formula: Formula,
    statistic: Statistic,
    variables: Variables,
    *sums: Sequence[Block],
) -> Block:
    """Apply `formula` to the tiles of `region`."""
    blocks = [Block.gather(region, parts) for parts in sums]

    def make(at: Index, index: Index) -> DenseTile:
        rows, cols = region.placed(at)
        tiles = [move(block.dense_tile(at).values(), "cpu") for block in blocks]
        out = np.empty(region.tile_shape(at))
        for strip, own in cut_strips(out.shape, rows.start):
            parts = (np.multiply(tile[strip], 1 / SHARE_OF_SUMS, order="C") for tile in tiles)
            out[strip] = formula(statistic, variables, own, cols, *parts)
        out[variables.is_nan[rows]] = np.nan
        out[:, variables.is_nan[cols]] = np.nan
        if statistic.ddof is None and index[0] == index[1]:
            np.fill_diagonal(out, np.where(np.isnan(out.diagonal()), np.nan, 1))
        return DenseTile.of(out).on(devices.current.get())

    return Block.build(region, np.full(region.numblocks, FLOAT64.code, np.uint8), make)


def about_overall_means(
    statistic: Statistic,
    variables: Variables,
    rows: slice,
    cols: slice,
    products: Floats,
    *shared: Floats,
) -> Floats:
    """Centre each variable on the mean of all its entries, so that a missing one adds nothing.

    `shared` has the arguments of `_centre_exact_sums` that depend on the pair, if any is missing.
    """
    if variables.exact:
        total = variables.total
        complete = float(statistic.length), total[rows, None], total[cols]
        products = _centre_exact_sums(variables, rows, cols, products, *(shared or complete))
    if statistic.ddof is None:
        norms = variables.norm[rows, None] * variables.norm[cols]
        return _correlate(products, norms)
    return _unscale(products / max(statistic.length - statistic.ddof, 0), variables, rows, cols)


def _centre_exact_sums(
    variables: Variables,
    rows: slice,
    cols: slice,
    products: Floats,
    number: Floats | float,
    sum_x: Floats,
    sum_y: Floats,
) -> Floats:
    """Return Σ(x − x̄)(y − ȳ) from Σxy, Σ1, Σx and Σy over the shared observations.

    The whole part of each mean is taken out first, without rounding. Whole numbers vary by at least
    the part that is left, so taking that out cancels no digits.
    """
    whole_x, part_x = (v[:, None] for v in _split_mean(variables, rows))
    whole_y, part_y = _split_mean(variables, cols)
    sum_x = sum_x - whole_x * number
    products = products - whole_x * sum_y - whole_y * sum_x
    sum_y = sum_y - whole_y * number
    centred: Floats = products - (part_y * sum_x + part_x * sum_y) + part_x * part_y * number
    return centred


def _split_mean(variables: Variables, which: slice) -> tuple[Floats, Floats]:
    total = variables.total[which]
    number = variables.number[which]
    whole = np.rint(total / number)
    return whole, (total - whole * number) / number


def about_shared_means(
    statistic: Statistic,
    variables: Variables,
    rows: slice,
    cols: slice,
    products: Floats,
    number: Floats,
    sum_x: Floats,
    sum_y: Floats,
    *squares: Floats,
) -> Floats:
    """Centre each pair on its means over the observations that it shares.

    `squares` has Σx² and Σy². A covariance of integers that cannot round needs neither.
    """
    sources = squares
    if not variables.exact:
        number, squares, sources = _add_back_totals(
            statistic, variables, rows, cols, number, *squares
        )
    # Each of these is `number` times a centred sum.
    centred = number * products - sum_x * sum_y
    raw = [number * x for x in squares]
    spreads = [x - total * total for x, total in zip(raw, (sum_x, sum_y), strict=False)]
    if statistic.ddof is None:
        out = _correlate(centred, np.sqrt(spreads[0]) * np.sqrt(spreads[1]))
        is_defined = number > 1
    else:
        out = _unscale(centred / (number * (number - statistic.ddof)), variables, rows, cols)
        is_defined = number > max(statistic.ddof, 0)
    if squares:
        least = _LEAST_SHARE * number
        cancels = (spreads[0] < least * sources[0]) | (spreads[1] < least * sources[1])
        if cancels.any():
            is_exact = variables.exact & (np.maximum(*raw) < LARGEST_EXACT)
            out[cancels & ~is_exact] = TO_REDO
    out[~is_defined] = np.nan
    return out


def _add_back_totals(
    statistic: Statistic,
    variables: Variables,
    rows: slice,
    cols: slice,
    number: Floats,
    squares_x: Floats,
    squares_y: Floats,
) -> tuple[Floats, tuple[Floats, ...], tuple[Floats, ...]]:
    """Correct the sums with masks that were less 1. Σz needs nothing, as its total is 0.

    It gives the number, both sums of squares, and the sums whose rounding errors those carry.
    """
    less_x = variables.marks_gaps[rows, None]
    less_y = variables.marks_gaps[cols]
    number = number + less_y * (variables.number[rows, None] - less_x * statistic.length)
    number += less_x * variables.number[cols]
    total_x = less_y * variables.norm[rows, None] ** 2
    total_y = less_x * variables.norm[cols] ** 2
    squares = squares_x + total_x, squares_y + total_y
    return number, squares, (np.maximum(squares_x, total_x), np.maximum(squares_y, total_y))


def _correlate(centred: Floats, norms: Floats) -> Floats:
    out = centred / norms
    out[norms == 0] = np.nan
    return out.clip(-1, 1, out=out)


def _unscale(values: Floats, variables: Variables, rows: slice, cols: slice) -> Floats:
    exponent = variables.exponent
    return values if variables.exact else np.ldexp(values, -exponent[rows, None] - exponent[cols])
