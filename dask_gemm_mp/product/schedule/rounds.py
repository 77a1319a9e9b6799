"""Making a `Schedule`: the chains of updates, in their rounds. `routes` adds what they read."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.method_choice import with_required_methods
from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.choice.rules import drop_unreached_tiles
from dask_gemm_mp.product.problem import A, Choice, Problem
from dask_gemm_mp.product.schedule.layout import lay_out
from dask_gemm_mp.product.schedule.records import Chain, Output, Schedule, Update
from dask_gemm_mp.product.schedule.routes import add_routes
from dask_gemm_mp.product.schedule.sharing import methods_of, share_out
from dask_gemm_mp.product.schedule.stationary import THREAD_SIDE
from dask_gemm_mp.product.schedule.strategy import Strategy, choose_strategy
from dask_gemm_mp.tile.placement import BlockId, Ints


def make_schedule(problem: Problem, choice: Choice) -> Schedule:
    """Decide which worker runs each tile product in which round, and what travels for it.

    The arguments stay as they are. The schedule holds a refined `Choice`, with the methods that
    factored tiles require and zero for tiles that get nothing. Its `Problem` may have lazy operands
    that are dealt out anew. Later steps must read both from the schedule.
    """
    choice = replace(choice, methods=with_required_methods(problem.facts, choice.methods))
    choice = drop_unreached_tiles(problem, choice)
    problem, layout = lay_out(problem, choice)
    strategy = choose_strategy(problem, choice, layout)
    remade = tuple(
        x is not None and x.has_recipe and strategy.out_of_core for x in problem.operands
    )
    outputs = tuple(_make_outputs(problem, choice, strategy))
    return add_routes(Schedule(problem, choice, strategy, outputs, panels=(), remade=remade))


def _make_outputs(problem: Problem, choice: Choice, strategy: Strategy) -> Iterator[Output]:
    """Give each computed block its chains, on the workers that run its inner groups."""
    layout = strategy.layout
    inner = strategy.inner
    threads = problem.machine.threads
    owners = layout.owners % problem.machine.workers
    blocks, helpers = share_out(problem, choice, strategy)
    batches = _number_batches(strategy, blocks, owners)
    rounds_per_batch = math.ceil(len(inner.groups) / strategy.step)
    for block in blocks:
        owner = int(owners[block])
        area = layout.rows.lengths[block[0]] * layout.cols.lengths[block[1]]
        chains_per_worker = 1
        if strategy.stationary is None:
            runners = helpers.get(block, np.full(len(inner.groups), owner))
        else:
            runners = _stationary_owners(problem, strategy, block)
            if area < threads * THREAD_SIDE**2:
                # Threads that cannot share so small a block each sum a part of the inner dimension.
                chains_per_worker = math.ceil(threads / len(blocks))
        threaded = threads > 1 and chains_per_worker == 1 and area >= THREAD_SIDE**2

        # An inner group whose products are all skipped gets no update.
        methods = methods_of(block, choice, strategy)
        has_work = np.broadcast_to((methods != SKIP.code).any((0, 2)), len(inner.chunks))
        groups = np.unique(inner.group_of[has_work])
        first_round = batches[block] * rounds_per_batch
        chains = []
        for worker in np.unique(runners[groups]).tolist():
            own = groups[runners[groups] == worker].tolist()
            for n in range(min(chains_per_worker, len(own))):
                updates = _make_updates(strategy, block, own[n::chains_per_worker], first_round)
                chains.append(Chain(worker, methods, updates, threaded))
        last_round = max((c.updates[-1].round for c in chains if c.worker == owner), default=0)
        yield Output(block, owner, last_round, tuple(chains))


def _make_updates(
    strategy: Strategy, block: BlockId, groups: list[int], first_round: int
) -> tuple[Update, ...]:
    """Deal a chain's inner `groups` out to rounds, `strategy.step` of them to each."""
    if strategy.rings:
        return _make_ring_updates(strategy, block, groups)
    tiles_by_round = defaultdict[int, list[int]](list)
    for position, group in enumerate(groups):
        # Where the result stays put, all workers reach a group in the same round, even if they
        # skip others, so that they can share its panels.
        place = group if strategy.stationary is None else position
        tiles_by_round[first_round + place // strategy.step] += strategy.inner.groups[group]
    return tuple(Update(number, tuple(tiles)) for number, tiles in tiles_by_round.items())


def _make_ring_updates(strategy: Strategy, block: BlockId, groups: list[int]) -> tuple[Update, ...]:
    """As in Cannon's algorithm, give worker (p, q) the class p + q + r in round r of each lap."""
    layout = strategy.layout
    skew = layout.rows.lines[block[0]] + layout.cols.lines[block[1]]
    classes = math.lcm(*layout.grid)
    updates = []
    for group in groups:
        lap, own_class = divmod(group, classes)
        number = lap * classes + (own_class - skew) % classes
        updates.append(Update(number, strategy.inner.groups[group]))
    return tuple(sorted(updates))


def _stationary_owners(problem: Problem, strategy: Strategy, block: BlockId) -> Ints:
    """For each inner group, find the worker that has the stationary operand's part for `block`."""
    if strategy.stationary == A:
        operand = problem.a.layout
        first_tile = strategy.layout.rows.groups[block[0]][0]
    else:
        operand = problem.b.layout.T
        first_tile = strategy.layout.cols.groups[block[1]][0]
    owners: Ints = operand.owners[operand.rows.group_of[first_tile]] % problem.machine.workers
    return owners


def _number_batches(strategy: Strategy, blocks: list[BlockId], owners: Ints) -> dict[BlockId, int]:
    """Number the batches in which each worker takes its blocks. A batch shares its rounds.

    A batch is one block out of core, a line of blocks with `by_lines`, and otherwise all of them.
    """
    if strategy.out_of_core and strategy.stationary is not None:
        return {block: n for n, block in enumerate(blocks)}
    if not strategy.out_of_core and strategy.by_lines is None:
        return dict.fromkeys(blocks, 0)
    members = defaultdict(list)
    for block in blocks:
        batch = block if strategy.by_lines is None else block[strategy.by_lines]
        members[int(owners[block]), batch].append(block)
    numbers = {}
    counts = Counter[int]()
    for (worker, _), own in sorted(members.items()):
        numbers.update(dict.fromkeys(own, counts[worker]))
        counts[worker] += 1
    return numbers
