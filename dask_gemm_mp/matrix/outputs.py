"""Dask arrays made from a matrix: its diagonal, its norm and its sums."""

from __future__ import annotations

import itertools
from typing import Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize
from dask.typing import Key

from dask_gemm_mp.backend import probes
from dask_gemm_mp.matrix import block_tasks, reductions
from dask_gemm_mp.matrix.blockwise import visit
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.runtime.collection import as_dask_array
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.tile.block import Index


def diagonal(matrix: LazyMatrix) -> da.Array:
    """Make the main diagonal, with a chunk for each tile that it passes through."""
    heights, widths = matrix.layout.chunks
    row_ends = np.cumsum(heights)
    col_ends = np.cumsum(widths)
    length = min(row_ends[-1], col_ends[-1])
    if not length:
        return da.zeros(0, dtype=matrix.dtype)  # type: ignore[no-any-return]
    layer = Layer(tokenize("diagonal", matrix.token), matrix.workers)
    cuts = np.unique(np.concatenate([[0], row_ends, col_ends]).clip(0, length)).tolist()
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        i = int(np.searchsorted(row_ends, start, "right"))
        j = int(np.searchsorted(col_ends, start, "right"))
        first_row = row_ends[i] - heights[i]
        first_col = col_ends[j] - widths[j]
        call = block_tasks.diagonal, int(first_row - first_col), stop - start, matrix.dtype
        _add_tile_task(matrix, layer, layer.key("diagonal", number), (i, j), call)
    return _wrap(layer, "diagonal", (tuple(np.diff(cuts).tolist()),), matrix.dtype)


def norm(matrix: LazyMatrix) -> da.Array:
    """Make the Frobenius norm, as an array with no axes."""
    layer = Layer(tokenize("norm", matrix.token), matrix.workers)
    parts = visit(matrix, layer, "norm_part", lambda _: (reductions.norm_parts,))
    layer.add(layer.key("norm"), None, reductions.total_norm, make_task_list(parts.values()))
    return _wrap(layer, "norm", (), np.float64)


def row_sums(matrix: LazyMatrix) -> da.Array:
    """Make the sum of each row, with a chunk for each tile row."""
    layer = Layer(tokenize("sum", matrix.token), matrix.workers)
    parts = visit(matrix, layer, "sum_part", lambda _: (reductions.row_sums,))
    block_columns = matrix.layout.owners.shape[1]
    for i, span in enumerate(matrix.spans[0]):
        row = make_task_list(parts[i, j] for j in range(block_columns))
        total = layer.add(layer.key("sum_rows", i), None, probes.add_rows, row)
        for position, tile in enumerate(span.tiles):
            layer.add(layer.key("sum", tile), None, _take_entries, total, span.packed(position))
    return _wrap(layer, "sum", matrix.layout.chunks[:1], np.float64)


def _add_tile_task(matrix: LazyMatrix, layer: Layer, key: Key, tile: Index, call: Call) -> None:
    """Add ``f(block, position of the tile in it, *args)``, where `call` is ``f, *args``."""
    rows = matrix.layout.rows
    cols = matrix.layout.cols
    i = int(rows.group_of[tile[0]])
    j = int(cols.group_of[tile[1]])
    position = rows.groups[i].index(tile[0]), cols.groups[j].index(tile[1])
    function, *args = call
    layer.add(key, matrix.layout.owners[i, j], function, matrix.ref((i, j), layer), position, *args)


def _wrap(layer: Layer, prefix: str, chunks: tuple[tuple[int, ...], ...], dtype: Any) -> da.Array:
    """Make the dask array whose chunks are the tasks of `layer` that have this `prefix`."""
    name = f"{prefix}-{layer.token}"
    return as_dask_array(layer.graph(name), name, chunks, dtype)


def _take_entries(rows: probes.Rows, entries: slice) -> Any:
    _, values = rows
    return values[entries, 0]
