"""Finding symmetry in a matrix whose table does not state it.

`TileTable.structure` is always asked first. It promises that every entry equals its mirror image,
so it is set only by operations that make this true. For any other matrix there are two questions:

- Which tiles are the transposes of their mirror images, bit for bit? Only one of such a pair is
  compressed, and the other is copied. `find_equal_mirrors` answers from hashes, as the two tiles
  may be on different workers. Only tiles that may be compressed are hashed, so the answer covers
  too few of them to set `structure`.
- Is the matrix symmetric up to rounding? Then ``tol`` must also hold when it is scaled to a unit
  diagonal, and its sketch is kept. `is_nearly_symmetric` answers from the sketch.

`has_symmetric_norms` proves neither. It reads no entries, and says whether looking is worthwhile.

A product asks the second question about its result, in `product.choice.for_tol`. That result has
not been computed, so it has no tiles to hash or sketch, and the product's own probes answer.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import estimate_log_skew
from dask_gemm_mp.matrix import sketch
from dask_gemm_mp.tile import Block, DenseTile, parallel
from dask_gemm_mp.tile.bits import strips
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, is_column_major, library_of, move
from dask_gemm_mp.tile.memory import temporary

#: Rounding to float32 may leave this relative difference between a matrix and its transpose.
ROUNDED_SKEW = 1e-6
#: A sketch cannot show a smaller relative difference than about this.
_LEAST_VISIBLE_SKEW = 1e-13
#: log2 of the norms of a tile and of its transpose may differ by this, from the order of the sum.
_NORM_ROUNDING = 1e-12


def has_symmetric_norms(norms: Floats, slack: float = _NORM_ROUNDING) -> bool:
    """Say whether log2 of each tile's norm is within `slack` of that of its mirror image."""
    if norms.shape != norms.T.shape:
        return False
    return bool(np.allclose(norms, norms.T, rtol=0, atol=slack, equal_nan=True))


def is_nearly_symmetric(product: Floats, log_norm: float, tol: float) -> bool:
    """Say whether ‖M − Mᵀ‖ is within about tol·‖M‖, given M times the sketch's vectors.

    However loose `tol` is, more than `ROUNDED_SKEW` never passes.
    """
    omega = sketch.vectors(0, len(product))
    with np.errstate(all="ignore"):
        log_skew = estimate_log_skew(omega, np.ldexp(product, -round(log_norm)))
    return bool(log_skew <= np.log2(np.clip(tol, _LEAST_VISIBLE_SKEW, ROUNDED_SKEW)))


def find_equal_mirrors(hashes: Mapping[Index, int], shape: tuple[int, ...]) -> Mask:
    """Mark the tiles that have the same `hash_tile` as their mirror images."""
    equal = np.zeros(shape, bool)
    for (i, j), own in hashes.items():
        equal[i, j] = hashes.get((j, i)) == own
    return equal


def hash_tiles(block: Block) -> dict[Index, int]:
    """Hash each dense tile off the diagonal."""
    tiles = {
        (i, j): tile
        for (i, j), tile in block.tiles.items()
        if isinstance(tile, DenseTile) and i != j
    }
    with meter.timed("check", "symmetry"):
        hashes = parallel.each(lambda index: hash_tile(tiles[index], index), list(tiles))
    return dict(zip(tiles, hashes, strict=True))


def hash_tile(tile: DenseTile, index: Index) -> int:
    """Hash a tile's bits, so that its transpose across the diagonal gets the same hash.

    The hash is uᵀBv modulo 2⁶⁴, for the mixed bits B and fixed odd weights u and v. Below the
    diagonal, u and v change places.
    """
    bits = tile.values().view(np.uint64)
    xp = library_of(bits)
    draws = np.random.default_rng(0).integers(2**63, size=(max(bits.shape), 2), dtype=np.uint64)
    row_weights, col_weights = move((2 * draws + 1).T.copy(), tile.device)
    if index[0] > index[1]:
        row_weights, col_weights = col_weights, row_weights
    if is_column_major(bits):  # vᵀBᵀu is the same number, and reads memory in order.
        bits = bits.T
        row_weights, col_weights = col_weights, row_weights
    height, width = bits.shape
    row_sums = xp.empty(height, np.uint64)
    for rows in strips(bits):
        # Multiplication only carries upward, so the high bits are first mixed into the low ones.
        mixed = xp.right_shift(bits[rows], 29, out=temporary("strip", bits[rows], np.uint64))
        mixed ^= bits[rows]
        row_sums[rows] = xp.einsum("ij,j", mixed, col_weights[:width])
    return int((row_sums * row_weights[:height]).sum())
