"""Dask arrays made from a matrix: its tiles, its diagonal, its norm and its sums."""

from __future__ import annotations

import itertools
from typing import Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from dask_gemm_mp.backend import probes
from dask_gemm_mp.matrix import block_tasks, reductions
from dask_gemm_mp.matrix.blockwise import visit
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.runtime.collection import as_dask_array
from dask_gemm_mp.runtime.task import Layer, listed
from dask_gemm_mp.tile import Block


def _wrap(layer: Layer, prefix: str, chunks: tuple[tuple[int, ...], ...], dtype: Any) -> da.Array:
    name = f"{prefix}-{layer.token}"
    return as_dask_array(layer.graph(name), name, chunks, dtype)


def _tile_task(matrix: LazyMatrix, layer: Layer, key: Any, index: Any, *call: Any) -> None:
    """A task, on its owner, that is given a tile's block and its position there."""
    axes = matrix.layout.rows, matrix.layout.cols
    i, j = (int(axis.group_of[t]) for axis, t in zip(axes, index, strict=True))
    at = axes[0].groups[i].index(index[0]), axes[1].groups[j].index(index[1])
    layer.add(key, matrix.layout.owners[i, j], call[0], matrix.ref((i, j), layer), at, *call[1:])


def to_dask(matrix: LazyMatrix) -> da.Array:
    layer, chunks = Layer(tokenize("to_dask", matrix.token), matrix.workers), matrix.layout.chunks
    for index in itertools.product(*(range(len(axis)) for axis in chunks)):
        _tile_task(matrix, layer, layer.key("to_dask", *index), index, Block.values, matrix.dtype)
    return _wrap(layer, "to_dask", chunks, matrix.dtype)


def diagonal(matrix: LazyMatrix) -> da.Array:
    layer, dtype = Layer(tokenize("diagonal", matrix.token), matrix.workers), matrix.dtype
    ends = [np.cumsum(axis) for axis in matrix.layout.chunks]
    starts = [end - sizes for end, sizes in zip(ends, matrix.layout.chunks, strict=True)]
    length = min(axis[-1] for axis in ends)
    if not length:
        return da.zeros(0, dtype=dtype)  # type: ignore[no-any-return]
    cuts = np.unique(np.concatenate([[0], *ends]).clip(0, length)).tolist()
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        i, j = (int(np.searchsorted(axis, start, "right")) for axis in ends)
        offset = int(starts[0][i] - starts[1][j])
        call = block_tasks.diagonal, offset, stop - start, dtype
        _tile_task(matrix, layer, layer.key("diagonal", number), (i, j), *call)
    return _wrap(layer, "diagonal", (tuple(np.diff(cuts).tolist()),), dtype)


def norm(matrix: LazyMatrix) -> da.Array:
    layer = Layer(tokenize("norm", matrix.token), matrix.workers)
    parts = visit(matrix, layer, "norm_part", lambda _: (reductions.norm_parts,))
    layer.add(layer.key("norm"), None, reductions.total_norm, listed(parts.values()))
    return _wrap(layer, "norm", (), np.float64)


def row_sums(matrix: LazyMatrix) -> da.Array:
    layer = Layer(tokenize("sum", matrix.token), matrix.workers)
    parts = visit(matrix, layer, "sum_part", lambda _: (reductions.row_sums,))
    width = matrix.layout.owners.shape[1]
    for i, span in enumerate(matrix.spans[0]):
        row = listed(parts[i, j] for j in range(width))
        total = layer.add(layer.key("sum_rows", i), None, probes.add_rows, row)
        for position, tile in enumerate(span.tiles):
            layer.add(layer.key("sum", tile), None, _entries, total, span.packed(position))
    return _wrap(layer, "sum", matrix.layout.chunks[:1], np.float64)


def _entries(rows: probes.Rows, entries: slice) -> Any:
    return rows[1][entries, 0]
