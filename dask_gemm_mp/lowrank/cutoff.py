"""What a cutoff allows: which directions may be dropped, and which may run in float32."""

from __future__ import annotations

import math

from dask_gemm_mp.backend import interface
from dask_gemm_mp.tile import FactoredTile
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format

#: Multiplying in float32 is off by about this fraction of the terms, operands' rounding included.
_FLOAT32_ERROR = 4 * FLOAT32.roundoff
#: Float32 is used only if log2 of the cutoff and of the norms are within this, to stay in range.
_FLOAT32_RANGE = 40


def find_log_limits(log_cutoff: float, *log_norms: float) -> dict[Format, float]:
    """For each format to use, the widest first, give log2 of the terms that it may leave out.

    Float64 leaves those to float32 whose rounding is within the cutoff, and the last format drops
    those within the cutoff itself.
    """
    is_in_range = all(abs(x) <= _FLOAT32_RANGE for x in (log_cutoff, *log_norms))
    if is_in_range and interface.current().FLOAT32_IS_FASTER:
        return {FLOAT64: log_cutoff - math.log2(_FLOAT32_ERROR), FLOAT32: log_cutoff}
    return {FLOAT64: log_cutoff}


def log_weight(tile: FactoredTile) -> float:
    """Give log2 of the norm of a tile's weights. That is its own norm if U is orthonormal."""
    norm = math.hypot(*tile.weights.tolist())
    return math.log2(norm) + tile.exponent if norm else -math.inf


def count_above(tile: FactoredTile, log_limit: float) -> int:
    """Count the leading directions to keep, so that the rest have a norm within 2**log_limit."""
    if not log_limit > -math.inf:  # Nothing may be dropped, or another tile is not finite.
        return tile.rank
    squared_limit = 4.0 ** min(log_limit - tile.exponent, 500)
    squared_tails = (tile.weights[::-1] ** 2).cumsum()
    return tile.rank - int(squared_tails.searchsorted(squared_limit))
