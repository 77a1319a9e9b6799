"""Blocks: several tiles of one owner, which Dask stores and moves under one key."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_gemm_mp.tile import devices, kernels, parallel
from dask_gemm_mp.tile.dense import DenseTile, Extent, find_gpu_extents
from dask_gemm_mp.tile.devices import Array, Floats, Mask, library, move
from dask_gemm_mp.tile.factored import FactoredTile, is_factored
from dask_gemm_mp.tile.formats import FORMATS, ZERO, Codes
from dask_gemm_mp.tile.memory import allocate, slab
from dask_gemm_mp.tile.protocol import Tile

#: A row and a column: of a tile in a matrix (its index), or in a region (its position).
Index = tuple[int, int]


@dataclass(frozen=True)
class Span:
    """Some tile rows, or some tile columns, of a matrix. They need not be neighbours."""

    tiles: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]  #: Where each begins in the matrix.

    @classmethod
    def of(cls, chunks: Sequence[int], groups: Iterable[Iterable[int]]) -> list[Span]:
        """Make a span for each group of tile numbers on an axis that is cut into `chunks`."""
        starts = [0, *itertools.accumulate(chunks)]
        spans = []
        for group in groups:
            tiles = tuple(map(int, group))
            sizes = tuple(chunks[tile] for tile in tiles)
            spans.append(cls(tiles, sizes, tuple(starts[tile] for tile in tiles)))
        return spans

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each tile begins once they are packed together, and where the last ends."""
        return (0, *itertools.accumulate(self.sizes))

    @property
    def length(self) -> int:
        return self.offsets[-1]

    def packed(self, first: int, stop: int | None = None) -> slice:
        """The entries of the tile at position `first`, or of those up to `stop`, once packed."""
        return slice(self.offsets[first], self.offsets[first + 1 if stop is None else stop])

    def placed(self, position: int) -> slice:
        """The entries of the tile at `position`, in the matrix."""
        return slice(self.starts[position], self.starts[position] + self.sizes[position])

    def only(self, position: int) -> Span:
        """The one tile at a position."""
        return Span((self.tiles[position],), (self.sizes[position],), (self.starts[position],))

    def entries(self) -> np.ndarray[Any, Any]:
        """The number in the matrix of each packed entry."""
        shifts: np.ndarray[Any, Any] = np.subtract(self.starts, self.offsets[:-1])
        entries: np.ndarray[Any, Any] = np.arange(self.length) + np.repeat(shifts, self.sizes)
        return entries

    def run_in(self, other: Span) -> slice | None:
        """Where these tiles lie in packed `other`, if they follow each other there."""
        if self.tiles[0] not in other.tiles:
            return None
        first = other.tiles.index(self.tiles[0])
        stop = first + len(self.tiles)
        return other.packed(first, stop) if other.tiles[first:stop] == self.tiles else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self.tiles, self.sizes, self.starts)


