"""A block as a header and contiguous arrays, to send or spill it without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.tile.block import Block, Index, Region, Span
from dask_gemm_mp.tile.dense import Extent, Tile
from dask_gemm_mp.tile.devices import Array, is_column_major, library, library_of
from dask_gemm_mp.tile.formats import FORMATS
from dask_gemm_mp.tile.memory import slab
from dask_gemm_mp.tile.scaling import convert_all

#: A tile's position, format code, exponent and known extent, and whether it is column-major.
_Entry = tuple[Index, int, int, list[Extent], bool]


def pack(block: Block, *, joined: bool = True) -> tuple[dict[str, Any], list[Array]]:
    """A header to pickle, and 1-D uint8 arrays on the block's device: dense tiles, then factors.

    `joined` copies all factors into one array, which moves to or from a GPU in one call. Otherwise
    each tile's factors are an array of their own, and are not copied.
    """
    region, packed, flat = block.region, block.packed, block.slab
    positions = {index: at for at, index in region}
    dense = {index: tile for index, tile in block.tiles.items() if isinstance(tile, Tile)}
    entries = [
        (positions[index], t.format.code, t.exponent, t.known_extent[:1], is_column_major(t.data))
        for index, t in dense.items()
    ]
    transposed = packed is not None and is_column_major(packed)
    if packed is not None:
        flat = _bytes_of(_with_padding(packed.T if transposed else packed))
    elif flat is None:
        flat, places = _places(region, entries, library(block.device or "cpu"))
        convert_all([(t, t.format, out) for t, out in zip(dense.values(), places, strict=True)])
    header = {
        "spans": [(s.tiles, s.sizes, s.starts) for s in (region.rows, region.cols)],
        "tiles": entries,
        "packed": packed is not None,
        "transposed": transposed,
        "residual": None if block.residual is None else block.residual.tobytes(),
    }
    if not (factored := block.factored):
        return header, [flat]
    header["factored"] = {index: t.holding(t.data.size) for index, t in factored.items()}
    if not joined:
        return header, [flat, *(_bytes_of(t.data) for t in factored.values())]
    factors, places = slab(
        [(t.data.shape, np.uint8) for t in factored.values()], library(block.device)
    )
    for tile_factors, place in zip(factored.values(), places, strict=True):
        place[...] = tile_factors.data
    return header, [flat, factors]


def unpack(header: dict[str, Any], frames: Sequence[Array]) -> Block:
    """The block that was packed, as views of `frames` in the memory order that it had."""
    region = Region(*(Span(*map(tuple, span)) for span in header["spans"]))
    entries, [flat, *factors] = header["tiles"], map(_aligned, frames)
    packed = residual = None
    if header["packed"]:
        height, width = (region.T if header["transposed"] else region).shape
        data = flat.view(FORMATS[entries[0][1]].carrier)
        packed = data.reshape(height, data.size // height if height else width)[:, :width]
        packed = packed.T if header["transposed"] else packed
        flat, places = None, [packed[region.packed(at)] for at, *_ in entries]
    else:
        _, places = _places(region, entries, flat=flat)
    tiles = {
        (region.rows.tiles[r], region.cols.tiles[c]): Tile(data, FORMATS[code], exponent, [*extent])
        for ((r, c), code, exponent, extent, _), data in zip(entries, places, strict=True)
    }
    if header["residual"]:
        residual = np.frombuffer(header["residual"]).reshape(region.shape[0], -1)
    factored = header.get("factored", {})
    if len(factors) == 1:
        _, factors = slab([((t.data,), np.uint8) for t in factored.values()], flat=factors[0])
    factored = {k: t.holding(data) for (k, t), data in zip(factored.items(), factors, strict=True)}
    return Block(region, tiles, packed, flat, residual).including(factored)


def _places(
    region: Region, entries: Sequence[_Entry], xp: Any = None, flat: Array = None
) -> tuple[Array, list[Array]]:
    """A `slab` for the tiles that `entries` describe, each in its own memory order."""
    parts = [
        (region.tile_shape(at)[:: -1 if transposed else 1], FORMATS[code].carrier)
        for at, code, _, _, transposed in entries
    ]
    flat, places = slab(parts, xp, flat)
    return flat, [p.T if entry[-1] else p for p, entry in zip(places, entries, strict=True)]


def _with_padding(packed: Array) -> Array:
    """The contiguous array that is `packed` with its rows' padding, if there is one."""
    if not isinstance(packed, np.ndarray) or packed.flags.c_contiguous:
        return packed
    base: Array = packed.base
    whole = isinstance(base, np.ndarray) and base.flags.c_contiguous
    if whole and base.nbytes == packed.shape[0] * packed.strides[0] <= packed.nbytes * 1.02:
        return base if base.ctypes.data == packed.ctypes.data else packed
    return packed


def _bytes_of(data: Array) -> Array:
    return library_of(data).ascontiguousarray(data).reshape(-1).view(np.uint8)


def _aligned(frame: Array) -> Array:
    """Frames that came over TCP often start at an odd address, which BLAS cannot take."""
    address = frame.ctypes.data if isinstance(frame, np.ndarray) else frame.data.ptr
    return frame.copy() if address % 8 else frame
