"""The graph of a left-looking tile Cholesky factorization.

For each tile column k in turn, with sums over l < k:

    L(k,k) = chol(K(k,k) − Σ L(k,l)·L(k,l)ᵀ)
    L(i,k) = (K(i,k) − Σ L(i,l)·L(k,l)ᵀ)·L(k,k)⁻ᵀ    for i > k

Each worker owns some bands of tile rows of L. For each k there is a row task on the owner of row k,
and a column task for every band. Three invariants hold:

1. A tile of L is made once, by one pure task, from all of its updates. So it is compressed once.
2. Only the finished rows travel, each once to each worker. Columns stay where they were made.
3. Row k + 1 needs row k and column k − 1, but not column k. So it is made while column k is.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence

import numpy as np
from dask.task_spec import TaskRef

from dask_gemm_mp.cholesky import input_tasks, tasks
from dask_gemm_mp.cholesky.accuracy import Accuracy
from dask_gemm_mp.cholesky.stuck_workers import wait_unless_stuck
from dask_gemm_mp.cholesky.tasks import Breakdown
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for, hand_on
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, Codes
from dask_gemm_mp.tile.placement import Axis, Layout
from dask_gemm_mp.tile.table import TileTable


def factor(
    half: LazyMatrix, accuracy: Accuracy, tol: float | None
) -> tuple[LazyMatrix, Floats] | Breakdown:
    """Factor K = H + Hᵀ, and wait. The result is L, held by the workers, and its diagonal."""
    tiles = half.chunks[0]
    bands = half.layout.rows
    owners = [bands.lines[band] for band in bands.group_of]
    layer = Layer(uuid.uuid4().hex, half.workers, product=True)
    rows = _add_factorization(layer, half, accuracy, owners)

    # L has keys of its own, so that Dask drops the copies of each row once they have been used.
    blocks = {}
    diagonals = {}
    for k, (row, owner) in enumerate(zip(rows, owners, strict=True)):
        key = layer.key("cholesky_result", k)
        blocks[k, 0] = layer.add(key, owner, hand_on, row, round=URGENT)
        key = layer.key("cholesky_pivots", k)
        diagonals[k] = layer.add(key, owner, tasks.read_diagonal, row, round=URGENT)
    pivots, futures = blockwise.run_and_hold(layer, diagonals, blocks, wait_unless_stuck)
    if breakdown := tasks.find_breakdown(pivots.values()):
        return breakdown

    codes = _make_lower_codes(len(tiles), accuracy.format.code)
    table = TileTable(half.chunks, codes, tol=tol, structure="lower", exact=not accuracy.per_entry)
    blueprint = Blueprint(table, dtype_for(codes), _lay_out_rows(tiles, owners), half.workers)
    keys = {block: ref.key for block, ref in blocks.items()}
    lazy = blueprint.holding(f"cholesky-{layer.token}", layer, keys)
    lower = lazy.with_graph({keys[block]: x for block, x in futures.items()})
    return materialize(lower, "held"), np.concatenate(list(pivots.values()))


def _add_factorization(
    layer: Layer, half: LazyMatrix, accuracy: Accuracy, owners: Sequence[int]
) -> list[TaskRef]:
    """Add all row tasks and column tasks to `layer`, and return the tile rows of L."""
    tiles = half.chunks[0]
    bands = half.layout.rows
    workers = half.workers
    row_spans = Span.of(tiles, [[k] for k in range(len(tiles))])
    [whole] = Span.of(tiles, [range(len(tiles))])
    rows = [TaskRef(layer.key("cholesky_row", k)) for k in range(len(tiles))]

    def add_row(i: int, sources: list[TaskRef], columns: list[TaskRef]) -> None:
        """Add the task of row i, which reads the `columns` that its band has so far."""
        receivers = len({workers.name_of(owner) for owner in owners[i:]}) - 1
        layer.add(
            rows[i].key,
            owners[i],
            tasks.factor_row,
            accuracy,
            Region(row_spans[i], whole),
            make_task_list([sources[max(i - 1, 0)], sources[i]]),
            make_task_list(columns),
            rows[i - 1] if i else None,
            receivers,
            round=URGENT,
        )

    for band, (own, owner) in enumerate(zip(bands.groups, bands.lines, strict=True)):
        # sources[k] is the block of H that holds this band's part of tile column k.
        sources = [half.ref((band, group), layer) for group in half.layout.cols.group_of.tolist()]
        earlier_rows = [rows[i] for i in range(own[0]) if owners[i] == owner]
        columns: list[TaskRef] = []

        if 0 in own:
            # L(0,0) = chol(K(0,0)).
            add_row(0, sources, columns)

        for k in range(own[-1]):
            # A band begins once its owner has finished the one before, which can then spill.
            waits_for = earlier_rows[-1:] if k == 0 else []

            if k + 1 in own:
                # L(k+1,k), as below, and L(k+1,k+1) = chol(K(k+1,k+1) − Σ L(k+1,l)·L(k+1,l)ᵀ).
                add_row(k + 1, sources, columns)
                if workers.machine.threads == 1:
                    # A lone thread must make the next row first, or all others would wait for it.
                    waits_for.append(rows[k + 1])

            if below := [i for i in own if i > k + 1]:
                # L(i,k) = (K(i,k) − Σ L(i,l)·L(k,l)ᵀ)·L(k,k)⁻ᵀ for the band's rows i > k + 1.
                [span] = Span.of(tiles, [below])
                column = layer.add(
                    layer.key("cholesky_column", k, band),
                    owner,
                    tasks.factor_column,
                    accuracy,
                    span,
                    sources[k],
                    make_task_list(columns),
                    rows[k],
                    make_task_list(waits_for),
                    round=k,
                )
                columns.append(column)
    return rows


def adopt_factor(lower: LazyMatrix, workers: Workers) -> tuple[LazyMatrix, Floats]:
    """Check a user's L, whose diagonal tiles are square, and return it as `factor` would."""
    tiles = lower.chunks[0]
    dtype = lower.dtype
    owners = [k % workers.machine.workers for k in range(len(tiles))]
    codes = _make_lower_codes(len(tiles), FLOAT64.code)
    table = TileTable(lower.chunks, codes, tol=lower.table.tol, structure="lower", exact=False)
    lazy = Blueprint(table, dtype, _lay_out_rows(tiles, owners), workers).derive(
        "from_lower", lower.token, [lower], lambda region: (input_tasks.adopt_row, region, dtype)
    )
    rows = materialize(lazy, "always")
    pivots = blockwise.map_blocks(rows, "cholesky_pivots", tasks.read_diagonal)
    return rows, np.concatenate([pivots[k, 0] for k in range(len(tiles))])


def _make_lower_codes(count: int, code: int) -> Codes:
    """The format codes of L: `code` on and below the diagonal, and 0 for the zero tiles above."""
    return np.tril(np.full((count, count), code, np.uint8))


def _lay_out_rows(tiles: tuple[int, ...], owners: Sequence[int]) -> Layout:
    """The layout of L, which has a block for each tile row."""
    numbers = tuple(range(len(tiles)))
    rows = Axis(tiles, tuple((k,) for k in numbers), tuple(owners))
    cols = Axis(tiles, (numbers,), (0,))
    return Layout(rows, cols, (max(owners) + 1, 1))
