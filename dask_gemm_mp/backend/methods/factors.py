"""Tile products in which a tile is held as factors: what they cost, and which products they are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import low_rank_kernels
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT64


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

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        low_rank_kernels.get().multiply(steps, sums, log_cutoff)


FACTORS = Factors()
METHODS = (FACTORS,)
