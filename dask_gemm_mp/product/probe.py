"""Step 2 of a product under ``tol``: measure the operands with a few random vectors Ω.

A(BΩ) and CΩ cost far less than the product, and give the norm of the exact result. The same pass
measures the norm of each tile that is not known yet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from dask_gemm_mp.backend import probes
from dask_gemm_mp.matrix.blockwise import new_layer, per_tile, run, visit
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.tile_fingerprints import fingerprint_tiles
from dask_gemm_mp.matrix.unchanged import may_change, unchanged
from dask_gemm_mp.product.choice.error_model import Probed, scale_for
from dask_gemm_mp.product.operands import operands_of, substitute
from dask_gemm_mp.product.problem import A, B, C, Problem
from dask_gemm_mp.product.schedule.strategy import fits_in_core
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.placement import BlockId

Operands = Sequence[LazyMatrix | None]


def probe(problem: Problem) -> tuple[Problem, Probed]:
    """Compute the tile norms, A(BΩ) and CΩ. This blocks.

    It also returns a problem whose operands are sure to keep the values that were probed.
    """
    operands = operands_of(problem)
    by_name = {x.name: x for x in _operands_read(problem, operands).values()}
    if fits_in_core(problem):
        by_name = {name: materialize(x, "costly") for name, x in by_name.items()}
    known = [None if x is None else x.table.norms for x in operands]
    first = _Pass(problem, substitute(operands, by_name), known)
    probed = first.run()
    for matrix, fingerprints in first.fingerprints():
        by_name[matrix.name] = unchanged(matrix, fingerprints, problem.tol or 0.0)
    operands = substitute(operands, by_name)
    if probed.scales != tuple(map(scale_for, probed.norms)):
        # The norms show that the probes have left float64's range, so they are taken again.
        probed = _Pass(problem, operands, probed.norms).run()
    return problem.with_operands(*operands), probed


def probe_scrambled(problem: Problem, probed: Probed) -> Probed:
    """Also measure A(BΩ) with random signs on the entries of BΩ, so that nothing cancels in it.

    That is the size of the terms that float64 rounds. Tile norms overstate it by orders of
    magnitude where large columns of A meet small rows of B, as in (AD)(D⁻¹B) for a change of units
    D. Without this, such a product would warn that it cannot meet a ``tol`` that it does meet. Only
    a product that is about to warn pays for the pass.
    """
    again = _Pass(problem, operands_of(problem), probed.norms, scramble=True).run()
    return replace(probed, scrambled=again.product)


def _operands_read(problem: Problem, operands: Operands) -> dict[int, LazyMatrix]:
    """Return the operands whose weight, α or β, is not zero."""
    weights = {A: problem.alpha, B: problem.alpha, C: problem.beta}
    return {side: x for side, x in enumerate(operands) if x is not None and weights[side]}


class _Pass:
    """One graph that multiplies the operands by Ω, and measures the norms that are not `known`."""

    def __init__(
        self,
        problem: Problem,
        operands: Operands,
        known: Sequence[Floats | None],
        scramble: bool = False,
    ) -> None:
        self._problem = problem
        self._known = known
        self._scramble = scramble
        self._scales = scale_for(known[A]), scale_for(known[B]), scale_for(known[C])
        read = _operands_read(problem, operands)
        # B comes first, as the tasks of A read BΩ.
        self._read = {side: read[side] for side in (B, A, C) if side in read}
        #: By a matrix's name, the operand that measures its norms. One used twice is measured once.
        self._measurer: dict[str, int] = {}
        for side, matrix in self._read.items():
            if known[side] is None:
                self._measurer.setdefault(matrix.name, side)
        #: The tasks to run, and then their results, by ("rows" or "norms", operand, part).
        self._wanted: dict[tuple[str, int, Any], TaskRef] = {}
        self._results: dict[tuple[str, int, Any], Any] = {}
        #: For each tile of a measured operand, its norm or a fingerprint that starts with that.
        self._measured: dict[int, Floats] = {}

    def run(self) -> Probed:
        """Run the graph, and put its results together."""
        if self._read:
            layer = new_layer(next(iter(self._read.values())))
            self._add_tasks(layer)
            self._results |= run(layer, self._wanted)
        for side in self._measurer.values():
            self._measured[side] = per_tile(self._read[side], self._results_of("norms", side))
        # A Gram matrix has one more column, with its diagonal.
        product, squares = np.hsplit(self._join_rows(A), [probes.COUNT])
        return Probed(
            product=product,
            addend=self._join_rows(C),
            scales=self._scales,
            norms=(self._norms(A), self._norms(B), self._norms(C)),
            diagonal=squares[:, 0] if squares.size else None,
        )

    def fingerprints(self) -> list[tuple[LazyMatrix, Floats]]:
        """List each operand that may change, with the fingerprints that `run` took of its tiles."""
        return [(self._read[side], x) for side, x in self._measured.items() if x.ndim == 3]

    def _add_tasks(self, layer: Layer) -> None:
        b_omega: list[TaskRef] = []
        for side in self._read:
            if side == B:
                b_omega = self._add_operand(layer, B, None)
                continue
            if side == A:
                groups = self._read[B].layout.rows.groups
                by_tile = {
                    t: ref for ref, tiles in zip(b_omega, groups, strict=True) for t in tiles
                }
                rows = self._add_operand(layer, A, by_tile)
            elif self._c_repeats_b():
                rows = b_omega
            else:
                rows = self._add_operand(layer, C, None)
            self._wanted.update((("rows", side, i), ref) for i, ref in enumerate(rows))

    def _c_repeats_b(self) -> bool:
        """Whether CΩ is BΩ, as in 2P − P² and in Newton's iterations, and C needs no tasks."""
        if B not in self._read or C in self._measurer.values():
            return False
        return self._read[B].token == self._read[C].token and self._scales[B] == self._scales[C]

    def _add_operand(
        self, layer: Layer, side: int, right: Mapping[int, TaskRef] | None
    ) -> list[TaskRef]:
        """Multiply an operand by Ω, and return the task that sums each row of its blocks.

        For A, `right` takes the place of Ω. It has the task that holds each tile row of BΩ.
        """
        matrix = self._read[side]
        name = "abc"[side]
        is_gram = side == A and self._problem.is_gram
        measure = self._choose_measure(side)
        by_block = _probe_blocks(
            layer,
            name,
            matrix,
            multiply=probes.probe_with_squares if is_gram else probes.probe,
            with_norms=measure,
            scale=self._scales[side],
            right=right,
            remake=not fits_in_core(self._problem),
        )
        scramble = self._scramble and side == B
        sums = []
        for i in range(len(matrix.layout.rows.groups)):
            row = ((i, j) for j in range(len(matrix.layout.cols.groups)))
            parts = make_task_list(by_block[block] for block in row if block in by_block)
            key = layer.key(f"probe_sum_{name}", i)
            sums.append(layer.add(key, None, _sum, parts, scramble, round=URGENT))
        if measure is None:
            return sums
        for block in matrix.layout.blocks():
            if block in by_block:
                key = layer.key(f"norms_{name}", *block)
                norms = layer.add(key, None, getitem, by_block[block], 1, round=URGENT)
                self._wanted["norms", side, block] = norms
            else:
                # A zero block has no task, so it is measured here.
                self._results["norms", side, block] = measure(Block(matrix.region(block), {}))
        return sums

    def _choose_measure(self, side: int) -> Callable[[Block], Floats] | None:
        """Return the function that measures an operand's tiles, if it is to measure them."""
        if side not in self._measurer.values():
            return None
        matrix = self._read[side]
        if may_change(matrix):
            return partial(fingerprint_tiles, transposed=matrix.transposed)
        return probes.tile_norms

    def _results_of(self, kind: str, side: int) -> dict[Any, Any]:
        return {key[2]: value for key, value in self._results.items() if key[:2] == (kind, side)}

    def _join_rows(self, side: int) -> Floats:
        """Return A(BΩ) or CΩ whole. It is zero if the operand is not read."""
        parts = list(self._results_of("rows", side).values())
        length = self._problem.a.table.shape[0]
        return probes.join_rows(parts, length) if parts else np.zeros((length, probes.COUNT))

    def _norms(self, side: int) -> Floats | None:
        if self._known[side] is not None or side not in self._read:
            return self._known[side]
        matrix = self._read[side]
        measurer = self._measurer[matrix.name]
        norms = np.atleast_3d(self._measured[measurer])[..., 0]
        return norms if self._read[measurer].transposed == matrix.transposed else norms.T


