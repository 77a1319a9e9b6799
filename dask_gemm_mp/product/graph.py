"""The last step of a product: a task for each entry of its schedule."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import TaskRef
from dask.typing import Key

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.backend.methods import NAN_CHECK, methods_in
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, handed_on, spans_of, transposed_view
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.check import Budget
from dask_gemm_mp.product.choice.rules import has_named_map, is_exact
from dask_gemm_mp.product.finish import finish
from dask_gemm_mp.product.operands import operands_of
from dask_gemm_mp.product.probe import audit
from dask_gemm_mp.product.problem import A, B, C
from dask_gemm_mp.product.schedule.records import (
    OPENING,
    Output,
    Panel,
    Reads,
    Round,
    Schedule,
    Tiles,
)
from dask_gemm_mp.product.update import Work, update, update_and_finish
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.table import Structure, TileTable


def build(schedule: Schedule, workers: Workers) -> LazyMatrix:
    """The result of a product. Its keys are named after a hash of its schedule."""
    return _Builder(schedule, workers).result()


def count_input_tasks(schedule: Schedule) -> int:
    """The tasks that the graph of a product takes over from its operands."""
    layers: dict[str, Any] = {}
    for side, x in enumerate(operands_of(schedule.problem)):
        if x is not None and (side == C or schedule.problem.alpha):
            for graph in x.recipe.graphs if x.recipe and schedule.remade[side] else [x.graph]:
                layers.update(graph.layers)
    return sum(map(len, layers.values()))


def _passed(*_: object) -> None:
    """A gate or a fetch. Unlike what it waits for, its result costs nothing to send or keep."""


def _together(*refs: TaskRef | None) -> Any:
    """One argument that waits for all `refs`. A list costs as much to build and send as a task."""
    found = [ref for ref in refs if ref is not None]
    return found[0] if len(found) == 1 else listed(found)


class _Builder:
    def __init__(self, schedule: Schedule, workers: Workers) -> None:
        self.schedule, self.operands = schedule, operands_of(schedule.problem)
        problem, choice = schedule.problem, schedule.choice
        self.dtype = FLOAT64.dtype if choice.wide else problem.dtype
        self.exact = is_exact(problem, choice)
        self.may_overflow = (problem.integer_bound or 0) > LARGEST_EXACT
        threads = workers.machine.threads
        chains = sum(threads if c.threaded else 1 for o in schedule.outputs for c in o.chains)
        token, concurrent = token_of(schedule), max(1, min(workers.concurrent, chains))
        self.layer = Layer(token, workers, product=True, concurrent=concurrent)
        self.rows, self.cols = spans_of(schedule.layout)
        self._span = functools.cache(lambda chunks, tiles: Span.of(chunks, [tiles])[0])
        self._steps = functools.cache(self._steps_uncached)
        self._weights = functools.cache(self._weights_uncached)
        self._remade = functools.cache(self._remade_uncached)
        self.in_round: dict[Round, list[TaskRef]] = defaultdict(list)
        # The blocks of one row read the same A, and those of one column the same B.
        self._arguments = functools.cache(self._arguments_uncached)
        #: In rings, the panels that a worker cuts before it starts a round.
        self._cuts: dict[Round, list[TaskRef]] = defaultdict(list)
        add = self._ring_panel if schedule.strategy.rings else self._panel
        self.panels = [add(n, panel) for n, panel in enumerate(schedule.panels)]

    def result(self) -> LazyMatrix:
        schedule, layer, layout = self.schedule, self.layer, self.schedule.layout
        keys = {output.block: self._output(output) for output in schedule.outputs}
        for block in schedule.mirrors:
            key, owner = layer.key("gemm_mirror", *block), schedule.owners[block]
            layer.add(key, owner, transposed_view, TaskRef(keys[block[::-1]]), round=URGENT)
            keys[block] = key
        self._add_gates_and_fetches()
        verdicts = audit(layer, schedule, keys)
        for block in schedule.relayed:
            key, arguments = (
                layer.key("gemm_result", *block),
                (TaskRef(keys[block]), verdicts.get(block)),
            )
            keys[block] = layer.add(
                key, schedule.owners[block], handed_on, *arguments, round=URGENT
            ).key
        choice = schedule.choice
        structure: Structure = "symmetric" if choice.symmetric else "general"
        table = TileTable(
            layout.chunks,
            choice.result,
            tol=choice.tol,
            structure=structure,
            exact=self.exact,
            log_size=choice.log_size,
        )
        table = replace(table, named=has_named_map(schedule.problem))
        if (bound := schedule.problem.integer_bound) is not None:
            table = replace(table, largest_integer=min(bound, LARGEST_EXACT))
        blueprint = Blueprint(table, self.dtype, layout, layer.workers)
        return blueprint.holding(f"gemm-{layer.token}", layer, keys)

    def _add_gates_and_fetches(self) -> None:
        schedule, layer, waits = self.schedule, self.layer, self.in_round
        for worker, numbers in schedule.opening_panels.items():
            waits[worker, OPENING] = [self.panels[n] for n in numbers]
        for when, numbers in schedule.fetches.items():
            # Dask moves data only for a task that is ready to run. An update is not ready before
            # the one that it follows has ended, so this task asks for its panels sooner.
            refs = [self.panels[n] for n in numbers]
            layer.add(layer.key("gemm_fetch", *when), when[0], _passed, *refs, round=URGENT)
            # Dask drops a fetched copy that only one task waits for, so the gate waits for it too.
            gate = schedule.update_gate(*when)
            if gate and gate[1] > max(when[1] - schedule.problem.look_ahead, OPENING):
                waits[gate] += refs
        for panel, ref in zip(
            schedule.panels if schedule.self_paced else (), self.panels, strict=False
        ):
            for worker in panel.consumers:
                # The earlier gate fetches the panel. The later gate waits for it too, or Dask would
                # drop the copy before the update that reads it is ready.
                for lag in {schedule.problem.look_ahead, 1}:
                    waits[worker, panel.round - lag].append(ref)
        if schedule.strategy.rings:
            self._join_ring_gates()
        for when in schedule.gates:
            layer.add(self._gate_key(when), when[0], _passed, *waits[when], round=URGENT)

    def _join_ring_gates(self) -> None:
        """A gate of a ring also tells the workers before it that their panels are taken over."""
        fetching = set()
        for panel, ref in zip(self.schedule.panels, self.panels, strict=True):
            self.in_round[panel.consumers[0], panel.round - 1].append(ref)
            fetching.add((panel.consumers[0], panel.round))
        for (worker, number), gates in self.schedule.ring_gates.items():
            if (worker, number) not in fetching:
                self.in_round[worker, number - 1] += (TaskRef(self._gate_key(g)) for g in gates)

    def _gate_key(self, when: Round) -> Key:
        return self.layer.key("gemm_gate", *when)

    def _gate(self, when: Round | None) -> TaskRef | None:
        return when and TaskRef(self._gate_key(when))

    def _ring_panel(self, number: int, panel: Panel) -> TaskRef:
        """The consumer holds the panel under a key of its own, so Dask frees the sender's copy."""
        schedule, layer, (worker,) = self.schedule, self.layer, panel.consumers
        if panel.follows is None:
            source = self._panel(number, panel)
            self._cuts[panel.owner, max(panel.round - 1, 0)].append(source)
        else:
            source = TaskRef(layer.key("gemm_fetch", panel.follows))
        gates = map(self._gate, schedule.ring_gates.get((worker, panel.round), ()))
        arguments = source, int(panel.follows is not None), *gates
        key = layer.key("gemm_fetch", number)
        return layer.add(key, worker, block_tasks.count_transfers, *arguments, round=URGENT)

    def _panel(self, number: int, panel: Panel) -> TaskRef:
        matrix = self.operands[panel.side]
        assert matrix is not None
        region = Region(*map(self._span, matrix.chunks, (panel.rows, panel.cols)))
        sources = self._arguments(panel.side, panel.blocks)
        gates = listed(map(self._gate, self.schedule.panel_gates(panel)))
        arguments = region, sources, panel.keep, panel.narrow, len(panel.consumers), gates
        key = self.layer.key("gemm_panel", number)
        return self.layer.add(key, panel.owner, block_tasks.panel, *arguments, round=URGENT)

    def _arguments_uncached(self, side: int, reads: Reads) -> Any:
        matrix = self.operands[side]
        assert matrix is not None or not reads
        return listed(
            self.panels[x] if isinstance(x, int) else matrix and matrix.ref(x, self.layer)
            for x in reads
        )

    def _operand(self, side: int, reads: Reads, outer: Span, steps: tuple[Span, ...]) -> Any:
        """The argument by which a task gets an operand's tiles where `outer` crosses `steps`."""
        if not self.schedule.remade[side]:
            return self._arguments(side, reads)
        return self._remade(side, outer, steps)

    def _remade_uncached(self, side: int, outer: Span, steps: tuple[Span, ...]) -> Any:
        matrix = self.operands[side]
        assert matrix is not None
        regions = [Region(span, outer) if side == B else Region(outer, span) for span in steps]
        tasks = [matrix.remake(region, self.layer, standalone=True) for region in regions]
        # In a plain list Dask leaves tasks alone, and the update runs each when it needs its tiles.
        return (
            [functools.partial(task) for task in tasks]
            if matrix.made_alone and side != C
            else listed(tasks)
        )

    def _steps_uncached(self, inner: Tiles) -> tuple[Span, ...]:
        """`inner` in runs that lie in one block of A and one of B, where BLAS can read them.

        A GPU takes long steps whatever the blocks, as it pays more for a call than for a copy.
        """
        problem = self.schedule.problem
        a, b, sizes = problem.a.layout.cols, problem.b.layout.rows, problem.a.table.chunks[1]
        on_gpu = self.layer.workers.device == "gpu"
        longest = problem.block_size.limit if on_gpu else problem.block_size.side
        runs: dict[object, list[list[int]]] = defaultdict(lambda: [[]])
        lengths = Counter[object]()
        for tile in sorted(inner, key=a.places.__getitem__):
            where = on_gpu or (a.places[tile][0], b.places[tile][0])
            if lengths[where] >= longest:
                lengths[where] = 0
                runs[where].append([])
            runs[where][-1].append(tile)
            lengths[where] += sizes[tile]
        return tuple(self._span(sizes, tuple(run)) for own in runs.values() for run in own)

    def _weights_uncached(self, span: Span) -> Floats | float:
        """The weights by which the checks count errors in the rows or columns `span`."""
        tolerance = self.schedule.choice.tolerance
        if tolerance is None or tolerance.log_weights is None:
            return 1.0
        weights: Floats = np.exp2(tolerance.log_weights[span.entries()])
        return weights[:, None]

    def _output(self, output: Output) -> Key:
        schedule, block = self.schedule, output.block
        region = Region(self.rows[block[0]], self.cols[block[1]])
        symmetric = schedule.choice.symmetric and block[0] == block[1]
        codes, problem = region.select(schedule.choice.result), schedule.problem
        per_entry = schedule.choice.tolerance.per_entry if schedule.choice.tolerance else 0.0
        weights = problem.alpha, problem.beta
        spec = Finish(region, codes, self.dtype, *weights, symmetric, self.exact, per_entry)
        spec = replace(spec, may_overflow=self.may_overflow)
        addend = self._operand(C, output.c, region.rows, (region.cols,))
        if not output.needs_sum:
            return self._chain(output, 0, spec, (update_and_finish, spec, addend)).key
        sums = listed(self._chain(output, n, spec, (update,)) for n in range(len(output.chains)))
        key = self.layer.key("gemm_sum", *block)
        self.layer.add(key, output.worker, finish, spec, sums, addend, round=URGENT)
        return key

    def _chain(self, output: Output, index: int, spec: Finish, last: tuple[Any, ...]) -> TaskRef:
        """Add the tasks of a chain. The call of its last one begins with `last`."""
        schedule, chain, block, region = (
            self.schedule,
            output.chains[index],
            output.block,
            spec.region,
        )
        on_diagonal = schedule.choice.symmetric and block[0] == block[1]
        symmetric = on_diagonal and schedule.problem.b_is_a_transposed
        tolerance, budgets = schedule.choice.tolerance, schedule.budgets.get((block, index))
        kinds = {m.task_prefix for m in methods_in(chain.methods) if m is not NAN_CHECK}
        prefix = "gemm_mixed" if len(kinds) > 1 else next(iter(kinds), NAN_CHECK.task_prefix)
        dense_formats, narrow = spec.codes if spec.per_entry else None, self.dtype == np.float32
        if dense_formats is not None and on_diagonal:
            dense_formats = dense_formats * ~np.eye(
                len(dense_formats), dtype=bool
            )  # Factors are not exactly symmetric.
        total: Any = None
        for number, step in enumerate(chain.updates):
            steps, when = self._steps(step.inner), (chain.worker, step.round)
            methods = cubes.part(chain.methods, None, [t for s in steps for t in s.tiles], None)
            budget = None
            if budgets and tolerance:
                weights = self._weights(region.rows), self._weights(region.cols)
                budget = Budget(
                    budgets[number], tolerance.scales[:2], tolerance.log_cutoff, weights
                )
            work = Work(
                region, steps, methods, symmetric, budget, chain.threaded, dense_formats, narrow
            )
            work = replace(work, may_overflow=self.may_overflow)
            head = last if number == len(chain.updates) - 1 else (update,)
            a = self._operand(A, step.a, region.rows, steps)
            b = self._operand(B, step.b, region.cols, steps)
            key = self.layer.key(prefix, *block, index, number)
            arguments = work, a, b, total, self._waits_for(when)
            total = self.layer.add(key, chain.worker, *head, *arguments, round=step.round)
            self.in_round[when].append(total)
        return total  # type: ignore[no-any-return]

    def _waits_for(self, when: Round) -> Any:
        """The gate of an update and, for the first of a round, what else must stay in the graph."""
        (worker, number), schedule = when, self.schedule
        last = schedule.update_gate(*when)
        # With one thread, a panel that is not cut before an update would wait until its end.
        cuts = self._cuts.get(when, []) if schedule.problem.machine.threads == 1 else []
        if self.in_round[when]:
            return _together(self._gate(last), *cuts)
        fetch = TaskRef(self.layer.key("gemm_fetch", *when)) if when in schedule.fetches else None
        if number < schedule.rounds[worker][-1]:
            return _together(self._gate(last), fetch, *cuts)
        # One late task keeps all of a worker's gates. If another worker dies, the panels that the
        # two shared can then be made again without redoing this one's rounds.
        earlier = [(worker, n) for n in schedule.rounds[worker] if last and n <= last[1]]
        kept = (self._gate(gate) for gate in earlier if gate in schedule.gates)
        return _together(self._gate(last), fetch, *cuts, *kept)
