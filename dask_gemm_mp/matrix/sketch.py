"""The sketch of a square matrix: its diagonal, and its product with fixed random vectors.

It is taken while the exact tiles exist, and later shows what storing them within ``tol`` has lost.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import SKETCH_SEED, copy_to_host, draw_vectors
from dask_gemm_mp.tile import Region, Tile
from dask_gemm_mp.tile.devices import Array, Floats

#: The number of vectors. Twice as many would cost a twentieth of compressing a kernel.
COUNT = 8
#: Their rows are drawn in pieces of this length. Stores hold sketches, so it must never change.
_PIECE = 1024


class Sketch(NamedTuple):
    """What some tiles add to the diagonal and to the product. A part's key is its first row.

    The parts from `sketch_tile` are still on the tile's device.
    """

    diagonal: dict[int, Array]
    product: dict[int, Array]

    def assemble(self, length: int) -> tuple[Floats, Floats]:
        """Build the diagonal and the product of a matrix with `length` rows."""
        diagonal = np.zeros(length)
        product = np.zeros((length, COUNT))
        for start, values in self.diagonal.items():
            diagonal[start : start + len(values)] = values
        for start, values in self.product.items():
            product[start : start + len(values)] = values
        return diagonal, product


def vectors(start: int, stop: int) -> Floats:
    """Draw rows `start` to `stop` of the vectors. They do not depend on the tiling."""
    first = start // _PIECE
    end = max(math.ceil(stop / _PIECE), first + 1)
    pieces = [draw_vectors(SKETCH_SEED, COUNT, piece, _PIECE) for piece in range(first, end)]
    offset = first * _PIECE
    return np.concatenate(pieces)[start - offset : stop - offset]


def vectors_for_tile(
    region: Region, mirrored: bool, row_units: Floats | float = 1.0, col_units: Floats | float = 1.0
) -> dict[bool, Floats]:
    """Give the vectors, as rows, for the one tile of `region`, and for its mirror image if any.

    Their key says whether they meet the tile's transpose, as in ``rows @ tile.T``. Each entry is
    divided by the unit of the line that it multiplies.
    """
    rows, cols = region.placed((0, 0))
    with np.errstate(all="ignore"):
        found = {True: vectors(cols.start, cols.stop).T / col_units}
        if mirrored and rows != cols:
            found[False] = vectors(rows.start, rows.stop).T / row_units
    return found


def sketch_tile(
    tile: Tile, region: Region, own_vectors: Mapping[bool, Array], known: Mapping[bool, Array]
) -> Sketch:
    """Sketch the one tile of `region`, given `vectors_for_tile` and their `known` products."""
    rows, cols = region.placed((0, 0))
    sketch = Sketch({}, {})
    with meter.timed("check", "probes"), np.errstate(all="ignore"):
        for transposed, x in own_vectors.items() if all(tile.shape) else ():
            side, start = (tile, rows.start) if transposed else (tile.T, cols.start)
            sketch.product[start] = (
                known[transposed].T if transposed in known else side.apply(x.T.copy())
            )
        start = max(rows.start, cols.start)
        length = min(rows.stop, cols.stop) - start
        if length > 0:  # The matrix's diagonal crosses this tile.
            dense = tile.dense()
            corner = dense.data[start - rows.start :, start - cols.start :]
            stored = corner.diagonal()[None, :length].copy()
            sketch.diagonal[start] = dense.holding(stored).values()[0]
    return sketch


def add_sketches(sketches: Iterable[Sketch]) -> Sketch:
    """Add up `sketches`, and bring the sum to the host."""
    total = Sketch({}, {})
    with np.errstate(all="ignore"):
        for sketch in sketches:
            total.diagonal.update(sketch.diagonal)
            for start, values in sketch.product.items():
                total.product[start] = total.product.get(start, 0) + values
    places = [(parts, start) for parts in total for start in parts]
    on_host = copy_to_host([parts[start] for parts, start in places])
    for (parts, start), values in zip(places, on_host, strict=True):
        parts[start] = values
    return total
