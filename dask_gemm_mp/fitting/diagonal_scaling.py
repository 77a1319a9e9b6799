"""Meeting ``tol`` both for a symmetric K and for C, which is K scaled to a unit diagonal.

Scaling shrinks the error of a tile by at least the smallest units of its rows and of its columns.
So each tile's share of ``tol`` is cut by those, and no tile is ever scaled or widened for it.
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
    """What a positive diagonal asks of the tiles."""

    diagonal: Floats
    #: log2 of a share of at most 1 for each tile row, and for each tile column. A tile may have
    #: their product times the error that it could have had otherwise.
    shares: tuple[Floats, Floats]
    log_norm: float  #: log2 of a lower bound on ‖C‖.

    @property
    def least_share(self) -> float:
        """log2 of the smallest share of any tile. It is 0 if the diagonal is even."""
        return float(self.shares[0].min() + self.shares[1].min())


def units_of(diagonal: Floats, chunks: Chunks, norms: Floats) -> DiagonalScaling | None:
    """The units of a matrix, given log2 of its tiles' norms; None unless it has any."""
    if not (diagonal.size and np.isfinite(diagonal).all() and diagonal.min() > 0):
        return None
    logs, total = np.log2(diagonal) / 2, log2_total(norms)
    if np.ptp(logs) < _EVEN:
        rows, cols = (np.zeros(len(axis)) for axis in chunks)
        return DiagonalScaling(diagonal, (rows, cols), total - 2 * logs[0])
    parts = [np.split(logs, np.cumsum(axis[:-1], dtype=int)) for axis in chunks]
    largest = ([part.max(initial=logs.min()) for part in axis] for axis in parts)
    log_norm = max(log2_total(norms - np.add.outer(*largest)), math.log2(len(logs)) / 2)
    rows, cols = (
        np.minimum([part.min(initial=np.inf) + (log_norm - total) / 2 for part in axis], 0)
        for axis in parts
    )
    return DiagonalScaling(diagonal, (rows, cols), log_norm)
