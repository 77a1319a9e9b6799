"""Which matrix of a product stays put, and which operands must then travel.

In SUMMA the result stays put: its owners run the products, and get A and B in panels. If an operand
stays put instead, its owners run the products, and partial sums travel to the result's owners.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.product.problem import A, B, Problem
from dask_gemm_mp.tile.placement import Layout

#: A thread needs a part of the result of this side to run near BLAS's rate.
THREAD_SIDE = 512


def choose_stationary(problem: Problem, layout: Layout) -> int | None:
    """Return the larger operand if the result is too small to share out, or far cheaper to move."""
    a_bytes = int(problem.a.table.bytes.sum())
    b_bytes = int(problem.b.table.bytes.sum())
    side = B if b_bytes > a_bytes else A
    # Seen this way round, the operand's columns are the inner dimension.
    larger = problem.a.layout if side == A else problem.b.layout.T
    if len(larger.cols.groups) == 1:
        return None
    if _is_too_small_to_share(problem, layout):
        return side
    if problem.machine.workers == 1:
        return None

    # The smaller operand would go to each line of the grid, and float64 sums come back from each.
    m, n = map(sum, layout.chunks)
    outer_lines, inner_lines = larger.grid
    moved_if_stationary = min(a_bytes, b_bytes) * outer_lines + 8 * m * n * inner_lines
    moved_by_summa = a_bytes * _count_copies(problem, A, layout)
    moved_by_summa += b_bytes * _count_copies(problem, B, layout)
    return side if 4 * moved_if_stationary < moved_by_summa else None


def _is_too_small_to_share(problem: Problem, layout: Layout) -> bool:
    """Whether workers or threads would be idle unless the inner dimension were split."""
    machine = problem.machine
    rows, cols = problem.result_shape
    if rows * cols < machine.workers:
        return True
    m, k, n = (int(sizes.sum()) for sizes in problem.sizes)
    few_entries = m * n < machine.workers * machine.threads * THREAD_SIDE**2
    few_blocks = layout.owners.size < machine.workers
    return (few_entries or few_blocks) and k >= 4 * max(m, n)


def _count_copies(problem: Problem, side: int, layout: Layout) -> float:
    """Estimate how often SUMMA sends an operand: A along the grid's rows, B down its columns."""
    grid_rows, grid_cols = layout.grid
    others = (grid_cols if side == A else grid_rows) - 1
    if others:
        return others
    # On a grid one worker wide, part of it still travels if it is dealt out unlike the result.
    return 0.5 if travels(problem, side, layout, stationary=None) else 0.0


def travels(problem: Problem, side: int, layout: Layout, stationary: int | None) -> bool:
    """Whether any worker may need a block of this operand from another."""
    workers = problem.machine.workers
    if workers == 1 or side == stationary:
        return False
    if stationary is not None:
        return not _rows_are_local(problem.a.layout.T, problem.b.layout, workers)
    if side == A:
        return not _rows_are_local(problem.a.layout, layout, workers)
    return not _rows_are_local(problem.b.layout.T, layout.T, workers)


def _rows_are_local(first: Layout, second: Layout, workers: int) -> bool:
    """Whether each tile row of both layouts lies whole on one and the same worker."""
    owners = np.hstack([x.owners[x.rows.group_of] % workers for x in (first, second)])
    return bool((owners == owners[:, :1]).all())
