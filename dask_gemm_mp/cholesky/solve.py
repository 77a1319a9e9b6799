"""Solving with a triangular factor that stays on its workers. Only right-hand sides travel.

Each panel of right-hand sides goes down the tile rows, or up them, by itself, so that workers
take different panels at the same time.
"""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from dask_gemm_mp.cholesky import solve_tasks
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.loading import real_values
from dask_gemm_mp.runtime.collection import as_dask_array
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.tile.devices import Floats

#: A panel has up to this many right-hand sides, which BLAS runs at its full rate.
_PANEL = 512
#: A task reads rows of L that take at most about this share of a worker's spare memory.
_STAGE_SHARE = 0.25


def solve(factor: LazyMatrix, b: Floats, transposes: Sequence[bool]) -> Floats:
    """Apply L⁻¹, or L⁻ᵀ, for each of `transposes` in turn, to the columns of `b`, and wait."""
    layer = Layer(uuid.uuid4().hex, factor.workers, product=True)
    spans = factor.spans[0]
    refs = {}
    for start in range(0, b.shape[1], _PANEL):
        parts = [b[span.placed(0), start : start + _PANEL] for span in spans]
        solved = _add_solves(layer, factor, parts, transposes, panel=start)
        for span, ref in zip(spans, solved, strict=True):
            refs[span, start] = ref
    x = np.empty(b.shape)
    for (span, start), part in blockwise.run(layer, refs).items():
        x[span.placed(0), start : start + _PANEL] = part
    return x


def solve_lazily(
    factor: LazyMatrix, b: da.Array, transposes: Sequence[bool], dtype: np.dtype[Any]
) -> da.Array:
    """`solve` as a dask array, with a chunk for each tile row and panel."""
    # The columns of b keep their chunks if those are near enough to a panel's width.
    keeps_chunks = _PANEL // 4 <= max(b.chunks[1]) <= 2 * _PANEL
    b = b.rechunk((factor.chunks[0], b.chunks[1] if keeps_chunks else _PANEL))
    layer = Layer(uuid.uuid4().hex, factor.workers, product=True)
    layer.needs(b.dask)
    rows, panels = b.numblocks
    for panel in range(panels):
        parts = [Task(None, real_values, TaskRef((b.name, k, panel))) for k in range(rows)]
        for k, ref in enumerate(_add_solves(layer, factor, parts, transposes, panel)):
            key = layer.key("solve", k, panel)
            layer.add(key, factor.layout.owners[k, 0], np.asarray, ref, dtype)
    name = f"solve-{layer.token}"
    return as_dask_array(layer.graph(name), name, b.chunks, dtype)


def _add_solves(
    layer: Layer, factor: LazyMatrix, parts: list[Any], transposes: Sequence[bool], panel: int
) -> list[TaskRef]:
    """Add the tasks for one panel, whose `parts` are an array or a task for each tile row."""
    for transposed in transposes:
        add_solve = _add_backward if transposed else _add_forward
        parts = add_solve(layer, factor, parts, panel)
    return parts


def _add_forward(layer: Layer, factor: LazyMatrix, b: list[Any], panel: int) -> list[TaskRef]:
    """Add the tasks of x = L⁻¹·b."""
    x: list[TaskRef] = []
    for k in range(len(b)):
        # x(k) = L(k,k)⁻¹·(b(k) − Σ L(k,j)·x(j)), over the nonzero tiles with j < k.
        used = tuple(np.flatnonzero(factor.table.codes[k, :k]).tolist())
        earlier = make_task_list(x[j] for j in used)
        row = factor.ref((k, 0), layer)
        key = layer.key("solve_forward", k, panel)
        owner = factor.layout.owners[k, 0]
        x.append(layer.add(key, owner, solve_tasks.solve_forward, row, b[k], used, earlier))
    return x


def _add_backward(layer: Layer, factor: LazyMatrix, b: list[Any], panel: int) -> list[TaskRef]:
    """Add the tasks of x = L⁻ᵀ·b. A column of L is spread over the workers, so each sums a part."""
    owners = factor.layout.owners[:, 0].tolist()
    stages = _plan_stages(factor, len(set(owners)))
    x: dict[int, TaskRef] = {}
    for k in reversed(range(len(b))):
        groups = defaultdict(list)
        nonzero_below = k + 1 + np.flatnonzero(factor.table.codes[k + 1 :, k])
        for i in nonzero_below.tolist():
            groups[owners[i], stages[i]].append(i)

        # s = Σ L(i,k)ᵀ·x(i), over the rows i > k of one owner and one stage.
        sums: list[Task | TaskRef] = []
        for (owner, stage), own in groups.items():
            rows = make_task_list(factor.ref((i, 0), layer) for i in own)
            later = make_task_list(x[i] for i in own)
            if owner == owners[k] and stage == stages[k]:
                # This sum runs inside the task of x(k).
                sums.append(Task(None, solve_tasks.sum_column, k, rows, later))
            else:
                key = layer.key("solve_sum", k, owner, stage, panel)
                ref = layer.add(key, owner, solve_tasks.sum_column, k, rows, later, round=stage)
                sums.append(ref)

        # x(k) = L(k,k)⁻ᵀ·(b(k) − Σ s).
        key = layer.key("solve_backward", k, panel)
        row = factor.ref((k, 0), layer)
        x[k] = layer.add(
            key,
            owners[k],
            solve_tasks.solve_backward,
            row,
            b[k],
            make_task_list(sums),
            round=stages[k],
        )
    return [x[k] for k in range(len(b))]


def _plan_stages(factor: LazyMatrix, owners: int) -> list[int]:
    """The stage of a backward solve in which each tile row of L is read.

    Rows are used up in stages from the last one on, so a factor that has spilled is read once.
    """
    spare = factor.workers.machine.spare_memory or math.inf
    stage_bytes = _STAGE_SHARE * spare * owners
    row_bytes = factor.table.bytes.sum(1)
    bytes_below = row_bytes.sum() - np.cumsum(row_bytes)
    stages: list[int] = (bytes_below // stage_bytes).astype(int).tolist()
    return stages
