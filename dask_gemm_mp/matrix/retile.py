"""Slicing a matrix, and cutting it into other tiles, without changing a value."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.retile_tasks import retile
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import ZERO, Codes, exact_format, widest
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import TileTable

#: For each new tile along an axis: (old tile, entries there, entries in the new tile).
Parts = list[list[tuple[int, slice, slice]]]


def rechunk_matrix(matrix: LazyMatrix, chunks: Chunks) -> LazyMatrix:
    if chunks == matrix.chunks:
        return matrix
    parts = [_overlaps(old, new) for old, new in zip(matrix.chunks, chunks, strict=True)]
    return _retiled(matrix, "rechunk", chunks, parts[0], parts[1]).with_origin_of(matrix)


def slice_matrix(matrix: LazyMatrix, index: tuple[slice, slice]) -> LazyMatrix:
    ranges = [range(*s.indices(n)) for s, n in zip(index, matrix.shape, strict=True)]
    if ranges == [range(n) for n in matrix.shape]:
        return matrix
    rows, cols = (_selection(old, r) for old, r in zip(matrix.chunks, ranges, strict=True))
    sizes = [tuple(part[0][2].stop for part in parts) for parts in (rows, cols)]
    return _retiled(matrix, "getitem", (sizes[0], sizes[1]), rows, cols)


def _overlaps(old: Sequence[int], new: Sequence[int]) -> Parts:
    edges = np.cumsum([0, *old]).tolist()
    result = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(new)]):
        first = min(bisect.bisect_right(edges, start) - 1, len(old) - 1)
        last = max(bisect.bisect_left(edges, stop), first + 1)
        shared = [(t, max(start, edges[t]), min(stop, edges[t + 1])) for t in range(first, last)]
        shared = [part for part in shared if part[1] < part[2]] or shared[:1]
        result.append(
            [
                (t, slice(a - edges[t], b - edges[t]), slice(a - start, b - start))
                for t, a, b in shared
            ]
        )
    return result


def _selection(old: Sequence[int], chosen: range) -> Parts:
    edges, result = np.cumsum([0, *old]).tolist(), []
    while chosen:
        tile = bisect.bisect_right(edges, chosen.start) - 1
        end = edges[tile + 1] if chosen.step > 0 else edges[tile] - 1
        count = min(len(range(chosen.start, end, chosen.step)), len(chosen))
        start = chosen.start - edges[tile]
        stop = start + count * chosen.step
        result.append(
            [(tile, slice(start, stop if stop >= 0 else None, chosen.step), slice(0, count))]
        )
        chosen = chosen[count:]
    return result or [[(0, slice(0, 0), slice(0, 0))]]


def _merged(codes: Codes, parts: Parts) -> Codes:
    """The map with a row for each new tile, in formats that hold the old tiles that make it."""
    merged = codes[[part[0][0] for part in parts]]
    for n, part in enumerate(parts):
        if len(part) > 1:
            merged[n] = widest(codes[[t for t, _, _ in part]], 0)
    return merged


def _retiled_map(codes: Codes, rows: Parts, cols: Parts) -> Codes:
    # The axis that shrinks most goes first, so that the map in between is no larger than either.
    if len(rows) * codes.shape[1] > len(cols) * codes.shape[0]:
        return _merged(_merged(codes.T, cols).T, rows)
    return _merged(_merged(codes, rows).T, cols).T


def _retiled_table(
    matrix: LazyMatrix, chunks: Chunks, rows: Parts, cols: Parts, in_place: bool
) -> TileTable:
    """Parts of one tile keep its format or its factors. Merged tiles lose nothing.

    Where tasks choose between factors and a dense tile, the table has the dense one.
    """
    old, exact = matrix.table, np.uint8(exact_format(matrix.dtype).code)
    codes = _retiled_map(np.where(old.ranks < 0, old.codes, exact), rows, cols)
    firsts = [[parts[0][0] for parts in axis] for axis in (rows, cols)]
    source = np.ix_(*firsts)
    single = np.outer([len(parts) == 1 for parts in rows], [len(parts) == 1 for parts in cols])
    if not old.exact:  # A part of factors of unknown rank may be larger than its dense values.
        single &= np.outer(*map(np.equal, chunks, map(np.take, old.chunks, firsts)))
    factors = None if old.factors is None else old.factors[source] * single[..., None]
    codes = np.where(single, old.codes[source], codes)
    # Tiles have scales of their own, so only the dtype's format is sure to hold several.
    ceilings = np.where(single, old.widest[source], exact * (codes != ZERO.code))
    table = TileTable(chunks, codes, None, old.tol, factors if np.any(factors) else None)
    if not np.array_equal(ceilings, codes):
        table = replace(table, ceilings=ceilings)
    if old.exact and old.factors is not None:
        thin = _retiled_map(old.codes * (old.ranks < 0), rows, cols) == ZERO.code
        joins = (
            thin
            & ~single
            & (codes != ZERO.code)
            & (np.minimum.outer(*chunks) >= LEAST_FACTORED_SIDE)
        )
        table = replace(table, exact=not joins.any())
    table = replace(table, exact=table.exact and old.exact)
    table = replace(table, named=old.named, largest_integer=old.largest_integer)
    table = replace(table, error=error_of(matrix))  # A part has lost no more than the whole.
    stays = rows == cols if old.structure == "symmetric" else in_place
    return table.following(old) if stays else table


def _retiled(
    matrix: LazyMatrix, prefix: str, chunks: Chunks, rows: Parts, cols: Parts
) -> LazyMatrix:
    table = _retiled_table(matrix, chunks, rows, cols, prefix == "rechunk")
    codes, starts = table.codes, [[0, *itertools.accumulate(axis)] for axis in matrix.chunks]
    # Factors are never symmetric bit for bit, so such a matrix has none on its diagonal.
    room = table.bytes
    if table.structure == "symmetric":
        room = room * ~np.eye(len(room), dtype=bool)

    def head(region: Region) -> tuple[Any, ...]:
        own = (
            {t: parts[t] for t in span.tiles}
            for parts, span in ((rows, region.rows), (cols, region.cols))
        )
        return retile, region, region.select(codes), region.select(room), matrix.dtype, *own

    def reads(region: Region) -> Region:
        def span(axis: int, parts: Parts, tiles: Sequence[int]) -> Span:
            old = tuple(sorted({p[0] for t in tiles for p in parts[t]}))
            sizes = tuple(matrix.chunks[axis][t] for t in old)
            return Span(old, sizes, tuple(starts[axis][t] for t in old))

        return Region(span(0, rows, region.rows.tiles), span(1, cols, region.cols.tiles))

    blueprint = Blueprint(table, matrix.dtype, matrix.workers.layout(chunks), matrix.workers)
    return blueprint.derive(prefix, (matrix.token, repr((rows, cols))), [matrix], head, reads)
