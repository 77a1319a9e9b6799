"""The graph of a left-looking tile Cholesky factorization.

Each worker owns some bands of tile rows of L. For each k there is a row task on the owner of row k,
and a column task for every band. Three invariants hold:

1. A tile of L is made once, by one pure task, from all of its updates. So it is compressed once.
2. Only the finished rows travel, each once to each worker. Columns stay where they were made.
3. Row k + 1 needs row k and column k − 1, but not column k. So it is made while column k is.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from distributed import Future, wait

from dask_gemm_mp.cholesky import tasks as triangular
from dask_gemm_mp.cholesky.tasks import Accuracy, Breakdown, factor_column, factor_row
from dask_gemm_mp.display.text import size
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling, units_of
from dask_gemm_mp.matrix import blockwise, matvec
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for, handed_on
from dask_gemm_mp.matrix.materialize import persisted
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import Block, Region, Span
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.placement import Axis, Ints, Layout
from dask_gemm_mp.tile.table import TileTable, log2_total

#: K's lower triangle is dealt out in about this many groups of tile columns for each worker.
_COLUMN_GROUPS = 8
#: A paused worker that neither runs nor spills anything for this many seconds is stuck.
_PATIENCE = 30


def half_table(table: TileTable, tiles: tuple[int, ...]) -> TileTable:
    """The table of H, where K = H + Hᵀ, in `tiles` that are K's own or parts of them."""
    below, pick = np.tri(len(tiles), k=-1, dtype=bool), np.ix_(*_parents(table, tiles))
    codes = table.widest[pick] * below
    np.fill_diagonal(codes, FLOAT64.code)
    factors = None if table.factors is None else table.factors[pick] * below[..., None]
    return TileTable((tiles, tiles), codes, factors=factors, exact=table.exact)


def _parents(table: TileTable, tiles: tuple[int, ...]) -> list[Ints]:
    """For each axis of `table`, the tile in which each of `tiles` lies."""
    starts = np.cumsum([0, *tiles[:-1]])
    return [np.searchsorted(np.cumsum(old[:-1]), starts, "right") for old in table.chunks]


