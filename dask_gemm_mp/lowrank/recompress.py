"""Holding a sum of tiles or of their products in few bytes, within a given error.

Products and sums of matrices call `recompress`. Cholesky calls `needed_directions`, as it solves
before it rounds. Storage lists all its ways to cut the same directions, in `truncation`.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import find_directions, seems_low_rank
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.lowrank.truncation import count_by_format
from dask_gemm_mp.tile import Tile
from dask_gemm_mp.tile.devices import Array, Floats, library
from dask_gemm_mp.tile.factored import largest_rank

# A tile's error has three sources, which add in squares. The first and the last typically use under
# half of the share that they are given.
_RANGE_SHARE = 1.0  #: The range finder misses some of the tile.
_DROPPED_SHARE = 0.75  #: Trailing directions are dropped.
_FORMATS_SHARE = 0.7  #: The others are rounded to narrow formats.
#: A verified tile aims at the first share of its error, and at the second if it misses that error.
_VERIFIED_SHARES = (0.75, 0.25)
#: A wide sum is tried only if a sample shows at most this rank. Higher ones gain too little.
_WORTHWHILE_RANK = 64


def recompress(
    x: Implicit, allowed: float, *, max_bytes: int, verify: bool, narrow: bool = False
) -> Tile | None:
    """Give `x` within about `allowed`: None for zero, factors in under `max_bytes`, or else dense.

    With `verify`, the error is measured from all entries, and is certain to be within `allowed`.
    With `narrow`, no direction is in float64.
    """
    max_rank = largest_rank(*x.shape)
    is_thin = max_rank > 0 and x.width <= 2 * max_rank
    if not (is_thin or seems_low_rank(x, allowed, _WORTHWHILE_RANK)):
        return x.dense()
    for share in _VERIFIED_SHARES if verify else (1.0,):
        found = needed_directions(x, share * allowed)
        if found is None:
            break
        tile = _round(*found, x.shape[0], share * allowed, narrow)
        if tile is not None and tile.nbytes >= max_bytes:
            break
        if not verify:
            return tile
        with meter.timed("check", "updates"):
            if x.distance_to(tile) <= allowed:
                return tile
    return x.dense()


def needed_directions(x: Implicit, allowed: float) -> tuple[Array, Floats] | None:
    """Find the fewest `find_directions`, maybe none, that leave an error of about `allowed`."""
    if not x.width:
        return library().empty((0, sum(x.shape))), np.empty(0)
    found = find_directions(x, _RANGE_SHARE * allowed)
    if found is None:
        return None
    rows, weights = found
    rank = np.count_nonzero(_tail_norms(weights) > _DROPPED_SHARE * allowed)
    return rows[:rank], weights[:rank]


def _round(
    rows: Array, weights: Floats, height: int, allowed: float, narrow: bool
) -> LowRankTile | None:
    """Make a tile of directions, each in the narrowest format that `allowed` permits."""
    if not len(weights):
        return None
    counts = count_by_format(_tail_norms(weights), _FORMATS_SHARE * allowed, len(weights), narrow)
    with meter.timed("convert", "compression"):
        return LowRankTile.of(rows, weights, height, counts.tolist()).times(1.0)


def _tail_norms(weights: Floats) -> Floats:
    """For each p, compute ‖weights[p:]‖."""
    return np.sqrt(np.cumsum(weights[::-1] ** 2)[::-1])
