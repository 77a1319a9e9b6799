"""Elementwise arithmetic on blocks, which keeps zero tiles and factors where it can."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dask_gemm_mp.lowrank.recompress import ThinSum
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import AnyTile, Block, Region, Tile, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, library, move
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, WIDER, ZERO, Codes, exact_format
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import log2_total

#: Recompression aims at these shares of a tile's error in turn, as it may miss its aim.
_SHARES = (0.9, 0.25)
#: Below this share of the terms' norms, the error would be that of float64's own rounding.
_FINEST = 2.0**-49


class Allowance(NamedTuple):
    """The error that recompressing a sum may add: tol·(‖A‖ + ‖B‖) over all tiles.

    Half of its square is dealt out by the tiles' own norms, and half by their entries. Without the
    second half, tiles that are small beside the matrix would keep every direction of every term.
    """

    tol: float
    log_rms: float  #: log2 of a lower bound on (‖A‖ + ‖B‖) / √entries.

    def log2_for(self, log_norm: float, entries: int) -> float:
        """log2 of the error of a tile, given log2 of the sum of its terms' norms."""
        both = np.logaddexp2(2 * log_norm, 2 * self.log_rms + math.log2(max(entries, 1)))
        return float(both - 1) / 2 + math.log2(self.tol)


def tile_norms(block: Block, wanted: Mask, dtype: np.dtype[Any]) -> list[float]:
    """log2 of the norms of the tiles `wanted`, but for those that are not finite in `dtype`."""
    tiles = (block.tiles.get(block.region.index((r, c))) for r, c in np.argwhere(wanted).tolist())
    norms = (tile.log2_norm() for tile in tiles if tile is not None and all(tile.shape))
    return [norm for norm in norms if norm < np.finfo(dtype).maxexp]


def nonzero_diagonal(block: Block) -> Floats | None:
    """The magnitudes of the block's nonzero entries; None unless all are on the main diagonal."""
    found, region = [np.zeros(0)], block.region
    for at, index in region:
        if index in block.tiles:
            values = move(block.tiles[index].values(), "cpu")
            diagonal = values.diagonal(region.rows.starts[at[0]] - region.cols.starts[at[1]])
            if np.count_nonzero(values) > np.count_nonzero(diagonal):
                return None
            found.append(np.abs(diagonal[diagonal != 0]))
    return np.concatenate(found)


def allowance(tol: float, entries: int, norms: Sequence[list[float]]) -> Allowance:
    """The allowance for matrices of `entries` entries, from `tile_norms` of any of their tiles."""
    total = log2_total(np.array([norm for part in norms for norm in part]))
    return Allowance(tol, total - math.log2(max(entries, 1)) / 2)


def elementwise(
    region: Region,
    codes: Codes,
    room: Ints,
    dtype: np.dtype[Any],
    name: str,
    left: Sequence[Block] | float,
    right: Sequence[Block] | float,
    summed: tuple[Mask, Allowance] | None = None,
) -> Block:
    """An operator on two blocks, or on a block and a scalar, for the tiles not ZERO in `codes`.

    A tile is factors of at most `room` bytes, or else rounded to `codes`. Sums of two factored
    tiles are recompressed where `summed` says.
    """
    inputs = [x if isinstance(x, float) else Block.gather(region, x) for x in (left, right)]
    blocks = [x for x in inputs if isinstance(x, Block)]
    # A scalar need not be a float32 number, nor even in its range.
    scalar = next((x for x in inputs if isinstance(x, float)), None)
    # CuPy flushes float32 subnormals. Rounding twice, by way of float64, gives the same bits.
    on_cpu = library() is np
    work, adds = dtype if scalar is None and on_cpu else np.float64, name in ("add", "sub")
    spreads = scalar is not None and not (math.isfinite(scalar) and (scalar or name == "mul"))

    def terms(index: Index) -> list[Any]:
        """The signed terms of a sum that are not zero."""
        found = [(x.tiles.get(index), name == "sub" and n == 1) for n, x in enumerate(blocks)]
        return [scaling.shifted(tile, 0, negate) for tile, negate in found if tile is not None]

    def make(at: Index, index: Index) -> Tile:
        if adds and sum(index in x.tiles for x in blocks) == 1:
            return terms(index)[0].dense()  # type: ignore[no-any-return]
        values = (x if isinstance(x, float) else x.dense_tile(at).values(work) for x in inputs)
        result = getattr(operator, name)(*values)
        return Tile.of(
            result.astype(dtype, copy=False) if on_cpu else Tile.of(result).values(dtype)
        )

    def thin(at: Index, index: Index, tiles: list[Any]) -> list[LowRankTile] | None:
        """From operands that are factors or zero: no tile for zero, one of factors, or None."""
        if not tiles:
            return []
        if scalar:
            fraction, power = math.frexp(scalar)
            by = (fraction, power) if name == "mul" else (1 / fraction, -power)
            return [tiles[0].times(*by)]
        if not adds:
            return None
        if len(tiles := terms(index)) == 1:
            return tiles
        if summed is None or not summed[0][at]:
            return None
        # A tile below the diagonal is made as its mirror image is, so that the two round alike.
        below = index[0] > index[1]
        tiles = [tile.T for tile in tiles] if below else tiles
        found = _recompressed(tiles, summed[1], int(room[at]), dtype)
        if found is None and math.prod(tiles[0].shape) * FORMATS[codes[at]].itemsize > room[at]:
            found = [_joined(*tiles)]  # The table has room for all directions, but no dense tile.
        return [tile.T for tile in found] if found and below else found

    dense = codes
    for block in blocks:
        dense = WIDER[dense, block.dense_codes]  # A merged tile may be wider than its map says.
    dense[codes == ZERO.code] = ZERO.code
    factored: dict[Index, LowRankTile] = {}
    for at, index in () if spreads else region:
        tiles = [x.tiles[index] for x in blocks if index in x.tiles]
        if dense[at] and not any(isinstance(tile, Tile) for tile in tiles):
            kept = thin(at, index, tiles)
            if kept is not None and all(tile.nbytes <= room[at] for tile in kept):
                dense[at] = ZERO.code
                factored.update((index, tile) for tile in kept)
    return Block.build(region, dense, make).with_extents().including(factored)


