"""Sharing out the last tile rows and columns, where tiles do not divide evenly among the workers.

With 93 tiles a side on a 4×4 grid, one worker owns 24×24 and most own 23×23. So each last tile row
becomes blocks of its own, and the workers of its grid column each sum a part of their inner tiles.
They have those tiles of B at hand anyway. The last tile columns are shared along the grid's rows.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.methods import FACTORS, SKIP
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.balance import WORTH_BALANCING
from dask_gemm_mp.tile.placement import Axis, BlockId, Ints, Layout

#: An axis is left as it is if its longest line has at most this multiple of the mean length.
_EVEN_ENOUGH = 1.015
#: A remainder is cut into about this many shares at most, as its owner must take a sum for each.
_MOST_SHARES = 4

#: The groups of tile rows, and those of tile columns, that were split off.
Remainders = tuple[tuple[int, ...], tuple[int, ...]]


def may_share(problem: Problem, choice: Choice, layout: Layout) -> bool:
    """Whether all tiles of a large result are alike in cost, and each position has its worker."""
    flops = 2.0 * math.prod(int(sizes.sum()) for sizes in problem.sizes)
    if flops <= WORTH_BALANCING * layout.size or layout.size != problem.machine.workers:
        return False
    skips = np.isin(without_repeats(choice.methods), (SKIP.code, FACTORS.code)).any()
    return choice.sums_in_place and not choice.symmetric and not skips


def split_off(layout: Layout) -> tuple[Layout, Remainders]:
    """Make a group of the last tile of each line that has more tiles than others."""
    rows, of_rows = _split_axis(layout.rows, layout.grid[0])
    cols, of_cols = _split_axis(layout.cols, layout.grid[1])
    return replace(layout, rows=rows, cols=cols), (of_rows, of_cols)


def _split_axis(axis: Axis, lines: int) -> tuple[Axis, tuple[int, ...]]:
    counts = np.bincount(axis.lines, [len(group) for group in axis.groups], lines)
    if not counts.min() or max(axis.line_lengths) <= _EVEN_ENOUGH * sum(axis.chunks) / lines:
        return axis, ()
    groups = list(axis.groups)
    group_lines = list(axis.lines)
    remainders = []
    for line in np.flatnonzero(counts > counts.min()).tolist():
        last = max(n for n, own in enumerate(axis.lines) if own == line)
        if len(groups[last]) > 1:
            groups.append(groups[last][-1:])
            group_lines.append(line)
            groups[last] = groups[last][:-1]
            last = len(groups) - 1
        remainders.append(last)
    return Axis(axis.chunks, tuple(groups), tuple(group_lines)), tuple(remainders)


def find_runners(layout: Layout, remainders: Remainders, inner: Axis) -> dict[BlockId, Ints]:
    """Give the grid position that runs each step, for the blocks that are shared out."""
    of_rows, of_cols = remainders
    width = layout.grid[1]
    runners = {}
    for i, lines in _share_axis(layout.rows, of_rows, inner).items():
        for j, q in enumerate(layout.cols.lines):
            if j not in of_cols:
                runners[i, j] = lines * width + q
    for j, lines in _share_axis(layout.cols, of_cols, inner).items():
        for i, p in enumerate(layout.rows.lines):
            if i not in of_rows:
                runners[i, j] = p * width + lines
    return runners


def _share_axis(axis: Axis, remainders: tuple[int, ...], inner: Axis) -> dict[int, Ints]:
    """For each remainder, give the line that runs each step. Lines fill up to one level."""
    if not remainders:
        return {}
    kept = np.array(axis.line_lengths, float)
    for group in remainders:
        kept[axis.lines[group]] -= axis.lengths[group]
    longest = max(axis.lengths[group] for group in remainders)
    level = max(sum(axis.chunks) / len(kept), kept.min() + longest / _MOST_SHARES)
    spare = np.maximum(level - kept, 0)
    # A row of `taken` is a remainder's length by line. Its own line takes what it can first.
    taken = np.zeros((len(remainders), len(kept)))
    for shares, group in zip(taken, remainders, strict=True):
        line = axis.lines[group]
        shares[line] = min(spare[line], axis.lengths[group])
        spare[line] -= shares[line]
    for shares, group in zip(taken, remainders, strict=True):
        before = np.cumsum(spare) - spare
        more = np.clip(axis.lengths[group] - shares.sum() - before, 0, spare)
        shares += more
        spare -= more

    # A step goes to the line in whose share of the inner dimension its middle falls.
    lengths = np.array(inner.lengths)
    middles = (np.cumsum(lengths) - lengths / 2) / max(lengths.sum(), 1)
    return {
        group: np.searchsorted(np.cumsum(shares), middles * shares.sum()).clip(0, len(kept) - 1)
        for shares, group in zip(taken, remainders, strict=True)
    }
