"""Choosing for groups of neighbouring tiles, where there are too many products to weigh singly.

The bounds for a group hold for each of its tiles, so the contract is the same; only some chances
to skip or narrow are missed.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.tile.formats import widest_in_runs
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import TileTable

#: The error model holds about 200 bytes for each tile product. Default tiles never make more.
MOST_PRODUCTS = 128**3


def coarsen(problem: Problem) -> tuple[Problem, tuple[Ints, ...]]:
    """Return a problem whose tiles are groups, and the group of each real tile along i, l and j."""
    most_groups = max(problem.shape)
    while math.prod(min(n, most_groups) for n in problem.shape) > MOST_PRODUCTS:
        most_groups = most_groups * 15 // 16
    groups = tuple(np.arange(n) * min(n, most_groups) // n for n in problem.shape)
    if most_groups == max(problem.shape):
        return problem, groups
    rows, inner, cols = groups
    a = _merge_tiles(problem.a, rows, inner)
    b = _merge_tiles(problem.b, inner, cols)
    c = None if problem.c is None else _merge_tiles(problem.c, rows, cols)
    return replace(problem, a=a, b=b, c=c), groups


def _merge_tiles(matrix: Matrix, row_groups: Ints, col_groups: Ints) -> Matrix:
    """Describe `matrix` with one tile for each group, in the widest format of its members."""
    table = matrix.table
    starts = [np.flatnonzero(np.diff(groups, prepend=-1)) for groups in (row_groups, col_groups)]
    rows = tuple(np.add.reduceat(table.chunks[0], starts[0]).tolist())
    cols = tuple(np.add.reduceat(table.chunks[1], starts[1]).tolist())
    codes = table.codes
    norms = table.norms
    for axis, at in enumerate(starts):
        codes = widest_in_runs(codes, at, axis)
        if norms is not None:
            # The norms are held as log2, and add in squares.
            norms = np.logaddexp2.reduceat(2 * norms, at, axis) / 2
    # A group counts as dense, which can only overstate the errors of rounding.
    return replace(
        matrix, table=TileTable((rows, cols), codes, norms, largest_integer=table.largest_integer)
    )
