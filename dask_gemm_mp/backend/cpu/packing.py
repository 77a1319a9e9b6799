"""A block as an operand of the CPU's BLAS, each tile converted at most once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.tile import Block, parallel, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import Format
from dask_gemm_mp.tile.memory import scratch


class Packed(Operand):
    """An operand whose neighbouring tiles can be read as one array, as BLAS needs them.

    A block that is already packed in the format is used in place. Otherwise `views` converts tiles
    into the scratch buffer named `side`, when they are first asked for.
    """

    def __init__(self, block: Block, used: Mask, fmt: Format, side: str) -> None:
        super().__init__(block, used, fmt)
        self._side = side
        #: The used tiles that are not yet in the scratch buffer.
        self._pending = used.copy()
        self._whole = block.packed if all(map(self.is_ready, self.tiles)) else None

    def whole(self) -> Array:
        """Return all tile positions as one array. Those that are not used may hold anything."""
        rows, cols = self._pending.shape
        return self.views([(0, rows, 0, cols)])[0]

    def views(self, boxes: Sequence[Sequence[int]]) -> list[Array]:
        """Return, for each range (r0, r1, c0, c1) of tile positions, those tiles as one array."""
        region = self.block.region
        needed = np.zeros_like(self._pending)
        found = []
        for r0, r1, c0, c1 in boxes:
            entries = region.rows.packed(r0, r1), region.cols.packed(c0, c1)
            if self._whole is not None:
                found.append(self._whole[entries])
            elif (r1 - r0, c1 - c0) == (1, 1) and self.is_ready((r0, c0)):
                found.append(self.tiles[r0, c0].data)
            else:
                found.append(self._buffer[entries])
                needed[r0:r1, c0:c1] = True
        positions = [(r, c) for r, c in np.argwhere(needed & self._pending).tolist()]
        parallel.each(self._convert, parallel.batches(positions), math.prod(region.shape))
        self._pending &= ~needed
        return found

    @cached_property
    def _buffer(self) -> Array:
        region = self.block.region
        if self.has_column_major_tiles:
            return scratch(self._side, region.T.shape, self.stored.carrier).T
        return scratch(self._side, region.shape, self.stored.carrier)

    def _convert(self, positions: Sequence[Index]) -> None:
        with meter.timed("convert", self.format.name):
            for at in positions:
                place = self._buffer[self.block.region.packed(at)]
                scaling.write_operand(self.tiles[at], self.stored, place)
