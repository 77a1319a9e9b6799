"""A block as a header and contiguous arrays, to send or spill it without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.tile.block import Block, Index, Region, Span
from dask_gemm_mp.tile.dense import DenseTile, Extent
from dask_gemm_mp.tile.devices import Array, is_column_major, library, library_of
from dask_gemm_mp.tile.factored import FactoredTile
from dask_gemm_mp.tile.formats import FORMATS
from dask_gemm_mp.tile.memory import slab
from dask_gemm_mp.tile.scaling import convert_all

#: A tile's position, format code, exponent and known extent, and whether it is column-major.
_Entry = tuple[Index, int, int, list[Extent], bool]


def pack(block: Block, *, joined: bool = True) -> tuple[dict[str, Any], list[Array]]:
    """Give a header to pickle, and 1-D uint8 arrays on the block's device.

    The first array has the dense tiles. With `joined`, all factors are copied into a second one,
    which moves to or from a GPU in one call. Otherwise each tile's factors follow without a copy.
    """
    region = block.region
    positions = {index: at for at, index in region}
    dense = block.dense
    entries = [
        (positions[index], t.format.code, t.exponent, t.known_extent[:1], is_column_major(t.data))
        for index, t in dense.items()
    ]
    packed = block.packed
    transposed = packed is not None and is_column_major(packed)
    if packed is not None:
        flat = _bytes_of(_with_padding(packed.T if transposed else packed))
    elif block.slab is not None:
        flat = block.slab
    else:
        flat, places = _lay_out(region, entries, library(block.device or "cpu"))
        convert_all([(t, t.format, out) for t, out in zip(dense.values(), places, strict=True)])
    header = {
        "spans": [(span.tiles, span.sizes, span.starts) for span in (region.rows, region.cols)],
        "tiles": entries,
        "packed": packed is not None,
        "transposed": transposed,
        "residual": None if block.residual is None else block.residual.tobytes(),
    }
    factored = block.factored
    if not factored:
        return header, [flat]
    # In the header, a factored tile holds the length of its data in place of the data.
    header["factored"] = {
        index: tile.holding(tile.data.size)  # type: ignore[arg-type]
        for index, tile in factored.items()
    }
    factors = [tile.data for tile in factored.values()]
    if joined:
        return header, [flat, _join_bytes(factors)]
    return header, [flat, *map(_bytes_of, factors)]


def unpack(header: dict[str, Any], frames: Sequence[Array]) -> Block:
    """Rebuild the block that was packed, as views of `frames` in the memory order that it had."""
    rows, cols = (Span(*map(tuple, span)) for span in header["spans"])
    region = Region(rows, cols)
    entries = header["tiles"]
    flat, *factors = map(_align, frames)
    packed = None
    if header["packed"]:
        _, code, *_ = entries[0]
        packed = _view_as_matrix(flat.view(FORMATS[code].carrier), region, header["transposed"])
        places = [packed[region.packed(at)] for at, *_ in entries]
    else:
        _, places = _lay_out(region, entries, flat=flat)
    tiles = {
        region.index(at): DenseTile(data, FORMATS[code], exponent, list(extent))
        for (at, code, exponent, extent, _), data in zip(entries, places, strict=True)
    }
    residual = None
    if header["residual"]:
        residual = np.frombuffer(header["residual"]).reshape(region.shape[0], -1)
    block = Block(region, tiles, packed, slab=flat if packed is None else None, residual=residual)
    return block.including(_unpack_factored(header.get("factored", {}), factors))


def _view_as_matrix(data: Array, region: Region, transposed: bool) -> Array:
    """View 1-D `data`, whose rows may be padded, as the packed matrix of `region`."""
    if transposed:
        return _view_as_matrix(data, region.T, transposed=False).T
    height, width = region.shape
    padded_width = data.size // height if height else width
    return data.reshape(height, padded_width)[:, :width]


def _join_bytes(arrays: Sequence[Array]) -> Array:
    """Copy arrays of bytes into one `slab`."""
    whole, places = slab([(array.shape, np.uint8) for array in arrays], library_of(arrays[0]))
    for array, place in zip(arrays, places, strict=True):
        place[...] = array
    return whole


def _unpack_factored(
    described: dict[Index, FactoredTile], frames: Sequence[Array]
) -> dict[Index, FactoredTile]:
    """Give each factored tile of a header its data, from one joined frame or from one each."""
    if len(frames) == 1:
        # In place of its data, each of these tiles holds the length of the data.
        parts: list[Any] = [((tile.data,), np.uint8) for tile in described.values()]
        _, frames = slab(parts, flat=frames[0])
    return {
        index: tile.holding(data)
        for (index, tile), data in zip(described.items(), frames, strict=True)
    }


def _lay_out(
    region: Region, entries: Sequence[_Entry], xp: Any = None, flat: Array | None = None
) -> tuple[Array, list[Array]]:
    """Make or cut up a `slab` for the tiles of `entries`, each in its own memory order."""
    parts = []
    for at, code, _, _, column_major in entries:
        shape = region.tile_shape(at)
        parts.append((shape[::-1] if column_major else shape, FORMATS[code].carrier))
    flat, places = slab(parts, xp, flat)
    return flat, [
        place.T if column_major else place
        for place, (_, _, _, _, column_major) in zip(places, entries, strict=True)
    ]


def _with_padding(packed: Array) -> Array:
    """Give the contiguous array that is `packed` with its rows' padding, if there is one.

    Sending a little padding is cheaper than a copy without it.
    """
    if not isinstance(packed, np.ndarray) or packed.flags.c_contiguous:
        return packed
    base = packed.base
    if not (isinstance(base, np.ndarray) and base.flags.c_contiguous):
        return packed
    same_start = base.ctypes.data == packed.ctypes.data
    same_rows = base.nbytes == packed.shape[0] * packed.strides[0]
    little_padding = base.nbytes <= packed.nbytes * 1.02
    return base if same_start and same_rows and little_padding else packed


def _bytes_of(data: Array) -> Array:
    contiguous: Array = library_of(data).ascontiguousarray(data)
    return contiguous.reshape(-1).view(np.uint8)


def _align(frame: Array) -> Array:
    """Frames that came over TCP often start at an odd address, which BLAS cannot take."""
    address = frame.ctypes.data if isinstance(frame, np.ndarray) else frame.data.ptr
    return frame.copy() if address % 8 else frame
