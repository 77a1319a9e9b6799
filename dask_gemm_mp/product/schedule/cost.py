"""What a schedule costs: flops, tasks, bytes moved and memory."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.methods import FACTORS, IS_CHECKED, METHODS, NAN_CHECK, SUM_FORMAT_OF
from dask_gemm_mp.backend.panels import MOST_SERVED, formats_sent
from dask_gemm_mp.backend.probes import COUNT
from dask_gemm_mp.product.problem import C
from dask_gemm_mp.product.schedule.needs import need_of_addend, turned
from dask_gemm_mp.product.schedule.records import Chain, Need, Output, Schedule, Update
from dask_gemm_mp.product.schedule.strategy import by_worker, resident_bytes
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ITEMSIZES, ZERO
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
            totals[chain.worker] += 2 * by_inner[:, schedule.tiles_in(*chain.links)].sum(1)
    totals[:, NAN_CHECK.code] = 0
    return totals


def task_count(schedule: Schedule) -> int:
    """Count the tasks of the product itself."""
    handed_on = sum(len(update.parts) for update in schedule.updates if len(update.parts) > 1)
    sums = sum(output.needs_sum for output in schedule.outputs)
    # The audit probes each block, and then gives one verdict.
    audit = 0 if schedule.choice.tolerance is None else schedule.layout.owners.size + 1
    copies = len(schedule.mirrors) + len(schedule.relayed)
    return len(schedule.updates) + handed_on + sums + audit + copies


class _Traffic:
    """The bytes of the panels that tasks pull."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._operands = {}
        for side, matrix in enumerate(schedule.problem.operands):
            if matrix is not None and not schedule.strategy.remade[side]:
                table, layout = turned(matrix, side)
                owners = layout.owners[np.ix_(layout.rows.group_of, layout.cols.group_of)]
                self._operands[side] = table, owners % schedule.problem.machine.workers

    def by_column(self, side: int, need: Need, worker: int) -> Ints:
        """Count the bytes of a need that other workers hold, for each tile column."""
        if side not in self._operands:
            return np.zeros(need.formats.shape[1], np.int64)
        table, owners = self._operands[side]
        rows = list(need.rows)
        sizes = table.bytes[rows] * ((owners[rows] != worker) & (need.formats != ZERO.code))
        if self._schedule.problem.sender:
            stored = table.widest[rows]
            entries = sizes // np.maximum(ITEMSIZES[stored], 1)
            narrowed = entries * ITEMSIZES[formats_sent(need.formats, stored)]
            sizes = np.where(table.ranks[rows] < 0, narrowed, sizes)
        by_column: Ints = sizes.sum(0)
        return by_column

    def by_step(self, update: Update) -> Ints:
        """Count the bytes that an update pulls, by operand and step."""
        needs = enumerate(update.needs)
        by_tile = [self.by_column(side, need, update.worker) for side, need in needs]
        return self._schedule.inner.total(np.array(by_tile), 1)

    def of_addend(self, output: Output) -> int:
        if C not in self._operands:
            return 0
        need = need_of_addend(self._schedule.layout, output.block)
        return int(self.by_column(C, need, output.worker).sum())


