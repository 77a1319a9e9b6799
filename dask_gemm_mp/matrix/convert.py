"""Matrices with the same values in other formats, or with tiles copied across the diagonal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.table import TileTable


def in_formats(matrix: LazyMatrix, table: TileTable) -> LazyMatrix:
    """`matrix` as dense tiles in the formats of `table`."""
    codes = table.codes
    error = error_of(matrix)
    old = replace(matrix.table, error=error)
    table = replace(table, error=error)
    if np.array_equal(codes, old.codes) and not old.may_have_factors and old.ceilings is None:
        return replace(matrix, table=table if table.tol else replace(old, tol=None))
    blueprint = Blueprint(table, dtype_for(codes, matrix.dtype), matrix.layout, matrix.workers)
    return blueprint.derive(
        "with_precision", matrix.token, [matrix],
        lambda region: (block_tasks.convert, region, region.select(codes)),
    ).with_origin_of(matrix)  # fmt: skip


def mirrored(matrix: LazyMatrix, table: TileTable, copied: Mask | None = None) -> LazyMatrix:
    """The matrix of `table`, whose tiles `copied` are transposes of those across the diagonal.

    By default these are all tiles below it. The others are those of `matrix`.
    """
    copied = np.tri(len(table.codes), k=-1, dtype=bool) if copied is None else copied
    if not copied.any():
        return replace(matrix, table=replace(matrix.table, structure=table.structure))
    # Without its recipe, a tile is copied to its mirror image, and not made again.
    matrix = replace(matrix, recipe=None)
    return merge_tiles(table, block_tasks.either, table.codes, copied, matrix, matrix.T)


def merge_tiles(
    table: TileTable, merge: Callable[..., Block], codes: Codes, which: Any, *inputs: LazyMatrix
) -> LazyMatrix:
    """The tiles that are not ZERO in `codes`, which `merge` takes from `inputs` as `which` says."""
    layout, workers = inputs[0].layout, inputs[0].workers
    return Blueprint(table, dtype_for(table.codes, inputs[0].dtype), layout, workers).derive(
        "with_precision", [x.token for x in inputs], inputs,
        lambda region: (merge, region, region.select(codes), region.select(which)),
        fuse=True,
    )  # fmt: skip
