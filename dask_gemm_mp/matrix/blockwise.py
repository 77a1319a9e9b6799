"""Running a function on every block of a matrix, and bringing the small results to the client."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Future

from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.runtime.task import URGENT, Layer
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import BlockId

#: It is called with the futures of a graph while they run on a cluster, to show progress.
Watch = Callable[[list[Future[Any]]], None]


def visit(
    matrix: LazyMatrix,
    layer: Layer,
    prefix: str,
    call: Callable[[BlockId], Call],
    *,
    remake: bool = False,
    by_tile: bool = False,
) -> dict[BlockId, TaskRef]:
    """Add a task on the owner of each block. ``call(id)`` gives f and args for f(block, args).

    With `remake`, a block that has a recipe is made inside that task, and so never held. With
    `by_tile` too, f may get a `LazyBlock`.
    """
    refs = {}
    for block in matrix.layout.blocks():
        as_stored = not (matrix.transposed or matrix.scales)
        if by_tile and matrix.recipe and matrix.recipe.by_tile and as_stored:
            argument = Task(None, *matrix.recipe.by_tile(matrix.region(block)))
        elif remake and matrix.has_recipe:
            argument = matrix.remake(matrix.region(block), layer, standalone=True)
        else:
            argument = matrix.ref(block, layer)
        (func, *args), owner = call(block), int(matrix.layout.owners[block])
        key, order = layer.key(prefix, *block), None if remake else URGENT
        refs[block] = layer.add(
            key, owner, func, argument, *args, round=order, workers=matrix.workers
        )
    return refs


def new_layer(matrix: LazyMatrix) -> Layer:
    """A layer whose tasks run once, and are never taken for those of another call."""
    return Layer(uuid.uuid4().hex, matrix.workers)


def run(layer: Layer, refs: Mapping[Any, TaskRef], watch: Watch | None = None) -> dict[Any, Any]:
    """Compute the tasks `refs` of `layer`, and wait for their values."""
    return run_and_hold(layer, refs, {}, watch)[0]


def run_and_hold(
    layer: Layer,
    refs: Mapping[Any, TaskRef],
    kept: Mapping[Any, TaskRef],
    watch: Watch | None = None,
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """`run`, and also compute the tasks `kept`, whose values stay on the workers as futures."""
    graph, count = layer.graph(f"blockwise-{layer.token}"), len(refs)
    keys = [ref.key for ref in (*refs.values(), *kept.values())]
    if (client := live_client()) is None:
        found = fetch(graph, keys)
        values, held = found[:count], found[count:]
        return dict(zip(refs, values, strict=True)), dict(zip(kept, held, strict=True))
    futures = unwanted = fetch(graph, keys, sync=False)
    try:
        if watch is not None:
            watch(futures)
        with progress.track(futures):
            values = client.gather(futures[:count])
        unwanted = futures[:count]
        return dict(zip(refs, values, strict=True)), dict(zip(kept, futures[count:], strict=True))
    finally:
        # A traceback would keep the futures alive, and the other tasks running.
        for future in unwanted:
            future.release()


def map_blocks(
    matrix: LazyMatrix, prefix: str, *call: Any, watch: Watch | None = None
) -> dict[BlockId, Any]:
    """``f(block, *args)`` for each block, given ``f, *args``. No lazy block is kept afterwards."""
    layer = new_layer(matrix)
    return run(layer, visit(matrix, layer, prefix, lambda _: call, remake=matrix.has_recipe), watch)


def per_tile(matrix: LazyMatrix, parts: Mapping[BlockId, Floats]) -> Floats:
    """One array with an entry per tile, from one such array for each block."""
    rest = next(iter(parts.values())).shape[2:]
    out = np.empty((*matrix.table.codes.shape, *rest))
    for block, part in parts.items():
        out[matrix.layout.tiles_of(block)] = part
    return out
