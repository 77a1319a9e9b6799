"""Meeting ``tol`` both for a Gram matrix G and for C, which is G scaled to a unit diagonal.

If the columns of X are variables in different units, the norm of G = XᵀX sees only the large ones.
C is their correlation matrix, which must be right for the small ones too.

With d the diagonal of G, an error in the entry (i, j) is divided by √(dᵢ·dⱼ) in C. So relative to
‖C‖ it counts wᵢ·wⱼ times as much as relative to ‖G‖, where wᵢ² = ‖G‖ / (‖C‖·dᵢ). With each
weight raised to at least 1, a product whose weighted error meets ``tol`` meets it both ways.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.scaling import BAND_WIDTH, KEPT, SMALL

#: If no entry's error counts more than this many times, the margins of `budget` cover that.
_EVEN = 1.5
#: Where the diagonal is not measured, it counts as uneven once a row's norm is this far below the
#: root mean square. Products of covariance matrices, and the probes' noise, stay above that.
_SMALL_ROW = 1 / 32


class Weights(NamedTuple):
    """How much the errors in the tiles of a Gram matrix count."""

    #: log2 of the weight of each variable. The checks measure rounding errors with these.
    variables: Floats
    #: For each tile row, log2 of its largest weight. It bounds what dropping a tile can cost.
    largest: Floats
    #: For each tile row, log2 of how much the weights raise its norm. Rounding errors follow that.
    typical: Floats
    #: A bound on the relative error of C from the entries of G that float32 flushes to zero.
    flushed: float

    @property
    def log_largest(self) -> float:
        """log2 of the largest weight of any tile."""
        return 2 * float(self.largest.max())


def weigh_by_diagonal(
    diagonal: Floats, product: Floats, sizes: Ints, log_scale: float
) -> Weights | None:
    """Return the weights for tile rows of these `sizes`, or None if the diagonal is even.

    G's diagonal and GΩ are given divided by 2**log_scale. Variables that are all zero stay zero.
    """
    used = diagonal > 0
    if not used.any():
        return None
    largest = diagonal.max()
    log_diagonal = np.log2(diagonal[used]) - math.log2(largest)
    with np.errstate(divide="ignore"):
        log_rows = np.log2(np.square(product[used] / largest).sum(1))
    # ‖C‖² is at least its trace, and at least Σ ‖row i of G‖² / (dᵢ·max d).
    log_from_rows = np.logaddexp2.reduce(log_rows - log_diagonal)
    log_unit_norm = max(log_from_rows, math.log2(used.sum())) / 2
    log_norm = np.logaddexp2.reduce(log_rows) / 2
    log_weights = np.maximum(log_norm - log_unit_norm - log_diagonal, 0) / 2
    if 2 * log_weights.max() <= math.log2(_EVEN):
        return None
    variables = np.zeros(len(diagonal))
    variables[used] = log_weights
    largest_in_tile = np.zeros(len(sizes))
    typical = np.zeros(len(sizes))
    tile_of = np.repeat(np.arange(len(sizes)), sizes)[used]
    for tile in np.unique(tile_of):
        own = slice(*np.searchsorted(tile_of, [tile, tile + 1]))
        weighted = np.logaddexp2.reduce(log_diagonal[own] + 2 * log_weights[own])
        typical[tile] = (weighted - np.logaddexp2.reduce(log_diagonal[own])) / 2
        largest_in_tile[tile] = log_weights[own].max()
    log_lost = _log_flushed(math.log2(largest) + log_scale) - log_diagonal.min()
    flushed = float(2.0 ** min(log_lost, 0) * math.sqrt(used.sum()))
    return Weights(variables, largest_in_tile, typical, flushed)


def weigh_by_rows(product: Floats, sizes: Ints, log_scale: float) -> Weights | None:
    """Return the weights of a symmetric G of which only GΩ is known, such as XᵀWX.

    A variable in units s times smaller has a diagonal entry s² times smaller, and a row that is
    at least s times smaller. So the squares of the rows' norms stand in for the diagonal.
    """
    largest = np.abs(product).max(initial=0)
    if not largest:
        return None
    squares = np.square(product / largest).sum(1)
    mean = squares.mean()
    if squares[squares > 0].min() > _SMALL_ROW**2 * mean:
        return None
    diagonal = squares / math.sqrt(mean)
    return weigh_by_diagonal(diagonal, product / largest, sizes, log_scale + math.log2(largest))


def _log_flushed(log_top: float) -> float:
    """Return log2 of the largest entry that float32 may flush to zero, relative to 2**log_top.

    2**log_top is the matrix's largest entry, which sets the band that its tiles are scaled to.
    """
    band = math.ceil(log_top / BAND_WIDTH - 0.5 + 1 / BAND_WIDTH) * BAND_WIDTH
    return min(band + SMALL - log_top, KEPT)