def _joined(*tiles: LowRankTile) -> LowRankTile:
    whole = slice(None), slice(None)
    return LowRankTile.joined([(tile, whole) for tile in tiles], tiles[0].shape)


def _recompressed(
    tiles: Sequence[LowRankTile], allowance: Allowance, room: int, dtype: np.dtype[Any]
) -> list[LowRankTile] | None:
    """The sum of `tiles` in `room` bytes: no tile if it is zero, and None if it must be dense."""
    shape = tiles[0].shape
    log_norm = np.logaddexp2.reduce([tile.log2_norm() for tile in tiles]) if all(shape) else -np.inf
    log_allowed = allowance.log2_for(log_norm, math.prod(shape))
    if log_norm <= log_allowed:
        return []
    # Dividing by 2**scale brings the sum's norm to at most 1, whatever the matrix's own range.
    scale, single = math.ceil(log_norm), dtype == np.float32
    allowed = 2.0 ** (log_allowed - scale) - single * FLOAT32.roundoff
    terms, total = [tile.times(1.0, -scale) for tile in tiles], ThinSum(shape)
    for term in terms:
        total.add_tile(1.0, term)
    # The promise for sums leaves nothing to chance, so the error is measured in full.
    for share in _SHARES if allowed > _FINEST else ():
        if isinstance(tile := total.tile(share * allowed, room, single), Tile):
            break
        found = [] if tile is None else [tile]
        if _joined(*terms, *(x.times(-1.0) for x in found)).log2_norm() <= math.log2(allowed):
            return [x.times(1.0, scale) for x in found]
    return None


def shift(
    region: Region, power: int, negate: bool, dtype: np.dtype[Any], blocks: Sequence[Block]
) -> Block:
    """The tiles of `region` times ±2**power, in the formats that they have.

    This is exact, except that entries overflow and underflow as they do in `dtype`.
    """
    shifted: dict[Index, AnyTile] = {}
    for index, tile in Block.gather(region, blocks).tiles.items():
        if isinstance(tile, Tile) and _leaves_range(tile, power, dtype):
            shifted[index] = _shift_and_round(tile, power, negate, dtype)
        else:
            shifted[index] = scaling.shifted(tile, power, negate)
    return Block.collect(region, shifted)


def _leaves_range(tile: Tile, power: int, dtype: np.dtype[Any]) -> bool:
    """Whether a narrow tile times 2**power has entries outside the normal numbers of `dtype`.

    Such a tile has a scale of its own, with which it would hold values that `dtype` cannot.
    """
    if power == 0 or tile.format is FLOAT64 or not all(tile.shape):
        return False
    limits = np.finfo(dtype)
    if power > 0:
        return tile.top + power > limits.maxexp
    return tile.reaches_below(limits.minexp - power)


def _shift_and_round(tile: Tile, power: int, negate: bool, dtype: np.dtype[Any]) -> Tile:
    """`tile` times ±2**power, rounded to `dtype`. That adds no digits, so its format holds it."""
    fmt = tile.format
    exponent = tile.exponent + power
    values = move(tile.values(), "cpu")
    with np.errstate(all="ignore"):
        rounded = np.ldexp(-values if negate else values, power).astype(dtype)
        if fmt is exact_format(dtype):
            return Tile.of(rounded).on(tile.device)
        data = np.ldexp(rounded.astype(np.float64), -exponent)
        largest = np.abs(data[np.isfinite(data)]).max(initial=0)
        if largest > float(ml_dtypes.finfo(fmt.dtype).max):  # It was rounded up to a power of 2.
            data /= 2
            exponent += 1
        return Tile(data.astype(fmt.dtype).view(fmt.carrier), fmt, exponent).on(tile.device)
