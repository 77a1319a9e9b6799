"""Evening out the work of the workers when tiles differ in cost."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import Axis, BlockSize, Ints, Layout

#: The excess of the busiest worker over the mean that is not worth moving tiles for.
_GOOD_ENOUGH = 1.02


def balanced(layout: Layout, work: Floats, block_size: BlockSize) -> Layout:
    """`layout`, with as few tile rows and columns as it takes swapped between lines of the grid.

    Whole rows and columns move, so each operand tile still goes to one row or column of the grid.
    """
    axes = [layout.rows, layout.cols]
    before = [np.array(axis.lines)[axis.group_of] for axis in axes]
    places = [h.copy() for h in before]
    for _ in range(2 * sum(work.shape)):
        members = [
            np.equal.outer(np.arange(n), h) for n, h in zip(layout.grid, places, strict=True)
        ]
        loads = members[0] @ work @ members[1].T
        if loads.max() <= _GOOD_ENOUGH * loads.mean():
            break
        swaps = [
            _best_swap(work @ members[1].T, places[0], loads),
            _best_swap((members[0] @ work).T, places[1], loads.T),
        ]
        axis = int(swaps[1][0] > swaps[0][0])
        gain, first, second = swaps[axis]
        if gain <= 1e-9 * loads.mean() ** 2:
            break
        places[axis][[first, second]] = places[axis][[second, first]]
    for n, axis_places in enumerate(places):
        if (axis_places != before[n]).any():
            axes[n] = Axis.deal(axes[n].chunks, axis_places, layout.grid[n], block_size)
    return Layout(axes[0], axes[1], layout.grid)


def _best_swap(lines: Floats, places: Ints, loads: Floats) -> tuple[float, int, int]:
    """The two lines whose exchange most lowers the sum of the squared loads, and by how much."""
    inner = lines @ lines.T
    seen = lines @ loads[places].T
    distance = inner.diagonal()[:, None] + inner.diagonal() - 2 * inner
    gains = seen.diagonal()[:, None] + seen.diagonal() - seen - seen.T - distance
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    return float(gains[first, second]), int(first), int(second)
