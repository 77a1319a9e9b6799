"""A matrix times a few vectors. Only the vectors travel, and each worker runs about one task.

Such a product reads each tile once, so Dask's cost for each task would otherwise be most of it.
"""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from numpy.typing import NDArray

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import Rows, join_rows
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.loading import check_unmasked
from dask_gemm_mp.runtime.collection import as_dask_array, fetch, with_shortcut
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.tile import Block, Span, parallel
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.placement import BlockId

#: One task's share of the values of some tile rows.
Part = list[Rows]

#: A task needs all of its blocks in memory, so it reads at most this share of a worker's.
_MEMORY_SHARE = 0.5


def apply(matrix: LazyMatrix, x: Floats) -> Floats:
    """The matrix times the columns of `x`, at once and in float64."""
    return apply_sum([matrix], x)


def apply_sum(matrices: Sequence[LazyMatrix], x: Floats) -> Floats:
    """`apply` for the sum of matrices that lie on the same workers."""
    layer = Layer(uuid.uuid4().hex, matrices[0].workers)
    keys = [ref.key for matrix in matrices for ref in _add_parts(matrix, x, layer, _multiply)]
    fuse = not all(matrix.is_held for matrix in matrices)
    parts = fetch(layer.graph(f"matvec-{layer.token}"), keys, fuse=fuse)
    return _join(parts, matrices[0].shape[0], np.float64)


def add_sum(matrices: Sequence[LazyMatrix], x: TaskRef, layer: Layer) -> TaskRef:
    """Add the tasks of `apply_sum` to `layer`, for vectors that a task makes."""
    parts = listed(ref for matrix in matrices for ref in _add_parts(matrix, x, layer, _multiply))
    key = layer.key("matvec_sum", len(layer.tasks))
    return layer.add(key, None, _join, parts, matrices[0].shape[0], np.float64, round=URGENT)


def product(matrix: LazyMatrix, x: Floats | da.Array, dtype: np.dtype[Any]) -> da.Array:
    """The lazy ``matrix @ x`` for a 1-D `x`, summed in float64, with a chunk for each tile row."""
    identity = x.name if isinstance(x, da.Array) else x.tobytes()
    # Which blocks share a task depends on whether they are held, and on their known bytes.
    token = tokenize(matrix.token, matrix.is_held, matrix.table.exact, identity, dtype.name)
    layer = Layer(token, matrix.workers, product=True)
    column: Floats | TaskRef
    if isinstance(x, da.Array):
        layer.needs(x.dask)
        chunks = listed(TaskRef((x.name, n)) for n in range(x.numblocks[0]))
        column = layer.add(layer.key("matvec_vector"), None, _column, chunks)
    else:
        column = x[:, None]
    refs, (length, _) = _add_parts(matrix, column, layer, _multiply_metered), matrix.shape
    total = layer.add(layer.key("matvec_sum"), None, _join, listed(refs), length, dtype)
    [rows] = Span.of(matrix.chunks[0], [range(len(matrix.chunks[0]))])
    for tile in rows.tiles:
        layer.add(layer.key("matvec", tile), None, _chunk, total, rows.packed(tile))
    name = f"matvec-{layer.token}"
    graph, fuse = layer.graph(name), isinstance(x, da.Array) or not matrix.is_held

    def at_once() -> Any:
        parts = fetch(graph, [ref.key for ref in refs], fuse=fuse)
        return _join(parts, length, dtype)[:, 0]

    return with_shortcut(as_dask_array(graph, name, matrix.chunks[:1], dtype), at_once)


def _add_parts(
    matrix: LazyMatrix, x: Floats | TaskRef, layer: Layer, multiply: Callable[..., Part]
) -> list[TaskRef]:
    """Add the tasks that multiply, each on the owner of its blocks."""
    machine, held, refs = matrix.workers.machine, matrix.is_held, []
    room = _MEMORY_SHARE * (machine.spare_memory or math.inf)
    remake = matrix.has_recipe and matrix.table.bytes.sum() > room * machine.workers
    # Tasks share these arrays, so the graph holds each once.
    pieces = _pieces(x, matrix.spans[1]) if isinstance(x, np.ndarray) else None
    # Blocks that are still to be made get a task each, so that none waits in memory for another.
    for owner, ids in _batches(matrix, room if held else 0):
        blocks = listed(
            matrix.remake(matrix.region(b), layer, standalone=True)
            if remake
            else matrix.ref(b, layer)
            for b in ids
        )
        spans = [matrix.spans[1][j] for j in sorted({j for _, j in ids})]
        key = layer.key("matvec_part", len(layer.tasks))
        right = Task(None, _pieces, x, spans) if pieces is None else {s: pieces[s] for s in spans}
        refs.append(
            layer.add(key, owner, multiply, blocks, right, round=None if remake else URGENT)
        )
    return refs


def _batches(matrix: LazyMatrix, room: float) -> list[tuple[int, list[BlockId]]]:
    """Each owner's blocks, in runs of at most `room` bytes or else of one block."""
    runs: dict[int, list[list[BlockId]]] = defaultdict(list)
    sizes, filled = matrix.table.bytes, defaultdict[int, float](lambda: math.inf)
    fits = sizes.sum() < room
    for block in matrix.layout.blocks():
        owner = int(matrix.layout.owners[block])
        size = 0 if fits else int(matrix.region(block).select(sizes).sum())
        filled[owner] += size
        if filled[owner] >= room:
            runs[owner].append([])
            filled[owner] = size
        runs[owner][-1].append(block)
    return [(owner, run) for owner, own in runs.items() for run in own]


def _column(chunks: Sequence[Any]) -> Floats:
    for chunk in chunks:
        check_unmasked(chunk)
    return np.concatenate([np.asarray(chunk, np.float64) for chunk in chunks])[:, None]


def _pieces(x: Floats, spans: Sequence[Span]) -> dict[Span, Floats]:
    return {span: x[span.entries()] for span in spans}


def _multiply(blocks: Sequence[Block], x: dict[Span, Floats]) -> Part:
    def run(own: list[Block]) -> Part:
        return _added((block.region.rows, block.apply(x[block.region.cols])) for block in own)

    # With fewer blocks than threads, each block spreads its own rows over the threads.
    entries = sum(math.prod(block.region.shape) for block in blocks)
    entries *= len(blocks) >= parallel.current.get().number
    parts = parallel.each(run, parallel.batches(list(blocks)), entries)
    return _added(rows for part in parts for rows in part)


def _added(products: Iterable[Rows]) -> Part:
    """One sum for each span. Products are added as they come, as together they may be large."""
    sums: dict[Span, Any] = {}
    for span, values in products:
        sums[span] = sums[span] + values if span in sums else values
    return list(sums.items())


def _multiply_metered(blocks: Sequence[Block], x: dict[Span, Floats]) -> Part:
    """`_multiply` for one vector, as a product that profiles count."""
    entries = sum(math.prod(tile.shape) for block in blocks for tile in block.tiles.values())
    meter.count("flops", FLOAT64.name, 2 * entries)
    with meter.timed("kernel", FLOAT64.name):
        return _multiply(blocks, x)


def _join(parts: Sequence[Part], length: int, dtype: Any) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return join_rows([rows for part in parts for rows in part], length).astype(dtype)


def _chunk(column: Any, entries: slice) -> Any:
    return column[entries, 0].copy()
