"""The blocks of a product's result: which worker owns each tile, and how tiles are grouped."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.cubes import volumes, without_repeats
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.balance import WORTH_BALANCING, balance
from dask_gemm_mp.product.schedule.remainders import may_share
from dask_gemm_mp.tile.placement import Axis, Grid, Layout, fit_grid


def lay_out(problem: Problem, choice: Choice) -> tuple[Problem, Layout]:
    """Choose the owners of the result's tiles: block-cyclic, unless that leaves the work uneven.

    It also returns the problem, or a new one whose lazy operands are dealt out to suit the result.
    """
    grid = problem.grid or fit_grid(problem.machine.workers, problem.result_shape)
    if choice.symmetric:
        return problem, _symmetric_layout(problem, grid)
    chunks = problem.a.table.chunks[0], problem.b.table.chunks[1]
    cyclic = Layout.cyclic(chunks, grid, problem.block_size)
    methods = without_repeats(choice.methods)
    if cyclic.size == 1 or (choice.tolerance is None and methods.size == 1):
        return problem, cyclic

    costs = problem.machine.device.costs
    work = 2 * np.tensordot(costs, volumes(methods, problem.facts, "ij"), 1)
    lazy = all(x is None or x.has_recipe for x in problem.operands)
    # On a large grid, each row that is moved from where it is held needs panels of its own.
    cheap = lazy or (problem.grid is None and max(grid) <= 2)
    worth_it = cheap and work.sum() > WORTH_BALANCING * cyclic.size
    if choice.tolerance is None and not worth_it:
        return problem, cyclic

    if may_share(problem, choice, cyclic):
        # The last tile rows and columns will be shared out, so the others must be even alone.
        rows, cols = work.shape
        work = work[: rows - rows % grid[0] or rows, : cols - cols % grid[1] or cols]
    even = balance(cyclic, work, problem.block_size)
    if even != cyclic and lazy and problem.a.name != problem.b.name:
        problem = _deal_operands_like(problem, even)
    return problem, even


def _symmetric_layout(problem: Problem, grid: Grid) -> Layout:
    """Group rows and columns alike, so that each block has a mirror image."""
    chunks = problem.a.table.chunks[0]
    classes = np.arange(len(chunks)) % math.lcm(*grid)
    # Two groups of each class leave enough blocks off the diagonal to even out the work.
    fewest_groups = 1 if grid == (1, 1) else 2
    rows = Axis.deal(chunks, classes, grid[0], problem.block_size, fewest_groups)
    cols = Axis.deal(chunks, classes, grid[1], problem.block_size, fewest_groups)
    return Layout(rows, cols, grid)


def _deal_operands_like(problem: Problem, result: Layout) -> Problem:
    """Return a problem whose lazy operands are made on the lines of the grid that need them."""
    a, b, c = problem.operands
    if a.layout.grid == result.grid:
        a = a.remake_in(Layout(result.rows, a.layout.cols, result.grid))
    if b.layout.grid == result.grid:
        b = b.remake_in(Layout(b.layout.rows, result.cols, result.grid))
    if c is not None:
        c = c.remake_in(result)
    return problem.with_operands(a, b, c)


def join_blocks(problem: Problem, layout: Layout, symmetric: bool, most_entries: float) -> Layout:
    """Join each worker's blocks into as few as can be, of about `most_entries` at most.

    A task converts each operand tile once, so the fewer blocks, the fewer conversions and tasks.
    """
    if symmetric and layout.size > 1:
        return layout
    # A worker's share is cut into `down` × `across` blocks, as square as they can be.
    height = max(layout.rows.line_lengths)
    width = max(layout.cols.line_lengths)
    parts = max(math.ceil(height * width / most_entries), 1)
    if symmetric:
        down = across = math.ceil(math.sqrt(parts))
    else:
        down = min(max(round(math.sqrt(parts * height / max(width, 1))), 1), parts)
        across = math.ceil(parts / down)
    # Joining copies the operand's blocks into one array, which a thin product cannot pay for.
    size = problem.block_size
    m, n = map(sum, layout.chunks)
    rows = layout.rows.joined(down, size.largest) if n >= size.side or symmetric else layout.rows
    cols = layout.cols.joined(across, size.largest) if m >= size.side or symmetric else layout.cols
    return replace(layout, rows=rows, cols=cols)
