"""Slicing a matrix, and cutting it into other tiles, without changing a value."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.retile_tasks import retile
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import ZERO, Codes, exact_format, widest
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import TileTable

#: For each new tile along an axis, its parts: (old tile, entries there, entries in the new tile).
Parts = list[list[tuple[int, slice, slice]]]


def rechunk_matrix(matrix: LazyMatrix, chunks: Chunks) -> LazyMatrix:
    if chunks == matrix.chunks:
        return matrix
    rows = _find_overlaps(matrix.chunks[0], chunks[0])
    cols = _find_overlaps(matrix.chunks[1], chunks[1])
    return _build_from_parts(matrix, "rechunk", chunks, rows, cols).with_origin_of(matrix)


def slice_matrix(matrix: LazyMatrix, index: tuple[slice, slice]) -> LazyMatrix:
    ranges = [range(length)[part] for part, length in zip(index, matrix.shape, strict=True)]
    if ranges == [range(length) for length in matrix.shape]:
        return matrix
    rows = _select_entries(matrix.chunks[0], ranges[0])
    cols = _select_entries(matrix.chunks[1], ranges[1])
    chunks = _list_sizes(rows), _list_sizes(cols)
    return _build_from_parts(matrix, "getitem", chunks, rows, cols)


# The parts of the new tiles along one axis


def _find_overlaps(old: Sequence[int], new: Sequence[int]) -> Parts:
    """Find the parts of the tiles with the sizes `old` that make up those with the sizes `new`."""
    edges = np.cumsum([0, *old]).tolist()
    result = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(new)]):
        first = min(bisect.bisect_right(edges, start) - 1, len(old) - 1)
        last = max(bisect.bisect_left(edges, stop), first + 1)
        parts = []
        for tile in range(first, last):
            low = max(start, edges[tile])
            high = min(stop, edges[tile + 1])
            in_old = slice(low - edges[tile], high - edges[tile])
            in_new = slice(low - start, high - start)
            parts.append((tile, in_old, in_new))
        filled = [part for part in parts if part[2].start < part[2].stop]
        # An empty tile keeps one empty part, from which it takes its format.
        result.append(filled if filled else parts[:1])
    return result


def _select_entries(old: Sequence[int], chosen: range) -> Parts:
    """Make one new tile from each of the tiles `old` that has some of the entries `chosen`."""
    if not chosen:
        return [[(0, slice(0, 0), slice(0, 0))]]
    edges = np.cumsum([0, *old]).tolist()
    result = []
    while chosen:
        tile = bisect.bisect_right(edges, chosen.start) - 1
        end_of_tile = edges[tile + 1] if chosen.step > 0 else edges[tile] - 1
        count = min(len(range(chosen.start, end_of_tile, chosen.step)), len(chosen))
        start = chosen.start - edges[tile]
        stop = start + count * chosen.step
        # A negative stop would count from the tile's end.
        in_old = slice(start, stop if stop >= 0 else None, chosen.step)
        result.append([(tile, in_old, slice(0, count))])
        chosen = chosen[count:]
    return result


def _list_sizes(axis: Parts) -> tuple[int, ...]:
    return tuple(parts[-1][2].stop for parts in axis)


def _list_first_sources(axis: Parts) -> list[int]:
    """List the old tile from which each new one takes its first part."""
    return [parts[0][0] for parts in axis]


# The new table


def _merge_rows(codes: Codes, rows: Parts) -> Codes:
    """Return the map with a row for each new tile row, in formats that hold all of its parts."""
    merged = codes[_list_first_sources(rows)]
    for n, parts in enumerate(rows):
        if len(parts) > 1:
            merged[n] = widest(codes[[tile for tile, _, _ in parts]], 0)
    return merged


def _merge_map(codes: Codes, rows: Parts, cols: Parts) -> Codes:
    # The axis that shrinks most goes first, so that the map in between is no larger than either.
    if len(rows) * codes.shape[1] > len(cols) * codes.shape[0]:
        return _merge_rows(_merge_rows(codes.T, cols).T, rows)
    return _merge_rows(_merge_rows(codes, rows).T, cols).T


def _find_inheriting_tiles(old: TileTable, chunks: Chunks, rows: Parts, cols: Parts) -> Mask:
    """Find the new tiles that keep the format and the rank of the one tile that they come from."""
    along_axes = []
    for old_sizes, new_sizes, axis in zip(old.chunks, chunks, (rows, cols), strict=True):
        inherits = np.array([len(parts) == 1 for parts in axis])
        if not old.exact:
            # A part of factors of unknown rank may take more bytes than its dense values.
            inherits &= np.equal(new_sizes, np.take(old_sizes, _list_first_sources(axis)))
        along_axes.append(inherits)
    return np.outer(*along_axes)


def _may_join_factors(
    old: TileTable, new: TileTable, rows: Parts, cols: Parts, merged: Mask
) -> bool:
    """Whether a `merged` tile has only factored parts, so that a task may keep it factored."""
    if old.factors is None:
        return False
    dense_codes = np.where(old.ranks < 0, old.codes, np.uint8(ZERO.code))
    has_no_dense_part = _merge_map(dense_codes, rows, cols) == ZERO.code
    is_large_enough = np.minimum.outer(*new.chunks) >= LEAST_FACTORED_SIDE
    return bool((merged & (new.codes != ZERO.code) & has_no_dense_part & is_large_enough).any())


def _make_table(
    matrix: LazyMatrix, chunks: Chunks, rows: Parts, cols: Parts, *, keeps_positions: bool
) -> TileTable:
    """Make the table of the new tiles.

    A part of one tile keeps its format or its factors, and a merged tile loses nothing. Where tasks
    choose between factors and a dense tile, the table has the dense one.
    """
    old = matrix.table
    full_width = np.uint8(exact_format(matrix.dtype).code)
    inherits = _find_inheriting_tiles(old, chunks, rows, cols)
    source = np.ix_(_list_first_sources(rows), _list_first_sources(cols))

    dense_codes = np.where(old.ranks < 0, old.codes, full_width)
    codes = np.where(inherits, old.codes[source], _merge_map(dense_codes, rows, cols))
    factors = None
    if old.factors is not None:
        factors = old.factors[source]
        factors[~inherits] = 0
    table = TileTable(
        chunks,
        codes,
        tol=old.tol,
        factors=factors if np.any(factors) else None,
        may_be_narrower=old.may_be_narrower,
        named=old.named,
        largest_integer=old.largest_integer,
        error=error_of(matrix),  # A part has lost no more than the whole.
    )

    if old.largest_integer is not None and not old.named:
        widest_if_merged = _merge_map(old.widest, rows, cols)  # These integers need no scale.
    else:
        # Tiles have scales of their own, so only the dtype's format is sure to hold several.
        widest_if_merged = np.where(codes == ZERO.code, codes, full_width)
    table = table.with_widest(np.where(inherits, old.widest[source], widest_if_merged))
    if not old.exact or _may_join_factors(old, table, rows, cols, merged=~inherits):
        table = replace(table, exact=False)

    keeps_structure = rows == cols if old.structure == "symmetric" else keeps_positions
    return table.following(old) if keeps_structure else table


# The new graph


def _build_from_parts(
    matrix: LazyMatrix, prefix: str, chunks: Chunks, rows: Parts, cols: Parts
) -> LazyMatrix:
    table = _make_table(matrix, chunks, rows, cols, keeps_positions=prefix == "rechunk")
    old_starts = [[0, *itertools.accumulate(sizes)] for sizes in matrix.chunks]
    room = table.bytes  # A tile stays factored only if it fits in its room.
    if table.structure == "symmetric":
        # Factors are never symmetric bit for bit, so such a matrix has none on its diagonal.
        room = room.copy()
        np.fill_diagonal(room, 0)

    def head(region: Region) -> Call:
        codes = region.select(table.codes)
        own_rows = {tile: rows[tile] for tile in region.rows.tiles}
        own_cols = {tile: cols[tile] for tile in region.cols.tiles}
        own_room = region.select(room)
        narrows = table.may_be_narrower
        return retile, region, codes, own_room, matrix.dtype, narrows, own_rows, own_cols

    def find_sources(axis: int, parts: Parts, span: Span) -> Span:
        """Find the old tiles along `axis` from which those of `span` are made."""
        tiles = tuple(sorted({old for new in span.tiles for old, _, _ in parts[new]}))
        sizes = tuple(matrix.chunks[axis][tile] for tile in tiles)
        starts = tuple(old_starts[axis][tile] for tile in tiles)
        return Span(tiles, sizes, starts)

    def reads(region: Region) -> Region:
        return Region(find_sources(0, rows, region.rows), find_sources(1, cols, region.cols))

    blueprint = Blueprint(table, matrix.dtype, matrix.workers.layout(chunks), matrix.workers)
    return blueprint.derive(prefix, (matrix.token, repr((rows, cols))), [matrix], head, reads)
