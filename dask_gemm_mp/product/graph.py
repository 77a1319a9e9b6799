"""Step 5 of a product: a Dask task for each entry of its schedule.

`schedule.records` explains the updates, panels, gates and fetches that become tasks here.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from dask.task_spec import TaskRef
from dask.typing import Key

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.backend.methods import NAN_CHECK, methods_in
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, hand_on, spans_of, transposed_view
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.audit import add_audit
from dask_gemm_mp.product.check import Budget
from dask_gemm_mp.product.choice.rules import has_named_map, is_exact
from dask_gemm_mp.product.finish import finish
from dask_gemm_mp.product.operands import operands_of
from dask_gemm_mp.product.problem import A, B, C
from dask_gemm_mp.product.schedule.records import (
    OPENING,
    Chain,
    Output,
    Panel,
    Reads,
    Round,
    Schedule,
    Tiles,
)
from dask_gemm_mp.product.update import Work, update, update_and_finish
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes
from dask_gemm_mp.tile.placement import BlockId
from dask_gemm_mp.tile.table import TileTable


def build(schedule: Schedule, workers: Workers) -> LazyMatrix:
    """Build the lazy result of a product. Its keys are named after a hash of its schedule."""
    return _Builder(schedule, workers).build()


def count_input_tasks(schedule: Schedule) -> int:
    """Count the tasks that the graph of a product takes over from its operands."""
    layers: dict[str, Any] = {}
    for side, matrix in enumerate(operands_of(schedule.problem)):
        if matrix is None or (side != C and not schedule.problem.alpha):
            continue
        recipe = matrix.recipe if schedule.remade[side] else None
        for graph in recipe.graphs if recipe else [matrix.graph]:
            layers.update(graph.layers)
    return sum(map(len, layers.values()))


def _result_dtype(schedule: Schedule) -> np.dtype[Any]:
    """Return float64 if a tile of the result has that format, and else the operands' dtype."""
    if (schedule.choice.result == FLOAT64.code).any():
        return FLOAT64.dtype
    return schedule.problem.dtype


def _result_table(schedule: Schedule, exact: bool) -> TileTable:
    """Describe the tiles of the result."""
    choice = schedule.choice
    largest_integer = schedule.problem.integer_bound
    if largest_integer is not None:
        largest_integer = min(largest_integer, LARGEST_EXACT)
    return TileTable(
        schedule.layout.chunks,
        choice.result,
        tol=choice.tol,
        structure="symmetric" if choice.symmetric else "general",
        exact=exact,
        log_size=choice.log_size,
        named=has_named_map(schedule.problem),
        largest_integer=largest_integer,
    )


def _count_concurrent_tasks(schedule: Schedule, workers: Workers) -> int:
    """Count the threads that the product can keep busy, among which BLAS shares the cores."""
    threads = workers.machine.threads
    wanted = sum(threads if chain.threaded else 1 for chain in schedule.chains)
    return max(1, min(workers.concurrent, wanted))


def _task_prefix(chain: Chain) -> str:
    """Name a chain's tasks after their kind of method, so that the dashboard tells them apart."""
    prefixes = {m.task_prefix for m in methods_in(chain.methods) if m is not NAN_CHECK}
    if len(prefixes) > 1:
        return "gemm_mixed"
    return next(iter(prefixes), NAN_CHECK.task_prefix)


def _formats_to_beat(spec: Finish) -> Codes | None:
    """Return `Work.dense_formats`: the format that each tile's factors must be smaller than."""
    if not spec.per_entry:
        return None
    if not spec.symmetric:
        return spec.codes
    # Factors are not exactly symmetric, so the tiles on the diagonal stay dense.
    codes = spec.codes.copy()
    np.fill_diagonal(codes, ZERO.code)
    return codes


def _wait(*_: object) -> None:
    """Do nothing. Gates and fetches run this, so their results cost nothing to send or keep."""


def _join_refs(*refs: TaskRef | None) -> Any:
    """Make one argument that waits for all `refs`.

    A single one goes without a list, because a list costs as much to build and send as a task.
    """
    found = [ref for ref in refs if ref is not None]
    return found[0] if len(found) == 1 else make_task_list(found)


