"""Making blocks from blocks: cuts, conversions and scaled views."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.tile import Block, Region, Tile
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, is_column_major, move
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.placement import Ints


def cut(region: Region, blocks: Sequence[Block]) -> Block:
    """The tiles of `region` among `blocks`, in a block of their own."""
    found = Block.gather(region, blocks)
    return found if found in blocks else Block.collect(region, found.tiles)


def panel(
    region: Region, blocks: Sequence[Block], keep: Mask, narrow: Codes, copies: int, gate: object
) -> Block:
    """The tiles of `region` in `keep`, to send to `copies` workers, narrowed as `narrow` says.

    `gate` is not read. As an argument, it makes Dask wait for that task.
    """
    block = Block.gather(region, blocks)
    if block not in blocks or narrow.any() or not keep.all():
        codes = block.dense_codes * keep
        codes = np.where((codes != ZERO.code) & (narrow != ZERO.code), narrow, codes)
        factored = block.factored
        factored = {
            index: factored[index] for at, index in region if keep[at] and index in factored
        }
        # Copies are fastest in the tiles' own memory order.
        flip = any(
            isinstance(t, Tile) and min(t.shape) > 1 and is_column_major(t.data)
            for t in block.tiles.values()
        )
        source = block.T if flip else block
        timed = functools.partial(meter.timed, "convert", "panels")
        copy = Block.build(
            source.region, codes.T if flip else codes, lambda at, _: source.dense_tile(at), timed
        )
        block = (copy.T if flip else copy).including(factored)
    return count_transfers(block, copies)


def count_transfers(block: Block, copies: int, *gates: object) -> Block:
    """`block` itself, once `copies` transfers of it are on the meter."""
    for tile in block.tiles.values():
        meter.count("bytes", tile.format.name, copies * tile.nbytes)
    return block


def convert(region: Region, codes: Codes, blocks: Sequence[Block]) -> Block:
    """The tiles of `region` among `blocks`, in the formats `codes`."""
    block = Block.gather(region, blocks)
    timed = functools.partial(meter.timed, "convert", "result")
    return Block.build(region, codes, lambda at, _: block.dense_tile(at), timed).with_extents()


def scale_sides(codes: Codes, room: Ints, rows: Floats, cols: Floats, source: Block) -> Block:
    """diag(rows)·source·diag(cols) in `codes`. Factors stay so, in float64, if they have `room`."""
    region, dense, kept = source.region, codes.copy(), {}

    def sides(at: Index) -> tuple[Floats, Floats]:
        return rows[region.rows.packed(at[0])], cols[region.cols.packed(at[1])]

    def make(at: Index, _: Index) -> Tile:
        left, right = map(move, sides(at))
        return Tile.of(source.dense_tile(at).values(np.float64) * left[:, None] * right)

    for at, index in region:
        if (tile := source.tiles.get(index)) is None:
            dense[at] = ZERO.code
        elif not isinstance(tile, Tile) and 8 * tile.rank * (sum(tile.shape) + 1) <= room[at]:
            dense[at], kept[index] = ZERO.code, tile.scaled(*sides(at))
    return Block.build(region, dense, make).including(kept)


def assemble(blocks: Sequence[Block], shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
    """The whole matrix, as a NumPy array."""
    out = np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        for block in (b.on("cpu") for b in blocks):
            for at, index in block.region:
                if index in block.tiles:
                    block.tiles[index].write(out[block.region.placed(at)])
    return out


def diagonal(block: Block, at: Index, offset: int, length: int, dtype: np.dtype[Any]) -> Any:
    """`length` entries of a diagonal of the tile at a position, as a NumPy array."""
    rows, cols = (slice(start, start + length) for start in (max(-offset, 0), max(offset, 0)))
    square = block.dense_tile(at).part(rows, cols)
    return move(square.holding(square.data.diagonal()[None].copy()).values(dtype)[0], "cpu")


def either(region: Region, codes: Codes, second: Mask, *blocks: Sequence[Block]) -> Block:
    """The tiles that are not ZERO in `codes`, from the first matrix unless marked `second`."""
    sources = [Block.gather(region, own) for own in blocks]
    found = {index: sources[int(second[at])].tiles.get(index) for at, index in region if codes[at]}
    whole = Block(region, {index: tile for index, tile in found.items() if tile is not None})
    old, new = (
        {k: x for k, x in block.tiles.items() if isinstance(x, Tile)}
        for block in (sources[0], whole)
    )
    if sources[0].slab is not None and old == new:  # The dense tiles can stay in their slab.
        return replace(sources[0], tiles=old).including(whole.factored)
    return Block.collect(region, whole.tiles)
