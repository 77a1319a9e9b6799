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
from dask_gemm_mp.runtime.task import Layer, listed
from dask_gemm_mp.tile.devices import Floats

#: A panel has up to this many right-hand sides, which BLAS runs at its full rate.
_PANEL = 512
#: A task reads rows of L that take at most about this share of a worker's spare memory.
_STAGE_SHARE = 0.25


def solve(factor: LazyMatrix, b: Floats, transposes: Sequence[bool]) -> Floats:
    """Apply L⁻¹, or L⁻ᵀ, for each of `transposes` in turn, to the columns of `b`, at once."""
    layer, spans, refs = Layer(uuid.uuid4().hex, factor.workers, product=True), factor.spans[0], {}
    for start in range(0, b.shape[1], _PANEL):
        parts = [b[span.placed(0), start : start + _PANEL] for span in spans]
        for span, ref in zip(spans, _solved(layer, factor, parts, transposes, start), strict=True):
            refs[span, start] = ref
    x = np.empty(b.shape)
    for (span, start), part in blockwise.run(layer, refs).items():
        x[span.placed(0), start : start + _PANEL] = part
    return x


def solve_lazily(
    factor: LazyMatrix, b: da.Array, transposes: Sequence[bool], dtype: Any
) -> da.Array:
    """`solve` as a dask array, with a chunk for each tile row and panel."""
    fits = _PANEL // 4 <= max(b.chunks[1]) <= 2 * _PANEL
    b = b.rechunk((factor.chunks[0], b.chunks[1] if fits else _PANEL))
    layer = Layer(uuid.uuid4().hex, factor.workers, product=True)
    layer.needs(b.dask)
    count, panels = b.numblocks
    for panel in range(panels):
        parts = [Task(None, real_values, TaskRef((b.name, k, panel))) for k in range(count)]
        for k, ref in enumerate(_solved(layer, factor, parts, transposes, panel)):
            key = layer.key("solve", k, panel)
            layer.add(key, factor.layout.owners[k, 0], np.asarray, ref, dtype)
    name = f"solve-{layer.token}"
    return as_dask_array(layer.graph(name), name, b.chunks, dtype)


def _solved(
    layer: Layer, factor: LazyMatrix, parts: list[Any], transposes: Sequence[bool], panel: int
) -> list[TaskRef]:
    for transposed in transposes:
        parts = (_backward if transposed else _forward)(layer, factor, parts, panel)
    return parts


def _forward(layer: Layer, factor: LazyMatrix, b: list[Any], panel: int) -> list[TaskRef]:
    x: list[TaskRef] = []
    for k, part in enumerate(b):
        used = tuple(np.flatnonzero(factor.table.codes[k, :k]).tolist())
        arguments = factor.ref((k, 0), layer), part, used, listed(x[j] for j in used)
        key = layer.key("solve_forward", k, panel)
        x.append(layer.add(key, factor.layout.owners[k, 0], solve_tasks.forward, *arguments))
    return x


def _backward(layer: Layer, factor: LazyMatrix, b: list[Any], panel: int) -> list[TaskRef]:
    """A column of L is spread over all workers, so each sums its own part of it."""
    x: dict[int, TaskRef] = {}
    owners, sizes = factor.layout.owners[:, 0].tolist(), factor.table.bytes.sum(1)
    # Rows are used up in stages from the last one on, so a factor that has spilled is read once.
    room = _STAGE_SHARE * (factor.workers.machine.spare_memory or math.inf) * len(set(owners))
    stages = ((sizes.sum() - np.cumsum(sizes)) // room).astype(int).tolist()
    for k in reversed(range(len(b))):
        groups = defaultdict(list)
        for i in (k + 1 + np.flatnonzero(factor.table.codes[k + 1 :, k])).tolist():
            groups[owners[i], stages[i]].append(i)
        sums: list[Any] = []
        for (owner, stage), own in groups.items():
            rows = listed(factor.ref((i, 0), layer) for i in own)
            call = solve_tasks.backward_sum, k, rows, listed(x[i] for i in own)
            key = layer.key("solve_sum", k, owner, stage, panel)
            inline = (owner, stage) == (owners[k], stages[k])
            sums.append(Task(None, *call) if inline else layer.add(key, owner, *call, round=stage))
        last = solve_tasks.backward, factor.ref((k, 0), layer), b[k], listed(sums)
        x[k] = layer.add(layer.key("solve_backward", k, panel), owners[k], *last, round=stages[k])
    return [x[k] for k in range(len(b))]
