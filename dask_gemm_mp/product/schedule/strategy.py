"""The large decisions of a product: its blocks, which matrix stays put, and the order of work."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dask_gemm_mp.backend.cubes import volumes, without_repeats
from dask_gemm_mp.backend.machine import CPU, Machine
from dask_gemm_mp.backend.methods import methods_in
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.product.problem import A, B, Choice, Problem
from dask_gemm_mp.product.schedule.balance import balanced
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import Axis, Layout, fit_grid
from dask_gemm_mp.tile.table import TileTable

#: Panels may take this fraction of what A, B and the sums take, or this many bytes.
_PANEL_SHARE, _PANEL_FLOOR = 0.3, 32 * 2**20
#: Panels grow past that share to keep to this many rounds, as far as memory allows. Every round
#: costs each worker five tasks, and the scheduler a few milliseconds for each of them.
_MOST_ROUNDS = 16
#: While one thread adds an entry to a new partial sum, about this many bytes of panels arrive.
_PANEL_BYTES_A_PASS = 16
#: If the workers' memory is unknown, up to three times as many are used to stay within this.
_MODEST_MEMORY = 8 * 10**9
#: Above this fraction of its memory, Dask's default for spilling, a worker is out of core.
_IN_CORE = 0.6
#: dask-cuda's default for spilling. Only rings plan up to it, as they count their conversions.
_IN_GPU = 0.8
#: Operands that take more of a worker's memory than this are made again for each probe.
_HELD_WHILE_PROBING = 0.5
#: An update is pure, so its block exists twice for a moment. It may take this much of the memory.
_BLOCK_SHARE = 0.08
#: Out of core, the operand tiles of the rounds in flight may take this much of it.
_OUT_OF_CORE_SHARE = 0.25
#: A product that converts nothing keeps its operands' blocks if each worker has this few.
_FEW_BLOCKS = 16
#: A thread needs a part of the result of this side to run near BLAS's rate.
THREAD_SIDE = 512
#: Flops per worker below which evening out their work is not worth moving tiles for.
_WORTH_BALANCING = 1e11


@dataclass(frozen=True, eq=False)
class Strategy:
    """How a product is laid out and ordered. docs/architecture.md says when each variant pays."""

    layout: Layout  #: The blocks of the result.
    inner: Axis  #: The groups of inner tiles.
    #: The operand (A or B) whose owners run the products. None means that the result's owners do.
    stationary: int | None
    #: Whether blocks are finished one at a time, from operands made or fetched for each.
    out_of_core: bool
    #: The axis along which a worker finishes one line of its blocks before the next, if any.
    by_lines: int | None
    step: int  #: The inner groups that one update covers.
    #: Whether each worker starts at another inner group, and passes its panels on round a ring.
    rings: bool = False


def lay_out(problem: Problem, choice: Choice) -> tuple[Problem, Layout]:
    """The owners of the result's tiles, and `problem` with lazy operands dealt out to suit them."""
    grid = problem.grid or fit_grid(problem.machine.workers, problem.shape[::2])
    chunks, size = (problem.a.table.chunks[0], problem.b.table.chunks[1]), problem.block_size
    if choice.symmetric:
        # Two groups of each class leave enough blocks off the diagonal to even out the work.
        classes, least = np.arange(len(chunks[0])) % math.lcm(*grid), 1 + (grid != (1, 1))
        rows, cols = (Axis.deal(chunks[0], classes, lines, size, least) for lines in grid)
        return problem, Layout(rows, cols, grid)
    layout, methods = Layout.cyclic(chunks, grid, size), without_repeats(choice.methods)
    if layout.size == 1 or (choice.tolerance is None and methods.size == 1):
        return problem, layout
    work = 2 * np.tensordot(problem.machine.device.costs, volumes(methods, problem.facts, "ij"), 1)
    lazy = all(x is None or x.has_recipe for x in problem.operands)
    # On a large grid, each row that is moved from where it is held needs panels of its own.
    cheap = lazy or (problem.grid is None and max(grid) <= 2)
    if choice.tolerance is None and not (cheap and work.sum() > _WORTH_BALANCING * layout.size):
        return problem, layout
    even = balanced(layout, work, size)
    if even == layout or not lazy or problem.a.name == problem.b.name:
        return problem, even
    a, b, c = problem.operands
    return problem.with_operands(
        a.remake_in(Layout(even.rows, a.layout.cols, grid)) if a.layout.grid == grid else a,
        b.remake_in(Layout(b.layout.rows, even.cols, grid)) if b.layout.grid == grid else b,
        c and c.remake_in(even),
    ), even


