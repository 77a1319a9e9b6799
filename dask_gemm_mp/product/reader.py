"""The argument by which a task of a product reads an operand. `sources` has what it becomes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.schedule.records import Need
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.product.sources import FromBlocks, FromRecipe, Scales, Stored
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.placement import BlockId, Layout


class Reader:
    """Makes those arguments for one operand, turned so that its inner tiles are columns."""

    def __init__(self, matrix: LazyMatrix, layer: Layer, strategy: Strategy, side: int) -> None:
        self._matrix = matrix
        self._layer = layer
        self._remade = strategy.remade[side]
        self._out_of_core = strategy.out_of_core
        scales = None
        as_stored = matrix.T if matrix.transposed else matrix
        if as_stored.scales is not None:
            scales = Scales(as_stored.table.codes, as_stored.room_for_factors, *as_stored.scales)
        self._stored = Stored(matrix.layout, matrix.transposed, scales)
        self._has_values = matrix.table.widest != ZERO.code
        # The workers of a line of the grid read the same blocks.
        self._refs = functools.cache(self._make_refs)

    def source(
        self, need: Need, worker: int, pulled: set[Key], rows: Span, steps: Sequence[Span]
    ) -> Task:
        """Return the argument for a task on `worker`, and add the blocks that it pulls to `pulled`.

        An operand that is made by its recipe is made where `rows` meet `steps`.
        """
        if self._remade:
            return self._from_recipe(rows, steps)
        matrix = self._matrix
        ids = _find_blocks(matrix.layout, need, self._has_values)
        own_name = self._layer.workers.name_of(worker)
        for block in ids:
            # Dask would take all of a task's blocks back from disk at once.
            holder = matrix.workers.name_of(int(matrix.layout.owners[block]))
            if holder != own_name or self._out_of_core:
                pulled.add(matrix.keys[block])
        return Task(None, FromBlocks, self._stored, need, ids, self._refs(ids))

    def _make_refs(self, ids: tuple[BlockId, ...]) -> object:
        if ids:
            self._layer.needs(self._matrix.graph)
        return make_task_list(TaskRef(self._matrix.keys[block]) for block in ids)

    def _from_recipe(self, rows: Span, steps: Sequence[Span]) -> Task:
        tasks = {
            step.tiles[0]: self._matrix.remake(Region(rows, step), self._layer, standalone=True)
            for step in steps
        }
        keys = tuple({key: None for task in tasks.values() for key in task.dependencies})
        # Dask does not run a task inside a partial, so the update can call each when it needs to.
        makers = {tile: functools.partial(task) for tile, task in tasks.items()}
        return Task(None, FromRecipe, makers, keys, make_task_list(map(TaskRef, keys)))


def _find_blocks(layout: Layout, need: Need, has_values: np.ndarray) -> tuple[BlockId, ...]:
    """List the blocks that hold a needed tile, unless all of those are known to be zero."""
    rows = list(need.rows)
    at_rows, cols = np.nonzero((need.formats != ZERO.code) & has_values[rows])
    found = np.zeros(layout.owners.shape, bool)
    found[layout.rows.group_of[rows][at_rows], layout.cols.group_of[cols]] = True
    return tuple((i, j) for i, j in np.argwhere(found).tolist())
