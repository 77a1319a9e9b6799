"""Letting a tile's sketch ride along with the products that compress it."""

from __future__ import annotations

from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.tile import DenseTile
from dask_gemm_mp.tile.devices import Array, library_of


class WithRiders(Implicit):
    """A dense tile whose first product from each side also takes a few more vectors.

    A thin product spends most of its time reading the tile, so these cost little.
    """

    def __init__(self, tile: DenseTile, riders: dict[bool, Array]) -> None:
        """`riders` has rows for `times`, by its argument `transposed`."""
        super().__init__(tile.shape)
        self.add_tile(1.0, tile)
        self._waiting = dict(riders)
        #: The products of the riders that have had their turn.
        self.products: dict[bool, Array] = {}

    def times(self, rows: Array, transposed: bool = False) -> Array:
        riders = self._waiting.pop(transposed, None)
        if riders is None:
            return super().times(rows, transposed)
        both = super().times(library_of(rows).concatenate([rows, riders]), transposed)
        self.products[transposed] = both[len(rows) :].copy()
        return both[: len(rows)]
