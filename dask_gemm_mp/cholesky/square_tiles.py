"""The tiles in which a square matrix is factored, or solved with."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.matrix.chunks import common_cuts, resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize

#: More dense tile rows than this are merged, as each must wait for the one before.
_MOST_TILES = 256


def to_square_tiles(x: Any) -> tuple[LazyMatrix, tuple[int, ...]]:
    """`x` as a matrix, and tile sizes for both of its axes, neither too few nor too many.

    Each tile of those sizes lies within one of the matrix's own, so it can be cut out of that.
    """
    x = array_like(x)
    if len(x.shape) != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(f"a Cholesky factorization needs a square matrix, not shape {x.shape}")
    default = resolve_chunks(None, x.shape, for_tol=True)[0]
    if not isinstance(x, LazyMatrix | da.Array):
        return to_matrix(x, (default, default)), default

    tiles = tuple(size for size in common_cuts(*x.chunks) if size)
    if not tiles:
        tiles = (0,)
    if isinstance(x, LazyMatrix):
        x = materialize(x, "inexact")
        if x.table.may_have_factors:
            return x, tiles  # Merging would raise its ranks, or make its factors dense.

    # Rows and columns that are cut in different places give more tiles than either axis has.
    most_on_an_axis = max(len(sizes) for sizes in x.chunks)
    if len(tiles) > min(_MOST_TILES, most_on_an_axis):
        return to_matrix(x, (default, default)), default

    # With few tile rows, workers would wait for each other.
    tiles = _split_large_tiles(tiles, max(default))
    if isinstance(x, LazyMatrix):
        return x, tiles
    return to_matrix(x, (tiles, tiles)), tiles


def _split_large_tiles(tiles: tuple[int, ...], least: int) -> tuple[int, ...]:
    """Cut each tile evenly into as many parts as it has room for at the size `least`."""
    sizes: list[int] = []
    for size in tiles:
        count = max(size // least, 1) if size else 1
        sizes.extend(len(part) for part in np.array_split(range(size), count))
    return tuple(sizes)
