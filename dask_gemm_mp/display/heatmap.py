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

#: The longer and the least side of the picture, in pixels.
_LONG, _SHORT = 200, 24
#: Tiles are outlined while they are this many pixels across on average.
_OUTLINED = 6
#: Each colour comes twice: opaque, and then faint for outlines on any background.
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
    rows, cols = (np.cumsum(sizes) for sizes in chunks)
    shape = int(rows[-1]), int(cols[-1])
    height, width = (max(_SHORT, round(_LONG * n / max(*shape, 1))) for n in shape)
    if 0 in shape:
        return Heatmap(shape, height, width, "")
    pixels = shades[np.ix_(_tile_at_pixel(rows, height), _tile_at_pixel(cols, width))]
    outlines = np.zeros(pixels.shape, np.uint8)
    outlines[_borders(rows, height), :] = outlines[:, _borders(cols, width)] = len(COLOURS)
    image = "data:image/png;base64," + base64.b64encode(_png(pixels + outlines)).decode()
    return Heatmap(shape, height, width, image)


def _tile_at_pixel(ends: np.ndarray, pixels: int) -> np.ndarray:
    centres: np.ndarray = (np.arange(pixels) + 0.5) * ends[-1] / pixels
    return np.searchsorted(ends, centres, "right")


def _borders(ends: np.ndarray, pixels: int) -> list[int]:
    if len(ends) * _OUTLINED > pixels:
        return []
    starts = np.flatnonzero(np.diff(_tile_at_pixel(ends, pixels))) + 1
    # An outline takes a tile's first pixel, so a tile only one pixel across goes without.
    return [int(at) for at in starts[np.diff(starts, append=pixels) > 1]]


def _png(pixels: Codes) -> bytes:
    """An indexed-colour PNG, so that a repr needs no imaging library."""
    height, width = pixels.shape
    unfiltered_rows = np.pad(pixels.astype(np.uint8), ((0, 0), (1, 0))).tobytes()
    sections = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE" + _PALETTE,
        b"tRNS" + _OPACITIES,
        b"IDAT" + zlib.compress(unfiltered_rows),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(s) - 4) + s + struct.pack(">I", zlib.crc32(s)) for s in sections
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
