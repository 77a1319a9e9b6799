"""The large decisions of a product: its blocks, which matrix stays put, and the order of work.

Sizes here are estimates for the fullest worker. `cost` counts exactly, once there is a schedule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.method import Method
from dask_gemm_mp.backend.methods import SKIP, methods_in
from dask_gemm_mp.product.problem import A, B, Choice, Problem
from dask_gemm_mp.product.schedule.layout import join_blocks
from dask_gemm_mp.product.schedule.stationary import choose_stationary, travels
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import Axis, Grid, Ints, Layout
from dask_gemm_mp.tile.table import TileTable

#: Panels may take this fraction of what A, B and the sums take.
_PANEL_SHARE = 0.3
#: They may always take this many bytes.
_PANEL_FLOOR = 32 * 2**20
#: Panels grow past that share to keep to this many rounds, as far as memory allows. Every round
#: costs each worker five tasks, and the scheduler a few milliseconds for each of them.
_MOST_ROUNDS = 16
#: While one thread adds an entry to a new partial sum, about this many bytes of panels arrive.
_PANEL_BYTES_A_PASS = 16
#: If a worker's memory is unknown, up to 3·_MOST_ROUNDS rounds are used to stay within these bytes.
_MODEST_MEMORY = 8 * 10**9
#: Above this fraction of its memory, Dask's default for spilling, a worker is out of core.
_IN_CORE = 0.6
#: This is dask-cuda's default for spilling. Only rings plan up to it, as they count conversions.
_IN_GPU = 0.8
#: Operands that take more of a worker's memory than this are made again for each probe.
_HELD_WHILE_PROBING = 0.5
#: An update is pure, so its block exists twice for a moment. It may take this much of the memory.
_BLOCK_SHARE = 0.08
#: Out of core, the operand tiles of the rounds in flight may take this much of the memory.
_OUT_OF_CORE_SHARE = 0.25
#: A product that converts nothing keeps its operands' blocks if each worker has this few.
_FEW_BLOCKS = 16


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


def choose_strategy(problem: Problem, choice: Choice, layout: Layout) -> Strategy:
    """Join the blocks of `layout`, and pick the order of work that moves least and fits."""
    machine = problem.machine
    methods = methods_in(without_repeats(choice.methods))
    sums_in_float64 = choice.tolerance is not None or any(m.sum_format is FLOAT64 for m in methods)
    itemsize = 8 if sums_in_float64 else 4

    # 1. What stays put, and what travels. If only one operand does, work goes line by line.
    stationary = choose_stationary(problem, layout)
    travelling = [side for side in (A, B) if travels(problem, side, layout, stationary)]
    by_lines = travelling[0] if len(travelling) == 1 and stationary is None else None

    # 2. The blocks. A few small ones are kept where they let BLAS read the operands in place.
    result_bytes = tile_bytes(choice.result, layout.chunks)
    operands = resident_bytes(problem, machine, out_of_core=False)
    held = (operands + by_worker(layout, result_bytes, machine)).max()
    room = _IN_CORE * (machine.memory or math.inf) - held
    converts = _converts(problem, methods)
    few = layout.owners.size <= _FEW_BLOCKS * layout.size and room > 0
    if converts or choice.tolerance is not None or by_lines is None or not few:
        # Each format of a task has an array for its sums, so a mix takes 8 + 4 bytes an entry.
        sum_size = 12 if len(methods) > 1 else itemsize
        most_entries = _most_block_entries(problem, choice, layout, sum_size)
        layout = join_blocks(problem, layout, choice.symmetric, most_entries)
    largest_block = layout.per_block(result_bytes).max()
    room -= largest_block

    # 3. The product is out of core if panels do not fit even with the most rounds there can be.
    inner = problem.b.layout.rows if stationary == B else problem.a.layout.cols
    finest = Axis.singles(inner.chunks) if stationary is None else inner
    panels = _panel_bytes(problem, layout, travelling, by_lines)
    if problem.look_ahead * panels / len(finest.groups) > room:
        step = _out_of_core_step(problem, layout, finest)
        return Strategy(layout, finest, stationary, out_of_core=True, by_lines=None, step=step)

    # 4. The number of rounds. With R of them, a worker holds `ahead` / R bytes of panels.
    ahead = problem.look_ahead * panels
    needed = ahead / room if room else 0
    modest_room = _MODEST_MEMORY - held - largest_block
    guesses_memory = machine.memory is None and modest_room > 0
    if guesses_memory and ahead / modest_room <= 3 * _MOST_ROUNDS:
        needed = ahead / modest_room
    wanted = math.ceil(ahead / _panel_budget(problem, layout, itemsize, by_lines))
    rounds = max(min(wanted, _MOST_ROUNDS), math.ceil(needed), 1)
    if rounds <= problem.look_ahead and needed <= 1 and _is_worth_waiting(problem, layout, panels):
        rounds = 1  # All panels would be held at once anyway.

    # 5. Rings, if they suit the product and fit.
    both_travel = stationary is None and len(travelling) == 2
    if both_travel and _suits_rings(problem, choice, layout, rounds):
        free = (_MODEST_MEMORY if guesses_memory else _ring_memory(machine)) - held
        rings = _plan_rings(problem, layout, result_bytes, panels, free, rounds, converts)
        if rings is not None:
            return rings

    # 6. Otherwise a round takes a run of inner groups. Neighbouring tiles have different owners,
    # so on a large grid a run of single tiles loads all owners' links alike.
    if rounds > len(inner.groups) or max(layout.grid) > 2:
        inner = finest
    groups = len(inner.groups)
    step = max(1, min(math.ceil(groups / rounds), int(groups / max(needed, 1))))
    return Strategy(layout, inner, stationary, out_of_core=False, by_lines=by_lines, step=step)


def _converts(problem: Problem, methods: Sequence[Method]) -> bool:
    """Whether the operands and the methods have more than one format between them."""
    stored = {int(code) for x in (problem.a, problem.b) for code in np.unique(x.table.codes)}
    computed = {method.format.code for method in methods}
    return len((stored | computed) - {ZERO.code}) > 1


def _most_block_entries(problem: Problem, choice: Choice, layout: Layout, sum_size: int) -> float:
    """Return the entries that a block may have, if its sums take `sum_size` bytes for each."""
    most_bytes = _BLOCK_SHARE * (problem.machine.memory or math.inf)
    # Sums of factors are small, so a worker's share may be one block where dense sums would need
    # two. Larger shares gain little by that, and their decoded directions take much memory.
    if choice.compresses and _is_thin(problem.a.table) and _is_thin(problem.b.table):
        share = math.prod(map(sum, layout.chunks)) / layout.size
        if share * (sum_size // 2) <= most_bytes:
            sum_size //= 2
    return most_bytes / sum_size


def _is_thin(table: TileTable) -> bool:
    """Whether a matrix has factors, and takes under a byte for each entry."""
    return table.factors is not None and bool(table.bytes.sum() < math.prod(table.shape))


def _suits_rings(problem: Problem, choice: Choice, layout: Layout, rounds: int) -> bool:
    """Whether the grid is large, and all workers of one of its lines need the same panels.

    In rings a worker has two transfers in a round, where shared panels give it P + Q − 2. A lap
    takes lcm(P, Q) rounds, which may be at most twice the `rounds` that are wanted anyway.
    """
    large = min(layout.grid) > 2 and layout.size == problem.machine.workers
    same_panels = choice.tolerance is None and not (choice.symmetric or problem.sender)
    skips_nothing = bool((without_repeats(choice.methods) != SKIP.code).all())
    enough_rounds = problem.look_ahead > 1 and 2 * rounds >= math.lcm(*layout.grid)
    return large and same_panels and skips_nothing and enough_rounds


def _ring_memory(machine: Machine) -> float:
    """Return the bytes that a worker of a ring may fill."""
    share = _IN_CORE if machine.device.kind == "cpu" else _IN_GPU
    return share * (machine.memory or math.inf)


def _plan_rings(
    problem: Problem,
    layout: Layout,
    result_bytes: Ints,
    panels: float,
    free: float,
    rounds: int,
    converts: bool,
) -> Strategy | None:
    """Find the rings with the fewest rounds that fit in `free` bytes, if any do.

    It tries the blocks of `layout` and, if nothing is converted, one block for each worker.
    """
    machine = problem.machine
    # A worker holds the panels of two rounds, those that it cuts, and a GPU's converted copies.
    copies = 4 if converts and machine.device.kind == "gpu" else 3
    per_inner_tile = copies * panels / problem.shape[1]
    layouts = [layout]
    if not converts:
        layouts.append(join_blocks(problem, layout, symmetric=False, most_entries=math.inf))
    options = []
    for blocks in layouts:
        most_tiles = (free - blocks.per_block(result_bytes).max()) / per_inner_tile
        inner = _ring_groups(problem, layout.grid, most_tiles, rounds)
        # A mere guess at the memory is not worth further rounds.
        if inner is not None and (machine.memory or len(inner.groups) <= rounds):
            options.append(
                Strategy(blocks, inner, None, out_of_core=False, by_lines=None, step=1, rings=True)
            )
    return min(options, key=lambda x: (len(x.inner.groups), x.layout.owners.size), default=None)


def _ring_groups(problem: Problem, grid: Grid, most_tiles: float, rounds: int) -> Axis | None:
    """Group the inner tiles for rings, with up to `most_tiles` in a group, or return None.

    Tile l is of class l mod lcm(P, Q), so the tiles of a class have the same owners in both A and
    B. A group has tiles of one class, and a lap has one group of each class.
    """
    if most_tiles < 1:
        return None
    chunks = problem.a.layout.cols.chunks
    tiles = np.arange(len(chunks))
    classes = math.lcm(*grid)
    largest_class = math.ceil(len(tiles) / classes)
    laps_needed = math.ceil(largest_class / int(min(most_tiles, largest_class)))
    laps_wanted = min(rounds, _MOST_ROUNDS, len(tiles)) // classes
    laps = max(laps_needed, laps_wanted)
    if laps * classes > len(tiles):
        return None
    # Nothing hides the first round's transfer, so the shortest lap goes first.
    by_class = [np.array_split(tiles[c::classes], laps)[::-1] for c in range(classes)]
    groups = tuple(tuple(own[lap].tolist()) for lap in range(laps) for own in by_class)
    return Axis(chunks, groups, (0,) * len(groups))


def _is_worth_waiting(problem: Problem, layout: Layout, panels: float) -> bool:
    """Whether waiting for all panels costs less than the pass over the sums that a round adds."""
    machine = problem.machine
    entries = math.prod(map(sum, layout.chunks)) / machine.workers
    return (
        machine.device.kind == "cpu" and panels * machine.threads <= _PANEL_BYTES_A_PASS * entries
    )


def _out_of_core_step(problem: Problem, layout: Layout, inner: Axis) -> int:
    """Count the inner groups that fit in a round. Tiles made step by step take no room."""
    lengths = max(layout.rows.lengths), max(layout.cols.lengths)
    per_inner_index = sum(
        length * x.table.bytes.sum() / max(math.prod(x.table.shape), 1)
        for x, length in zip((problem.a, problem.b), lengths, strict=True)
        if not x.made_alone
    )
    per_group = problem.look_ahead * per_inner_index * max(inner.lengths)
    room = _OUT_OF_CORE_SHARE * (problem.machine.memory or 0)
    return max(1, int(room / per_group)) if per_group else len(inner.groups)


def _panel_budget(problem: Problem, layout: Layout, sum_size: int, by_lines: int | None) -> float:
    """Return the most bytes of panels that a worker should hold, even with memory to spare."""
    workers = problem.machine.workers
    m, n = map(sum, layout.chunks)
    sums = m * n * sum_size / workers
    operands = int(problem.a.table.bytes.sum() + problem.b.table.bytes.sum()) / workers
    budget = _PANEL_SHARE * (operands + sums)
    if by_lines is not None:
        # The last line of sums is not made before the last rounds, so panels may take its place.
        lines = int(layout.owners.shape[by_lines])
        budget = min(budget + sums / lines, problem.look_ahead * budget)
    return max(budget, _PANEL_FLOOR)


def _panel_bytes(
    problem: Problem, layout: Layout, travelling: list[int], by_lines: int | None
) -> float:
    """Estimate the panels that a worker would hold if one round covered all inner tiles."""
    total = 0.0
    for side in travelling:
        matrix = problem.a if side == A else problem.b
        axis = layout.rows if side == A else layout.cols
        # A worker needs them for all of its blocks at once, or for one line of them.
        length = max(axis.line_lengths if by_lines is None else axis.lengths)
        total += float(matrix.table.bytes.sum()) * length / max(sum(axis.chunks), 1)
    return total


def by_worker(layout: Layout, per_tile: np.ndarray, machine: Machine) -> Floats:
    """Sum `per_tile` by worker. A grid with more positions than workers is folded onto them."""
    workers = np.arange(layout.size) % machine.workers
    return np.bincount(workers, layout.per_owner(per_tile), machine.workers).astype(np.float64)


def resident_bytes(problem: Problem, machine: Machine, out_of_core: bool) -> Floats:
    """Return the bytes of the operands on each worker. Out of core, lazy ones are not held."""
    operands = {x.name: x for x in (problem.a, problem.b, problem.c) if x is not None}
    total = np.zeros(machine.workers)
    for matrix in operands.values():
        if not (out_of_core and matrix.has_recipe):
            total += by_worker(matrix.layout, matrix.table.bytes, machine)
    return total


def fits_in_core(problem: Problem) -> bool:
    """Whether the workers can hold the operands with room to spare."""
    held = resident_bytes(problem, problem.machine, out_of_core=False)
    return bool(held.max() <= _HELD_WHILE_PROBING * (problem.machine.memory or math.inf))