def lower_half(matrix: LazyMatrix, table: TileTable, bands: Axis, workers: Workers) -> LazyMatrix:
    """H, held by the owners of its `bands`. Tiles are cut on the way, so K travels only once."""
    tiles, parents = bands.chunks, _parents(matrix.table, bands.chunks)
    # A block may hold no more than a square one of the largest side would.
    groups = max(_COLUMN_GROUPS, sum(tiles) * max(bands.lengths) // workers.block_size.limit**2)
    runs = [tuple(run.tolist()) for run in np.array_split(range(len(tiles)), groups) if run.size]
    layout = Layout(bands, Axis(tiles, tuple(runs), (0,) * len(runs)), (max(bands.lines) + 1, 1))
    layer, keys = Layer(tokenize(matrix.token, workers.device, repr(layout)), workers), {}

    def by_line(axis: int, own: Sequence[int]) -> Iterator[tuple[Span, Span, list[int]]]:
        """For each line of K's grid, its tiles among `own`, their parents, and their groups."""
        old = (matrix.layout.rows, matrix.layout.cols)[axis]
        for positions, sources in old.by_line(parents[axis][list(own)].tolist()):
            [span] = Span.of(tiles, [sorted(own[at] for at in positions)])
            yield span, Span.of(old.chunks, [sorted({*sources})])[0], old.touching(sources)

    def parts(i: int, j: int) -> Iterator[Task | TaskRef]:
        """A block of H, in a part from each owner of K."""
        lines = by_line(0, [t for t in bands.groups[i] if t >= runs[j][0]]), by_line(1, runs[j])
        for (rows, old_rows, r), (cols, old_cols, c) in product(*lines):
            covering, owner = Region(old_rows, old_cols), int(matrix.layout.owners[r[0], c[0]])
            call: Call = triangular.lower_half, Region(rows, cols), covering
            if matrix.has_recipe:
                yield Task(None, *call, listed([matrix.remake(covering, layer)]), 0)
            elif rows.tiles[-1] >= cols.tiles[0]:
                travels = matrix.workers.name_of(owner) != workers.name_of(bands.lines[i])
                call += listed(matrix.ref(block, layer) for block in product(r, c)), int(travels)
                key = layer.key("cut", i, j, owner)
                yield layer.add(key, owner, *call, round=URGENT, workers=matrix.workers)

    for i, j in layout.blocks():
        region = Region(*Span.of(tiles, [bands.groups[i], runs[j]]))
        keys[i, j] = layer.key("cholesky_input", i, j)
        layer.add(keys[i, j], bands.lines[i], Block.gather, region, listed(parts(i, j)))
    blueprint = Blueprint(table, np.dtype(np.float64), layout, workers)
    return persisted(blueprint.holding(f"cholesky_input-{layer.token}", layer, keys)).known


def factor(
    half: LazyMatrix, accuracy: Accuracy, tol: float | None
) -> tuple[LazyMatrix, Floats] | Breakdown:
    """L, held by the workers, and its diagonal. This blocks."""
    tiles, bands, workers = half.chunks[0], half.layout.rows, half.workers
    count, owners = len(tiles), [bands.lines[band] for band in bands.group_of]
    layer = Layer(uuid.uuid4().hex, workers, product=True)
    singles, [whole] = Span.of(tiles, [[k] for k in range(count)]), Span.of(tiles, [range(count)])
    rows = [TaskRef(layer.key("cholesky_row", k)) for k in range(count)]

    for band, (own, owner) in enumerate(zip(bands.groups, bands.lines, strict=True)):
        source = [half.ref((band, group), layer) for group in half.layout.cols.group_of.tolist()]
        columns: list[TaskRef] = []
        # A band begins once its owner has finished the one before, which can then spill.
        before = [rows[i] for i in range(own[0]) if owners[i] == owner][-1:]
        for k in range(-1, own[-1]):
            after = before if k == 0 else []
            if (i := k + 1) in own:
                copies = len({workers.name_of(w) for w in owners[i:]}) - 1
                halves, above = listed([source[max(k, 0)], source[i]]), rows[k] if i else None
                inputs = Region(singles[i], whole), halves, listed(columns), above, copies
                layer.add(rows[i].key, owner, factor_row, accuracy, *inputs, round=URGENT)
                # A lone thread must make the next row first, or all others would wait for it.
                after = [*after, rows[i]] if workers.machine.threads == 1 else after
            if k >= 0 and (below := [i for i in own if i > k + 1]):
                [span], key = Span.of(tiles, [below]), layer.key("cholesky_column", k, band)
                arguments = accuracy, span, source[k], listed(columns), rows[k], listed(after)
                columns.append(layer.add(key, owner, factor_column, *arguments, round=k))

    # L has keys of its own, so that Dask drops the copies of each row once they have been used.
    blocks, diagonals = {}, {}
    for k, (row, owner) in enumerate(zip(rows, owners, strict=True)):
        add = partial(layer.add, round=URGENT)
        blocks[k, 0] = add(layer.key("cholesky_result", k), owner, handed_on, row)
        diagonals[k] = add(layer.key("cholesky_pivots", k), owner, triangular.diagonal_of, row)
    found, futures = blockwise.run_and_hold(layer, diagonals, blocks, _unless_stuck)
    if broken := [x for x in found.values() if isinstance(x, Breakdown)]:
        return min(broken)

    codes = np.tri(count, dtype=np.uint8) * np.uint8(accuracy.format.code)
    layout = _by_rows(tiles, owners)
    keys = {block: ref.key for block, ref in blocks.items()}
    table = TileTable(half.chunks, codes, tol=tol, structure="lower", exact=not accuracy.per_entry)
    blueprint = Blueprint(table, dtype_for(codes), layout, workers)
    lazy = blueprint.holding(f"cholesky-{layer.token}", layer, keys)
    lower = lazy.persisted({keys[block]: x for block, x in futures.items()})
    return lower.known, np.concatenate(list(found.values()))


def given_factor(lower: LazyMatrix, workers: Workers) -> tuple[LazyMatrix, Floats]:
    """What `factor` gives, from a triangular matrix whose diagonal tiles are square."""
    tiles, dtype = lower.chunks[0], lower.dtype
    layout = _by_rows(tiles, [k % workers.machine.workers for k in range(len(tiles))])
    codes = np.tri(len(tiles), dtype=np.uint8) * np.uint8(FLOAT64.code)
    table = TileTable(lower.chunks, codes, tol=lower.table.tol, structure="lower", exact=False)
    lazy = Blueprint(table, dtype, layout, workers).derive(
        "from_lower", lower.token, [lower], lambda region: (triangular.given_row, region, dtype)
    )
    rows = persisted(lazy)
    found = blockwise.map_blocks(rows, "cholesky_pivots", triangular.diagonal_of)
    return rows.known, np.concatenate([found[k, 0] for k in range(len(tiles))])


def _by_rows(tiles: tuple[int, ...], owners: Sequence[int]) -> Layout:
    """The layout of L, which has a block for each tile row."""
    numbers = tuple(range(len(tiles)))
    rows = Axis(tiles, tuple((k,) for k in numbers), tuple(owners))
    return Layout(rows, Axis(tiles, (numbers,), (0,)), (max(owners) + 1, 1))


def sizes_of(half: LazyMatrix) -> tuple[float, DiagonalScaling | None]:
    """log2 of the norm of the finite tiles of K = H + Hᵀ, and its units."""
    parts = blockwise.map_blocks(
        half, "cholesky_norms", triangular.whole_norms, watch=_unless_stuck
    )
    norms = blockwise.per_tile(half, {block: found[0] for block, found in parts.items()})
    pieces = {k: piece for _, own in parts.values() for k, piece in own.items()}
    diagonal = np.concatenate([pieces[k] for k in sorted(pieces)])
    return log2_total(norms), units_of(diagonal, half.chunks, norms)


class Audit(NamedTuple):
    """What probes Ω, which were divided by `units`, found in a factor."""

    error: float  #: Relative to K, or to K scaled by those units.
    units: Floats  #: One for all rows, or one for each.
    residual: Floats  #: LLᵀ − K times the probes.


def probed_error(half: LazyMatrix, lower: LazyMatrix, log_norm: float, accepted: float) -> Audit:
    """‖(LLᵀ − K)·Ω‖ / ‖K‖, given log2 of ‖K‖. Profiles get an error that is `accepted`."""
    if log_norm == -np.inf:
        return Audit(0.0, np.ones(1), np.empty((0, 0)))
    shift = round(log_norm / 2)  # This keeps both products in range.
    return _audit(half, lower, np.array([2.0**shift]), log_norm - shift, accepted)


def probed_in_units(half: LazyMatrix, lower: LazyMatrix, units: DiagonalScaling) -> Audit:
    """`probed_error` for K scaled to a unit diagonal."""
    found = _audit(half, lower, np.sqrt(units.diagonal), 0, -1)
    log_error = log2_norm(found.residual / found.units[:, None]) - units.log_norm
    return found._replace(error=2.0**log_error)


def _audit(half: LazyMatrix, lower: LazyMatrix, units: Floats, *scale_and_limit: float) -> Audit:
    layer, tiles = blockwise.new_layer(lower), lower.chunks[0]
    [whole] = Span.of(tiles, [range(len(tiles))])
    omega = layer.add(layer.key("cholesky_probes"), None, triangular.scaled_probes, whole, units)
    found = matvec.add_sum([lower], matvec.add_sum([lower.T], omega, layer), layer)
    exact = matvec.add_sum([half, half.T], omega, layer)
    call: Call = triangular.audit, found, exact, *scale_and_limit
    audit = layer.add(layer.key("cholesky_audit"), None, *call)
    error, residual = blockwise.run(layer, {0: audit}, _unless_stuck)[0]
    return Audit(error, units, residual)


def _unless_stuck(futures: list[Future[Any]]) -> None:
    """Wait for `futures`. Dask never resumes a worker that is full of what it cannot spill."""
    before: set[object] = set()
    while True:
        with suppress(TimeoutError):
            wait(futures, _PATIENCE)
            return
        now: set[object] = set()
        for name, info in futures[0].client.scheduler_info(n_workers=-1)["workers"].items():
            if info["status"] == "paused" and not info["metrics"]["task_counts"].get("executing"):
                now.add((name, info["metrics"]["spilled_bytes"]["disk"]))
                if now & before:
                    used, limit = size(info["metrics"]["memory"]), size(info["memory_limit"])
                    raise MemoryError(
                        f"worker {name} stays paused at {used} of its {limit}, with nothing left "
                        "to spill; use smaller tiles, or give the workers more memory"
                    )
        before = now
