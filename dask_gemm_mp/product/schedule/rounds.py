"""Making a `Schedule`: the chains of updates, in their rounds. `routes` adds what they read."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.method_choice import with_required_methods
from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.choice.rules import drop_unreached_tiles
from dask_gemm_mp.product.problem import A, Choice, Problem
from dask_gemm_mp.product.schedule.records import Chain, Output, Schedule, Update
from dask_gemm_mp.product.schedule.routes import routed
from dask_gemm_mp.product.schedule.sharing import methods_of, share_out
from dask_gemm_mp.product.schedule.strategy import THREAD_SIDE, Strategy, decide, lay_out
from dask_gemm_mp.tile.placement import BlockId, Ints


def make_schedule(problem: Problem, choice: Choice) -> Schedule:
    """Decide which worker runs each tile product in which round, and what travels for it."""
    choice = replace(choice, methods=with_required_methods(problem.facts, choice.methods))
    choice = drop_unreached_tiles(problem, choice)
    problem, layout = lay_out(problem, choice)
    strategy = decide(problem, choice, layout)
    remade = tuple(
        x is not None and x.has_recipe and strategy.out_of_core for x in problem.operands
    )
    outputs = tuple(_outputs(problem, choice, strategy))
    return routed(Schedule(problem, choice, strategy, outputs, (), remade))


def _outputs(problem: Problem, choice: Choice, strategy: Strategy) -> Iterator[Output]:
    blocks, helpers = share_out(problem, choice, strategy)
    layout, inner, threads = strategy.layout, strategy.inner, problem.machine.threads
    owners = layout.owners % problem.machine.workers
    rounds_per_batch, batches = (
        math.ceil(len(inner.groups) / strategy.step),
        _batches(strategy, blocks, owners),
    )
    for block in blocks:
        owner, start, chains = int(owners[block]), batches[block] * rounds_per_batch, []
        area, splits = layout.rows.lengths[block[0]] * layout.cols.lengths[block[1]], 1
        by_group = helpers.get(block, np.full(len(inner.groups), owner))
        if strategy.stationary is not None:
            by_group = _stationary_owners(problem, strategy, block)
            # Threads that cannot share so small a block each sum a part of the inner dimension.
            splits = math.ceil(threads / len(blocks)) if area < threads * THREAD_SIDE**2 else 1
        methods = methods_of(block, choice, strategy)
        runs = np.broadcast_to((methods != SKIP.code).any((0, 2)), len(inner.chunks))
        active = np.unique(inner.group_of[runs])
        threaded = threads > 1 and splits == 1 and area >= THREAD_SIDE**2
        for worker in np.unique(by_group[active]).tolist():
            own = active[by_group[active] == worker].tolist()
            for n in range(min(splits, len(own))):
                updates = _updates(strategy, block, own[n::splits], start)
                chains.append(Chain(worker, methods, updates, threaded))
        last = max((c.updates[-1].round for c in chains if c.worker == owner), default=0)
        yield Output(block, owner, last, tuple(chains))


def _updates(
    strategy: Strategy, block: BlockId, groups: list[int], start: int
) -> tuple[Update, ...]:
    tiles, layout = strategy.inner.groups, strategy.layout
    if strategy.rings:
        # As in Cannon's algorithm, (p, q) has the class p + q + r in round r of each lap.
        skew, lap = (
            layout.rows.lines[block[0]] + layout.cols.lines[block[1]],
            math.lcm(*layout.grid),
        )
        return tuple(sorted(Update(g - g % lap + (g - skew) % lap, tiles[g]) for g in groups))
    # Where the result stays put, all workers' rounds follow the inner dimension.
    places = groups if strategy.stationary is None else range(len(groups))
    runs = itertools.groupby(zip(places, groups, strict=True), lambda p: p[0] // strategy.step)
    return tuple(Update(start + n, tuple(t for _, g in run for t in tiles[g])) for n, run in runs)


def _stationary_owners(problem: Problem, strategy: Strategy, block: BlockId) -> Ints:
    """For each inner group, the worker that holds the stationary operand's part for `block`."""
    side, result = strategy.stationary, strategy.layout
    own, result = (problem.a.layout, result) if side == A else (problem.b.layout.T, result.T)
    line = own.rows.group_of[result.rows.groups[block[side or 0]][0]]
    owners: Ints = own.owners[line] % problem.machine.workers
    return owners


def _batches(strategy: Strategy, blocks: list[BlockId], owners: Ints) -> dict[BlockId, int]:
    """The order in which each worker takes its blocks. Those of one batch share their rounds."""
    if strategy.out_of_core and strategy.stationary is not None:
        return {block: n for n, block in enumerate(blocks)}
    if not strategy.out_of_core and strategy.by_lines is None:
        return dict.fromkeys(blocks, 0)
    lines = defaultdict(list)
    for block in blocks:
        line = block if strategy.by_lines is None else block[strategy.by_lines]
        lines[int(owners[block]), line].append(block)
    batches, number = {}, Counter[int]()
    for (worker, _), line_blocks in sorted(lines.items()):
        batches.update(dict.fromkeys(line_blocks, number[worker]))
        number[worker] += 1
    return batches
