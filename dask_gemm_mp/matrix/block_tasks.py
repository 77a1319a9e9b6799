"""Making blocks from blocks: cuts, conversions and scaled views."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.tile import Block, DenseTile, Region, is_factored
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, move
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.placement import Ints


def cut(region: Region, blocks: Sequence[Block]) -> Block:
    """Put the tiles of `region` among `blocks` in a block of their own."""
    found = Block.gather(region, blocks)
    return found if found in blocks else Block.collect(region, found.tiles)


def convert(region: Region, codes: Codes, blocks: Sequence[Block]) -> Block:
    """Convert the tiles of `region` among `blocks` to the formats `codes`."""
    found = Block.gather(region, blocks)
    timed = functools.partial(meter.timed, "convert", "result")
    return Block.build(region, codes, lambda at, _: found.dense_tile(at), timed).with_extents()


def scale_sides(codes: Codes, room: Ints, rows: Floats, cols: Floats, source: Block) -> Block:
    """Form diag(rows)·source·diag(cols) in the formats `codes`.

    A factored tile stays factored, in float64, if that fits in its `room`, in bytes.
    """
    region = source.region

    def scales_at(at: Index) -> tuple[Floats, Floats]:
        return rows[region.rows.packed(at[0])], cols[region.cols.packed(at[1])]

    def make(at: Index, _: Index) -> DenseTile:
        return source.dense_tile(at).scaled(*scales_at(at))

    dense_codes = codes.copy()
    factored = {}
    for at, index in region:
        tile = source.tiles.get(index)
        if tile is None:
            dense_codes[at] = ZERO.code
        elif is_factored(tile):
            float64_bytes = 8 * tile.rank * (sum(tile.shape) + 1)
            if float64_bytes <= room[at]:
                dense_codes[at] = ZERO.code
                factored[index] = tile.scaled(*scales_at(at))
    return Block.build(region, dense_codes, make).including(factored)


def assemble(blocks: Sequence[Block], shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
    """Assemble the whole matrix as a NumPy array."""
    out = np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        for block in (b.on("cpu") for b in blocks):
            for at, index in block.region:
                if index in block.tiles:
                    block.tiles[index].write(out[block.region.placed(at)])
    return out


def diagonal(block: Block, at: Index, offset: int, length: int, dtype: np.dtype[Any]) -> Any:
    """Take `length` entries of a diagonal of the tile at a position, as a NumPy array."""
    top = max(-offset, 0)
    left = max(offset, 0)
    square = block.dense_tile(at).part(slice(top, top + length), slice(left, left + length))
    as_row = square.holding(square.data.diagonal()[None].copy())
    return move(as_row.values(dtype)[0], "cpu")


def select_tiles(region: Region, codes: Codes, second: Mask, *blocks: Sequence[Block]) -> Block:
    """Take the tiles that are not ZERO in `codes`, from the first matrix unless marked `second`."""
    sources = [Block.gather(region, own) for own in blocks]
    tiles = {}
    for at, index in region:
        source = sources[1] if second[at] else sources[0]
        if codes[at] and index in source.tiles:
            tiles[index] = source.tiles[index]
    whole = Block(region, tiles)
    first = sources[0]
    if first.slab is not None and first.dense == whole.dense:
        # The dense tiles can stay in their slab.
        return replace(first, tiles=first.dense).including(whole.factored)
    return Block.collect(region, tiles)
