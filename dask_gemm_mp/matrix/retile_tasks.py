"""Making new tiles from parts of old ones, without changing a value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.tile import Block, DenseTile, FactoredTile, Region, Tile, is_factored, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import library
from dask_gemm_mp.tile.factored import Place
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, INT8, Codes, Format
from dask_gemm_mp.tile.placement import Ints

#: For each new tile along an axis, its parts: (old tile, entries there, entries in the new tile).
Parts = Mapping[int, Sequence[tuple[int, slice, slice]]]


def retile(
    region: Region,
    codes: Codes,
    room: Ints,
    dtype: Any,
    narrows: bool,
    rows: Parts,
    cols: Parts,
    blocks: Sequence[Block],
) -> Block:
    """Make the tiles of `region` from parts of those in `blocks`.

    A tile is factored if all its parts are and it fits in its `room`, in bytes. Factors that become
    dense give their values in `dtype`. With `narrows`, a tile whose parts are all int8 stays int8.
    """
    old = {index: tile for block in blocks for index, tile in block.tiles.items()}
    tiles: dict[Index, Tile] = {}
    for at, (i, j) in region:
        parts = [
            (old[r, c].part(from_rows, from_cols), (to_rows, to_cols))
            for r, from_rows, to_rows in rows[i]
            for c, from_cols, to_cols in cols[j]
            if (r, c) in old
        ]
        if not parts:
            continue
        shape = region.tile_shape(at)
        factors = _merge_factors(parts, shape, below=i > j)
        if factors is not None and factors.nbytes <= room[at]:
            tiles[i, j] = factors
        else:
            dense = [(_make_dense(tile, dtype), place) for tile, place in parts]
            stays_int8 = narrows and all(tile.format is INT8 for tile, _ in dense)
            fmt = INT8 if stays_int8 else FORMATS[codes[at]]
            tiles[i, j] = _merge_dense(dense, shape, fmt, dtype)
    return Block.collect(region, tiles)


def _merge_factors(
    parts: Sequence[tuple[Tile, Place]], shape: tuple[int, int], below: bool
) -> FactoredTile | None:
    """Make one factored tile of `parts`, if all of them are factored and their rank allows it."""
    factored = [tile for tile, _ in parts if is_factored(tile)]
    if len(factored) < len(parts):
        return None
    return factored[0].merge(parts, shape, below)


def _make_dense(tile: Tile, dtype: Any) -> DenseTile:
    return tile if isinstance(tile, DenseTile) else DenseTile.of(tile.values(dtype))


def _merge_dense(
    parts: Sequence[tuple[DenseTile, Place]], shape: tuple[int, int], fmt: Format, dtype: Any
) -> DenseTile:
    """Make one tile in `fmt`, or as wide as `dtype` if no one scale keeps all of `parts` exact."""
    xp = library()
    first, _ = parts[0]
    if all(tile.format is fmt and tile.exponent == first.exponent for tile, _ in parts):
        data = xp.zeros(shape, fmt.carrier)
        for tile, place in parts:
            scaling.convert(tile, fmt, data[place])
        return DenseTile(data, fmt, first.exponent)
    values = xp.zeros(shape, np.float64)
    for tile, place in parts:
        tile.write(values[place])
    exact = DenseTile(values, FLOAT64)
    for narrow in fmt, FLOAT32:
        candidate = scaling.convert(exact, narrow)
        if ((candidate.values() == values) | xp.isnan(values)).all():
            return candidate
    return DenseTile.of(exact.values(dtype))