def decide(problem: Problem, choice: Choice, layout: Layout) -> Strategy:
    """Join the blocks of `layout`, and pick the order of work that moves least and fits."""
    machine, look_ahead = problem.machine, problem.look_ahead
    memory = machine.memory or math.inf
    methods = methods_in(without_repeats(choice.methods))
    wide = any(m.format is FLOAT64 for m in methods) or choice.tolerance is not None
    # The bytes of an entry of a sum. Each format of a task has an array for its sums.
    sum_size = 12 if len(methods) > 1 else 8 if wide else 4
    tables = problem.a.table, problem.b.table
    thin = choice.compresses and all(t.factors is not None and _is_small(t) for t in tables)
    share = math.prod(map(sum, layout.chunks)) / layout.size
    # Sums of factors are small, so a worker's share may be one block where dense sums would need
    # two. Larger shares gain little by that, and their decoded directions take much memory.
    if thin and share * (sum_size // 2) <= _BLOCK_SHARE * memory:
        sum_size //= 2
    stationary = _stationary(problem, layout, machine)
    remote = [_is_remote(problem, side, layout, machine, stationary) for side in (A, B)]
    by_lines = remote.index(True) if sum(remote) == 1 and stationary is None else None
    held = resident_bytes(problem, machine, out_of_core=False)
    result = tile_bytes(choice.result, layout.chunks)
    taken = (held + by_worker(layout, result, machine)).max()
    room = _IN_CORE * memory - taken
    stored = {int(code) for x in (problem.a, problem.b) for code in np.unique(x.table.codes)}
    converts = len((stored | {m.format.code for m in methods}) - {ZERO.code}) > 1
    few = layout.owners.size <= _FEW_BLOCKS * layout.size and room > 0
    free = room + (0 if machine.device is CPU else (_IN_GPU - _IN_CORE) * memory)
    if converts or choice.tolerance is not None or by_lines is None or not few:
        layout = _joined(problem, layout, choice.symmetric, _BLOCK_SHARE * memory / sum_size)
    room -= layout.per_block(result).max()

    inner = problem.b.layout.rows if stationary == B else problem.a.layout.cols
    singles = Axis.singles(inner.chunks) if stationary is None else inner
    panels = _panel_bytes(problem, layout, remote, by_lines)
    if look_ahead * panels / len(singles.groups) > room:
        return Strategy(
            layout, singles, stationary, True, None, _out_of_core_step(problem, layout, singles)
        )
    budget = _panel_budget(problem, layout, 8 if wide else 4, by_lines)
    least = look_ahead * panels / room if room else 0
    modest = _MODEST_MEMORY - taken - layout.per_block(result).max()
    if machine.memory is None and modest > 0 and look_ahead * panels / modest <= 3 * _MOST_ROUNDS:
        least = look_ahead * panels / modest
    rounds = max(min(math.ceil(look_ahead * panels / budget), _MOST_ROUNDS), math.ceil(least), 1)
    if rounds <= look_ahead and least <= 1 and _is_worth_waiting(problem, layout, panels):
        rounds = 1  # All panels would be held at once anyway.
    if all(remote) and stationary is None and _suits_rings(problem, choice, layout, rounds):
        if machine.memory is None and modest > 0:
            free = _MODEST_MEMORY - taken
        # A worker holds the panels of two rounds, those that it cuts, and a GPU's copies.
        per_tile = (3 + (converts and machine.device is not CPU)) * panels / problem.shape[1]
        whole = layout if converts else _joined(problem, layout, False, math.inf)
        rings = [
            Strategy(x, turns, None, False, None, 1, rings=True)
            for x in (layout, whole)
            if (
                turns := _ring_turns(
                    x, inner, (free - x.per_block(result).max()) / per_tile, rounds
                )
            )
        ]
        # A mere guess at the memory is not worth further rounds.
        if rings := [x for x in rings if machine.memory or len(x.inner.groups) <= rounds]:
            return min(rings, key=lambda x: (len(x.inner.groups), x.layout.owners.size))
    # Neighbouring tiles have different owners, so a round of them loads all owners' links alike.
    if rounds > len(inner.groups) or max(layout.grid) > 2:
        inner = singles
    step = max(
        1, min(math.ceil(len(inner.groups) / rounds), int(len(inner.groups) / max(least, 1)))
    )
    return Strategy(layout, inner, stationary, False, by_lines, step)


def _is_small(table: TileTable) -> bool:
    """Whether it takes under a byte for each entry."""
    return bool(table.bytes.sum() < math.prod(table.shape))


def _suits_rings(problem: Problem, choice: Choice, layout: Layout, rounds: int) -> bool:
    """Whether a large grid has `rounds` to spare, and all of a line's workers need the same panels.

    A worker then has two transfers in a round, where shared panels give it P + Q − 2.
    """
    large = min(layout.grid) > 2 and layout.size == problem.machine.workers
    alike = choice.tolerance is None and not (choice.symmetric or problem.sender)
    dense = bool(without_repeats(choice.methods).all())
    enough = problem.look_ahead > 1 and 2 * rounds >= math.lcm(*layout.grid)
    return large and alike and dense and enough


def _ring_turns(layout: Layout, inner: Axis, most: float, rounds: int) -> Axis | None:
    """Inner groups of up to `most` tiles of one class, which take the classes in turn, in laps."""
    tiles, classes = np.arange(len(inner.chunks)), math.lcm(*layout.grid)
    if most < 1:
        return None
    longest = math.ceil(len(tiles) / classes)
    wanted = min(rounds, _MOST_ROUNDS, len(tiles)) // classes
    laps = max(math.ceil(longest / int(min(most, longest))), wanted)
    if laps * classes > len(tiles):
        return None
    # Nothing hides the first round's transfer, so the shortest lap goes first.
    parts = [np.array_split(tiles[c::classes], laps)[::-1] for c in range(classes)]
    groups = tuple(tuple(own[lap].tolist()) for lap in range(laps) for own in parts)
    return Axis(inner.chunks, groups, (0,) * len(groups))


def _is_worth_waiting(problem: Problem, layout: Layout, panels: float) -> bool:
    """Whether waiting for all panels costs less than the pass over the sums that a round adds."""
    machine = problem.machine
    entries = math.prod(map(sum, layout.chunks)) / machine.workers
    return machine.device is CPU and panels * machine.threads <= _PANEL_BYTES_A_PASS * entries


def _joined(problem: Problem, layout: Layout, symmetric: bool, most_entries: float) -> Layout:
    """`layout` with as few blocks for each worker as memory allows.

    A task converts each operand tile once, so the fewer blocks, the fewer conversions and tasks.
    """
    size, (m, n) = problem.block_size, map(sum, layout.chunks)
    if symmetric and layout.size > 1:
        return layout
    height, width = (max(axis.line_lengths) for axis in (layout.rows, layout.cols))
    parts = max(math.ceil(height * width / most_entries), 1)
    down = min(max(round(math.sqrt(parts * height / max(width, 1))), 1), parts)
    across = math.ceil(parts / down)
    if symmetric:
        down = across = math.ceil(math.sqrt(parts))
    # Joining copies the operand's blocks into one array, which a thin product cannot pay for.
    rows = layout.rows.joined(down, size.largest) if n >= size.side or symmetric else layout.rows
    cols = layout.cols.joined(across, size.largest) if m >= size.side or symmetric else layout.cols
    return replace(layout, rows=rows, cols=cols)


def _out_of_core_step(problem: Problem, layout: Layout, inner: Axis) -> int:
    """As many inner groups as fit. An operand that tasks make step by step takes no room."""
    lengths = max(layout.rows.lengths), max(layout.cols.lengths)
    per_entry = sum(
        length * x.table.bytes.sum() / max(math.prod(x.table.shape), 1)
        for x, length in zip((problem.a, problem.b), lengths, strict=True)
        if not x.made_alone
    )
    window = problem.look_ahead * per_entry * max(inner.lengths)
    room = _OUT_OF_CORE_SHARE * (problem.machine.memory or 0)
    return max(1, int(room / window)) if window else len(inner.groups)


def _panel_budget(problem: Problem, layout: Layout, sum_size: int, by_lines: int | None) -> float:
    """The bytes of panels that a worker should hold at most."""
    (m, n), workers = map(sum, layout.chunks), problem.machine.workers
    sums = m * n * sum_size / workers
    operands = int(problem.a.table.bytes.sum() + problem.b.table.bytes.sum()) / workers
    budget = _PANEL_SHARE * (operands + sums)
    if by_lines is not None:
        # The last line of sums is not made before the last rounds, so panels may take its place.
        lines = int(layout.owners.shape[by_lines])
        budget = min(budget + sums / lines, problem.look_ahead * budget)
    return max(budget, _PANEL_FLOOR)


def _panel_bytes(
    problem: Problem, layout: Layout, remote: list[bool], by_lines: int | None
) -> float:
    """The panels that a worker would hold if one round covered the whole inner dimension."""

    def share(matrix: Matrix, side: int) -> float:
        axis = (layout.rows, layout.cols)[side]
        length = max(axis.line_lengths if by_lines is None else axis.lengths)
        return float(matrix.table.bytes.sum()) * length / max(sum(axis.chunks), 1)

    return sum(share(x, side) for side, x in enumerate((problem.a, problem.b)) if remote[side])


def by_worker(layout: Layout, per_tile: np.ndarray, machine: Machine) -> Floats:
    """Totals per worker, with the grid's positions folded onto the workers that there are."""
    workers = np.arange(layout.size) % machine.workers
    return np.bincount(workers, layout.per_owner(per_tile), machine.workers).astype(np.float64)


def resident_bytes(problem: Problem, machine: Machine, out_of_core: bool) -> Floats:
    """What each worker holds of the operands."""
    operands = {x.name: x for x in (problem.a, problem.b, problem.c) if x is not None}
    held = (x for x in operands.values() if not (out_of_core and x.has_recipe))
    return sum(
        (by_worker(x.layout, x.table.bytes, machine) for x in held), np.zeros(machine.workers)
    )


def fits_in_core(problem: Problem) -> bool:
    """Whether the workers can hold the operands with room to spare."""
    held = resident_bytes(problem, problem.machine, out_of_core=False)
    return bool(held.max() <= _HELD_WHILE_PROBING * (problem.machine.memory or math.inf))


def _stationary(problem: Problem, layout: Layout, machine: Machine) -> int | None:
    """The larger operand, if the result is too small to share out or far cheaper to move."""
    operands = problem.a, problem.b
    sizes = [int(x.table.bytes.sum()) for x in operands]
    side = int(sizes[1] > sizes[0])
    large = operands[side].layout
    if len((large.cols, large.rows)[side].groups) == 1:
        return None
    (m, k, n), threads = (int(s.sum()) for s in problem.sizes), machine.workers * machine.threads
    small = m * n < threads * THREAD_SIDE**2 or layout.owners.size < machine.workers
    if problem.shape[0] * problem.shape[2] < machine.workers or (small and k >= 4 * max(m, n)):
        return side
    outer, along = large.grid if side == 0 else large.grid[::-1]
    if_stationary = sizes[1 - side] * outer + 8 * m * n * along
    # An operand that is dealt out otherwise than the result travels even where SUMMA's would not.
    if_summa = sum(
        size * max(layout.grid[1 - s] - 1, _is_remote(problem, s, layout, machine, None) / 2)
        for s, size in enumerate(sizes)
    )
    return side if machine.workers > 1 and 4 * if_stationary < if_summa else None


def _is_remote(
    problem: Problem, side: int, layout: Layout, machine: Machine, stationary: int | None
) -> bool:
    """Whether any worker may need a block of this operand from another."""
    if machine.workers == 1 or side == stationary:
        return False
    if stationary is not None:
        return not _same_workers_by_row(problem.a.layout.T, problem.b.layout, machine)
    own, result = (problem.a.layout, layout) if side == 0 else (problem.b.layout.T, layout.T)
    return not _same_workers_by_row(own, result, machine)


def _same_workers_by_row(first: Layout, second: Layout, machine: Machine) -> bool:
    rows = [x.owners[x.rows.group_of] % machine.workers for x in (first, second)]
    return bool((np.hstack(rows) == rows[0][:, :1]).all())
