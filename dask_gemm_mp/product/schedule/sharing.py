"""Which blocks of the result are computed, and who helps where their owners' work is uneven."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.remainders import find_runners
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.placement import BlockId, Ints

#: Under ``tol``, a worker with more than this multiple of the mean work hands some of it over.
_OVERLOADED = 1.05


def methods_of(block: BlockId, choice: Choice, strategy: Strategy) -> Codes:
    """Return a block's part of the cube of methods, over all inner tiles."""
    rows = strategy.layout.rows.groups[block[0]]
    cols = strategy.layout.cols.groups[block[1]]
    methods = cubes.part(cubes.without_repeats(choice.methods), rows, None, cols)
    if choice.symmetric and block[0] == block[1]:
        # The tiles below the diagonal are mirrored, and not computed.
        below = np.tri(len(rows), k=-1, dtype=bool)
        methods = np.where(below[:, None, :], np.uint8(SKIP.code), methods)
    return methods


def share_out(
    problem: Problem, choice: Choice, strategy: Strategy
) -> tuple[list[BlockId], dict[BlockId, Ints]]:
    """List the blocks to compute and, where an owner gets help, the worker of each step."""
    machine = problem.machine
    layout = strategy.layout
    blocks = list(layout.blocks())
    if any(strategy.remainders):
        return blocks, find_runners(layout, strategy.remainders, strategy.inner)
    may_help = choice.tolerance is not None and strategy.stationary is None and machine.workers > 1
    if not (choice.symmetric or may_help):
        return blocks, {}
    owners = layout.owners % machine.workers

    def work_by_step(block: BlockId) -> Floats:
        i, j = (index.ravel() for index in layout.tiles_of(block))
        methods = methods_of(block, choice, strategy)
        by_method = cubes.volumes(methods, problem.facts.part(i, j), "l")
        return strategy.inner.total(machine.device.costs @ by_method)

    if choice.symmetric:
        upper = {(i, j): work_by_step((i, j)) for i, j in blocks if i <= j}
        work = _pick_one_of_each_pair(upper, owners, machine.workers)
    else:
        work = {block: work_by_step(block) for block in blocks}
    helpers = _relieve(work, owners, machine.workers) if may_help else {}
    return sorted(work), helpers


def _pick_one_of_each_pair(
    upper: dict[BlockId, Floats], owners: Ints, workers: int
) -> dict[BlockId, Floats]:
    """Of each two mirrored blocks, pick the one whose owner has less to do so far."""

    def priority(block: BlockId) -> tuple[bool, float]:
        """Pairs with one owner leave no choice, so they go first. Then the largest go first."""
        return owners[block] != owners[block[::-1]], -upper[block].sum()

    loads = np.zeros(workers)
    chosen = {}
    for block in sorted(upper, key=priority):
        picked = min(block, block[::-1], key=lambda b: loads[owners[b]])
        loads[owners[picked]] += upper[block].sum()
        chosen[picked] = upper[block]
    return chosen


def _relieve(work: dict[BlockId, Floats], owners: Ints, workers: int) -> dict[BlockId, Ints]:
    """Move steps of blocks from the busiest worker to the idlest, while that helps."""
    blocks = list(work)
    # These have a row for each block, and a column for each step.
    amounts = np.array(list(work.values()))
    runners = np.array([np.full(amounts.shape[1], owners[block]) for block in blocks])
    loads = np.bincount(runners.ravel(), amounts.ravel(), workers)
    for _ in range(amounts.size):
        busy, idle = loads.argmax(), loads.argmin()
        gap = loads[busy] - loads[idle]
        # Moving the work w lowers the sum of the squared loads by 2w·(gap − w).
        gains = np.where(runners == busy, amounts * (gap - amounts), 0)
        if loads[busy] <= _OVERLOADED * loads.mean() or gains.max() <= 0:
            break
        # A block that the idle worker already helps with sends back no further partial sum.
        already_helps = (runners == idle).any(1, keepdims=True)
        moved = np.where(already_helps, 2 * gains, gains).argmax()
        runners.flat[moved] = idle
        loads[busy] -= amounts.flat[moved]
        loads[idle] += amounts.flat[moved]
    return {
        block: own
        for block, own in zip(blocks, runners, strict=True)
        if (own != owners[block]).any()
    }
