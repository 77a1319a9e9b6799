"""Compressing the tiles of a product's result, once all their terms are known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.sums import Finish, Totals
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import seems_low_rank
from dask_gemm_mp.lowrank.recompress import recompress
from dask_gemm_mp.tile import DenseTile, Region, Tile, is_factored, parallel, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS

#: Dense sums are compressed only if one of this many, far from the diagonal, seems of low rank.
_SAMPLES = 3
#: If most of a block's tiles are to be compressed, a first round gets this share of its error.
_FIRST_SHARE = 0.5
#: Rounding to float32 seldom changes a tile by less than this share of its norm.
_LEAST_ROUNDING = FLOAT32.roundoff / 4


def compress_result(
    spec: Finish, totals: Totals, with_addend: set[Index]
) -> dict[Index, Tile | None]:
    """Find the totals that take fewer bytes within `spec`'s error: as factors, in float32, or none.

    `with_addend` has the positions whose total includes a tile of βC.
    """
    region = spec.region
    smaller: dict[Index, Tile | None] = {}
    waiting = {}
    for at, terms in totals.items():
        if spec.symmetric and at[0] == at[1]:
            continue  # Factors would not be exactly symmetric.
        _, first = terms[0]
        if len(terms) == 1 and is_factored(first) and at not in with_addend:
            # Its update has compressed and checked it already.
            smaller[at] = first.times(*math.frexp(spec.alpha))
        else:
            waiting[at] = terms
    entries = max(_count_entries(region, totals), 1)
    budget = spec.per_entry * math.sqrt(entries) + spec.unspent

    dense = [at for at, terms in waiting.items() if any(tile.rank < 0 for _, tile in terms)]
    guesses = (
        seems_low_rank(
            _add_up(waiting[at]), budget * math.sqrt(_count_entries(region, [at]) / entries)
        )
        for at in _pick_samples(region, dense)
    )
    # A GPU multiplies a dense tile in less time than the range finder's steps wait for the host.
    if library() is not np or not (smaller or any(guesses)):
        waiting = {at: waiting[at] for at in sorted(waiting.keys() - dense)}

    # A few large tiles need far more than an even share. So they get all that the others leave.
    shares = (_FIRST_SHARE, 1.0) if 2 * len(waiting) > len(totals) else (1.0,)
    for share in shares:
        tiles = _compress(spec, waiting, share * budget)
        found = {at: tile for at, tile in tiles.items() if tile is None or tile.rank >= 0}
        smaller |= found
        waiting = {at: [(1.0, tile)] for at, tile in tiles.items() if tile and at not in found}
        # The errors of different tiles add in squares.
        spent = share**2 * _count_entries(region, found) / max(_count_entries(region, tiles), 1)
        budget *= math.sqrt(1 - spent)
    in_float64 = {
        at: tile.dense() for at, [(_, tile)] in waiting.items() if spec.codes[at] == FLOAT64.code
    }
    return smaller | _narrow(in_float64, budget)


def _count_entries(region: Region, positions: Iterable[Index]) -> int:
    return sum(math.prod(region.tile_shape(at)) for at in positions)


def _add_up(terms: Sequence[tuple[float, Tile]]) -> Implicit:
    total = Implicit(terms[0][1].shape)
    for weight, tile in terms:
        total.add_tile(weight, tile)
    return total


def _compress(spec: Finish, totals: Totals, budget: float) -> dict[Index, Tile | None]:
    """Recompress each of `totals`, within a share of `budget` that goes by its entries."""
    entries = max(_count_entries(spec.region, totals), 1)

    def compress(at: Index) -> Tile | None:
        own = _count_entries(spec.region, [at])
        return recompress(
            _add_up(totals[at]),
            budget * math.sqrt(own / entries),
            max_bytes=FORMATS[spec.codes[at]].itemsize * own,
            verify=True,
            narrow=spec.dtype == np.float32,
        )

    return dict(zip(totals, parallel.each(compress, totals, entries), strict=True))


def _narrow(tiles: Mapping[Index, DenseTile], budget: float) -> dict[Index, Tile | None]:
    """Round the smallest of `tiles` to float32, while their errors stay within `budget`."""
    narrowed: dict[Index, Tile | None] = {}
    if not budget:
        return narrowed
    left = 1.0
    with meter.timed("convert", "result"):
        norms = {at: np.exp2(tile.log2_norm()) / budget for at, tile in tiles.items()}
        for at in sorted(tiles, key=norms.__getitem__):
            if not (_LEAST_ROUNDING * norms[at]) ** 2 < left:
                break
            rounded = scaling.convert(tiles[at], FLOAT32)
            left -= (np.exp2(log2_norm(rounded.values() - tiles[at].values())) / budget) ** 2
            if left >= 0:
                narrowed[at] = rounded
    return narrowed


def _pick_samples(region: Region, positions: list[Index]) -> list[Index]:
    """Pick a few of `positions`, spread over the half that is farthest from the diagonal."""

    def distance(at: Index) -> int:
        return abs(region.rows.starts[at[0]] - region.cols.starts[at[1]])

    farthest_first = sorted(positions, key=distance, reverse=True)
    stride = max(len(positions) // (2 * _SAMPLES), 1)
    return farthest_first[::stride][:_SAMPLES]
