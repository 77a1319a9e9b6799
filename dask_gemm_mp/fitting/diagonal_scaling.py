"""Meeting ``tol`` both for a symmetric K and for C, which is K scaled to a unit diagonal.

The unit of row i is uᵢ = √Kᵢᵢ, so Cᵢⱼ = Kᵢⱼ / (uᵢuⱼ). A tile's error in C is at most its error in K
over the smallest unit of its rows and the smallest of its columns. So each tile's share of ``tol``
is cut by those units, and no tile is ever scaled or widened for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import log2_total

#: A diagonal is even if log2 of its entries varies by less than this, as by rounding.
_EVEN = 1e-9


class DiagonalScaling(NamedTuple):
    """How much a positive diagonal tightens the error that each tile may have."""

    diagonal: Floats
    #: log2 of a share of at most 1 for each tile row, and for each tile column. A tile may have
    #: their product times the error that it could have had otherwise.
    shares: tuple[Floats, Floats]
    log_norm: float  #: log2 of a lower bound on ‖C‖.

    @property
    def least_share(self) -> float:
        """log2 of the smallest share of any tile. It is 0 if the diagonal is even."""
        return float(self.shares[0].min() + self.shares[1].min())


def find_diagonal_scaling(
    diagonal: Floats, chunks: Chunks, norms: Floats
) -> DiagonalScaling | None:
    """Find the scaling of a matrix, given log2 of its tiles' norms.

    There is none unless the whole diagonal is finite and positive.
    """
    if not (diagonal.size and np.isfinite(diagonal).all() and diagonal.min() > 0):
        return None
    log_units = np.log2(diagonal) / 2
    log_norm = log2_total(norms)
    if np.ptp(log_units) < _EVEN:
        whole_shares = np.zeros(len(chunks[0])), np.zeros(len(chunks[1]))
        return DiagonalScaling(diagonal, whole_shares, log_norm - 2 * log_units[0])

    row_least, row_largest = _find_ranges(log_units, chunks[0])
    col_least, col_largest = _find_ranges(log_units, chunks[1])
    # ‖C‖ is at least the norm of K's tiles over their largest units, and that of its own diagonal.
    from_tiles = log2_total(norms - np.add.outer(row_largest, col_largest))
    from_diagonal = math.log2(len(diagonal)) / 2
    log_scaled_norm = max(from_tiles, from_diagonal)
    # Rows and columns each take the square root of ‖C‖ / ‖K‖.
    shift = (log_scaled_norm - log_norm) / 2
    shares = np.minimum(row_least + shift, 0), np.minimum(col_least + shift, 0)
    return DiagonalScaling(diagonal, shares, log_scaled_norm)


def _find_ranges(values: Floats, sizes: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Find the least and the largest of `values` in each tile. Empty tiles constrain nothing."""
    parts = np.split(values, np.cumsum(sizes[:-1], dtype=int))
    least_of_all = values.min()
    least = np.array([part.min(initial=np.inf) for part in parts])
    largest = np.array([part.max(initial=least_of_all) for part in parts])
    return least, largest
