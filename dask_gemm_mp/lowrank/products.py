"""Running tile products in which a tile is held as factors, and adding them to an update's sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.probes import tile_norms
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.lowrank.recompress import ThinSum
from dask_gemm_mp.lowrank.thin_terms import Side, Thin, fold_together, thin_terms
from dask_gemm_mp.tile import Block, Tile, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FORMATS, ZERO

#: Compressing the sum of N products may cost this many times √N cutoffs.
_RECOMPRESSION = 1.25
#: The terms of dense tiles are made ahead, and held, up to this many for each tile of a block.
_FEW_PARTNERS = 4

#: A step as the tiles of A by (i, l), those of Bᵀ by (j, l), and the products (i, l, j) to run.
_StepSides = tuple[dict[Index, Side], dict[Index, Side], Mask]


def multiply(steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
    """Add the products of `steps` to `sums`. Each may drop terms of 2**log_cutoff.

    The thin terms of all steps are joined, so that each tile is summed in one go.
    """
    counts = np.sum([mask.sum(1) for _, _, mask in steps], 0)
    needs_norms = log_cutoff > -math.inf
    sides: list[_StepSides] = []
    for a, b, mask in steps:
        left = _make_sides(a, np.logical_or.reduce(mask, 2), needs_norms)
        right = _make_sides(b.T, np.logical_or.reduce(mask, 0).T, needs_norms)
        sides.append((left, right, mask))

    partners = _find_factored_partners(sides)
    if sum(map(len, partners.values())) <= _FEW_PARTNERS * counts.size:
        parallel.each(lambda side: fold_together(side, partners[side], log_cutoff), partners)

    def make_terms(at: Index) -> list[Thin]:
        row, col = at
        pairs = [
            (left[row, k], right[col, k])
            for left, right, mask in sides
            for k in np.flatnonzero(mask[row, :, col]).tolist()
        ]
        return thin_terms(pairs, log_cutoff)

    allowed = _RECOMPRESSION * np.exp2(log_cutoff) * np.sqrt(counts)
    _add_terms(sums, make_terms, counts > 0, allowed)


def _add_terms(
    sums: Sums, make_terms: Callable[[Index], list[Thin]], tiles: Mask, allowed: Floats
) -> None:
    """Add ``make_terms(position)`` to each of `tiles`. Compressing one may cost it `allowed`."""
    region = sums.region
    stays_dense = (sums.dense_formats == ZERO.code) | (allowed == 0)
    accumulators = sums.places(tiles & stays_dense)

    def add(at: Index) -> None:
        total = ThinSum(region.tile_shape(at), make_terms(at))
        if at in accumulators:
            total.add_to(accumulators[at])
            return
        if not total.width:
            return
        index = region.index(at)
        if index in sums.held:
            total.add_tile(1.0, sums.held.pop(index))
        dense_bytes = FORMATS[sums.dense_formats[at]].itemsize * math.prod(total.shape)
        tile = total.tile(allowed[at], dense_bytes, sums.narrow)
        if tile is not None:
            sums.held[index] = tile

    parallel.each(add, [at for at, _ in region if tiles[at]], math.prod(region.shape))


def _find_factored_partners(steps: Sequence[_StepSides]) -> dict[Side, list[Side]]:
    """Map each dense tile to the factored tiles that it multiplies, if there are any."""
    found = {}
    for left, right, mask in steps:
        for own, others, products in (left, right, mask), (right, left, mask.T):
            for (line, k), side in own.items():
                if not side.is_dense:
                    continue
                partners = [others[n, k] for n in np.flatnonzero(products[line, k]).tolist()]
                factored = [partner for partner in partners if not partner.is_dense]
                if factored:
                    found[side] = factored
    return found


def _make_sides(block: Block, used: Mask, needs_norms: bool) -> dict[Index, Side]:
    """Wrap each `used` tile of `block` in a `Side`, by its position."""
    wanted = {at: index for at, index in block.region if used[at]}
    dense = {k: block.tiles[k] for k in wanted.values() if isinstance(block.tiles.get(k), Tile)}
    norms = np.zeros(used.shape)
    if needs_norms and dense:
        norms = tile_norms(Block(block.region, dense))
    return {at: Side(block.tile(at), norms[at]) for at in wanted}