def _probe_blocks(
    layer: Layer,
    name: str,
    matrix: LazyMatrix,
    multiply: probes.Multiply,
    with_norms: Callable[[Block], Floats] | None,
    scale: int,
    right: Mapping[int, TaskRef] | None,
    remake: bool,
) -> dict[BlockId, TaskRef]:
    """Add the tasks that probe the blocks of `matrix`, and return them by block.

    A zero block gets none. A row of zero blocks keeps one, so that its sum has the right shape.
    """
    layout = matrix.layout

    def vectors_for(*blocks: BlockId) -> Any:
        if not right:
            return right
        tiles = (t for block in blocks for t in layout.cols.groups[block[1]])
        return make_task_list({right[t].key: right[t] for t in tiles}.values())

    def call(block: BlockId) -> tuple[Any, ...]:
        return probes.probe_with_norms, multiply, with_norms, scale, vectors_for(block)

    needed = layout.per_block(matrix.table.widest != ZERO.code) > 0
    needed[:, 0] |= ~needed.any(1)
    if with_norms or remake or not matrix.is_held:
        visited = visit(matrix, layer, f"probe_{name}", call, remake=remake)
        return {block: ref for block, ref in visited.items() if needed[block]}

    # Held blocks with known norms are so little work that an owner's row of them shares a task.
    by_row_and_owner = defaultdict(list)
    for block in layout.blocks():
        if needed[block]:
            by_row_and_owner[block[0], int(layout.owners[block])].append(block)
    tasks = {}
    for (_, owner), own in by_row_and_owner.items():
        tasks[own[0]] = layer.add(
            layer.key(f"probe_{name}", *own[0]),
            owner,
            _probe_row,
            make_task_list(matrix.ref(block, layer) for block in own),
            multiply,
            scale,
            vectors_for(*own),
            round=URGENT,
            workers=matrix.workers,
        )
    return tasks


def _probe_row(
    blocks: list[Block], multiply: probes.Multiply, scale: int, x: Any
) -> tuple[probes.Rows, None]:
    return probes.add_rows([multiply(block, scale, x) for block in blocks]), None


def _sum(parts: list[Any], scramble: bool) -> probes.Rows:
    span, values = probes.add_rows([rows for rows, _ in parts])
    if scramble:
        values = values * np.sign(probes.vectors(span, probes.SIGN_SEED))
    return span, values
