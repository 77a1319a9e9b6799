"""Reading tiles on the host, in strips of rows whose temporaries stay in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.formats import FLOAT32, INT8

_STRIP_ENTRIES = 2**15
#: With fewer rows, a strip of a transposed tile would use little of each cache line.
_LEAST_ROWS = 32


def read_tile(block: Block, at: Index) -> NDArray[Any]:
    """Return the values of a tile on the host, as int8, float32 or float64. They may be a view."""
    tile = block.dense_tile(at)
    is_plain = tile.format in (INT8, FLOAT32) and not tile.exponent
    values: NDArray[Any] = move(tile.values(tile.format.dtype if is_plain else np.float64), "cpu")
    return values


def cut_strips(shape: tuple[int, ...], first: int = 0) -> list[tuple[slice, slice]]:
    """Return the rows of each strip in a tile, and in a matrix where the tile starts at `first`."""
    height, width = shape
    step = max(_STRIP_ENTRIES // max(width, 1), _LEAST_ROWS)
    edges = [(start, min(start + step, height)) for start in range(0, max(height, 1), step)]
    return [(slice(start, stop), slice(first + start, first + stop)) for start, stop in edges]
