"""The large decisions of a product: its blocks, which matrix stays put, and the order of work.

Sizes here are estimates for the fullest worker. `cost` counts exactly, once there is a schedule.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.method import Method
from dask_gemm_mp.backend.methods import methods_in
from dask_gemm_mp.backend.panels import MOST_SERVED
from dask_gemm_mp.product.problem import A, B, Choice, Problem
from dask_gemm_mp.product.schedule.layout import join_blocks
from dask_gemm_mp.product.schedule.remainders import Remainders, may_share, split_off
from dask_gemm_mp.product.schedule.stationary import choose_stationary, travels
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ITEMSIZES, ZERO
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import Axis, Layout
from dask_gemm_mp.tile.table import TileTable

#: A round on the integer units takes this many times a block's side, as each passes over the sums.
_INT8_ROUND = 2
#: Above this fraction of its memory, the default for spilling, a worker is out of core.
_IN_CORE = 0.6
#: Operands that take more of a worker's memory than this are made again for each probe.
_HELD_WHILE_PROBING = 0.5
#: The sums of a block may take this much of the memory.
_BLOCK_SHARE = 0.08
#: A block whose sums all lie in its own tiles may take this much, if the product is in core.
_IN_PLACE_BLOCK_SHARE = 0.2
#: Out of core, the operand tiles of the rounds in flight may take this much of the memory.
_OUT_OF_CORE_SHARE = 0.25
#: Decoded directions take about this many times the bytes of stored ones.
_DECODED_GROWTH = 4
#: Rounds start short only if the inner dimension has this many times a block's side.
_LONG = 8
#: A product that converts nothing keeps its operands' blocks if each worker has this few.
_FEW_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Strategy:
    """How a product is laid out and ordered. docs/architecture.md says when each variant pays."""

    layout: Layout  #: The blocks of the result.
    #: The inner tiles, with a group for each step. Steps with the same owners have the same line.
    inner: Axis
    #: The operand (A or B) whose owners run the products. None means that the result's owners do.
    stationary: int | None
    round_depth: float  #: The inner size up to which steps share a round.
    steps_per_update: int
    #: The entries that the blocks of one update may have together. With 0, each has its own update.
    shared_entries: float = 0
    #: The bytes for each entry that an update's sums take beside its blocks.
    scratch_size: int = 0
    #: Whether blocks are finished one at a time, from operands made or fetched for each.
    out_of_core: bool = False
    #: For A, B and C, whether updates make the tiles themselves, by the operand's recipe.
    remade: tuple[bool, ...] = (False, False, False)
    remainders: Remainders = ((), ())
    #: Whether an update's rounds grow from a single tile, as nothing hides the first transfer.
    starts_short: bool = False


def choose_strategy(problem: Problem, choice: Choice, layout: Layout) -> Strategy:
    """Join the blocks of `layout`, and pick the order of work that moves least and fits."""
    machine = problem.machine
    memory = machine.memory or math.inf
    methods = methods_in(without_repeats(choice.methods))

    # 1. What stays put, and what travels.
    stationary = choose_stationary(problem, layout)
    travelling = [side for side in (A, B) if travels(problem, side, layout, stationary)]

    # 2. The room that is left for panels and scratch. It must take rounds of one inner tile.
    result_bytes = tile_bytes(choice.result, layout.chunks)
    operands = resident_bytes(problem, machine, out_of_core=False)
    held = (operands + by_worker(layout, result_bytes, machine)).max()
    room = _IN_CORE * memory - held
    in_float64 = choice.tolerance is not None or any(m.sum_format is FLOAT64 for m in methods)
    # Each format has an array for its sums, so a mix takes 8 + 4 bytes an entry.
    sum_size = 12 if len(methods) > 1 else (8 if in_float64 else 4)
    in_place = stationary is None and choice.sums_in_place
    joined = join_blocks(
        problem, layout, choice.symmetric, _most_block_entries(problem, choice, layout, sum_size)
    )
    if not in_place:
        room -= joined.per_block(result_bytes).max()
    in_flight = _bytes_in_flight(problem, layout, travelling)
    if in_flight * max(problem.sizes[1]) > room:
        return _out_of_core(problem, joined, stationary, sum_size)

    # 3. The blocks. A few small ones are kept where they let BLAS read the operands in place.
    few = layout.owners.size <= _FEW_BLOCKS * layout.size
    as_stored = not _converts(problem, methods) and choice.tolerance is None
    if not (few and as_stored and len(travelling) == 1 and stationary is None):
        most_entries = _IN_PLACE_BLOCK_SHARE * memory / ITEMSIZES[choice.result].mean().clip(1)
        layout = (
            join_blocks(problem, layout, choice.symmetric, most_entries) if in_place else joined
        )
    split: Remainders = (), ()
    if in_place and travelling and may_share(problem, choice, layout):
        layout, split = split_off(layout)

    # 4. The steps and rounds. Scratch gets half of the room, or remainders' partial sums a fifth.
    if not in_place:
        room *= 0.5
    elif any(split):
        room *= 0.8
    most_depth = room / in_flight if in_flight else math.inf
    inner_size = int(problem.sizes[1].sum())
    wanted_depth = _wanted_depth(problem, methods)
    is_long = inner_size > _LONG * problem.block_size.side and wanted_depth < math.inf
    starts_short = bool(travelling) and machine.workers > 2 and is_long
    inner = _make_steps(problem, starts_short, most_depth)
    depth = math.inf
    shared = 0.0
    if travelling:
        depth = min(wanted_depth, most_depth)
        is_one_round = depth >= inner_size and not starts_short
        shared = math.inf if in_place or is_one_round else max(room / sum_size, 1)
    return Strategy(
        layout,
        inner,
        stationary,
        round_depth=depth,
        steps_per_update=len(inner.groups),
        shared_entries=shared,
        scratch_size=0 if in_place else sum_size,
        remainders=split,
        starts_short=starts_short,
    )


def _wanted_depth(problem: Problem, methods: Sequence[Method]) -> float:
    """Give the inner size of a round at which the methods run at their rates."""
    if problem.a.table.may_have_factors or problem.b.table.may_have_factors:
        return math.inf  # Thin terms are compressed once a round, so the fewer rounds the better.
    side = problem.block_size.side
    return side * (_INT8_ROUND if any(method.all_or_nothing for method in methods) else 1)


def _make_steps(problem: Problem, starts_short: bool, most_depth: float) -> Axis:
    """Cut the inner tiles into runs within one block of A and one of B, which BLAS reads in place.

    A GPU that fetches nothing takes long steps whatever the blocks, as a call costs it more than a
    copy does. Any class of steps may be a worker's first, so with `starts_short` each does so.
    """
    in_a, in_b = problem.a.layout.cols, problem.b.layout.rows
    size = problem.block_size
    across_blocks = problem.machine.device.kind == "gpu" and problem.machine.workers == 1
    depth = min(size.limit if across_blocks else size.side, most_depth)
    runs: dict[object, list[int]] = defaultdict(list)
    for tile in sorted(range(len(in_a.chunks)), key=in_a.places.__getitem__):
        runs[None if across_blocks else (in_a.group_of[tile], in_b.group_of[tile])].append(tile)

    steps: list[list[int]] = []
    owners: dict[tuple[int, int], int] = {}
    classes = []
    for run in runs.values():
        lines = in_a.lines[in_a.group_of[run[0]]], in_b.lines[in_b.group_of[run[0]]]
        own = []
        if starts_short and lines not in owners:
            own = [[tile] for tile in run[:2]]
        own += _cut_evenly(run[len(own) :], in_a.chunks, depth)
        steps += own
        classes += [owners.setdefault(lines, len(owners))] * len(own)
    return Axis(in_a.chunks, tuple(map(tuple, steps)), tuple(classes))


def _cut_evenly(tiles: list[int], chunks: Sequence[int], depth: float) -> list[list[int]]:
    """Cut `tiles` into few runs that are no deeper than `depth`, or else are single tiles.

    They are nearly equal, as a short round could not hide the transfer of a long one.
    """
    if not tiles:
        return []
    most_tiles = max(int(depth // max(*(chunks[tile] for tile in tiles), 1)), 1)
    count = math.ceil(len(tiles) / most_tiles)
    edges = [len(tiles) * n // count for n in range(count + 1)]
    return [tiles[start:stop] for start, stop in itertools.pairwise(edges)]


def _out_of_core(
    problem: Problem, layout: Layout, stationary: int | None, sum_size: int
) -> Strategy:
    """Give each block updates of its own, whose rounds are single steps if tiles are dense."""
    lengths = max(layout.rows.lengths), max(layout.cols.lengths)
    per_index = sum(
        length * x.table.bytes.sum() / max(math.prod(x.table.shape), 1)
        for x, length in zip((problem.a, problem.b), lengths, strict=True)
    )
    room = _OUT_OF_CORE_SHARE * (problem.machine.memory or math.inf)
    most_depth = room / max(problem.look_ahead * per_index, 1)
    inner = _make_steps(problem, False, most_depth)
    remade = tuple(x is not None and x.has_recipe for x in problem.operands)
    per_update = len(inner.groups)
    if any(x.has_recipe and not x.made_alone for x in (problem.a, problem.b)):
        # Dask has all inputs of a task at hand as it starts, so each may read only a few chunks.
        per_update = int(np.clip(most_depth // max(*inner.lengths, 1), 1, per_update))
    # Sums of factors are compressed once a round, so their rounds are as deep as fits.
    has_factors = problem.a.table.factors is not None or problem.b.table.factors is not None
    depth = most_depth / _DECODED_GROWTH if has_factors else 0
    return Strategy(
        layout, inner, stationary, depth, per_update, 0, sum_size, out_of_core=True, remade=remade
    )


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


def _bytes_in_flight(problem: Problem, layout: Layout, travelling: list[int]) -> float:
    """Estimate the bytes of panels on the fullest worker, for each inner index of a round.

    It holds its own for `look_ahead` rounds, those that it serves, and on a GPU converted copies.
    """
    sides = [0.0]
    for side in travelling:
        matrix = problem.a if side == A else problem.b
        axis = layout.rows if side == A else layout.cols
        per_entry = matrix.table.bytes.sum() / max(math.prod(matrix.table.shape), 1)
        sides.append(float(per_entry) * max(axis.line_lengths))
    rounds = problem.look_ahead + (problem.machine.device.kind == "gpu")
    return rounds * sum(sides) + MOST_SERVED * max(sides)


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
