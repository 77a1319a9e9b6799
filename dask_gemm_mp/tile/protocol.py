"""`Tile`: what every kind of tile can do. It is a `DenseTile`, or a `FactoredTile`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import Format

if TYPE_CHECKING:  # Only annotations need these.
    from dask_gemm_mp.tile.dense import DenseTile, Extent


class Tile(Protocol):
    """A matrix that never changes. Tiles hash and compare by identity."""

    @property
    def data(self) -> Array:
        """The one array that holds its entries, or its directions."""

    @property
    def format(self) -> Format:
        """The format of its entries, or the widest of its directions."""

    @property
    def exponent(self) -> int:
        """Its values are what `data` holds, times 2 to this power."""

    @property
    def rank(self) -> int:
        """The number of its directions, or -1 if it is dense."""

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of its directions in each of `FACTOR_FORMATS`."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def device(self) -> str: ...

    @property
    def extent(self) -> Extent:
        """The range of its magnitudes, before its exponent applies."""

    @property
    def known_extent(self) -> list[Extent]:
        """`extent`, or nothing if that is still to be measured."""

    @property
    def T(self) -> Self: ...

    def __hash__(self) -> int: ...

    def on(self, device: str) -> Self:
        """Give this tile on "cpu" or "gpu"."""

    def holding(self, data: Array) -> Self:
        """Give this tile with the same contents in another array."""

    def part(self, rows: slice, cols: slice) -> Self:
        """Cut out some rows and columns, without rounding."""

    def dense(self) -> DenseTile:
        """Give the same values as a dense tile."""

    def values(self, dtype: Any = np.float64, exponent: int = 0) -> Array:
        """Give the values divided by 2**exponent. If that needs no work, they are not a copy."""

    def write(self, out: Array, exponent: int = 0) -> None:
        """Write the values, divided by 2**exponent, to a float32 or float64 array."""

    def scaled(self, rows: Floats, cols: Floats) -> Self:
        """Form diag(rows)·self·diag(cols) in float64."""

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array:
        """Compute ``self @ vectors / 2**exponent`` in float64, for a few vectors on this device.

        `bulk` says that the caller reads enough tiles to be worth loading the compiled loops.
        """

    def row_squares(self, exponent: int) -> Floats:
        """Compute the sum of squares of each row of ``self / 2**exponent``, on the host."""

    def log2_norm(self) -> float:
        """Compute log2 of the Frobenius norm, which may pass float64's range; NaN if not finite."""
