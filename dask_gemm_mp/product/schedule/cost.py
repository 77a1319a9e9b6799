"""What a schedule costs: flops, tasks, bytes moved and memory."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.methods import FORMAT_OF, IS_CHECKED, METHODS, NAN_CHECK
from dask_gemm_mp.backend.probes import COUNT
from dask_gemm_mp.product.schedule.records import Chain, Output, Schedule
from dask_gemm_mp.product.schedule.strategy import by_worker, resident_bytes
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.maps import tile_bytes

#: Allowed for each task's bookkeeping in Dask's count of managed memory.
_BYTES_PER_KEY = 256
#: The scheduler releases a sum some time after the next one replaces it. This much can pile up.
_RELEASE_LAG = 64 * 2**20


def flops(schedule: Schedule) -> Floats:
    """The flops of the tile products, by worker and method code."""
    totals = np.zeros((schedule.problem.machine.workers, len(METHODS)))
    for output in schedule.outputs:
        i, j = (index.ravel() for index in schedule.layout.tiles_of(output.block))
        for chain in output.chains:
            by_inner = cubes.volumes(chain.methods, schedule.problem.facts.part(i, j), "l")
            own = [tile for update in chain.updates for tile in update.inner]
            totals[chain.worker] += 2 * by_inner[:, own].sum(1)
    totals[:, NAN_CHECK.code] = 0
    return totals


def task_count(schedule: Schedule) -> int:
    updates = sum(len(chain.updates) for o in schedule.outputs for chain in o.chains)
    sums = sum(output.needs_sum for output in schedule.outputs)
    audit = (
        len(schedule.relayed)
        if schedule.choice.tolerance is None
        else schedule.layout.owners.size + 1 + len(schedule.relayed)
    )
    others = len(schedule.mirrors) + len(schedule.panels) + len(schedule.gates)
    if schedule.strategy.rings:  # Each panel has a task that fetches it, and only some are cut.
        others += sum(panel.follows is None for panel in schedule.panels)
    return updates + sums + audit + others + len(schedule.fetches)


def bytes_moved(schedule: Schedule) -> int:
    result = schedule.layout.per_block(tile_bytes(schedule.choice.result, schedule.layout.chunks))
    panels = sum(panel.nbytes * len(panel.consumers) for panel in schedule.panels)
    partial_sums = sum(
        _partial_bytes(schedule, output, chain)
        for output in schedule.outputs
        for chain in output.chains
        if chain.worker != output.worker
    )
    owners = schedule.owners
    mirrors = sum(int(result[b]) for b in schedule.mirrors if owners[b] != owners[b[::-1]])
    return panels + partial_sums + mirrors


def peak_memory(schedule: Schedule) -> int:
    """A bound on the managed memory of the fullest worker, were nothing spilled."""
    machine, layout = schedule.problem.machine, schedule.layout
    result = tile_bytes(schedule.choice.result, layout.chunks)
    held = resident_bytes(schedule.problem, machine, schedule.strategy.out_of_core)
    held += by_worker(layout, result, machine) + _panel_bytes(schedule)
    held += _sum_bytes(schedule, layout.per_block(result))
    if schedule.choice.tolerance is not None:
        held += 8 * COUNT * layout.owners.shape[1] * sum(layout.chunks[0])
    return int(held.max()) + _BYTES_PER_KEY * (task_count(schedule) // machine.workers + 1)


def _partial_bytes(schedule: Schedule, output: Output, chain: Chain) -> int:
    rows, _, cols = schedule.problem.sizes
    i, j = (index.ravel() for index in schedule.layout.tiles_of(output.block))
    methods = cubes.part(chain.methods, None, [t for u in chain.updates for t in u.inner], None)
    narrow, wide = IS_CHECKED[methods].any(1), (FORMAT_OF[methods] == FLOAT64.code).any(1)
    # Under tol, a sum may be redone in float64, and carries its residual.
    checked = schedule.choice.tolerance is not None and bool(narrow.any())
    sizes = np.broadcast_to(np.where(wide, 8, narrow * (8 if checked else 4)), (len(i), len(j)))
    return int(rows[i] @ sizes @ cols[j]) + checked * 8 * COUNT * int(rows[i].sum())


def _sum_bytes(schedule: Schedule, result: np.ndarray) -> Floats:
    """What partial sums take beyond the blocks that they become."""
    machine = schedule.problem.machine
    steady, replaced, largest = np.zeros((3, machine.workers))
    for output in schedule.outputs:
        sizes = [_partial_bytes(schedule, output, chain) for chain in output.chains]
        if not output.needs_sum and len(output.chains[0].updates) == 1:
            continue
        if not schedule.strategy.out_of_core:
            steady[output.worker] += max(sum(sizes) - result[output.block], 0)
        size = max(sum(sizes), result[output.block])
        for chain, own in zip(output.chains, sizes, strict=True):
            steady[chain.worker] += own * (chain.worker != output.worker)
        for worker in {output.worker, *(chain.worker for chain in output.chains)}:
            replaced[worker] += size
            largest[worker] = max(largest[worker], size)
    # A block that is mirrored on another worker also exists twice for a moment.
    owners = schedule.owners
    for block in schedule.mirrors:
        if owners[block] != owners[block[::-1]]:
            steady[owners[block]] += result[block]
    # Updates that use all threads take turns. Each replaces a sum, or a block that is handed on.
    alone = all(chain.threaded for output in schedule.outputs for chain in output.chains)
    for block in schedule.relayed:
        replaced[owners[block]] += result[block]
        largest[owners[block]] = max(largest[owners[block]], result[block])
    in_flight = np.maximum((2 if alone else machine.threads + 1) * largest, _RELEASE_LAG)
    return steady + np.minimum(replaced, in_flight)


def _panel_bytes(schedule: Schedule) -> Floats:
    """The most that panels take on each worker. Those with different gates may peak together."""
    rounds = 1 + max((numbers[-1] for numbers in schedule.rounds if numbers), default=0)
    if schedule.strategy.rings:
        return _ring_bytes(schedule, rounds)
    timelines: dict[tuple[int, ...], Floats] = defaultdict(lambda: np.zeros(rounds))
    for panel in schedule.panels:
        start = max((number + 1 for _, number in schedule.panel_gates(panel)), default=0)
        for holder in (panel.owner, *panel.consumers):
            timelines[holder, *panel.gated_by][start : panel.round + 1] += panel.nbytes
    peaks = np.zeros(schedule.problem.machine.workers)
    for (holder, *_), timeline in timelines.items():
        peaks[holder] += timeline.max()
    return peaks


def _ring_bytes(schedule: Schedule, rounds: int) -> Floats:
    """The more of what a worker holds before its last round's panels are taken over, and after."""
    before, after = np.zeros((2, schedule.problem.machine.workers, rounds + 1))
    for panel in schedule.panels:
        n, (holder,) = panel.round, panel.consumers
        before[holder, n : n + 2] += panel.nbytes
        after[holder, max(n - 1, 0) : n + 1] += panel.nbytes
        if panel.follows is None:
            before[panel.owner, max(n - 1, 0) : n + 1] += panel.nbytes
            after[panel.owner, max(n - 1, 0)] += panel.nbytes
    return np.maximum(before, after).max(1)  # type: ignore[no-any-return]


def working_set(schedule: Schedule) -> int:
    """What one task must hold at once, however its tiles are grouped."""
    problem, result = schedule.problem, schedule.choice.result
    rows, _, cols = problem.sizes
    sums = int(rows.max() * cols.max()) * (8 if (result == FLOAT64.code).any() else 4)
    copies = 2 if problem.shape[1] > 1 or problem.added is not None else 1
    return int(problem.a.table.bytes.max() + problem.b.table.bytes.max()) + copies * sums
