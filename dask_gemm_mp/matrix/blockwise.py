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
    """Add a task for each block, on its owner.

    ``call(block_id)`` gives ``f, *args``, and the task runs ``f(block, *args)``. With `remake`, a
    block that has a recipe is made inside that task, and so is never held. With `by_tile` too, f
    may get a `LazyBlock`, which makes one tile at a time.
    """
    recipe = matrix.recipe
    is_as_stored = not matrix.transposed and matrix.scales is None
    refs = {}
    for block in matrix.layout.blocks():
        if by_tile and is_as_stored and recipe is not None and recipe.by_tile is not None:
            argument = Task(None, *recipe.by_tile(matrix.region(block)))
        elif remake and matrix.has_recipe:
            argument = matrix.remake(matrix.region(block), layer, standalone=True)
        else:
            argument = matrix.ref(block, layer)
        function, *args = call(block)
        refs[block] = layer.add(
            layer.key(prefix, *block),
            int(matrix.layout.owners[block]),
            function,
            argument,
            *args,
            round=None if remake else URGENT,
            workers=matrix.workers,
        )
    return refs


def new_layer(matrix: LazyMatrix) -> Layer:
    """Make a layer whose tasks run once, and are never taken for those of another call."""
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
    """Compute the tasks `refs` and `kept`. The values of `kept` stay on the workers, as futures."""
    graph = layer.graph(f"blockwise-{layer.token}")
    keys = [ref.key for ref in (*refs.values(), *kept.values())]
    client = live_client()
    if client is None:
        results = fetch(graph, keys)
        values = results[: len(refs)]
    else:
        results = fetch(graph, keys, sync=False)
        to_release = results
        try:
            if watch is not None:
                watch(results)
            with progress.track(results):
                values = client.gather(results[: len(refs)])
            to_release = results[: len(refs)]
        finally:
            # A traceback would keep the futures alive, and the other tasks running.
            for future in to_release:
                future.release()
    held = results[len(refs) :]
    return dict(zip(refs, values, strict=True)), dict(zip(kept, held, strict=True))


def map_blocks(
    matrix: LazyMatrix, prefix: str, *call: Any, watch: Watch | None = None
) -> dict[BlockId, Any]:
    """Compute ``f(block, *args)`` for each block, where `call` is ``f, *args``.

    No block of a lazy matrix is kept afterwards.
    """
    layer = new_layer(matrix)
    refs = visit(matrix, layer, prefix, lambda _: call, remake=matrix.has_recipe)
    return run(layer, refs, watch)


def per_tile(matrix: LazyMatrix, parts: Mapping[BlockId, Floats]) -> Floats:
    """Join the blocks' arrays, which have an entry for each tile, into one for the matrix."""
    entry_shape = next(iter(parts.values())).shape[2:]
    out = np.empty((*matrix.table.codes.shape, *entry_shape))
    for block, part in parts.items():
        out[matrix.layout.tiles_of(block)] = part
    return out
