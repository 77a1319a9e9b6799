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
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.tile import Block, Span, parallel
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.placement import BlockId

#: One task's share of the values of some tile rows.
Part = list[Rows]

#: A task needs all of its blocks in memory, so it reads at most this share of a worker's.
_MEMORY_SHARE = 0.5


def apply(matrix: LazyMatrix, x: Floats) -> Floats:
    """Multiply the matrix by the columns of `x` in float64, and wait for the result."""
    return apply_sum([matrix], x)


def apply_sum(matrices: Sequence[LazyMatrix], x: Floats) -> Floats:
    """Do what `apply` does, for the sum of matrices that lie on the same workers."""
    layer = Layer(uuid.uuid4().hex, matrices[0].workers)
    keys = [ref.key for matrix in matrices for ref in _add_parts(matrix, x, layer, _multiply)]
    fuse = not all(matrix.is_held for matrix in matrices)
    parts = fetch(layer.graph(f"matvec-{layer.token}"), keys, fuse=fuse)
    return _join(parts, matrices[0].shape[0], np.float64)


def add_sum(matrices: Sequence[LazyMatrix], x: TaskRef, layer: Layer) -> TaskRef:
    """Add the tasks of `apply_sum` to `layer`, for vectors that a task makes."""
    parts = make_task_list(
        ref for matrix in matrices for ref in _add_parts(matrix, x, layer, _multiply)
    )
    key = layer.key("matvec_sum", len(layer.tasks))
    return layer.add(key, None, _join, parts, matrices[0].shape[0], np.float64, round=URGENT)


def product(matrix: LazyMatrix, x: Floats | da.Array, dtype: np.dtype[Any]) -> da.Array:
    """Make the lazy ``matrix @ x`` for a 1-D `x`.

    It is summed in float64, and has a chunk for each tile row.
    """
    identity = x.name if isinstance(x, da.Array) else x.tobytes()
    # Which blocks share a task depends on whether they are held, and on their known bytes.
    token = tokenize(matrix.token, matrix.is_held, matrix.table.exact, identity, dtype.name)
    layer = Layer(token, matrix.workers, product=True)
    column: Floats | TaskRef
    if isinstance(x, da.Array):
        layer.needs(x.dask)
        chunks = make_task_list(TaskRef((x.name, n)) for n in range(x.numblocks[0]))
        column = layer.add(layer.key("matvec_vector"), None, _make_column, chunks)
    else:
        column = x[:, None]
    refs = _add_parts(matrix, column, layer, _multiply_metered)
    length = matrix.shape[0]
    total = layer.add(layer.key("matvec_sum"), None, _join, make_task_list(refs), length, dtype)
    [rows] = Span.of(matrix.chunks[0], [range(len(matrix.chunks[0]))])
    for tile in rows.tiles:
        layer.add(layer.key("matvec", tile), None, _take_chunk, total, rows.packed(tile))
    name = f"matvec-{layer.token}"
    graph = layer.graph(name)
    fuse = isinstance(x, da.Array) or not matrix.is_held

    def compute_at_once() -> Any:
        """Sum the parts on the client, which saves the tasks that would join and cut them."""
        parts = fetch(graph, [ref.key for ref in refs], fuse=fuse)
        return _join(parts, length, dtype)[:, 0]

    return with_shortcut(as_dask_array(graph, name, matrix.chunks[:1], dtype), compute_at_once)


def _add_parts(
    matrix: LazyMatrix, x: Floats | TaskRef, layer: Layer, multiply: Callable[..., Part]
) -> list[TaskRef]:
    """Add the tasks that multiply, each on the owner of its blocks."""
    machine = matrix.workers.machine
    room = _MEMORY_SHARE * (machine.spare_memory or math.inf)
    # A matrix that is too large to hold is made inside the tasks that multiply it.
    remake = matrix.has_recipe and matrix.table.bytes.sum() > room * machine.workers
    # Tasks share these arrays, so the graph holds each once.
    pieces = _split(x, matrix.spans[1]) if isinstance(x, np.ndarray) else None

    def read(block: BlockId) -> Any:
        if remake:
            return matrix.remake(matrix.region(block), layer, standalone=True)
        return matrix.ref(block, layer)

    refs = []
    # Blocks that are still to be made get a task each, so that none waits in memory for another.
    for owner, batch in _batch_blocks(matrix, room if matrix.is_held else 0):
        blocks = make_task_list(map(read, batch))
        spans = [matrix.spans[1][j] for j in sorted({j for _, j in batch})]
        right = Task(None, _split, x, spans) if pieces is None else {s: pieces[s] for s in spans}
        key = layer.key("matvec_part", len(layer.tasks))
        ref = layer.add(key, owner, multiply, blocks, right, round=None if remake else URGENT)
        refs.append(ref)
    return refs


def _batch_blocks(matrix: LazyMatrix, room: float) -> list[tuple[int, list[BlockId]]]:
    """Group each owner's blocks in batches of under `room` bytes, or else of one block."""
    batches: dict[int, list[list[BlockId]]] = defaultdict(list)
    # These are the bytes in each owner's last batch. An owner's first block always starts one.
    filled: dict[int, float] = defaultdict(lambda: math.inf)
    tile_bytes = matrix.table.bytes
    all_fit = tile_bytes.sum() < room
    for block in matrix.layout.blocks():
        owner = int(matrix.layout.owners[block])
        size = 0 if all_fit else int(matrix.region(block).select(tile_bytes).sum())
        filled[owner] += size
        if filled[owner] >= room:
            batches[owner].append([])
            filled[owner] = size
        batches[owner][-1].append(block)
    return [(owner, batch) for owner, own in batches.items() for batch in own]


def _make_column(chunks: Sequence[Any]) -> Floats:
    for chunk in chunks:
        check_unmasked(chunk)
    return np.concatenate([np.asarray(chunk, np.float64) for chunk in chunks])[:, None]


def _split(x: Floats, spans: Sequence[Span]) -> dict[Span, Floats]:
    return {span: x[span.entries()] for span in spans}


def _multiply(blocks: Sequence[Block], x: dict[Span, Floats]) -> Part:
    def multiply_batch(batch: list[Block]) -> Part:
        products = ((block.region.rows, block.apply(x[block.region.cols])) for block in batch)
        return _add_up(products)

    if len(blocks) >= parallel.current.get().number:
        entries = sum(math.prod(block.region.shape) for block in blocks)
    else:
        # No work is offered to the threads here, as each block spreads its own rows over them.
        entries = 0
    parts = parallel.each(multiply_batch, parallel.batches(list(blocks)), entries)
    return _add_up(rows for part in parts for rows in part)


def _add_up(products: Iterable[Rows]) -> Part:
    """Make one sum for each span. Products are added as they come, as together they are large."""
    sums: dict[Span, Any] = {}
    for span, values in products:
        sums[span] = sums[span] + values if span in sums else values
    return list(sums.items())


def _multiply_metered(blocks: Sequence[Block], x: dict[Span, Floats]) -> Part:
    """Call `_multiply` for one vector, and let profiles count its flops and its time."""
    entries = sum(math.prod(tile.shape) for block in blocks for tile in block.tiles.values())
    meter.count("flops", FLOAT64.name, 2 * entries)
    with meter.timed("kernel", FLOAT64.name):
        return _multiply(blocks, x)


def _join(parts: Sequence[Part], length: int, dtype: Any) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return join_rows([rows for part in parts for rows in part], length).astype(dtype)


def _take_chunk(column: Any, entries: slice) -> Any:
    return column[entries, 0].copy()
