"""What a schedule costs: flops, tasks, bytes moved and memory."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.methods import IS_CHECKED, METHODS, NAN_CHECK, SUM_FORMAT_OF
from dask_gemm_mp.backend.probes import COUNT
from dask_gemm_mp.product.schedule.records import Chain, Output, Schedule
from dask_gemm_mp.product.schedule.strategy import by_worker, resident_bytes
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import BlockId, Ints

#: Dask's count of managed memory may include this much bookkeeping for each task.
_BYTES_PER_KEY = 256
#: The scheduler releases a sum some time after the next one replaces it. This much can pile up.
_RELEASE_LAG = 64 * 2**20


def flops(schedule: Schedule) -> Floats:
    """Count the flops of the tile products, by worker and method code."""
    totals = np.zeros((schedule.problem.machine.workers, len(METHODS)))
    for output in schedule.outputs:
        i, j = (index.ravel() for index in schedule.layout.tiles_of(output.block))
        for chain in output.chains:
            by_inner = cubes.volumes(chain.methods, schedule.problem.facts.part(i, j), "l")
            totals[chain.worker] += 2 * by_inner[:, chain.inner_tiles].sum(1)
    totals[:, NAN_CHECK.code] = 0
    return totals


def task_count(schedule: Schedule) -> int:
    """Count the tasks that `graph.build` makes for this schedule."""
    count = sum(len(chain.updates) for chain in schedule.chains)
    count += sum(output.needs_sum for output in schedule.outputs)
    count += len(schedule.mirrors) + len(schedule.relayed)
    count += len(schedule.panels) + len(schedule.gates) + len(schedule.fetches)
    if schedule.strategy.rings:
        # A ring's panel was counted by the task that fetches it. Some also have one that cuts them.
        count += sum(panel.follows is None for panel in schedule.panels)
    if schedule.choice.tolerance is not None:
        # The audit probes each block, and then gives one verdict.
        count += schedule.layout.owners.size + 1
    return count


def bytes_moved(schedule: Schedule) -> int:
    """Count the bytes that travel: panels, other workers' partial sums, and mirrored blocks."""
    result = schedule.layout.per_block(tile_bytes(schedule.choice.result, schedule.layout.chunks))
    panels = sum(panel.nbytes * len(panel.consumers) for panel in schedule.panels)
    partial_sums = sum(
        _partial_sum_bytes(schedule, output, chain)
        for output in schedule.outputs
        for chain in output.chains
        if chain.worker != output.worker
    )
    mirrors = sum(int(result[block]) for block in _remote_mirrors(schedule))
    return panels + partial_sums + mirrors


def _remote_mirrors(schedule: Schedule) -> list[BlockId]:
    """List the blocks that are mirrored from a block on another worker."""
    owners = schedule.owners
    return [block for block in schedule.mirrors if owners[block] != owners[block[::-1]]]


