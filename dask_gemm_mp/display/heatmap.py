"""Tiles' formats and ranks as a small picture, whose size does not grow with their number."""

from __future__ import annotations

import base64
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_gemm_mp.display.legend import COLOURS
from dask_gemm_mp.tile.formats import Codes

#: The longer side of the picture has this many pixels.
_LONG_SIDE = 200
#: The other side is to scale, but has at least this many.
_SHORTEST_SIDE = 24
#: Tiles are outlined if they are at least this many pixels across on average.
_PIXELS_FOR_OUTLINES = 6
#: The palette has each colour twice. The second copy is translucent, which makes outlines that show
#: on any background.
_PALETTE = 2 * b"".join(bytes.fromhex(colour[1:]) for colour in COLOURS.values())
_OPACITIES = bytes([255] * len(COLOURS) + [100] * len(COLOURS))


@dataclass(frozen=True)
class Heatmap:
    """What a template needs to draw a grid. Lengths are in pixels."""

    shape: tuple[int, int]
    height: int
    width: int
    image: str  #: A data URL; empty if the grid has no entries.


def draw(shades: Codes, chunks: Sequence[Sequence[int]]) -> Heatmap:
    """Draw tiles to scale. Where several share a pixel, the one at its centre shows."""
    row_ends, column_ends = (np.cumsum(sizes) for sizes in chunks)
    shape = int(row_ends[-1]), int(column_ends[-1])
    longest = max(*shape, 1)
    height, width = (max(_SHORTEST_SIDE, round(_LONG_SIDE * n / longest)) for n in shape)
    if 0 in shape:
        return Heatmap(shape, height, width, image="")
    tile_rows = _find_tile_at_pixels(row_ends, height)
    tile_columns = _find_tile_at_pixels(column_ends, width)
    pixels = shades[np.ix_(tile_rows, tile_columns)]
    # Adding the number of colours to a pixel selects the translucent copy of its colour.
    outlines = np.zeros(pixels.shape, np.uint8)
    outlines[_find_outlines(row_ends, height), :] = len(COLOURS)
    outlines[:, _find_outlines(column_ends, width)] = len(COLOURS)
    png = _encode_png(pixels + outlines)
    return Heatmap(shape, height, width, "data:image/png;base64," + base64.b64encode(png).decode())


def _find_tile_at_pixels(ends: np.ndarray, pixels: int) -> np.ndarray:
    """The tile at the centre of each pixel along one axis, whose tiles stop at `ends`."""
    centres: np.ndarray = (np.arange(pixels) + 0.5) * ends[-1] / pixels
    return np.searchsorted(ends, centres, "right")


def _find_outlines(ends: np.ndarray, pixels: int) -> list[int]:
    """The pixels along one axis that separate its tiles."""
    if len(ends) * _PIXELS_FOR_OUTLINES > pixels:
        return []
    starts = np.flatnonzero(np.diff(_find_tile_at_pixels(ends, pixels))) + 1
    # An outline takes a tile's first pixel, so a tile only one pixel across goes without.
    widths = np.diff(starts, append=pixels)
    return [int(start) for start in starts[widths > 1]]


def _encode_png(pixels: Codes) -> bytes:
    """An indexed-colour PNG, so that a repr needs no imaging library."""
    height, width = pixels.shape
    # Each row starts with the number of its filter, and 0 is none.
    rows = np.pad(pixels.astype(np.uint8), ((0, 0), (1, 0))).tobytes()
    # The image has 8 bits for each pixel, and colour type 3, which means a palette.
    header = struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)
    parts = (
        b"\x89PNG\r\n\x1a\n",
        _encode_section(b"IHDR", header),
        _encode_section(b"PLTE", _PALETTE),
        _encode_section(b"tRNS", _OPACITIES),
        _encode_section(b"IDAT", zlib.compress(rows)),
        _encode_section(b"IEND", b""),
    )
    return b"".join(parts)


def _encode_section(kind: bytes, data: bytes) -> bytes:
    length = struct.pack(">I", len(data))
    checksum = struct.pack(">I", zlib.crc32(kind + data))
    return length + kind + data + checksum
