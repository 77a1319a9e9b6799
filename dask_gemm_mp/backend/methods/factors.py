"""Tile products in which a tile is held as factors: what they cost, and which products they are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import low_rank_kernels
from dask_gemm_mp.backend.calls import Calls
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT64

# These are counted on the stand-in for CuPy, with uploads and copies of strided operands.
_LAUNCHES_PER_PRODUCT = 4
_DENSE_TILE = Calls(launches=10)
_COMPRESSED_TILE = Calls(launches=110, waits=4)


class Factors(Method):
    """The factors multiply as they are. Under ``tol``, trailing directions may be dropped."""

    name = "factors"
    format = FLOAT64
    digits = FLOAT64.digits
    uses_cutoff = True

    def cost(self, rates: Rates) -> float:
        return 1.0

    def work(self, facts: Facts) -> Floats | float:
        """Two factors of rank r make a tile in r multiplications for each entry.

        It takes as many again to multiply a dense tile by a factor.
        """
        if facts.ranks is None:
            return 1.0
        a = facts.ranks[0][:, :, None]
        b = facts.ranks[1]
        one_is_dense = (a < 0) | (b < 0)
        per_entry = np.where(one_is_dense, 2 * np.maximum(a, b), np.minimum(a, b)).clip(0)
        inner = np.maximum(facts.sizes[1], 1)[:, None]
        shares: Floats = np.minimum(per_entry / inner, 1.0, dtype=np.float32)
        return shares

    def required_for(self, facts: Facts) -> Mask | None:
        if facts.ranks is None:
            return None
        a, b = facts.ranks
        return (a >= 0)[:, :, None] | (b >= 0)

    def count_products(self, facts: Facts) -> int:
        """Count the tile products in which at least one tile is held as factors."""
        if facts.ranks is None:
            return 0
        a, b = facts.ranks
        return int(a.size * b.shape[1] - (a < 0).sum(0) @ (b < 0).sum(1))

    def count_calls(self, products: float, tiles: float, compresses: bool) -> Calls:
        """Estimate a GPU's calls for so many tile products, which add up to so many `tiles`.

        Each of those tiles brings two operand tiles to decode, and may be compressed and checked.
        """
        per_tile = _COMPRESSED_TILE if compresses else _DENSE_TILE
        launches = _LAUNCHES_PER_PRODUCT * products + per_tile.launches * tiles
        return Calls(launches, per_tile.waits * tiles)

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        low_rank_kernels.get().multiply(steps, sums, log_cutoff)


FACTORS = Factors()
METHODS = (FACTORS,)
