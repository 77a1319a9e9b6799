"""A square matrix's diagonal and its product with fixed vectors, taken as its tiles are made."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import SKETCH_SEED
from dask_gemm_mp.tile import AnyTile, Region
from dask_gemm_mp.tile.devices import Array, Floats, library_of, move

#: The number of vectors. Twice as many would cost a twentieth of compressing a kernel.
COUNT = 8
#: Their rows are drawn this many at a time.
_PIECE = 1024


class Sketch(NamedTuple):
    """Some tiles' parts of the diagonal and of the product, each by the row at which it begins."""

    diagonal: dict[int, Array]  #: For a single tile, both are still on its device.
    product: dict[int, Array]

    def whole(self, length: int) -> tuple[Floats, Floats]:
        found = np.zeros(length), np.zeros((length, COUNT))
        for out, parts in zip(found, self, strict=True):
            for start, values in parts.items():
                out[start : start + len(values)] = values
        return found


def vectors(start: int, stop: int) -> Floats:
    """Rows of standard normal vectors over √COUNT. They depend on no tiling."""
    first = start // _PIECE
    pieces = [_piece(n) for n in range(first, max(-(-stop // _PIECE), first + 1))]
    return np.concatenate(pieces)[start - first * _PIECE : stop - first * _PIECE]


@functools.lru_cache(maxsize=128)
def _piece(number: int) -> Floats:
    # NumPy promises that this generator's numbers never change.
    generator = np.random.RandomState([SKETCH_SEED, number])
    return generator.standard_normal((_PIECE, COUNT)) / COUNT**0.5  # type: ignore[no-any-return]


def of_tile(tile: AnyTile, region: Region, mirrored: bool, units: tuple[Any, Any]) -> Sketch:
    """That of the one tile of `region` and, if it is `mirrored`, of its transpose across from it.

    The vectors are divided by the `units` of the tile's rows and columns.
    """
    (rows, cols), found = region.placed((0, 0)), Sketch({}, {})
    with meter.timed("check", "probes"), np.errstate(all="ignore"):
        sides = [(tile, rows, cols, units[1])]
        if mirrored and rows != cols:
            sides.append((tile.T, cols, rows, units[0]))
        for own, to, by, unit in sides if all(tile.shape) else ():
            x = move(vectors(by.start, by.stop) / np.reshape(unit, (-1, 1)), tile.device)
            found.product[to.start] = own.apply(x)
        if (length := min(rows.stop, cols.stop) - (start := max(rows.start, cols.start))) > 0:
            dense = tile.dense()
            square = dense.data[start - rows.start :, start - cols.start :]
            found.diagonal[start] = dense.holding(square.diagonal()[None, :length].copy()).values()[
                0
            ]
    return found


def added(sketches: Iterable[Sketch]) -> Sketch:
    """Their sum, on the host."""
    total = Sketch({}, {})
    with np.errstate(all="ignore"):
        for sketch in sketches:
            total.diagonal.update(sketch.diagonal)
            for start, values in sketch.product.items():
                total.product[start] = total.product.get(start, 0) + values
    places = [(parts, start) for parts in total for start in parts]
    if places:  # One copy to the host takes them all.
        flat = [parts[start].reshape(-1) for parts, start in places]
        joined = move(library_of(flat[0]).concatenate(flat), "cpu")
        pieces = np.split(joined, np.cumsum([x.size for x in flat])[:-1])
        for (parts, start), piece in zip(places, pieces, strict=True):
            parts[start] = piece.reshape(parts[start].shape)
    return total
