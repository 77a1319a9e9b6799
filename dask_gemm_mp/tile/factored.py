"""What the core knows of tiles that are held as low-rank factors. `lowrank` implements them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeGuard

import numpy as np

from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import E4M3, FLOAT16, FLOAT32, FLOAT64
from dask_gemm_mp.tile.protocol import Tile

#: The formats of a tile's directions, from the leading ones to the trailing ones.
FACTOR_FORMATS = (FLOAT64, FLOAT32, FLOAT16, E4M3)
#: Entries of a direction are at most 1. They are stored times this, to use a narrow format's range.
LIFTS = {FLOAT64: 1.0, FLOAT32: 1.0, FLOAT16: 2.0**14, E4M3: 2.0**8}
#: Tiles with a shorter side than this stay dense: their factors would save less than they cost.
LEAST_FACTORED_SIDE = 48
#: No rank is above this share of a tile's shorter side.
_LARGEST_RANK_SHARE = 0.75

#: The rows and columns of a part in a larger tile.
Place = tuple[slice, slice]


class FactoredTile(Tile, Protocol):
    """The values ``2**exponent · Σₚ weights[p]·uₚ·vₚᵀ``. A pair (uₚ, vₚ) is called a direction."""

    @property
    def weights(self) -> Floats:
        """The weight of each direction, from the largest down. They stay on the host."""

    def directions(self, dtype: Any = np.float64, count: int | None = None) -> tuple[Array, Array]:
        """Decode Uᵀ and Vᵀ, with a row for each direction, or for the `count` leading ones."""

    def times(self, fraction: float, power: int = 0) -> Self:
        """Multiply by ``fraction · 2**power``, which rounds only the weights."""

    def add_product(self, out: Floats, x: Floats, exponent: int) -> bool:
        """Do ``out += x @ self.T / 2**exponent`` in a compiled loop, and say whether one could.

        Both arrays are row-major, on the host, and have one row or a multiple of four.
        """

    @classmethod
    def merge(
        cls, parts: Sequence[tuple[Any, Place]], shape: tuple[int, int], below: bool
    ) -> FactoredTile | None:
        """Put tiles of this class at their places in one of `shape`, or give None if it is unfit.

        `below` says that the new tile lies below the diagonal.
        """


def is_factored(tile: Tile) -> TypeGuard[FactoredTile]:
    return tile.rank >= 0


def largest_rank(height: int, width: int) -> int:
    """Give the largest rank at which a tile is worth holding as factors, or 0 if there is none."""
    shorter = min(height, width)
    if shorter < LEAST_FACTORED_SIDE:
        return 0
    # Factors with as many entries as the tile still gain, as most of their directions are narrow.
    break_even = height * width / (height + width)
    return int(min(break_even, _LARGEST_RANK_SHARE * shorter))
