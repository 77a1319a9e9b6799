"""Making a `Schedule`: the chains of each block, and the updates that run them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.method_choice import with_required_methods
from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.choice.rules import drop_unreached_tiles
from dask_gemm_mp.product.problem import A, B, Choice, Problem
from dask_gemm_mp.product.schedule.layout import lay_out
from dask_gemm_mp.product.schedule.needs import find_need
from dask_gemm_mp.product.schedule.records import Chain, Output, Part, Schedule, Update
from dask_gemm_mp.product.schedule.sharing import methods_of, share_out
from dask_gemm_mp.product.schedule.stationary import THREAD_SIDE
from dask_gemm_mp.product.schedule.strategy import Strategy, choose_strategy
from dask_gemm_mp.tile.placement import BlockId, Ints


def make_schedule(problem: Problem, choice: Choice) -> Schedule:
    """Decide which task runs each tile product, in which order, and what it reads.

    The arguments stay as they are. The schedule holds a refined `Choice`, with the methods that
    factored tiles require and zero for tiles that get nothing. Its `Problem` may have lazy operands
    that are dealt out anew. Later steps must read both from the schedule.
    """
    choice = replace(choice, methods=with_required_methods(problem.facts, choice.methods))
    choice = drop_unreached_tiles(problem, choice)
    problem, layout = lay_out(problem, choice)
    strategy = choose_strategy(problem, choice, layout)
    outputs = tuple(_make_outputs(problem, choice, strategy))
    updates = tuple(
        _make_update(problem, strategy, parts) for parts in _group_parts(problem, strategy, outputs)
    )
    return Schedule(problem, choice, strategy, outputs, updates)


def _make_outputs(problem: Problem, choice: Choice, strategy: Strategy) -> Iterator[Output]:
    """Give each computed block its chains, on the workers that run its steps."""
    layout = strategy.layout
    inner = strategy.inner
    threads = problem.machine.threads
    owners = layout.owners % problem.machine.workers
    blocks, helpers = share_out(problem, choice, strategy)
    for block in blocks:
        owner = int(owners[block])
        area = _area(strategy, block)
        chains_per_worker = 1
        if strategy.stationary is None:
            runners = helpers.get(block, np.full(len(inner.groups), owner))
        else:
            runners = _stationary_owners(problem, strategy, block)
            if area < threads * THREAD_SIDE**2:
                # Threads that cannot share so small a block each sum a part of the inner dimension.
                chains_per_worker = math.ceil(threads / len(blocks))
        threaded = threads > 1 and chains_per_worker == 1 and area >= THREAD_SIDE**2

        # A step whose products are all skipped is left out.
        methods = methods_of(block, choice, strategy)
        has_work = np.broadcast_to((methods != SKIP.code).any((0, 2)), len(inner.chunks))
        steps = np.unique(inner.group_of[has_work])

        chains = []
        for worker in np.unique(runners[steps]).tolist():
            own = steps[runners[steps] == worker].tolist()
            for n in range(min(chains_per_worker, len(own))):
                links = _in_runs(own[n::chains_per_worker], strategy.steps_per_update)
                chains.append(Chain(worker, methods, links, threaded))
        yield Output(block, owner, tuple(chains))


def _area(strategy: Strategy, block: BlockId) -> int:
    return strategy.layout.rows.lengths[block[0]] * strategy.layout.cols.lengths[block[1]]


def _in_runs(steps: Sequence[int], length: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(steps[start : start + length]) for start in range(0, len(steps), length))


def _stationary_owners(problem: Problem, strategy: Strategy, block: BlockId) -> Ints:
    """For each step, find the worker that has the stationary operand's part for `block`."""
    if strategy.stationary == A:
        operand = problem.a.layout
        first_tile = strategy.layout.rows.groups[block[0]][0]
    else:
        operand = problem.b.layout.T
        first_tile = strategy.layout.cols.groups[block[1]][0]
    groups = operand.cols.group_of[[step[0] for step in strategy.inner.groups]]
    owners: Ints = operand.owners[operand.rows.group_of[first_tile], groups]
    return owners % problem.machine.workers


def _group_parts(
    problem: Problem, strategy: Strategy, outputs: Sequence[Output]
) -> Iterator[list[Part]]:
    """Yield the parts of each update. A worker's blocks share one, as far as their sums fit."""
    shared: dict[int, list[Part]] = defaultdict(list)
    entries: dict[int, int] = defaultdict(int)
    for output in outputs:
        area = _area(strategy, output.block)
        for number, chain in enumerate(output.chains):
            # Blocks that are too small for all threads run side by side instead.
            takes_worker = chain.threaded or problem.machine.threads == 1
            if not (takes_worker and strategy.shared_entries):
                yield from ([Part(output, number, link)] for link in range(len(chain.links)))
                continue
            if shared[chain.worker] and entries[chain.worker] + area > strategy.shared_entries:
                yield shared.pop(chain.worker)
                entries[chain.worker] = 0
            shared[chain.worker].append(Part(output, number, 0))
            entries[chain.worker] += area
    yield from shared.values()


def _make_update(problem: Problem, strategy: Strategy, parts: Sequence[Part]) -> Update:
    """Put the steps of `parts` in order, and deal them out to rounds.

    As in Cannon's algorithm, worker (p, q) starts at the class p + q. So at any time an owner
    serves one worker of its row and one of its column.
    """
    worker = parts[0].chain.worker
    classes = strategy.inner.lines
    first_class = sum(divmod(worker, strategy.layout.grid[1]))
    count = max(classes) + 1
    steps = sorted(
        {step for part in parts for step in part.steps},
        key=lambda step: ((classes[step] - first_class) % count, step),
    )
    needs = find_need(problem, strategy, parts, A), find_need(problem, strategy, parts, B)
    return Update(worker, tuple(parts), _in_rounds(steps, strategy), needs)


def _in_rounds(steps: Sequence[int], strategy: Strategy) -> tuple[tuple[int, ...], ...]:
    """Join `steps` into rounds. If they start short, none is deeper than all before it."""
    rounds: list[list[int]] = []
    before = depth = 0
    for step in steps:
        length = strategy.inner.lengths[step]
        most = min(strategy.round_depth, before if strategy.starts_short else math.inf)
        if not rounds or depth + length > most:
            rounds.append([])
            before += depth
            depth = 0
        rounds[-1].append(step)
        depth += length
    return tuple(map(tuple, rounds))
