"""Which blocks of the result are computed, and who helps where their owners' work is uneven."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.placement import BlockId, Ints

#: Under ``tol``, a worker with more than this multiple of the mean work hands some of it over.
_OVERLOADED = 1.05


def methods_of(block: BlockId, choice: Choice, strategy: Strategy) -> Codes:
    """A block's part of the cube of methods, over all inner tiles."""
    rows, cols = strategy.layout.rows.groups[block[0]], strategy.layout.cols.groups[block[1]]
    methods = cubes.part(cubes.without_repeats(choice.methods), rows, None, cols)
    if choice.symmetric and block[0] == block[1]:
        methods = methods * ~np.tri(len(rows), k=-1, dtype=bool)[:, None, :]
    return methods


def share_out(
    problem: Problem, choice: Choice, strategy: Strategy
) -> tuple[list[BlockId], dict[BlockId, Ints]]:
    """The blocks to compute and, where the owner gets help, a worker for each inner group."""
    machine = problem.machine
    layout, blocks = strategy.layout, list(strategy.layout.blocks())
    helped = choice.tolerance is not None and strategy.stationary is None and machine.workers > 1
    if not (choice.symmetric or helped):
        return blocks, {}
    costs, owners = machine.device.costs, layout.owners % machine.workers

    def by_group(block: BlockId) -> Floats:
        i, j = (index.ravel() for index in layout.tiles_of(block))
        methods = methods_of(block, choice, strategy)
        by_method = cubes.volumes(methods, problem.facts.part(i, j), "l")
        return strategy.inner.total(costs @ by_method)

    work = {b: by_group(b) for b in blocks if b[0] <= b[1] or not choice.symmetric}
    if choice.symmetric:
        work = _one_of_each_pair(work, owners, machine.workers)
    return sorted(work), _relieve(work, owners, machine.workers) if helped else {}


def _one_of_each_pair(
    upper: dict[BlockId, Floats], owners: Ints, workers: int
) -> dict[BlockId, Floats]:
    """Of two mirrored blocks, the one whose owner has less to do; the largest choices go first."""
    loads, chosen = np.zeros(workers), {}
    for pair in sorted(upper, key=lambda p: (owners[p] != owners[p[::-1]], -upper[p].sum())):
        block = min(pair, pair[::-1], key=lambda b: loads[owners[b]])
        loads[owners[block]] += upper[pair].sum()
        chosen[block] = upper[pair]
    return chosen


def _relieve(work: dict[BlockId, Floats], owners: Ints, workers: int) -> dict[BlockId, Ints]:
    """Move inner groups of blocks from the busiest worker to the idlest, while that helps."""
    blocks, amounts = list(work), np.array(list(work.values()))
    first = np.array([np.full(amounts.shape[1], owners[block]) for block in blocks])
    runners, loads = first.copy(), np.bincount(first.ravel(), amounts.ravel(), workers)
    for _ in range(amounts.size):
        busy, idle = loads.argmax(), loads.argmin()
        gap = loads[busy] - loads[idle]
        gains = np.where(runners == busy, amounts * (gap - amounts), 0)
        if loads[busy] <= _OVERLOADED * loads.mean() or gains.max() <= 0:
            break
        # A block that the idle worker already helps with sends back no further partial sum.
        moved = (gains * (1 + (runners == idle).any(1, keepdims=True))).argmax()
        runners.flat[moved] = idle
        loads[[busy, idle]] += -amounts.flat[moved], amounts.flat[moved]
    return {block: runners[n] for n, block in enumerate(blocks) if (runners[n] != first[n]).any()}
