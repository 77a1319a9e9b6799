"""Who compares which panels, and in what order. This goes by sizes alone.

Panel i of X meets panel j of Y at position (i mod P, j mod Q) of the grid, so a worker needs 1/P
of X and 1/Q of Y. Each worker has one chain of steps, and a step is a task.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.tile.placement import Grid

#: A panel has at most this many rows, and at most this many bytes if it has `_FEWEST_ROWS`.
_MOST_ROWS = 8192
_PANEL_BYTES = 2**25
#: Panels are cut below this many rows only for lack of memory.
_FEWEST_ROWS = 256
#: The shares of a worker's memory for the panels that it holds, and for those of one step.
_HELD_SHARE = 0.4
_STEP_SHARE = 0.2
#: A step has room for at least this many panels.
_FEWEST_PANELS = 8
#: The flops of a step for each thread, which take a few seconds, and the same for a GPU.
_STEP_FLOPS = {"cpu": 1e12, "gpu": 1e14}
#: Steps grow rather than outnumber this on one worker, if its memory allows.
_MOST_STEPS = 256
#: Screening a pair takes about as long as multiplying this many more entries.
_SCREENING_ENTRIES = 64

#: The numbers of a panel of X and of a panel of Y.
Meeting = tuple[int, int]
Step = list[Meeting]


class Size(NamedTuple):
    """The size of an operand."""

    rows: int
    row_bytes: int  #: What a row takes once it is prepared.


@dataclass(frozen=True)
class Plan:
    """How the operands are cut and kept. Without Y, there is one of each thing, for X."""

    grid: Grid
    #: The first row of each panel, and then the number of rows.
    edges: list[list[int]]
    #: Whether the panels are prepared once and held, or else made again by each step.
    held: list[bool]
    #: The most bytes of panels that a step may use.
    step_bytes: int

    def owner(self, operand: int, panel: int) -> int:
        """Return the position that prepares a panel. It is one of those that need it."""
        p, q = self.grid
        if operand == 0:
            return _position(self.grid, panel, panel // p)
        return _position(self.grid, panel // q, panel)


def make_plan(sizes: Sequence[Size], workers: int, memory: int, grid: Grid | None) -> Plan:
    """Plan for `workers` that each have `memory` bytes to spare."""
    grid = grid or _choose_grid(sizes[0].rows, sizes[-1].rows, workers)
    p, q = grid
    step_bytes = int(_STEP_SHARE * memory)
    if len(sizes) == 2:
        laps = [p, q]
        shares = [1 / p, 1 / q]
    else:
        # Workers can share the panels along the diagonal evenly only over two laps of the grid.
        laps = [1 if grid == (1, 1) else 2 * math.lcm(p, q)]
        shares = [min(1 / p + 1 / q, 1)]
    edges = [_cut(size, lap, step_bytes) for size, lap in zip(sizes, laps, strict=True)]
    needs = [size.rows * size.row_bytes * share for size, share in zip(sizes, shares, strict=True)]
    room = _HELD_SHARE * memory
    held = [sum(needs) <= room or need <= room / 2 for need in needs]
    return Plan(grid, edges, held, step_bytes)


def _choose_grid(height: int, width: int, workers: int) -> Grid:
    """Choose the grid on which workers need the fewest rows. Ties go to the taller one."""
    grids = [(p, workers // p) for p in range(workers, 0, -1) if workers % p == 0]
    return min(grids, key=lambda grid: height * grid[1] + width * grid[0])


def _cut(size: Size, lap: int, step_bytes: int) -> list[int]:
    """Cut an operand into panels of nearly equal height, in a multiple of `lap` if possible."""
    wanted = min(max(_PANEL_BYTES // size.row_bytes, _FEWEST_ROWS), _MOST_ROWS)
    fitting = max(step_bytes // (_FEWEST_PANELS * size.row_bytes), 1)
    fewest = math.ceil(size.rows / min(wanted, fitting))
    in_whole_laps = lap * math.ceil(fewest / lap)
    count = max(fewest, min(in_whole_laps, size.rows // _FEWEST_ROWS))
    return [size.rows * n // count for n in range(count + 1)]


def _position(grid: Grid, i: int, j: int) -> int:
    return i % grid[0] * grid[1] + j % grid[1]


def make_chains(
    plan: Plan, sizes: Sequence[Size], width: int, machine: Machine, has_top: bool
) -> dict[int, list[Step]]:
    """List the steps of each position that has work. `width` is the length of a row."""
    heights = [[b - a for a, b in itertools.pairwise(edges)] for edges in plan.edges]
    tallest = [max(own) for own in heights]
    panel_bytes = max(height * size.row_bytes for height, size in zip(tallest, sizes, strict=True))
    most_panels = max(plan.step_bytes // panel_bytes, 2)
    flops = 2 * tallest[0] * tallest[-1] * (width + _SCREENING_ENTRIES)
    per_step = int(_STEP_FLOPS[machine.device.kind] * machine.threads / flops)

    if len(sizes) == 1:
        shares = _deal_triangle(plan.grid, heights[0])
    else:
        shares = _deal_rectangle(plan.grid, len(heights[0]), len(heights[1]))
    chains = {}
    for position, meetings in shares.items():
        wanted = max(per_step, math.ceil(len(meetings) / _MOST_STEPS))
        steps = _group(meetings, wanted, most_panels)
        if has_top:
            # Like rows are often near each other, so the diagonal gives the best thresholds.
            steps.sort(key=lambda step: _distance(step[0]))
        else:
            # From the last column back, a worker is soon done with its copy of another's panel.
            steps.sort(key=lambda step: -max(j for _, j in step))
        chains[position] = steps
    return chains


def _distance(meeting: Meeting) -> int:
    return abs(meeting[0] - meeting[1])


def _deal_rectangle(grid: Grid, rows: int, cols: int) -> dict[int, list[Meeting]]:
    shares: dict[int, list[Meeting]] = {}
    for i, j in itertools.product(range(rows), range(cols)):
        shares.setdefault(_position(grid, i, j), []).append((i, j))
    return shares


def _deal_triangle(grid: Grid, heights: Sequence[int]) -> dict[int, list[Meeting]]:
    """Deal out each unordered pair of panels once.

    The upper triangle is shared evenly, except in the squares along the diagonal whose side is a
    lap of the grid. There (i, j) or (j, i) is taken, whichever has the less busy owner.
    """
    lap = math.lcm(*grid)
    shares: list[list[Meeting]] = [[] for _ in range(grid[0] * grid[1])]
    loads = [0.0] * len(shares)

    def list_choices() -> Iterator[list[Meeting]]:
        for i, j in itertools.combinations_with_replacement(range(len(heights)), 2):
            has_choice = i // lap == j // lap and _position(grid, i, j) != _position(grid, j, i)
            yield [(i, j), (j, i)] if has_choice else [(i, j)]

    for choices in sorted(list_choices(), key=len):
        i, j = min(choices, key=lambda meeting: loads[_position(grid, *meeting)])
        position = _position(grid, i, j)
        shares[position].append((i, j))
        loads[position] += heights[i] * heights[j] / (2 if i == j else 1)
    return {position: share for position, share in enumerate(shares) if share}


def _group(meetings: list[Meeting], wanted: int, most_panels: int) -> list[Step]:
    """Cut one worker's meetings into rectangles of about `wanted`, as square as they can be."""
    rows, cols = (sorted(set(side)) for side in zip(*meetings, strict=True))
    side = min(math.isqrt(wanted), most_panels // 2)
    height = min(side, len(rows))
    width = min(wanted // height, most_panels - height, len(cols))
    height = min(wanted // width, most_panels - width)
    row_group = _number_groups(rows, height)
    col_group = _number_groups(cols, width)
    steps: dict[tuple[int, int], Step] = {}
    for i, j in sorted(meetings, key=_distance):
        steps.setdefault((row_group[i], col_group[j]), []).append((i, j))
    return list(steps.values())


def _number_groups(panels: list[int], most: int) -> dict[int, int]:
    """Put neighbours among `panels` in nearly equal groups of at most `most`."""
    count = math.ceil(len(panels) / most)
    return {panel: n * count // len(panels) for n, panel in enumerate(panels)}
