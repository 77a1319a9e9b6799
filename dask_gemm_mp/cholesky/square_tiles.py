"""The tiles in which a square matrix is factored, or solved with."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.matrix.chunks import common_cuts, resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import measured

#: More dense tile rows than this are merged, as each must wait for the one before.
_MOST_TILES = 256


def in_square_tiles(x: Any) -> tuple[LazyMatrix, tuple[int, ...]]:
    """`x`, and cuts of its tiles that are square on the diagonal, neither too few nor too many."""
    x = array_like(x)
    if len(x.shape) != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(f"a Cholesky factorization needs a square matrix, not shape {x.shape}")
    default = resolve_chunks(None, x.shape, for_tol=True)[0]
    if not isinstance(x, LazyMatrix | da.Array):
        return to_matrix(x, (default, default)), default
    tiles = tuple(size for size in common_cuts(*x.chunks) if size) or (0,)
    if isinstance(x, LazyMatrix) and (x := measured(x)).table.may_have_factors:
        return x, tiles  # Merging would raise its ranks, or make its factors dense.
    if len(tiles) > min(_MOST_TILES, max(map(len, x.chunks))):
        return to_matrix(x, (default, default)), default
    # With few tile rows, workers would wait for each other.
    cuts = (np.array_split(range(size), max(size // max(default), 1)) for size in tiles if size)
    tiles = tuple(len(part) for parts in cuts for part in parts) or (0,)
    return x if isinstance(x, LazyMatrix) else to_matrix(x, (tiles, tiles)), tiles
