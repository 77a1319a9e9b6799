"""Step 5 of a product: a Dask task for each entry of its schedule.

`schedule.records` explains the updates that become tasks here.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.backend.methods import NAN_CHECK, methods_in
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, hand_on, spans_of, transposed_view
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.audit import add_audit
from dask_gemm_mp.product.check import Budget
from dask_gemm_mp.product.choice.rules import has_named_map, is_exact
from dask_gemm_mp.product.operands import operands_of
from dask_gemm_mp.product.problem import A, B, C
from dask_gemm_mp.product.reader import Reader
from dask_gemm_mp.product.rounds import Rounds, Target, pick, run_sum, run_update
from dask_gemm_mp.product.schedule.needs import need_of_addend
from dask_gemm_mp.product.schedule.records import Output, Part, Schedule, Update
from dask_gemm_mp.product.update import Work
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
        recipe = matrix.recipe if schedule.strategy.remade[side] else None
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
    wanted = sum(threads if update.threaded else 1 for update in schedule.updates)
    return max(1, min(workers.concurrent, wanted))


def _task_prefix(update: Update) -> str:
    """Name an update after its kind of method, so that the dashboard tells them apart."""
    methods = methods_in(np.concatenate([part.chain.methods.ravel() for part in update.parts]))
    prefixes = {method.task_prefix for method in methods if method is not NAN_CHECK}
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
        self.steps = Span.of(schedule.inner.chunks, schedule.inner.groups)
        self.readers = {
            side: Reader(matrix.T if side == B else matrix, self.layer, schedule.strategy, side)
            for side, matrix in enumerate(self.operands)
            if matrix is not None
        }
        #: The latest task of each chain, by its block and number.
        self.sums: dict[tuple[BlockId, int], TaskRef] = {}
        # Many tasks take the same arguments. Making each once also keeps the pickled graph small.
        self._weights = functools.cache(self._make_weights)
        self._spans = functools.cache(lambda steps: tuple(self.steps[step] for step in steps))
        self._spec = functools.cache(self._make_spec)

    def build(self) -> LazyMatrix:
        schedule = self.schedule
        for number, update in enumerate(schedule.updates):
            self._add_update(number, update)
        keys = {output.block: self._add_sum(output) for output in schedule.outputs}
        for block in schedule.mirrors:
            keys[block] = self._add_mirror(block, keys[block[::-1]])

        verdicts = add_audit(self.layer, schedule, keys)
        for block in schedule.relayed:
            keys[block] = self._add_relay(block, keys[block], verdicts.get(block))

        table = _result_table(schedule, self.exact)
        blueprint = Blueprint(table, self.dtype, schedule.layout, self.layer.workers)
        return blueprint.holding(f"gemm-{self.layer.token}", self.layer, keys)

    def _make_spec(self, block: BlockId) -> Finish:
        problem = self.schedule.problem
        choice = self.schedule.choice
        i, j = block
        region = Region(self.rows[i], self.cols[j])
        return Finish(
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

    def _add_update(self, number: int, update: Update) -> None:
        """Add an update, and if it has several parts, a task that hands each on."""
        worker = update.worker
        first = update.parts[0]
        key = self.layer.key(
            _task_prefix(update), *first.output.block, first.chain_number, first.link
        )
        steps = [self._spans(own) for own in update.rounds]
        rounds = Rounds(str(key), steps, self.schedule.problem.look_ahead, update.threaded)
        pulled: set[Key] = set()
        targets = make_task_list(self._make_target(part, pulled) for part in update.parts)
        region = self._spec(first.output.block).region
        all_steps = [step for own in steps for step in own]
        a = self.readers[A].source(update.needs[A], worker, pulled, region.rows, all_steps)
        b = self.readers[B].source(update.needs[B], worker, pulled, region.cols, all_steps)
        result = self.layer.add(
            key, worker, run_update, rounds, targets, a, b, round=number, pulled=pulled
        )
        for position, part in enumerate(update.parts):
            chain = part.output.block, part.chain_number
            self.sums[chain] = result
            if len(update.parts) > 1:
                own = self.layer.key("gemm_block", *part.output.block, part.chain_number)
                self.sums[chain] = self.layer.add(own, worker, pick, result, position, round=URGENT)

    def _make_target(self, part: Part, pulled: set[Key]) -> Task:
        block = part.output.block
        spec = self._spec(block)
        methods = part.chain.methods
        if methods.shape[1] > 1:
            methods = methods.take(self.schedule.tiles_in(part.steps), 1)
        work = Work(
            region=spec.region,
            steps=self._spans(part.steps),
            methods=methods,
            symmetric=spec.symmetric and self.schedule.problem.b_is_a_transposed,
            budget=self._make_budget(block, part.chain_number, part.link, spec.region),
            dense_formats=_formats_to_beat(spec),
            narrow=self.dtype == np.float32,
            may_overflow=self.may_overflow,
        )
        earlier = self.sums.get((block, part.chain_number))
        if not part.finishes:
            return Task(None, Target, work, None, None, earlier)
        return Task(None, Target, work, spec, self._read_addend(part.output, pulled), earlier)

    def _read_addend(self, output: Output, pulled: set[Key]) -> Task | None:
        if C not in self.readers:
            return None
        need = need_of_addend(self.schedule.layout, output.block)
        region = self._spec(output.block).region
        return self.readers[C].source(need, output.worker, pulled, region.rows, [region.cols])

    def _add_sum(self, output: Output) -> Key:
        """Return the key of a finished block. If no update finishes it, add a task that does."""
        block = output.block
        if not output.needs_sum:
            return self.sums[block, 0].key
        key = self.layer.key("gemm_sum", *block)
        partials = make_task_list(self.sums[block, n] for n in range(len(output.chains)))
        pulled: set[Key] = set()
        call = run_sum, str(key), self._spec(block), partials, self._read_addend(output, pulled)
        self.layer.add(key, output.worker, *call, round=URGENT, pulled=pulled)
        return key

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
