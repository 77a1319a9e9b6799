"""Evening out the work of the workers when tiles differ in cost."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import Axis, BlockSize, Ints, Layout

#: Below this many flops for each worker, evening out their work is not worth moving tiles for.
WORTH_BALANCING = 1e11
#: Tiles are not moved once the busiest worker has at most this multiple of the mean work.
_GOOD_ENOUGH = 1.02


def balance(layout: Layout, work: Floats, block_size: BlockSize) -> Layout:
    """Even out `work`, given by tile, by swapping few tile rows and columns between grid lines.

    Whole rows and columns move, so each operand tile still goes to one row or column of the grid.
    Rows and columns beyond the shape of `work` stay where they are.
    """
    all_row_lines = _lines_of(layout.rows)
    all_col_lines = _lines_of(layout.cols)
    row_lines = all_row_lines[: work.shape[0]]
    col_lines = all_col_lines[: work.shape[1]]
    for _ in range(2 * sum(work.shape)):
        # These two say whether line p of the grid has tile row (or column) i.
        has_row = np.equal.outer(np.arange(layout.grid[0]), row_lines)
        has_col = np.equal.outer(np.arange(layout.grid[1]), col_lines)
        loads = has_row @ work @ has_col.T
        if loads.max() <= _GOOD_ENOUGH * loads.mean():
            break
        row_gain, row_pair = _best_swap(work @ has_col.T, row_lines, loads)
        col_gain, col_pair = _best_swap((has_row @ work).T, col_lines, loads.T)
        if max(row_gain, col_gain) <= 1e-9 * loads.mean() ** 2:
            break
        if col_gain > row_gain:
            col_lines[col_pair] = col_lines[col_pair[::-1]]
        else:
            row_lines[row_pair] = row_lines[row_pair[::-1]]
    rows = _deal_again(layout.rows, all_row_lines, layout.grid[0], block_size)
    cols = _deal_again(layout.cols, all_col_lines, layout.grid[1], block_size)
    return Layout(rows, cols, layout.grid)


def _lines_of(axis: Axis) -> Ints:
    """Return the line of the grid that holds each tile along `axis`."""
    return np.array(axis.lines)[axis.group_of]


def _deal_again(axis: Axis, lines: Ints, count: int, block_size: BlockSize) -> Axis:
    if (lines == _lines_of(axis)).all():
        return axis
    return Axis.deal(axis.chunks, lines, count, block_size)


def _best_swap(work: Floats, lines: Ints, loads: Floats) -> tuple[float, list[int]]:
    """Find the two tile rows whose exchange most lowers the sum of the squared loads.

    Tile row i puts the work wᵢ on the workers of its line, whose loads are Lᵢ. Swapping i and j
    lowers that sum by twice the gain (wᵢ − wⱼ)·(Lᵢ − Lⱼ) − ‖wᵢ − wⱼ‖², which is returned too.
    """
    ww = work @ work.T
    wl = work @ loads[lines].T
    distances = ww.diagonal()[:, None] + ww.diagonal() - 2 * ww
    gains = wl.diagonal()[:, None] + wl.diagonal() - wl - wl.T - distances
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    return float(gains[first, second]), [int(first), int(second)]
