"""The tiles of a matrix as the chunks of a plain dask array, with any scales applied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef
from dask.tokenize import tokenize

from dask_gemm_mp.array.inputs import in_chunks
from dask_gemm_mp.array.scales import Scale, apply_scale, scaled_dtype
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.runtime.collection import as_dask_array
from dask_gemm_mp.runtime.task import Layer, Pin, PinnedTask
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.maps import Chunks


class ChunkTask(PinnedTask):
    """A task that states the shape and the dtype of the chunk that it makes.

    `dask.array.utils.assert_eq` persists an array, and reads these two from the entry of each chunk
    in its graph. A persisted matrix holds blocks, so those entries are still tasks.
    """

    __slots__ = ("dtype", "shape")

    def __init__(
        self,
        key: Any,
        func: Callable[..., Any],
        /,
        *args: Any,
        pin: Pin,
        shape: tuple[int, int],
        dtype: np.dtype[Any],
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        super().__init__(key, func, *args, pin=pin)


def to_dask(matrix: LazyMatrix, scales: Sequence[Scale] = ()) -> da.Array:
    """Return a dask array with a chunk for each tile, which the tile's owner decodes and scales."""
    layer = Layer(tokenize("to_dask", matrix.token, scales), matrix.workers)
    layout = matrix.layout
    heights, widths = layout.chunks
    decoded_dtype = matrix.working_dtype if scales else matrix.dtype
    dtype = scaled_dtype(decoded_dtype, scales)
    ufuncs = tuple(scale.ufunc for scale in scales)
    factors = [_cut_like_tiles(scale.by, layout.chunks) for scale in scales]
    layer.needs(*(factor.dask for factor in factors if isinstance(factor, da.Array)))

    for row, col in itertools.product(range(len(heights)), range(len(widths))):
        i = int(layout.rows.group_of[row])
        j = int(layout.cols.group_of[col])
        position = layout.rows.groups[i].index(row), layout.cols.groups[j].index(col)
        block = matrix.ref((i, j), layer)
        own_factors = [_part_for_tile(factor, row, col) for factor in factors]
        arguments = block, position, decoded_dtype, ufuncs, *own_factors
        key = layer.key("to_dask", row, col)
        layer.add(key, layout.owners[i, j], _make_chunk, *arguments)
        pinned: Any = layer.tasks[key]
        shape = heights[row], widths[col]
        layer.tasks[key] = ChunkTask(
            key, pinned.func, *pinned.args, pin=pinned.pin, shape=shape, dtype=dtype
        )

    name = f"to_dask-{layer.token}"
    return as_dask_array(layer.graph(name), name, layout.chunks, dtype)


def _cut_like_tiles(factor: Any, tiles: Chunks) -> Any:
    """Return a row or a column as a dask array that has a chunk for each tile along it."""
    if isinstance(factor, float):
        return factor
    if not factor.ndim:
        return da.asarray(factor)
    sides = zip(factor.shape, tiles, strict=True)
    chunks = tuple((1,) if length == 1 else sizes for length, sizes in sides)
    if isinstance(factor, da.Array):
        return in_chunks(factor, chunks)
    return da.from_array(factor, chunks)


def _part_for_tile(factor: Any, row: int, col: int) -> Any:
    """Return a number as it is, and of a dask array a reference to the chunk for this tile."""
    if isinstance(factor, float):
        return factor
    sides = zip((row, col), factor.numblocks, strict=False)
    index = [tile if count > 1 else 0 for tile, count in sides]
    return TaskRef((factor.name, *index))


def _make_chunk(
    block: Block,
    position: tuple[int, int],
    dtype: np.dtype[Any],
    ufuncs: Sequence[np.ufunc],
    *factors: Any,
) -> Any:
    values = block.values(position, dtype)
    for ufunc, factor in zip(ufuncs, factors, strict=True):
        values = apply_scale(values, ufunc, factor)
    return values