@dataclass(frozen=True)
class Region:
    """The tiles where some tile rows cross some tile columns."""

    rows: Span
    cols: Span

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.length, self.cols.length

    @property
    def numblocks(self) -> tuple[int, int]:
        return len(self.rows.tiles), len(self.cols.tiles)

    @property
    def T(self) -> Region:
        return Region(self.cols, self.rows)

    def __iter__(self) -> Iterator[tuple[Index, Index]]:
        """Each tile's position in the region and its index in the matrix."""
        for r, i in enumerate(self.rows.tiles):
            for c, j in enumerate(self.cols.tiles):
                yield (r, c), (i, j)

    def index(self, position: Index) -> Index:
        return self.rows.tiles[position[0]], self.cols.tiles[position[1]]

    def packed(self, position: Index) -> tuple[slice, slice]:
        return self.rows.packed(position[0]), self.cols.packed(position[1])

    def placed(self, position: Index) -> tuple[slice, slice]:
        return self.rows.placed(position[0]), self.cols.placed(position[1])

    def tile_shape(self, position: Index) -> tuple[int, int]:
        return self.rows.sizes[position[0]], self.cols.sizes[position[1]]

    def select(self, grid: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """This region's part of an array that has an entry per tile."""
        return grid.take(self.rows.tiles, 0).take(self.cols.tiles, 1)


class OutputBuffers:
    """The memory of a block that is being made, with a buffer for each dense tile.

    Products that have a tile's format are summed in its buffer, and so are never copied.
    """

    def __init__(self, region: Region, codes: Codes, zero: bool = True) -> None:
        self.region = region
        self.codes = codes
        #: This marks the tiles whose buffers no sum has taken yet.
        self.free: Mask = codes != ZERO.code
        # As in `Block`, one of these two arrays holds all the buffers.
        self.packed = None
        self.slab = None
        # A slab runs down the tile columns, so that a tile often continues the one above it.
        positions = [(r, c) for c, r in np.argwhere(codes.T).tolist()]
        first_code = codes.flat[0]
        if first_code != ZERO.code and (codes == first_code).all():
            self.packed = allocate(region.shape, FORMATS[first_code].carrier, zero)
            buffers = [self.packed[region.packed(at)] for at in positions]
        else:
            parts = [(region.tile_shape(at), FORMATS[codes[at]].carrier) for at in positions]
            self.slab, buffers = slab(parts, zero=zero)
        #: This has each tile's buffer by its position, in the order of their memory.
        self.places: dict[Index, Array] = dict(zip(positions, buffers, strict=True))

    def block(self, tiles: Iterable[DenseTile]) -> Block:
        """Make the block of `tiles`, which lie in `places` and come in their order."""
        held = dict(zip(map(self.region.index, self.places), tiles, strict=True))
        return Block(self.region, held, self.packed, self.slab)


@dataclass(frozen=True, eq=False)
class Block:
    """One owner's tiles under one Dask key. A tile that is left out is zero.

    A block may be the transposed view of another. Only the strides of its tiles show that.
    """

    region: Region
    #: The tiles, by their index in the matrix.
    tiles: Mapping[Index, Tile]
    #: If the tiles share a format, they may all be views of this matrix, which BLAS takes whole.
    packed: Array | None = None
    #: If they are not packed, the dense ones may lie in this array of bytes, in their order.
    slab: Array | None = None
    #: For a partial sum under ``tol``, its rounding error so far times the probe vectors.
    residual: Floats | None = None

    @classmethod
    def build(
        cls,
        region: Region,
        codes: Codes,
        make: Callable[[Index, Index], DenseTile],
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Block:
        """Make a block whose tiles are copies of ``make(position, index)`` in the formats `codes`.

        A CPU converts each tile before the next is made, and a GPU converts all at once. Each of
        the task's threads works inside the context ``around()``.
        """
        buffers = OutputBuffers(region, codes, zero=False)
        device = kernels.on(devices.current.get())

        def fill(positions: list[Index]) -> list[DenseTile]:
            with around():
                jobs = (
                    (make(at, region.index(at)), FORMATS[codes[at]], buffers.places[at])
                    for at in positions
                )
                return device.convert(jobs)

        batches = parallel.batches(list(buffers.places))
        filled = parallel.each(fill, batches, math.prod(region.shape))
        return buffers.block(itertools.chain.from_iterable(filled))

    @classmethod
    def collect(cls, region: Region, tiles: Mapping[Index, Tile]) -> Block:
        """Make a block with its own copy of the dense `tiles`. Factored ones are shared."""
        view = cls(region, tiles)
        dense = cls.build(region, view.dense_codes, lambda at, _: view.dense_tile(at))
        return dense.including(view.factored)

    def including(self, factored: Mapping[Index, FactoredTile]) -> Block:
        """Give this block with the tiles `factored` added, at indices where it has none."""
        return replace(self, tiles={**self.tiles, **factored}) if factored else self

    @property
    def dense(self) -> dict[Index, DenseTile]:
        """Those of its tiles that are held as arrays of entries."""
        return {k: tile for k, tile in self.tiles.items() if isinstance(tile, DenseTile)}

    @property
    def factored(self) -> dict[Index, FactoredTile]:
        """Those of its tiles that are held as factors."""
        return {k: tile for k, tile in self.tiles.items() if is_factored(tile)}

    @classmethod
    def gather(cls, region: Region, blocks: Sequence[Block]) -> Block:
        """Make a view of the tiles of `region` that are among `blocks`."""
        tiles: dict[Index, Tile] = {}
        for block in blocks:
            if block.region == region:
                return block
            rows = set(region.rows.tiles).intersection(block.region.rows.tiles)
            cols = set(region.cols.tiles).intersection(block.region.cols.tiles)
            for index in itertools.product(rows, cols):
                if index in block.tiles:
                    tiles[index] = block.tiles[index]
            row_run = region.rows.run_in(block.region.rows)
            col_run = region.cols.run_in(block.region.cols)
            if block.packed is not None and row_run is not None and col_run is not None:
                return cls(region, tiles, block.packed[row_run, col_run])
        return cls(region, tiles)

    @property
    def T(self) -> Block:
        tiles = {(j, i): tile.T for (i, j), tile in self.tiles.items()}
        packed = None if self.packed is None else self.packed.T
        return Block(self.region.T, tiles, packed, self.slab)

    @property
    def dense_codes(self) -> Codes:
        """The format that each dense tile really has, and ZERO for the others."""
        codes = np.zeros(self.region.numblocks, np.uint8)
        for at, index in self.region:
            if isinstance(tile := self.tiles.get(index), DenseTile):
                codes[at] = tile.format.code
        return codes

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles.values())

    @property
    def device(self) -> str | None:
        """Where the data is; None if there is none."""
        return next((tile.device for tile in self.tiles.values()), None)

    def on(self, device: str) -> Block:
        """Give this block on `device`. Of several GPUs, "gpu" means that of this thread."""
        if self.device != "gpu":
            return self if self.device in (None, device) else self._copy_to(device)
        ordinal = devices.gpu_of(next(iter(self.tiles.values())).data)
        if device == "gpu" and ordinal == devices.current_gpu():
            return self
        with devices.using_gpu(ordinal):  # Packing it may take a kernel.
            on_host = self._copy_to("cpu")
        return on_host.on(device)

    def _copy_to(self, device: str) -> Block:
        if self.packed is None:
            from dask_gemm_mp.tile import frames  # It imports this module in its turn.

            header, parts = frames.pack(self)
            return frames.unpack(header, [move(part, device) for part in parts])
        packed = move(self.packed, device)
        region = self.region
        tiles = {k: self.tiles[k].dense().holding(packed[region.packed(at)]) for at, k in region}
        return replace(self, tiles=tiles, packed=packed)

    def dense_tile(self, at: Index) -> DenseTile:
        """The tile at a position in the region, as a dense one; zeros if it is left out."""
        return self.tile(at).dense()

    def with_extents(self) -> Block:
        """Find each tile's extent now, while it is in cache and before copies of it travel."""
        find_gpu_extents(self.tiles.values())
        batches = parallel.batches(list(self.tiles.values()))
        parallel.each(lambda tiles: [tile.extent for tile in tiles], batches, self.nbytes)
        return self

    def tile(self, at: Index) -> Tile:
        """Give the tile at a position as it is held, or dense zeros if it is left out."""
        tile = self.tiles.get(self.region.index(at))
        if tile is None:
            return DenseTile.of(library().zeros(self.region.tile_shape(at), np.float32))
        return tile

    def values(self, at: Index, dtype: Any) -> np.ndarray[Any, Any]:
        """A new NumPy array with the values of the tile at a position."""
        tile = self.dense_tile(at)
        out = library(tile.device).empty(tile.shape, dtype)
        tile.write(out)
        return move(out, "cpu")

    def apply(self, x: Floats, exponent: int = 0) -> Floats:
        """Compute ``self @ x / 2**exponent`` in float64, for a few vectors `x` on the host.

        The task's threads share the rows, in pieces that do not depend on their number.
        """
        device = kernels.on(devices.current.get())
        x = np.asarray(x, np.float64)
        out: Array = library().zeros((self.region.shape[0], x.shape[1]))
        height = 0 if self.packed is None else device.piece_height(self.packed, x.shape[1])
        rows: list[kernels.Row] = []
        if height and (whole := self._as_one_tile()) is not None:
            right = move(x)
            for start in range(0, len(out), height):
                piece = slice(start, start + height)
                rows.append((out[piece], [(whole.holding(whole.data[piece]), right)]))
        else:
            rows = self._list_products(x, out, device.FACTOR_ORDER if self.factored else "K")
        device.apply(rows, exponent, math.prod(self.region.shape))
        on_host: Floats = move(out, "cpu")
        return on_host

    def _list_products(self, x: Floats, out: Array, order: Any) -> list[kernels.Row]:
        """List the products of each tile row, with their vectors in the memory order `order`."""
        region = self.region
        right = move(x)
        totals = [out[region.rows.packed(r)] for r in range(region.numblocks[0])]
        rows: list[list[tuple[Tile, Array]]] = [[] for _ in totals]
        for c, j in enumerate(region.cols.tiles):
            cols = region.cols.packed(c)
            vectors = right[cols].astype(float, order, copy=False)
            finite = np.isfinite(x[cols]).all()
            for i, total, products in zip(region.rows.tiles, totals, rows, strict=True):
                tile = self.tiles.get((i, j))
                if tile is not None:
                    # Factors would turn a column's inf into NaN, as their signs are mixed.
                    products.append((tile if finite else tile.dense(), vectors))
                elif not finite:
                    total += (0 * vectors).sum(0)  # A zero tile times NaN or inf is NaN.
        return list(zip(totals, rows, strict=True))

    def _as_one_tile(self) -> DenseTile | None:
        """View the packed tiles as one, if they share a scale. Its long rows are faster to read."""
        if self.packed is None:
            return None
        tiles = self.tiles.values()
        scales = {(tile.format, tile.exponent) for tile in tiles}
        if len(scales) != 1:
            return None
        [(fmt, exponent)] = scales
        if fmt.is_native:
            return DenseTile(self.packed, fmt, exponent)
        peaks, floors, finite = zip(*(tile.extent for tile in tiles), strict=True)
        return DenseTile(self.packed, fmt, exponent, [Extent(max(peaks), min(floors), all(finite))])

    def __sizeof__(self) -> int:
        """What Dask counts as managed memory, and spills by."""
        return self.nbytes + (0 if self.residual is None else self.residual.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        from dask_gemm_mp.tile import frames

        return frames.unpack, frames.pack(self.on("cpu"))
