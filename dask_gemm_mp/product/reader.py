"""The argument by which a task of a product reads an operand. `sources` has what it becomes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.schedule.records import Need, Tiles
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.product.sources import FromBlocks, FromRecipe, Scales, Stored
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.placement import BlockId


class _Found(NamedTuple):
    """The blocks that a task reads."""

    ids: tuple[BlockId, ...]
    refs: object
    by_holder: Mapping[Hashable, list[Key]]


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
        self._find = functools.cache(self._find_blocks)

    def source(
        self, need: Need, worker: int, pulled: set[Key], rows: Span, steps: Sequence[Span]
    ) -> Task:
        """Return the argument for a task on `worker`, and add the blocks that it pulls to `pulled`.

        An operand that is made by its recipe is made where `rows` meet `steps`.
        """
        if self._remade:
            return self._from_recipe(rows, steps)
        wanted = need.formats != ZERO.code
        found = self._find(need.rows, wanted.tobytes())
        own_name = self._layer.workers.name_of(worker)
        for holder, keys in found.by_holder.items():
            # Dask would take all of a task's blocks back from disk at once.
            if holder != own_name or self._out_of_core:
                pulled.update(keys)
        return Task(None, FromBlocks, self._stored, need, found.ids, found.refs)

    def _find_blocks(self, rows: Tiles, wanted: bytes) -> _Found:
        """Find the blocks that hold a `wanted` tile of `rows`, unless all such are known zeros."""
        matrix = self._matrix
        layout = matrix.layout
        has_values = self._has_values[list(rows)]
        is_wanted = np.frombuffer(wanted, bool).reshape(has_values.shape)
        at_rows, cols = np.nonzero(is_wanted & has_values)
        is_read = np.zeros(layout.owners.shape, bool)
        is_read[layout.rows.group_of[list(rows)][at_rows], layout.cols.group_of[cols]] = True
        ids = tuple((i, j) for i, j in np.argwhere(is_read).tolist())
        by_holder = defaultdict(list)
        for block in ids:
            by_holder[matrix.workers.name_of(int(layout.owners[block]))].append(matrix.keys[block])
        if ids:
            self._layer.needs(matrix.graph)
        return _Found(ids, make_task_list(TaskRef(matrix.keys[block]) for block in ids), by_holder)

    def _from_recipe(self, rows: Span, steps: Sequence[Span]) -> Task:
        tasks = {
            step.tiles[0]: self._matrix.remake(Region(rows, step), self._layer, standalone=True)
            for step in steps
        }
        keys = tuple({key: None for task in tasks.values() for key in task.dependencies})
        # Dask does not run a task inside a partial, so the update can call each when it needs to.
        makers = {tile: functools.partial(task) for tile, task in tasks.items()}
        return Task(None, FromRecipe, makers, keys, make_task_list(map(TaskRef, keys)))
