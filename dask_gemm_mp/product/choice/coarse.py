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

#: The error model holds about 200 bytes for each of these. Default tiles never make more.
MOST_PRODUCTS = 128**3


def coarsened(problem: Problem) -> tuple[Problem, tuple[Ints, ...]]:
    """`problem` with groups as its tiles, and the group of each real tile along i, l and j."""
    most = max(problem.shape)
    while math.prod(min(n, most) for n in problem.shape) > MOST_PRODUCTS:
        most = most * 15 // 16
    i, k, j = groups = tuple(np.arange(n) * min(n, most) // n for n in problem.shape)
    if most == max(problem.shape):
        return problem, groups
    a, b = _grouped(problem.a, i, k), _grouped(problem.b, k, j)
    return replace(problem, a=a, b=b, c=problem.c and _grouped(problem.c, i, j)), groups


def _grouped(matrix: Matrix, *groups: Ints) -> Matrix:
    table, starts = matrix.table, [np.flatnonzero(np.diff(g, prepend=-1)) for g in groups]
    rows, cols = (
        tuple(np.add.reduceat(sizes, at).tolist())
        for sizes, at in zip(table.chunks, starts, strict=True)
    )
    codes, norms = table.codes, table.norms
    for axis, at in enumerate(starts):
        codes = widest_in_runs(codes, at, axis)
        norms = None if norms is None else np.logaddexp2.reduceat(2 * norms, at, axis) / 2
    # A group counts as dense, which can only overstate the errors of rounding.
    return replace(matrix, table=TileTable((rows, cols), codes, norms))