def peak_memory(schedule: Schedule) -> int:
    """Bound the managed memory of the fullest worker, were nothing spilled."""
    machine = schedule.problem.machine
    layout = schedule.layout
    result = tile_bytes(schedule.choice.result, layout.chunks)
    held = resident_bytes(schedule.problem, machine, schedule.strategy.out_of_core)
    held += by_worker(layout, result, machine)
    held += _panel_bytes(schedule)
    held += _extra_bytes_of_sums(schedule, layout.per_block(result))
    if schedule.choice.tolerance is not None:
        # The audit gathers each block times the probe vectors, in float64.
        held += 8 * COUNT * layout.owners.shape[1] * sum(layout.chunks[0])
    return int(held.max()) + _BYTES_PER_KEY * (task_count(schedule) // machine.workers + 1)


def _partial_sum_bytes(schedule: Schedule, output: Output, chain: Chain) -> int:
    row_sizes, _, col_sizes = schedule.problem.sizes
    i, j = (index.ravel() for index in schedule.layout.tiles_of(output.block))
    methods = cubes.part(chain.methods, None, chain.inner_tiles, None)
    below_float64 = IS_CHECKED[methods].any(1)
    in_float64 = (SUM_FORMAT_OF[methods] == FLOAT64.code).any(1)
    # Under tol, a narrow sum may be redone in float64, and it carries the residual of its check.
    checked = schedule.choice.tolerance is not None and bool(below_float64.any())
    itemsizes = np.select([in_float64, below_float64], [8, 8 if checked else 4], 0)
    residual = 8 * COUNT * int(row_sizes[i].sum()) if checked else 0
    itemsizes = np.broadcast_to(itemsizes, (len(i), len(j)))
    return int(row_sizes[i] @ itemsizes @ col_sizes[j]) + residual


def _extra_bytes_of_sums(schedule: Schedule, block_bytes: Ints) -> Floats:
    """Bound what partial sums take on each worker, beyond the blocks that they become."""
    machine = schedule.problem.machine
    owners = schedule.owners
    # Some bytes are held throughout. Others exist twice while a task replaces a sum or hands on a
    # block; of those, this keeps the total and the largest.
    lasting = np.zeros(machine.workers)
    replaced = np.zeros(machine.workers)
    largest = np.zeros(machine.workers)
    for output in schedule.outputs:
        if not output.needs_sum and len(output.chains[0].updates) == 1:
            continue  # Its one update writes the block itself.
        sizes = [_partial_sum_bytes(schedule, output, chain) for chain in output.chains]
        if not schedule.strategy.out_of_core:
            lasting[output.worker] += max(sum(sizes) - block_bytes[output.block], 0)
        for chain, own in zip(output.chains, sizes, strict=True):
            if chain.worker != output.worker:
                lasting[chain.worker] += own
        size = max(sum(sizes), block_bytes[output.block])
        for worker in {output.worker, *(chain.worker for chain in output.chains)}:
            replaced[worker] += size
            largest[worker] = max(largest[worker], size)
    # A block that is mirrored on another worker also exists twice for a moment.
    for block in _remote_mirrors(schedule):
        lasting[owners[block]] += block_bytes[block]
    for block in schedule.relayed:
        replaced[owners[block]] += block_bytes[block]
        largest[owners[block]] = max(largest[owners[block]], block_bytes[block])
    # Updates that use all threads take turns. Otherwise each thread may be replacing a sum.
    at_once = 2 if schedule.all_threaded else machine.threads + 1
    in_flight = np.maximum(at_once * largest, _RELEASE_LAG)
    return lasting + np.minimum(replaced, in_flight)


def _panel_bytes(schedule: Schedule) -> Floats:
    """Bound the peak bytes of panels on each worker."""
    rounds = 1 + max((numbers[-1] for numbers in schedule.rounds if numbers), default=0)
    if schedule.strategy.rings:
        return _ring_panel_bytes(schedule, rounds)
    # Panels that wait for the same workers keep in step, so they share a timeline of bytes by
    # round. Different timelines may peak at the same moment, so their peaks add.
    timelines: dict[tuple[int, ...], Floats] = defaultdict(lambda: np.zeros(rounds))
    for panel in schedule.panels:
        start = max((number + 1 for _, number in schedule.panel_gates(panel)), default=0)
        for holder in (panel.owner, *panel.consumers):
            timelines[holder, *panel.gated_by][start : panel.round + 1] += panel.nbytes
    peaks = np.zeros(schedule.problem.machine.workers)
    for (holder, *_), timeline in timelines.items():
        peaks[holder] += timeline.max()
    return peaks


def _ring_panel_bytes(schedule: Schedule, rounds: int) -> Floats:
    """Bound the peak bytes of panels on each worker of a ring.

    Early in round r a worker holds the panels of r − 1 and r. Once its neighbours have taken over
    the former, it holds those of r and r + 1. The peak is the larger of the two.
    """
    shape = schedule.problem.machine.workers, rounds + 1
    early = np.zeros(shape)
    late = np.zeros(shape)
    for panel in schedule.panels:
        (consumer,) = panel.consumers
        previous = max(panel.round - 1, 0)
        early[consumer, panel.round : panel.round + 2] += panel.nbytes
        late[consumer, previous : panel.round + 1] += panel.nbytes
        if panel.follows is None:
            # Its owner cuts it a round ahead, and holds it until it is fetched.
            early[panel.owner, previous : panel.round + 1] += panel.nbytes
            late[panel.owner, previous] += panel.nbytes
    peaks: Floats = np.maximum(early, late).max(1)
    return peaks


def working_set(schedule: Schedule) -> int:
    """Return the bytes that one task must hold at once, however its tiles are grouped."""
    problem = schedule.problem
    rows, _, cols = problem.sizes
    itemsize = 8 if (schedule.choice.result == FLOAT64.code).any() else 4
    one_sum = int(rows.max() * cols.max()) * itemsize
    # A task that adds to an earlier sum, or to C, must leave that as it is.
    sums = 2 if problem.shape[1] > 1 or problem.added is not None else 1
    return int(problem.a.table.bytes.max() + problem.b.table.bytes.max()) + sums * one_sum
