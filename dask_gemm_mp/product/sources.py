"""How a running update gets an operand's tiles: from blocks, in panels, or by its recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.panels import Panel
from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.product.schedule.records import Need
from dask_gemm_mp.runtime.pulling import Pulled, RemoteBlock
from dask_gemm_mp.tile import Block, Region, Span, devices
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, Codes
from dask_gemm_mp.tile.placement import BlockId, Ints, Layout

#: A block that is at hand, or a panel that is on its way.
Requested = Block | Future[Pulled]


class Scales(NamedTuple):
    """The arguments of `block_tasks.scale_sides`, for a whole matrix as its blocks hold it."""

    codes: Codes
    room: Ints
    rows: Floats
    cols: Floats

    def apply(self, block: Block) -> Block:
        region = block.region
        rows, cols = self.rows[region.rows.entries()], self.cols[region.cols.entries()]
        return block_tasks.scale_sides(
            region.select(self.codes), region.select(self.room), rows, cols, block
        )


@dataclass(frozen=True)
class Stored:
    """Where the tiles of an operand lie. B is turned, so that the inner tiles are its columns."""

    layout: Layout
    transposed: bool  #: Whether the blocks hold the transpose of this.
    scales: Scales | None


class FromBlocks:
    """An operand whose tiles are in blocks, here or on other workers."""

    def __init__(
        self, stored: Stored, need: Need, ids: Sequence[BlockId], blocks: Sequence[Any]
    ) -> None:
        self._stored = stored
        self._need = need
        self._blocks: dict[BlockId, Block | RemoteBlock] = dict(zip(ids, blocks, strict=True))
        rows = stored.layout.rows
        #: For each owner's line of the grid, its tile rows and their positions in the need.
        self._lines = [
            (at, Span.of(rows.chunks, [tiles])[0]) for at, tiles in rows.by_line(need.rows)
        ]

    def request(self, step: Span) -> list[Requested]:
        """Ask for all that the update needs of these inner tiles, in one panel from each owner."""
        layout = self._stored.layout
        requested: list[Requested] = []
        for at, tiles in layout.cols.by_line(step.tiles):
            cols = Span(tiles, *(tuple(x[n] for n in at) for x in (step.sizes, step.starts)))
            for positions, rows in self._lines:
                formats = self._need.formats.take(positions, 0).take(tiles, 1)
                if formats.any():
                    requested += self._request_panel(Region(rows, cols), formats)
        return requested

    def _request_panel(self, region: Region, formats: Codes) -> list[Requested]:
        layout = self._stored.layout
        ids = (
            (i, j)
            for i in layout.rows.find_groups(region.rows.tiles)
            for j in layout.cols.find_groups(region.cols.tiles)
        )
        blocks = [self._blocks[block] for block in ids if block in self._blocks]
        requested: list[Requested] = [x for x in blocks if isinstance(x, Block)]
        remote = [x for x in blocks if isinstance(x, RemoteBlock)]
        if remote:
            # Empty tiles cost nothing, and without them a panel would not be one array.
            formats[np.outer(region.rows.sizes, region.cols.sizes) == 0] = FLOAT64.code
            panel = (
                Panel(region.T, formats.T) if self._stored.transposed else Panel(region, formats)
            )
            requested.append(remote[0].puller.pull([x.key for x in remote], panel))
        return requested

    def receive(self, step: Span, requested: Sequence[Requested]) -> list[Block]:
        """Give the blocks that a request has brought, on the task's device."""
        blocks = []
        for item in requested:
            if isinstance(item, Block):
                blocks.append(item)
                continue
            own, received = item.result()
            for tile in (tile for panel in received for tile in panel.tiles.values()):
                meter.count("bytes", tile.format.name, tile.nbytes)
            blocks += [block.on(devices.current.get()) for block in (*own, *received)]
        return blocks

    def tiles(self, region: Region, blocks: Sequence[Block], turn: bool = False) -> Block:
        """Give the tiles of `region` among the blocks of `receive`, transposed if `turn`."""
        transposed, scales = self._stored.transposed, self._stored.scales
        found = Block.gather(region.T if transposed else region, blocks)
        if scales is not None:
            found = scales.apply(found)
        return found if transposed == turn else found.T


class FromRecipe:
    """An operand whose tiles are made for each step, and dropped after it."""

    def __init__(
        self,
        makers: Mapping[int, Callable[[Any], Block]],
        keys: Sequence[Any],
        values: Sequence[Any],
    ) -> None:
        """A step's maker is found by its first tile, and reads `values` by their `keys`."""
        self._makers = makers
        self._values = dict(zip(keys, values, strict=True))

    def request(self, step: Span) -> list[Requested]:
        return []

    def receive(self, step: Span, requested: Sequence[Requested]) -> list[Block]:
        return [self._makers[step.tiles[0]](self._values)]

    def tiles(self, region: Region, blocks: Sequence[Block], turn: bool = False) -> Block:
        [block] = blocks
        return block.T if turn else block


Source = FromBlocks | FromRecipe
