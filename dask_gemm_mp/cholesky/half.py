"""H, the half of K that a factorization reads: H = tril(K) − diag(K) / 2, so K = H + Hᵀ.

H has tiles that are square on the diagonal. Each lies within one of K's tiles, its *parent*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_gemm_mp.cholesky import input_tasks
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import Block, Region, Span
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.placement import Axis, Ints, Layout
from dask_gemm_mp.tile.table import TileTable

#: H is held in about this many groups of tile columns on each worker.
_COLUMN_GROUPS = 8
#: It has fewer if a block would be below these bytes, as its tasks would cost more than their work.
_LEAST_BLOCK_BYTES = 2**25


def make_half_table(table: TileTable, tiles: tuple[int, ...]) -> TileTable:
    """The table of H in `tiles`, from the `table` of K."""
    below = np.tri(len(tiles), k=-1, dtype=bool)
    parents = np.ix_(*_find_parents(table, tiles))
    codes = table.widest[parents]
    codes[~below] = 0
    np.fill_diagonal(codes, FLOAT64.code)
    factors = None
    if table.factors is not None:
        factors = table.factors[parents]
        factors[~below] = 0
    return TileTable((tiles, tiles), codes, factors=factors, exact=table.exact)


def take_half(matrix: LazyMatrix, table: TileTable, bands: Axis, workers: Workers) -> LazyMatrix:
    """H, held by the owners of its `bands`. Tiles are cut on the way, so K travels only once."""
    layout = _lay_out(table, bands, workers)
    parents = _find_parents(matrix.table, bands.chunks)
    layer = Layer(tokenize(matrix.token, workers.device, repr(layout)), workers)

    def add_parts(i: int, j: int) -> Iterator[Task | TaskRef]:
        """Cut block (i, j) of H out of K, in one part for each of K's owners."""
        own_cols = layout.cols.groups[j]
        own_rows = [tile for tile in bands.groups[i] if tile >= own_cols[0]]
        row_pieces = _split_by_line(own_rows, bands.chunks, parents[0], matrix.layout.rows)
        col_pieces = _split_by_line(own_cols, bands.chunks, parents[1], matrix.layout.cols)
        for rows, cols in product(row_pieces, col_pieces):
            region = Region(rows.span, cols.span)
            covering = Region(rows.parents, cols.parents)
            if matrix.has_recipe:
                # The band's owner makes these tiles of K itself, so nothing travels.
                blocks = make_task_list([matrix.remake(covering, layer)])
                yield Task(None, input_tasks.cut_half, region, covering, blocks, 0)
            elif rows.span.tiles[-1] >= cols.span.tiles[0]:
                # K's owner cuts the part, so only what is on or below the diagonal travels.
                owner = int(matrix.layout.owners[rows.groups[0], cols.groups[0]])
                travels = matrix.workers.name_of(owner) != workers.name_of(bands.lines[i])
                sources = product(rows.groups, cols.groups)
                yield layer.add(
                    layer.key("cut", i, j, owner),
                    owner,
                    input_tasks.cut_half,
                    region,
                    covering,
                    make_task_list(matrix.ref(block, layer) for block in sources),
                    int(travels),
                    round=URGENT,
                    workers=matrix.workers,
                )

    keys = {}
    for i, j in layout.blocks():
        rows, cols = Span.of(bands.chunks, [bands.groups[i], layout.cols.groups[j]])
        parts = make_task_list(add_parts(i, j))
        keys[i, j] = layer.key("cholesky_input", i, j)
        layer.add(keys[i, j], bands.lines[i], Block.gather, Region(rows, cols), parts)
    blueprint = Blueprint(table, np.dtype(np.float64), layout, workers)
    return materialize(blueprint.holding(f"cholesky_input-{layer.token}", layer, keys), "always")


def _find_parents(table: TileTable, tiles: tuple[int, ...]) -> list[Ints]:
    """For each axis of `table`, the tile in which each of `tiles` lies."""
    starts = np.cumsum([0, *tiles[:-1]])
    return [np.searchsorted(np.cumsum(old[:-1]), starts, "right") for old in table.chunks]


def _lay_out(table: TileTable, bands: Axis, workers: Workers) -> Layout:
    """The layout of H, which has a block for each band and each group of tile columns."""
    tiles = bands.chunks
    bytes_of_band = bands.total(table.bytes.sum(1)).max()
    wanted = min(bytes_of_band // _LEAST_BLOCK_BYTES, _COLUMN_GROUPS)
    # A block may hold no more than a square one of the largest side would.
    entries_of_band = sum(tiles) * max(bands.lengths)
    count = max(wanted, entries_of_band // workers.block_size.limit**2, 1)
    runs = np.array_split(range(len(tiles)), count)
    groups = tuple(tuple(run.tolist()) for run in runs if run.size)
    cols = Axis(tiles, groups, (0,) * len(groups))
    return Layout(bands, cols, (max(bands.lines) + 1, 1))


class _Piece(NamedTuple):
    """Tiles of H, along one axis, whose parents are on one line of K's process grid."""

    span: Span
    parents: Span
    groups: list[int]  #: The groups of K's layout that hold those parents.


def _split_by_line(
    own: Sequence[int], tiles: tuple[int, ...], parents: Ints, axis: Axis
) -> Iterator[_Piece]:
    """Split the tiles `own` of H by the line of K's `axis` that holds their parents."""
    for positions, sources in axis.by_line(parents[list(own)].tolist()):
        [span] = Span.of(tiles, [sorted(own[at] for at in positions)])
        [parent_span] = Span.of(axis.chunks, [sorted(set(sources))])
        yield _Piece(span, parent_span, axis.find_groups(sources))
