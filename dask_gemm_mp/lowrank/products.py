"""Tile products in which a tile is held as factors, and multiplies as such."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.probes import tile_norms
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.lowrank.thin_terms import Side, Thin, fold_together, thin_terms
from dask_gemm_mp.tile import Block, Tile, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT64

#: Compressing the sum of N products may cost this many times √N cutoffs.
_RECOMPRESSION = 1.25
#: The terms of dense tiles are made ahead, and held, up to this many for each tile of a block.
_FEW_PARTNERS = 4


class Factors(Method):
    """Under ``tol``, trailing directions are dropped, or run in float32."""

    name, format, digits, uses_cutoff = "factors", FLOAT64, FLOAT64.digits, True

    def cost(self, rates: Rates) -> float:
        return 1.0

    def work(self, facts: Facts) -> Floats | float:
        """Two factors of rank r make a tile in r multiplications for each entry.

        It takes as many again to multiply a dense tile by a factor.
        """
        if facts.ranks is None:
            return 1.0
        a, b = facts.ranks[0][:, :, None], facts.ranks[1]
        ranks = np.where((a < 0) | (b < 0), 2 * np.maximum(a, b), np.minimum(a, b)).clip(0)
        return np.minimum(ranks / np.maximum(facts.sizes[1], 1)[:, None], 1.0, dtype=np.float32)  # type: ignore[no-any-return]

    def required_for(self, facts: Facts) -> Mask | None:
        return facts.ranks and (facts.ranks[0] >= 0)[:, :, None] | (facts.ranks[1] >= 0)

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        """The thin terms of all steps are joined, so that each tile is summed in one go."""
        counts, cut = np.sum([mask.sum(1) for _, _, mask in steps], 0), log_cutoff > -math.inf
        sides = [
            (_sides(a, mask.any(2), cut), _sides(b.T, mask.any(0).T, cut), mask)
            for a, b, mask in steps
        ]

        partners = _partners_of_dense_tiles(sides)
        if sum(map(len, partners.values())) <= _FEW_PARTNERS * counts.size:
            parallel.each(lambda side: fold_together(side, partners[side], log_cutoff), partners)

        def terms(at: Index) -> list[Thin]:
            pairs = [
                (left[at[0], k], right[at[1], k])
                for left, right, mask in sides
                for k in np.flatnonzero(mask[at[0], :, at[1]]).tolist()
            ]
            return thin_terms(pairs, log_cutoff)

        sums.add_thin(terms, counts > 0, _RECOMPRESSION * np.exp2(log_cutoff) * np.sqrt(counts))


def _partners_of_dense_tiles(
    steps: Sequence[tuple[dict[Index, Side], dict[Index, Side], Mask]],
) -> dict[Side, list[Side]]:
    """For each dense tile that multiplies factored ones, those."""
    found = {}
    for left, right, mask in steps:
        for own, others, cube in (left, right, mask), (right, left, mask.T):
            for (line, k), side in own.items():
                numbers = np.flatnonzero(cube[line, k]).tolist() if side.is_dense else []
                if partners := [others[n, k] for n in numbers if not others[n, k].is_dense]:
                    found[side] = partners
    return found


def _sides(block: Block, used: Any, cut: bool) -> dict[Index, Side]:
    wanted = {at: index for at, index in block.region if used[at]}
    dense = {k: t for k in wanted.values() if isinstance(t := block.tiles.get(k), Tile)}
    norms = tile_norms(Block(block.region, dense)) if cut and dense else np.zeros(used.shape)
    return {at: Side(block.tile(at), norms[at]) for at in wanted}


FACTORS = Factors()