def bytes_moved(schedule: Schedule) -> int:
    """Count the bytes that travel: panels, other workers' partial sums, and mirrored blocks."""
    if schedule.problem.machine.workers == 1:
        return 0
    result = schedule.layout.per_block(tile_bytes(schedule.choice.result, schedule.layout.chunks))
    traffic = _Traffic(schedule)
    panels = sum(int(traffic.by_step(update).sum()) for update in schedule.updates)
    panels += sum(map(traffic.of_addend, schedule.outputs))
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
    """Bound the memory of the fullest worker, were nothing spilled: blocks, sums and panels."""
    machine = schedule.problem.machine
    layout = schedule.layout
    result = tile_bytes(schedule.choice.result, layout.chunks)
    held = resident_bytes(schedule.problem, machine, schedule.strategy.out_of_core)
    held += by_worker(layout, result, machine)
    held += _bytes_of_running_updates(schedule)
    held += _extra_bytes_of_sums(schedule, layout.per_block(result))
    if schedule.choice.tolerance is not None:
        # The audit gathers each block times the probe vectors, in float64.
        held += 8 * COUNT * layout.owners.shape[1] * sum(layout.chunks[0])
    return int(held.max()) + _BYTES_PER_KEY * (task_count(schedule) // machine.workers + 1)


def _partial_sum_bytes(schedule: Schedule, output: Output, chain: Chain) -> int:
    row_sizes, _, col_sizes = schedule.problem.sizes
    i, j = (index.ravel() for index in schedule.layout.tiles_of(output.block))
    methods = cubes.part(chain.methods, None, schedule.tiles_in(*chain.links), None)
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
        if not output.needs_sum and len(output.chains[0].links) == 1:
            continue  # Its one update writes the block itself.
        sizes = [_partial_sum_bytes(schedule, output, chain) for chain in output.chains]
        if not schedule.strategy.out_of_core:
            lasting[output.worker] += max(sum(sizes) - block_bytes[output.block], 0)
        for chain, own in zip(output.chains, sizes, strict=True):
            if chain.worker != output.worker:
                lasting[chain.worker] += own
        size = block_bytes[output.block]
        if any(len(chain.links) > 1 for chain in output.chains):
            size = max(size, sum(sizes))
        for worker in {output.worker, *(chain.worker for chain in output.chains)}:
            replaced[worker] += size
            largest[worker] = max(largest[worker], size)
    # A block that is mirrored on another worker also exists twice for a moment.
    for block in _remote_mirrors(schedule):
        lasting[owners[block]] += block_bytes[block]
    for block in schedule.relayed:
        replaced[owners[block]] += block_bytes[block]
        largest[owners[block]] = max(largest[owners[block]], block_bytes[block])
    in_flight = np.maximum((_count_at_once(schedule) + 1) * largest, _RELEASE_LAG)
    return lasting + np.minimum(replaced, in_flight)


def _count_at_once(schedule: Schedule) -> int:
    """Count the updates that may run at once on a worker. Those that use all threads take turns."""
    all_threaded = all(update.threaded for update in schedule.updates)
    return 1 if all_threaded else schedule.problem.machine.threads


def _bytes_of_running_updates(schedule: Schedule) -> Floats:
    """Bound the panels and the scratch of each worker's updates, and the panels that it serves."""
    problem = schedule.problem
    layout = schedule.layout
    traffic = _Traffic(schedule)
    on_gpu = problem.machine.device.kind == "gpu"
    by_update: list[list[float]] = [[] for _ in range(problem.machine.workers)]
    largest_panel = 0
    for update in schedule.updates:
        by_step = traffic.by_step(update)
        both = by_step.sum(0).tolist()
        by_round = [sum(both[step] for step in steps) for steps in update.rounds]
        # A GPU also holds a converted copy of the round that it multiplies.
        window = np.ones(problem.look_ahead + on_gpu)
        addends = [traffic.of_addend(part.output) for part in update.parts if part.finishes]
        blocks = [part.output.block for part in update.parts]
        areas = [layout.rows.lengths[i] * layout.cols.lengths[j] for i, j in blocks]
        # In one round, each block is finished before the next starts.
        summed_at_once = max(areas) if len(update.rounds) == 1 else sum(areas)
        scratch = 0 if schedule.choice.compresses and _is_mostly_factors(update) else summed_at_once
        by_update[update.worker].append(
            np.convolve(by_round, window).max()
            + sum(addends)
            + scratch * schedule.strategy.scratch_size
        )
        largest_panel = max(largest_panel, int(by_step.max()), *addends)
    at_once = _count_at_once(schedule)
    own = np.array([sum(sorted(sizes)[-at_once:]) for sizes in by_update], float)
    total: Floats = own + MOST_SERVED * largest_panel
    return total


def _is_mostly_factors(update: Update) -> bool:
    """Whether most products of `update` multiply factors, so that its sums are mostly factors."""
    return all(np.mean(part.chain.methods == FACTORS.code) > 0.5 for part in update.parts)


def working_set(schedule: Schedule) -> int:
    """Return the bytes that one task must hold at once, however its tiles are grouped."""
    problem = schedule.problem
    rows, _, cols = problem.sizes
    itemsize = 8 if (schedule.choice.result == FLOAT64.code).any() else 4
    one_sum = int(rows.max() * cols.max()) * itemsize
    # A task that adds to an earlier sum, or to C, must leave that as it is.
    sums = 2 if problem.shape[1] > 1 or problem.added is not None else 1
    return int(problem.a.table.bytes.max() + problem.b.table.bytes.max()) + sums * one_sum
