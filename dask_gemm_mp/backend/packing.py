"""What a product must know of its operands' tiles, on any device: their scales and risks."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.tile import Block, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Mask, is_column_major
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, TF32, Format


class Operand:
    """One side of a step's products: the tiles of `block` that `used` marks, for BLAS in `fmt`.

    Each backend adds the memory that its BLAS reads them from.
    """

    def __init__(self, block: Block, used: Mask, fmt: Format) -> None:
        self.block = block
        self.format = fmt
        #: The format of the entries that BLAS reads.
        self.stored = FLOAT32 if fmt is TF32 else fmt
        self.tiles = {(r, c): block.dense_tile((r, c)) for r, c in np.argwhere(used).tolist()}
        #: The scale under which each tile enters its products.
        self.exponents = np.zeros(used.shape, np.int64)
        #: These are the two `scaling.range_risks` of each tile.
        self.scaled_down = np.zeros(used.shape, bool)
        self.has_tiny = np.zeros(used.shape, bool)
        #: The tiles of which this device's BLAS would drop entries, whatever their scale.
        self.flushed = np.zeros(used.shape, bool)
        #: log2 of the cutoff that `Method.run` was given. Only the left operand's is read.
        self.log_cutoff = -np.inf
        self.prepare()
        if fmt is not FLOAT64:
            with meter.timed("convert", fmt.name):
                for at, tile in self.tiles.items():
                    self.exponents[at] = scaling.operand_exponent(tile, self.stored)
                    self.scaled_down[at], self.has_tiny[at] = scaling.range_risks(tile)

    def prepare(self) -> None:
        """Do whatever a backend must do to `tiles` before their scales are read."""

    @cached_property
    def has_column_major_tiles(self) -> bool:
        """Whether to copy the tiles by columns, since a copy is fastest in their own memory order.

        A tile of one row or one column has no order.
        """
        return any(min(t.shape) > 1 and is_column_major(t.data) for t in self.tiles.values())

    def is_ready(self, at: Index) -> bool:
        """Whether BLAS can read a tile's entries as they are."""
        tile = self.tiles[at]
        return tile.format is self.stored and tile.exponent == self.exponents[at]
