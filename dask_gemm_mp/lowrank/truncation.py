"""The ways to truncate and round the factors of a tile, and the error that each has.

`compress` finds float64 factors and measures the options. Once one is chosen for each tile of the
matrix, `truncate` makes it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import find_directions, seems_low_rank
from dask_gemm_mp.lowrank.tile import LowRankTile, squared_norms
from dask_gemm_mp.tile import bits
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.factored import FACTOR_FORMATS, LIFTS, largest_rank
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from dask_gemm_mp.tile.placement import Ints

#: Rounding in float64 leaves about this much of a tile's norm, so no finer threshold is tried.
_FINEST = 2.0**-47
#: A direction of weight w goes in a format of roundoff u if w·u is within this share of the weight
#: below which directions are dropped. Rounding then adds less error than dropping does.
_ROUNDING_SHARE = 0.5
#: Each option of a tile drops the directions below one of these multiples of its threshold.
_LEVELS = 2.0 ** np.array([*np.arange(-3, 4.5, 0.5), 5, 6, 7, 8, 10, 12, 15, 19, 24])
#: Each tile has this many options.
OPTIONS = len(_LEVELS)
_ROUNDOFFS = np.array([fmt.roundoff for fmt in FACTOR_FORMATS])


class TruncationOptions(NamedTuple):
    """The ways to hold one tile as factors."""

    counts: Ints  #: For each option, its directions in each of `FACTOR_FORMATS`.
    errors: Floats  #: log2 of a bound on each option's error, from measured parts.
    norms: Floats  #: log2 of a bound on the norm of what each option holds.


def compress(
    x: Implicit,
    log_norm: float,
    log_threshold: float,
    dtype: np.dtype[Any],
    test_rank_first: bool = False,
) -> tuple[LowRankTile, TruncationOptions] | None:
    """Find float64 factors of `x` and the ways to truncate them; None if it has no low rank.

    `test_rank_first` saves time on a tile that has full rank, and costs time on others.
    """
    norm = 2.0**log_norm
    threshold = 2.0 ** min(log_threshold, 1000)
    max_rank = largest_rank(*x.shape)
    if not (max_rank and threshold >= _FINEST * norm > 0):
        return None
    if test_rank_first and not seems_low_rank(x, threshold, max_rank):
        return None
    found = find_directions(x, threshold)
    if found is None:
        return None
    rows, weights = found
    # Directions that no option keeps count as part of the residual.
    useful = int((weights > threshold * _LEVELS[0]).sum())
    rank = min(max(useful, 1), max_rank)
    rows = rows[:rank]
    weights = weights[:rank]
    factors = LowRankTile.of(rows, weights, x.shape[0], (rank, 0, 0, 0))
    residual = x.distance_to(factors)
    options = _measure_options(rows, weights, x.shape[0], norm, residual, threshold, dtype)
    return factors.times(1.0), options


def truncate(float64_factors: LowRankTile, counts: Ints) -> LowRankTile:
    """Make the option `counts` of a tile that `compress` gave."""
    [(_, rows)] = float64_factors.stored_rows()
    height = float64_factors.sides[0]
    return LowRankTile.of(
        rows, float64_factors.weights, height, counts.tolist(), float64_factors.exponent
    )


def count_by_format(
    weights: Floats, dropped: Floats | float, ranks: Ints | int, narrow: bool = False
) -> Ints:
    """Count the directions in each format, for each rank and weight of a `dropped` direction.

    With `narrow`, none is in float64.
    """
    totals = np.asarray(ranks)
    edges = np.zeros((*totals.shape, len(FACTOR_FORMATS) + 1), np.int64)
    # A direction may go in a format after float64 if its weight is within that format's limit.
    limits = np.multiply.outer(dropped, _ROUNDING_SHARE / _ROUNDOFFS[1:])
    edges[..., 1:-1] = np.minimum((-weights).searchsorted(-limits), totals[..., None])
    edges[..., -1] = totals
    if narrow:
        edges[..., 1] = 0
    return edges[..., 1:] - edges[..., :-1]


def _measure_options(
    rows: Array,
    weights: Floats,
    height: int,
    norm: float,
    residual: float,
    threshold: float,
    dtype: np.dtype[Any],
) -> TruncationOptions:
    """Bound the error and the norm at each of `_LEVELS`, for directions that leave `residual`."""
    rank = len(weights)
    is_float32 = dtype == np.float32
    dropped = threshold * _LEVELS
    ranks = np.searchsorted(-weights, -dropped).clip(1, rank)
    counts = count_by_format(weights, dropped, ranks, narrow=is_float32)

    # Dropping directions adds in squares, as U is orthonormal and the residual lies outside it.
    tail_squares = np.append(np.cumsum(weights[::-1] ** 2)[::-1], 0)
    truncation_errors = np.sqrt(tail_squares + residual**2)[ranks]
    errors = truncation_errors + _bound_rounding_errors(rows, weights, height, counts)
    # Forming the values rounds too, in float64 and then to the matrix's dtype.
    roundoff = 4 * math.sqrt(rank) * FLOAT64.roundoff
    if is_float32:
        roundoff += FLOAT32.roundoff
    errors += (norm + errors) * roundoff

    kept_norms = np.sqrt(np.cumsum(weights**2))[ranks - 1]
    norms = np.minimum(norm + errors, kept_norms + errors - truncation_errors)
    return TruncationOptions(counts, np.log2(errors), np.log2(norms))


def _bound_rounding_errors(rows: Array, weights: Floats, height: int, counts: Ints) -> Floats:
    """For each option, give ‖ΔU·w‖·‖V‖₂ + ‖U + ΔU‖₂·‖ΔV·w‖, with ΔU and ΔV measured."""
    ends = np.cumsum(counts, axis=1)
    in_float32 = rows.astype(np.float32)
    squares = np.zeros((3, len(counts)))  # Its rows are for ‖ΔU·w‖, ‖ΔV·w‖ and ‖ΔU‖.
    for n, fmt in enumerate(FACTOR_FORMATS[1:], 1):
        # These are the directions that any option holds in this format.
        first = ends[:, n - 1].min()
        stop = ends[:, n].max()
        if first == stop:
            continue
        change = bits.rounded(in_float32[first:stop], fmt, LIFTS[fmt]) - rows[first:stop]
        of_u = squared_norms(change[:, :height])
        of_v = squared_norms(change[:, height:])
        squared_weights = weights[first:stop] ** 2
        numbers = np.arange(first, stop)
        in_option = (ends[:, n - 1, None] <= numbers) & (numbers < ends[:, n, None])
        squares += np.stack([of_u * squared_weights, of_v * squared_weights, of_u]) @ in_option.T
    weighted_u, weighted_v, plain_u = np.sqrt(squares)
    v = rows[:, height:]
    norm_of_v = math.sqrt(float(abs(v @ v.T).sum(1).max()))  # This is Gershgorin's bound on ‖V‖₂.
    errors: Floats = weighted_u * norm_of_v + (1 + plain_u) * weighted_v
    return errors
