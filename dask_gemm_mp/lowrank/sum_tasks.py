"""The tasks of a sum of factored matrices: finding the error allowed, and recompressing tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.recompress import recompress
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import FLOAT32
from dask_gemm_mp.tile.table import log2_total

#: Below this share of the terms' norms, the error would be that of float64's own rounding.
_FINEST = 2.0**-49


class Allowance(NamedTuple):
    """The error that recompressing a sum may add: tol·(‖A‖ + ‖B‖) over all tiles.

    Half of its square is dealt out by the tiles' own norms, and half by their entries. Without the
    second half, tiles that are small beside the matrix would keep the full ranks of both terms.
    """

    tol: float
    log_rms: float  #: log2 of a lower bound on (‖A‖ + ‖B‖) / √entries.

    def log2_for(self, log_norm: float, entries: int) -> float:
        """log2 of the error of a tile, given log2 of the sum of its terms' norms."""
        by_norm = 2 * log_norm
        by_entries = 2 * self.log_rms + math.log2(max(entries, 1))
        log_mean_square = float(np.logaddexp2(by_norm, by_entries) - 1)
        return log_mean_square / 2 + math.log2(self.tol)


def tile_norms(block: Block, wanted: Mask, dtype: np.dtype[Any]) -> list[float]:
    """log2 of the norms of the tiles `wanted`, except for those that are not finite in `dtype`."""
    tiles = (block.tiles.get(block.region.index((r, c))) for r, c in np.argwhere(wanted).tolist())
    norms = (tile.log2_norm() for tile in tiles if tile is not None and all(tile.shape))
    return [norm for norm in norms if norm < np.finfo(dtype).maxexp]


def find_allowance(tol: float, entries: int, norms: Sequence[list[float]]) -> Allowance:
    """The allowance for matrices of `entries` entries, from `tile_norms` of any of their tiles."""
    total = log2_total(np.array([norm for part in norms for norm in part]))
    return Allowance(tol, total - math.log2(max(entries, 1)) / 2)


def add_tiles(
    tiles: Sequence[LowRankTile],
    index: Index,
    allowance: Allowance,
    dtype: np.dtype[Any],
    *,
    max_bytes: int,
    dense_bytes: int,
) -> list[LowRankTile] | None:
    """The sum of `tiles` in `max_bytes`: no tile if it is zero, and None if it must be dense."""
    # A tile below the diagonal is made as its mirror image is, so that the two round alike.
    is_below = index[0] > index[1]
    if is_below:
        tiles = [tile.T for tile in tiles]
    found = _recompress(tiles, allowance, max_bytes, dtype)
    if found is None:
        if dense_bytes <= max_bytes:
            return None
        found = [_join(tiles)]  # The table has room for both terms' factors, but no dense tile.
    return [tile.T for tile in found] if is_below else found


def _join(tiles: Sequence[LowRankTile]) -> LowRankTile:
    """The exact sum of `tiles`, with their factors side by side."""
    whole = slice(None), slice(None)
    return LowRankTile.joined([(tile, whole) for tile in tiles], tiles[0].shape)


def _recompress(
    tiles: Sequence[LowRankTile], allowance: Allowance, max_bytes: int, dtype: np.dtype[Any]
) -> list[LowRankTile] | None:
    shape = tiles[0].shape
    if not all(shape):
        return []
    log_norm = np.logaddexp2.reduce([tile.log2_norm() for tile in tiles])
    log_allowed = allowance.log2_for(log_norm, math.prod(shape))
    if log_norm <= log_allowed:
        return []
    # Dividing by 2**scale brings the sum's norm to at most 1, whatever the matrix's own range.
    scale = math.ceil(log_norm)
    allowed = 2.0 ** (log_allowed - scale)
    is_float32 = dtype == np.float32
    if is_float32:
        allowed -= FLOAT32.roundoff
    if not allowed > _FINEST:
        return None
    total = Implicit(shape)
    for tile in tiles:
        total.add_tile(1.0, tile.times(1.0, -scale))
    found = recompress(total, allowed, max_bytes=max_bytes, verify=True, narrow=is_float32)
    if found is None:
        return []
    return [found.times(1.0, scale)] if isinstance(found, LowRankTile) else None
