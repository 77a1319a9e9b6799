"""`Accuracy`: what the driver tells the tasks of one attempt at a factorization."""

from __future__ import annotations

import math
from typing import NamedTuple

from dask_gemm_mp.tile.formats import Format


class Accuracy(NamedTuple):
    """How exactly a factorization works."""

    format: Format  #: The format of its dense arithmetic.
    #: The error that it may make in LLᵀ, in root mean square over a tile's entries; 0 for none.
    per_entry: float = 0.0
    #: The device's rates, from which tasks find the fastest methods within that error.
    rates: tuple[tuple[str, float], ...] = ()
    room: float = math.inf  #: The bytes of L that the memory plan lets one task read.
    #: If K's diagonal is uneven, tile (i, k) gets only ``shares[i] * shares[k]`` of `per_entry`.
    shares: tuple[float, ...] = ()

    def per_entry_at(self, i: int, k: int) -> float:
        """`per_entry` for the tile (i, k)."""
        if not self.shares:
            return self.per_entry
        return self.per_entry * (self.shares[i] * self.shares[k])
