"""Matrices with the same values in other formats, or with tiles copied across the diagonal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.table import TileTable


def in_formats(matrix: LazyMatrix, table: TileTable) -> LazyMatrix:
    """Convert `matrix` to dense tiles in the formats of `table`."""
    codes = table.codes
    error = error_of(matrix)
    old = replace(matrix.table, error=error)
    table = replace(table, error=error)
    may_differ = old.may_have_factors or old.may_be_wider or old.may_be_narrower
    if np.array_equal(codes, old.codes) and not may_differ:
        # No tile changes, so only the table does.
        return replace(matrix, table=table if table.tol else replace(old, tol=None))

    def head(region: Region) -> Call:
        return block_tasks.convert, region, region.select(codes)

    blueprint = Blueprint(table, dtype_for(codes, matrix.dtype), matrix.layout, matrix.workers)
    return blueprint.derive("with_precision", matrix.token, [matrix], head).with_origin_of(matrix)


def in_working_formats(matrix: LazyMatrix) -> LazyMatrix:
    """Widen the narrow tiles of a matrix of integers to float64. Others stay as they are."""
    old = matrix.table
    codes = old.working_codes
    if np.array_equal(codes, old.codes) and not old.may_be_narrower:
        return matrix
    return in_formats(matrix, replace(old, codes=codes, may_be_narrower=False).with_widest(codes))


def mirrored(matrix: LazyMatrix, table: TileTable, copied: Mask | None = None) -> LazyMatrix:
    """Make the matrix of `table`, whose tiles `copied` are transposes of those across the diagonal.

    By default these are all tiles below it. The others are those of `matrix`.
    """
    if copied is None:
        copied = np.tri(len(table.codes), k=-1, dtype=bool)
    if not copied.any():
        return matrix.with_table(structure=table.structure)
    # Without its recipe, a tile is copied to its mirror image, and not made again.
    matrix = replace(matrix, recipe=None)
    return merge_tiles(table, block_tasks.select_tiles, table.codes, copied, matrix, matrix.T)


def merge_tiles(
    table: TileTable, merge: Callable[..., Block], codes: Codes, which: Any, *inputs: LazyMatrix
) -> LazyMatrix:
    """Make the matrix of `table` from the tiles of several `inputs`.

    The task `merge` makes the tiles that are not ZERO in `codes`. The array `which` has an entry
    for each tile, which tells it what to take from which input.
    """

    def head(region: Region) -> Call:
        return merge, region, region.select(codes), region.select(which)

    first = inputs[0]
    blueprint = Blueprint(table, dtype_for(table.codes, first.dtype), first.layout, first.workers)
    return blueprint.derive("with_precision", [x.token for x in inputs], inputs, head, fuse=True)
