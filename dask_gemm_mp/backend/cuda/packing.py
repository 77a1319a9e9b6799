"""A block as an operand of cuBLAS, whose tiles are converted and gathered by one kernel."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.tile import Block, Region, gpu, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.dense import find_gpu_extents
from dask_gemm_mp.tile.devices import Array, Mask, is_column_major
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT64, Format
from dask_gemm_mp.tile.gpu_blas import flushes_half_subnormals
from dask_gemm_mp.tile.memory import allocate, is_aligned


class DeviceOperand(Operand):
    """It only lists the copies that it needs, so that one launch can serve several operands."""

    def __init__(self, block: Block, used: Mask, fmt: Format, side: str) -> None:
        super().__init__(block, used, fmt)
        ready = all(self.is_ready(at) and t is block.dense_tile(at) for at, t in self.tiles.items())
        #: The last matrix that had all tile positions.
        self._whole = block.packed if ready else None

    def prepare(self) -> None:
        find_gpu_extents(t for t in self.tiles.values() if not self.format is t.format is FLOAT64)
        if self.format is FLOAT16 and flushes_half_subnormals():
            self.tiles = dict(zip(self.tiles, scaling.lifted([*self.tiles.values()]), strict=True))
            for at, tile in self.tiles.items():
                self.flushed[at] = scaling.has_half_subnormals(tile)

    def whole(self, copies: list[gpu.Target]) -> Array:
        """`matrix` for all tile positions. Those that are not used hold anything."""
        rows, cols = self.block.region.numblocks
        return self.matrix(np.ones(rows, bool), np.ones(cols, bool), copies)

    def matrix(self, rows: Mask, cols: Mask, copies: list[gpu.Target]) -> Array:
        """Some tile rows and columns as one matrix, once what this adds to `copies` is written."""
        if (view := view_of(self._whole, self.block.region, rows, cols)) is not None:
            return view
        if rows.sum() == cols.sum() == 1:
            at = int(rows.argmax()), int(cols.argmax())
            if self.is_ready(at) and is_aligned(data := self.tiles[at].data):
                return data
        # Copies are fastest in the tiles' own memory order.
        matrix, places = compact(self.block.region, rows, cols, self.stored, self._column_major)
        copies += [self._copies[at]._replace(out=to) for at, to in places if at in self.tiles]
        if rows.all() and cols.all():
            self._whole = matrix
        return matrix

    @cached_property
    def _column_major(self) -> bool:
        return any(min(t.shape) > 1 and is_column_major(t.data) for t in self.tiles.values())

    @cached_property
    def _copies(self) -> dict[Index, gpu.Target]:
        return {at: scaling.operand_target(tile, self.stored) for at, tile in self.tiles.items()}


def view_of(whole: Array | None, region: Region, rows: Mask, cols: Mask) -> Array | None:
    """Some tile rows and columns of the matrix of `region`, if cuBLAS takes them where they are."""
    (r0, r1), (c0, c1) = (np.flatnonzero(tiles)[[0, -1]].tolist() for tiles in (rows, cols))
    if whole is None or not (rows[r0:r1].all() and cols[c0:c1].all()):
        return None
    view = whole[region.rows.packed(r0, r1 + 1), region.cols.packed(c0, c1 + 1)]
    return view if is_aligned(view) else None


def compact(
    region: Region, rows: Mask, cols: Mask, fmt: Format, column_major: bool = False
) -> tuple[Array, list[tuple[Index, Array]]]:
    """A new matrix for some tile rows and columns, and each tile's position and place in it."""
    height, down = _slices(region.rows.sizes, rows)
    width, across = _slices(region.cols.sizes, cols)
    matrix = allocate((width, height) if column_major else (height, width), fmt.carrier)
    matrix = matrix.T if column_major else matrix
    return matrix, [((r, c), matrix[down[r], across[c]]) for r in down for c in across]


def _slices(sizes: tuple[int, ...], tiles: Mask) -> tuple[int, dict[int, slice]]:
    """The length of `tiles` side by side, and where each then lies."""
    ends = np.cumsum(tiles * sizes).tolist()
    return ends[-1], {n: slice(ends[n] - sizes[n], ends[n]) for n in np.flatnonzero(tiles).tolist()}
