"""Compressing the tiles of a product's result, once all their terms are known."""

from __future__ import annotations

import math

import numpy as np

from dask_gemm_mp.backend.sums import Finish, Totals
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import seems_low_rank
from dask_gemm_mp.lowrank.recompress import recompress
from dask_gemm_mp.tile import FactoredTile, Region, Tile, is_factored, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import library
from dask_gemm_mp.tile.formats import FORMATS

#: Dense sums are compressed only if one of this many, far from the diagonal, seems of low rank.
_SAMPLES = 3


def compress_result(
    spec: Finish, totals: Totals, with_addend: set[Index]
) -> dict[Index, FactoredTile | None]:
    """Find the totals that are smaller as factors, or that are zero (None), within `spec`'s error.

    `with_addend` has the positions whose total includes a tile of βC.
    """
    region = spec.region
    compressed: dict[Index, FactoredTile | None] = {}
    candidates = []
    for at, terms in totals.items():
        if spec.symmetric and at[0] == at[1]:
            continue  # Factors would not be exactly symmetric.
        _, first = terms[0]
        if len(terms) == 1 and is_factored(first) and at not in with_addend:
            # Its update has compressed and checked it already.
            compressed[at] = first.times(*math.frexp(spec.alpha))
        else:
            candidates.append(at)

    def add_up(at: Index) -> Implicit:
        total = Implicit(region.tile_shape(at))
        for weight, tile in totals[at]:
            total.add_tile(weight, tile)
        return total

    def allowed_error(at: Index) -> float:
        return spec.per_entry * math.sqrt(math.prod(region.tile_shape(at)))

    def compress(at: Index) -> Tile | None:
        total = add_up(at)
        dense_bytes = FORMATS[spec.codes[at]].itemsize * math.prod(total.shape)
        narrow = spec.dtype == np.float32
        return recompress(
            total, allowed_error(at), max_bytes=dense_bytes, verify=True, narrow=narrow
        )

    dense = [at for at in candidates if any(tile.rank < 0 for _, tile in totals[at])]
    samples = _pick_samples(region, dense)
    # A GPU multiplies a dense tile in less time than the range finder's steps wait for the host.
    on_cpu = library() is np
    tries_dense = on_cpu and any(seems_low_rank(add_up(at), allowed_error(at)) for at in samples)
    wanted = sorted(candidates if tries_dense else set(candidates) - set(dense))
    tiles = parallel.each(compress, wanted, math.prod(region.shape))
    for at, tile in zip(wanted, tiles, strict=True):
        if tile is None or is_factored(tile):
            compressed[at] = tile
    return compressed


def _pick_samples(region: Region, positions: list[Index]) -> list[Index]:
    """Pick a few of `positions`, spread over the half that is farthest from the diagonal."""

    def distance(at: Index) -> int:
        return abs(region.rows.starts[at[0]] - region.cols.starts[at[1]])

    farthest_first = sorted(positions, key=distance, reverse=True)
    stride = max(len(positions) // (2 * _SAMPLES), 1)
    return farthest_first[::stride][:_SAMPLES]
