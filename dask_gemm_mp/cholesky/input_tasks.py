"""The tasks that take a lower triangle from the user: that of K, or a finished factor L."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend.probes import tile_norms
from dask_gemm_mp.cholesky.tasks import copy_lower_triangle, count_traffic
from dask_gemm_mp.tile import Block, DenseTile, Region, Span
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.formats import FLOAT64


def cut_half(region: Region, covering: Region, blocks: Sequence[Block], receivers: int) -> Block:
    """A `region` of H = tril(K) − diag(K) / 2, which will be sent to `receivers` other workers.

    Each tile of `region` lies within one of `covering`, which is in K's own tiles.
    """
    source = Block.gather(covering, blocks).tiles
    tiles = {}
    for at, (i, j) in region:
        if i < j:
            continue
        parent_row, rows = _locate(region.rows, at[0], covering.rows)
        parent_col, cols = _locate(region.cols, at[1], covering.cols)
        parent = source.get((parent_row, parent_col))
        if parent is not None:
            is_whole = parent.shape == region.tile_shape(at)
            tiles[i, j] = parent if is_whole else parent.part(rows, cols)
        if i == j:
            values = copy_lower_triangle(Block(region, tiles).dense_tile(at).values())
            diagonal = values.reshape(-1)[:: len(values) + 1]
            diagonal /= 2
            tiles[i, j] = DenseTile(values, FLOAT64)
    # The tiles are collected anew, as views of a larger block would keep its upper triangle alive.
    half = Block.collect(region, tiles)
    count_traffic(half, receivers)
    return half


def _locate(span: Span, position: int, outer: Span) -> tuple[int, slice]:
    """The tile of `outer` that holds the tile at `position` in `span`, and where it lies in it."""
    parent = bisect.bisect_right(outer.starts, span.starts[position]) - 1
    start = span.starts[position] - outer.starts[parent]
    return outer.tiles[parent], slice(start, start + span.sizes[position])


def adopt_row(region: Region, dtype: np.dtype[Any], blocks: Sequence[Block]) -> Block:
    """Check a tile row of the user's factor, and return it as `factor_row` would."""
    row = Block.gather(region, blocks)
    k = region.rows.tiles[0]
    first = region.rows.starts[0]
    values = row.dense_tile((0, k)).values(dtype)
    log_norms = tile_norms(row)[0]
    lower = copy_lower_triangle(values)

    if np.isnan(log_norms[: k + 1]).any():
        raise ValueError(f"L holds NaN or inf in rows {first}:{first + len(values)}")
    if (log_norms[k + 1 :] != -np.inf).any() or bool((lower != values).any()):
        raise ValueError(
            f"L must be lower triangular, but rows {first}:{first + len(values)} have entries "
            "above the diagonal; pass the transpose of an upper factor, or else np.tril(L)"
        )
    zeros = np.flatnonzero(move(lower.diagonal(), "cpu") == 0)
    if zeros.size:
        raise np.linalg.LinAlgError(f"L is singular: its diagonal is 0 in row {first + zeros[0]}")

    nonzero = {(k, j): row.tiles[k, j] for j in range(k) if log_norms[j] > -np.inf}
    # The tiles are collected anew, as views of a larger block would keep its upper triangle alive.
    left = Block.collect(region, nonzero).tiles
    return Block(region, {**left, (k, k): DenseTile.of(lower)})