class _Builder:
    """The Dask layer of one product, while its tasks are being added."""

    def __init__(self, schedule: Schedule, workers: Workers) -> None:
        self.schedule = schedule
        self.operands = operands_of(schedule.problem)
        self.dtype = _result_dtype(schedule)
        self.exact = is_exact(schedule.problem, schedule.choice)
        self.may_overflow = (schedule.problem.integer_bound or 0) > LARGEST_EXACT
        concurrent = _count_concurrent_tasks(schedule, workers)
        self.layer = Layer(token_of(schedule), workers, product=True, concurrent=concurrent)
        self.rows, self.cols = spans_of(schedule.layout)

        #: The task that holds each panel, by the panel's number.
        self.panels: list[TaskRef] = []
        #: The tasks that the gate of each round waits for.
        self._gate_inputs: dict[Round, list[TaskRef]] = defaultdict(list)
        #: In rings, the panels that a worker cuts from its own blocks before it starts a round.
        self._cuts: dict[Round, list[TaskRef]] = defaultdict(list)

        # Many tasks take the same arguments: the blocks of one row read the same A, for example.
        # These caches make each argument once, which also keeps the pickled graph small.
        self._span = functools.cache(lambda chunks, tiles: Span.of(chunks, [tiles])[0])
        self._steps = functools.cache(self._split_into_steps)
        self._weights = functools.cache(self._make_weights)
        self._refs = functools.cache(self._make_refs)
        self._recipe_tasks = functools.cache(self._make_recipe_tasks)

    def build(self) -> LazyMatrix:
        schedule = self.schedule
        add_panel = self._add_ring_panel if schedule.strategy.rings else self._add_panel
        self.panels = [add_panel(number, panel) for number, panel in enumerate(schedule.panels)]
        keys = {output.block: self._add_output(output) for output in schedule.outputs}
        for block in schedule.mirrors:
            keys[block] = self._add_mirror(block, keys[block[::-1]])
        self._add_fetches()
        self._add_gates()
        verdicts = add_audit(self.layer, schedule, keys)
        for block in schedule.relayed:
            keys[block] = self._add_relay(block, keys[block], verdicts.get(block))
        table = _result_table(schedule, self.exact)
        blueprint = Blueprint(table, self.dtype, schedule.layout, self.layer.workers)
        return blueprint.holding(f"gemm-{self.layer.token}", self.layer, keys)

    # The blocks of the result

    def _add_output(self, output: Output) -> Key:
        """Add the tasks that compute one block, and return the key of the finished block."""
        problem = self.schedule.problem
        choice = self.schedule.choice
        i, j = output.block
        region = Region(self.rows[i], self.cols[j])
        spec = Finish(
            region=region,
            codes=region.select(choice.result),
            dtype=self.dtype,
            alpha=problem.alpha,
            beta=problem.beta,
            symmetric=choice.symmetric and i == j,
            exact=self.exact,
            per_entry=choice.tolerance.per_entry if choice.tolerance else 0.0,
            may_overflow=self.may_overflow,
        )
        addend = self._operand(C, output.c, region.rows, (region.cols,))
        if not output.needs_sum:
            return self._add_chain(output, 0, spec, addend).key
        sums = make_task_list(
            self._add_chain(output, n, spec, addend) for n in range(len(output.chains))
        )
        key = self.layer.key("gemm_sum", i, j)
        self.layer.add(key, output.worker, finish, spec, sums, addend, round=URGENT)
        return key

    def _add_chain(self, output: Output, index: int, spec: Finish, addend: Any) -> TaskRef:
        """Add the updates of one chain, and return the last.

        If no sum task follows, the last update also finishes the block and adds C's `addend`.
        """
        chain = output.chains[index]
        region = spec.region
        prefix = _task_prefix(chain)
        dense_formats = _formats_to_beat(spec)
        partial_sum: TaskRef | None = None
        for number, entry in enumerate(chain.updates):
            steps = self._steps(entry.inner)
            inner_tiles = [tile for step in steps for tile in step.tiles]
            work = Work(
                region=region,
                steps=steps,
                methods=cubes.part(chain.methods, None, inner_tiles, None),
                symmetric=spec.symmetric and self.schedule.problem.b_is_a_transposed,
                budget=self._make_budget(output.block, index, number, region),
                threaded=chain.threaded,
                dense_formats=dense_formats,
                narrow=self.dtype == np.float32,
                may_overflow=self.may_overflow,
            )
            a = self._operand(A, entry.a, region.rows, steps)
            b = self._operand(B, entry.b, region.cols, steps)
            when = (chain.worker, entry.round)
            inputs = (work, a, b, partial_sum, self._waits_for(when))
            finishes = number == len(chain.updates) - 1 and not output.needs_sum
            call: tuple[Any, ...] = (update_and_finish, spec, addend) if finishes else (update,)
            key = self.layer.key(prefix, *output.block, index, number)
            partial_sum = self.layer.add(key, chain.worker, *call, *inputs, round=entry.round)
            self._gate_inputs[when].append(partial_sum)
        assert partial_sum is not None
        return partial_sum

    def _make_budget(
        self, block: BlockId, chain: int, number: int, region: Region
    ) -> Budget | None:
        """Return the error that a chain may have after its update `number`, if it is checked."""
        tolerance = self.schedule.choice.tolerance
        errors = self.schedule.budgets.get((block, chain))
        if not errors or tolerance is None:
            return None
        weights = self._weights(region.rows), self._weights(region.cols)
        return Budget(errors[number], tolerance.scales[:2], tolerance.log_cutoff, weights)

    def _make_weights(self, span: Span) -> Floats | float:
        """Return the weights by which the checks count errors in the rows or columns `span`."""
        tolerance = self.schedule.choice.tolerance
        if tolerance is None or tolerance.log_weights is None:
            return 1.0
        weights: Floats = np.exp2(tolerance.log_weights[span.entries()])
        return weights[:, None]

    def _split_into_steps(self, inner: Tiles) -> tuple[Span, ...]:
        """Split `inner` into runs within one block of A and one of B, which BLAS reads in place.

        A GPU takes long steps whatever the blocks, as it pays more for a call than for a copy.
        """
        problem = self.schedule.problem
        in_a = problem.a.layout.cols.places
        in_b = problem.b.layout.rows.places
        sizes = problem.a.table.chunks[1]
        on_gpu = self.layer.workers.device == "gpu"
        longest = problem.block_size.limit if on_gpu else problem.block_size.side
        runs: dict[object, list[list[int]]] = defaultdict(lambda: [[]])
        lengths = Counter[object]()
        for tile in sorted(inner, key=in_a.__getitem__):
            blocks = None if on_gpu else (in_a[tile][0], in_b[tile][0])
            if lengths[blocks] >= longest:
                lengths[blocks] = 0
                runs[blocks].append([])
            runs[blocks][-1].append(tile)
            lengths[blocks] += sizes[tile]
        return tuple(self._span(sizes, tuple(run)) for own in runs.values() for run in own)

    def _add_mirror(self, block: BlockId, source: Key) -> Key:
        """Add a block of a symmetric result as the transpose of the computed block `source`."""
        key = self.layer.key("gemm_mirror", *block)
        owner = self.schedule.owners[block]
        self.layer.add(key, owner, transposed_view, TaskRef(source), round=URGENT)
        return key

    def _add_relay(self, block: BlockId, source: Key, verdict: TaskRef | None) -> Key:
        """Hand a block on under a key that no other task reads, after the audit if it must wait."""
        key = self.layer.key("gemm_result", *block)
        owner = self.schedule.owners[block]
        self.layer.add(key, owner, hand_on, TaskRef(source), verdict, round=URGENT)
        return key

    # How tasks get their operands

    def _matrix(self, side: int) -> LazyMatrix:
        matrix = self.operands[side]
        assert matrix is not None
        return matrix

    def _operand(self, side: int, reads: Reads, outer: Span, steps: tuple[Span, ...]) -> Any:
        """Return the argument that gives a task an operand's tiles where `outer` meets `steps`."""
        if self.schedule.remade[side]:
            return self._recipe_tasks(side, outer, steps)
        return self._refs(side, reads)

    def _make_refs(self, side: int, reads: Reads) -> Any:
        """List the panels and the local blocks that `reads` names."""
        return make_task_list(
            self.panels[read] if isinstance(read, int) else self._matrix(side).ref(read, self.layer)
            for read in reads
        )

    def _make_recipe_tasks(self, side: int, outer: Span, steps: tuple[Span, ...]) -> Any:
        """List, for each step, a nested task that makes the operand's tiles from its recipe."""
        matrix = self._matrix(side)
        regions = [Region(span, outer) if side == B else Region(outer, span) for span in steps]
        tasks = [matrix.remake(region, self.layer, standalone=True) for region in regions]
        if matrix.made_alone and side != C:
            # Dask does not run these, so the update can call each just when it needs those tiles.
            return [functools.partial(task) for task in tasks]
        return make_task_list(tasks)

    def _add_panel(self, number: int, panel: Panel) -> TaskRef:
        """Add the task that cuts a panel from its owner's blocks."""
        row_sizes, col_sizes = self._matrix(panel.side).chunks
        return self.layer.add(
            self.layer.key("gemm_panel", number),
            panel.owner,
            block_tasks.panel,
            Region(self._span(row_sizes, panel.rows), self._span(col_sizes, panel.cols)),
            self._refs(panel.side, panel.blocks),
            panel.keep,
            panel.narrow,
            len(panel.consumers),
            make_task_list(map(self._gate, self.schedule.panel_gates(panel))),
            round=URGENT,
        )

    def _add_ring_panel(self, number: int, panel: Panel) -> TaskRef:
        """Add the task that brings a panel to the next worker of its ring.

        That worker holds the panel under a key of its own, so Dask frees the sender's copy.
        """
        (worker,) = panel.consumers
        if panel.follows is None:
            source = self._add_panel(number, panel)
            self._cuts[panel.owner, max(panel.round - 1, 0)].append(source)
            transfers = 0  # The task that cuts the panel has counted this one.
        else:
            source = TaskRef(self.layer.key("gemm_fetch", panel.follows))
            transfers = 1
        gates = map(self._gate, self.schedule.ring_gates.get((worker, panel.round), ()))
        key = self.layer.key("gemm_fetch", number)
        return self.layer.add(
            key, worker, block_tasks.count_transfers, source, transfers, *gates, round=URGENT
        )

    # The tasks that pace the rounds

    def _gate_key(self, when: Round) -> Key:
        return self.layer.key("gemm_gate", *when)

    def _gate(self, when: Round) -> TaskRef:
        return TaskRef(self._gate_key(when))

    def _add_fetches(self) -> None:
        """Add the tasks that bring a round's panels to a worker that is busy with an earlier one.

        Dask moves data only for a task that is ready to run, and an update is not ready before the
        one that it follows has ended. A fetch waits for the panels alone, so it is ready sooner.
        """
        schedule = self.schedule
        for (worker, number), panel_numbers in schedule.fetches.items():
            refs = [self.panels[n] for n in panel_numbers]
            key = self.layer.key("gemm_fetch", worker, number)
            self.layer.add(key, worker, _wait, *refs, round=URGENT)
            # Dask drops a fetched copy that only one task waits for, so the gate waits for it too.
            gate = schedule.update_gate(worker, number)
            if gate and gate[1] > max(number - schedule.problem.look_ahead, OPENING):
                self._gate_inputs[gate] += refs

    def _add_gates(self) -> None:
        """Add the tasks that mark the end of each round. The updates must have been added."""
        schedule = self.schedule
        for worker, panel_numbers in schedule.opening_panels.items():
            self._gate_inputs[worker, OPENING] = [self.panels[n] for n in panel_numbers]
        if schedule.self_paced:
            self._make_gates_fetch()
        if schedule.strategy.rings:
            self._link_ring_gates()
        for when in schedule.gates:
            worker, _ = when
            inputs = self._gate_inputs[when]
            self.layer.add(self._gate_key(when), worker, _wait, *inputs, round=URGENT)

    def _make_gates_fetch(self) -> None:
        """On a self-paced grid, make each worker's gates wait for its later panels.

        The gate `look_ahead` rounds before a panel's round fetches it. The gate just before that
        round waits for it too, or Dask would drop the copy before its update is ready.
        """
        lags = {self.schedule.problem.look_ahead, 1}
        for panel, ref in zip(self.schedule.panels, self.panels, strict=True):
            for worker in panel.consumers:
                for lag in lags:
                    self._gate_inputs[worker, panel.round - lag].append(ref)

    def _link_ring_gates(self) -> None:
        """Make each gate of a ring wait for the next round's panels.

        The gate then also tells the workers before it that their panels have been taken over.
        """
        fetching = set()
        for panel, ref in zip(self.schedule.panels, self.panels, strict=True):
            (worker,) = panel.consumers
            self._gate_inputs[worker, panel.round - 1].append(ref)
            fetching.add((worker, panel.round))
        # Where a worker fetches nothing for a round, its gate waits in place of the fetch.
        for (worker, number), gates in self.schedule.ring_gates.items():
            if (worker, number) not in fetching:
                self._gate_inputs[worker, number - 1] += map(self._gate, gates)

    def _waits_for(self, when: Round) -> Any:
        """Return the argument by which an update of this round waits for its turn.

        The first update of a round also names the tasks that nothing else keeps in the graph.
        """
        schedule = self.schedule
        worker, number = when
        last_gate = schedule.update_gate(worker, number)
        gate = None if last_gate is None else self._gate(last_gate)
        # With one thread, a panel that is not cut before an update would wait until its end.
        cuts = self._cuts.get(when, []) if schedule.problem.machine.threads == 1 else []
        is_first_of_round = not self._gate_inputs[when]
        if not is_first_of_round:
            return _join_refs(gate, *cuts)
        fetch = TaskRef(self.layer.key("gemm_fetch", *when)) if when in schedule.fetches else None
        if number < schedule.rounds[worker][-1] or last_gate is None:
            return _join_refs(gate, fetch, *cuts)
        # One late task keeps all of a worker's gates. If another worker dies, the panels that the
        # two shared can then be made again without redoing this one's rounds.
        earlier = [(worker, n) for n in schedule.rounds[worker] if n <= last_gate[1]]
        kept = [self._gate(own) for own in earlier if own in schedule.gates]
        return _join_refs(gate, fetch, *cuts, *kept)
