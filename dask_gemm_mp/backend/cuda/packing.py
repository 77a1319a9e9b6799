"""A block as an operand of cuBLAS, whose tiles are converted and gathered by one kernel."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.tile import Block, Region, gpu, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.dense import find_gpu_extents
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT64, Format
from dask_gemm_mp.tile.gpu_blas import flushes_half_subnormals
from dask_gemm_mp.tile.memory import allocate, is_aligned


class DeviceOperand(Operand):
    """An operand that only lists the copies it needs, so that one launch can serve several."""

    def __init__(self, block: Block, used: Mask, fmt: Format, side: str) -> None:
        super().__init__(block, used, fmt)
        # `prepare` may have replaced tiles, and the block's own array then lacks their entries.
        ready = all(self.is_ready(at) and t is block.dense_tile(at) for at, t in self.tiles.items())
        #: A matrix with all tile positions, once there is one.
        self._whole = block.packed if ready else None

    def prepare(self) -> None:
        # Only a float64 tile in a float64 product is never scaled, and so needs no extent.
        find_gpu_extents(
            tile
            for tile in self.tiles.values()
            if self.format is not FLOAT64 or tile.format is not FLOAT64
        )
        if self.format is FLOAT16 and flushes_half_subnormals():
            lifted = scaling.lift_subnormals(list(self.tiles.values()))
            self.tiles = dict(zip(self.tiles, lifted, strict=True))
            for at, tile in self.tiles.items():
                self.flushed[at] = scaling.has_half_subnormals(tile)

    def whole(self, copies: list[gpu.Target]) -> Array:
        """Return the `matrix` of all tile positions. Those that are not used may hold anything."""
        rows, cols = self.block.region.numblocks
        return self.matrix(np.ones(rows, bool), np.ones(cols, bool), copies)

    def matrix(self, rows: Mask, cols: Mask, copies: list[gpu.Target]) -> Array:
        """Return some tile rows and columns as one matrix.

        This may add to `copies`, which the caller must write before it reads the matrix.
        """
        region = self.block.region
        view = view_of(self._whole, region, rows, cols)
        if view is not None:
            return view
        if rows.sum() == cols.sum() == 1:
            at = int(rows.argmax()), int(cols.argmax())
            data: Array = self.tiles[at].data
            if self.is_ready(at) and is_aligned(data):
                return data
        matrix, places = allocate_gathered(
            region, rows, cols, self.stored, column_major=self.has_column_major_tiles
        )
        for at, place in places:
            if at in self.tiles:
                copies.append(self._copies[at]._replace(out=place))
        if rows.all() and cols.all():
            self._whole = matrix
        return matrix

    @cached_property
    def _copies(self) -> dict[Index, gpu.Target]:
        """How to convert each tile. `matrix` fills in where to."""
        return {at: scaling.operand_target(tile, self.stored) for at, tile in self.tiles.items()}


def view_of(whole: Array | None, region: Region, rows: Mask, cols: Mask) -> Array | None:
    """Return a view of some tile rows and columns of `whole`, if they are adjacent and aligned."""
    if whole is None:
        return None
    r0, r1 = np.flatnonzero(rows)[[0, -1]].tolist()
    c0, c1 = np.flatnonzero(cols)[[0, -1]].tolist()
    if not (rows[r0:r1].all() and cols[c0:c1].all()):
        return None
    view = whole[region.rows.packed(r0, r1 + 1), region.cols.packed(c0, c1 + 1)]
    return view if is_aligned(view) else None


def allocate_gathered(
    region: Region, rows: Mask, cols: Mask, fmt: Format, column_major: bool = False
) -> tuple[Array, list[tuple[Index, Array]]]:
    """Allocate a matrix for some tile rows and columns. Return it, and each tile's place in it."""
    height, down = _lay_side_by_side(region.rows.sizes, rows)
    width, across = _lay_side_by_side(region.cols.sizes, cols)
    if column_major:
        matrix = allocate((width, height), fmt.carrier).T
    else:
        matrix = allocate((height, width), fmt.carrier)
    return matrix, [((r, c), matrix[down[r], across[c]]) for r in down for c in across]


def _lay_side_by_side(sizes: tuple[int, ...], tiles: Mask) -> tuple[int, dict[int, slice]]:
    """Return the length of `tiles` when they lie side by side, and where each then lies."""
    length = 0
    slices = {}
    for n in np.flatnonzero(tiles).tolist():
        slices[n] = slice(length, length + sizes[n])
        length += sizes[n]
    return length, slices
