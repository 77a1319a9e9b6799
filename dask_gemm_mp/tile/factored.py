"""What the core knows of tiles that are held as low-rank factors. `lowrank` implements them.

The core tells the two kinds of tile apart with ``isinstance(tile, Tile)``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dask_gemm_mp.tile.dense import Extent, Tile
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import E4M3, FLOAT16, FLOAT32, FLOAT64, Format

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


class FactoredTile(Protocol):
    """The values ``2**exponent · Σₚ weights[p]·uₚ·vₚᵀ``. A pair (uₚ, vₚ) is called a direction.

    It never changes. Members without a description mean what they do for a dense `Tile`.
    """

    @property
    def data(self) -> Array:
        """The directions, as one array of bytes."""

    @property
    def weights(self) -> Floats:
        """The weight of each direction, from the largest down. They stay on the host."""

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of directions in each of `FACTOR_FORMATS`."""

    @property
    def rank(self) -> int:
        """The number of directions."""

    @property
    def format(self) -> Format:
        """The widest format of its directions."""

    @property
    def exponent(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def device(self) -> str: ...

    @property
    def extent(self) -> Extent: ...

    @property
    def known_extent(self) -> list[Extent]: ...

    @property
    def T(self) -> FactoredTile: ...

    def __hash__(self) -> int:
        """Tiles hash and compare by identity."""

    def on(self, device: str) -> FactoredTile: ...

    def holding(self, data: Array) -> FactoredTile: ...

    def part(self, rows: slice, cols: slice) -> FactoredTile: ...

    def dense(self) -> Tile: ...

    def values(self, dtype: Any = np.float64, exponent: int = 0) -> Array: ...

    def write(self, out: Array, exponent: int = 0) -> None: ...

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array: ...

    def log2_norm(self) -> float:
        """Compute log2 of the Frobenius norm."""

    def directions(self, dtype: Any = np.float64, count: int | None = None) -> tuple[Array, Array]:
        """Decode Uᵀ and Vᵀ, with a row for each direction, or for the `count` leading ones."""

    def row_squares(self, exponent: int) -> Floats:
        """Compute the sum of squares of each row of ``self / 2**exponent``, on the host."""

    def times(self, fraction: float, power: int = 0) -> FactoredTile:
        """Multiply by ``fraction · 2**power``, which rounds only the weights."""

    def scaled(self, rows: Floats, cols: Floats) -> FactoredTile:
        """Form diag(rows)·self·diag(cols), with all directions in float64."""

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


AnyTile = Tile | FactoredTile


def largest_rank(height: int, width: int) -> int:
    """Give the largest rank at which a tile is worth holding as factors, or 0 if there is none."""
    shorter = min(height, width)
    if shorter < LEAST_FACTORED_SIDE:
        return 0
    # Factors with as many entries as the tile still gain, as most of their directions are narrow.
    break_even = height * width / (height + width)
    return int(min(break_even, _LARGEST_RANK_SHARE * shorter))
