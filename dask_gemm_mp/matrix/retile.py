"""Choosing tile sizes, and changing them without changing a value."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dask_gemm_mp.lowrank.range_finder import LEAST_SIDE
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.retile_tasks import retile
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.formats import ZERO, Codes, exact_format, widest
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import TileTable

#: For each new tile along an axis: (old tile, entries there, entries in the new tile).
Parts = list[list[tuple[int, slice, slice]]]

#: Tile sizes when none is given. Smaller tiles let ``tol`` follow the data more closely.
_SIDE, _SIDE_FOR_TOL = 1024, 256
#: From each of these sides of a matrix up, ``tol`` doubles its tiles. Dense tiles on the diagonal
#: cost more as tiles grow, and factors less, which balances at a side that grows as √n.
_LARGE = (4096, 24576)
#: From this side up to the last of those, a matrix is factored faster with its tiles in pairs.
_PAIRED = 12288
#: Default tiles grow rather than outnumber this along an axis, which keeps plans small.
_MOST_TILES = 128
#: The client keeps tables with an entry for each tile, and counts bytes in 64 bits.
_TILE_LIMIT, _ENTRY_LIMIT = 2**22, 2**60


def check_count(rows: int, cols: int) -> None:
    """Refuse a matrix of `rows` by `cols` tiles if they are too many."""
    if rows * cols > _TILE_LIMIT:
        raise ValueError(
            f"these chunks make {rows * cols:,} tiles, and a matrix can have at most "
            f"{_TILE_LIMIT:,}; give larger chunks, or rechunk the operands alike"
        )


def _count(chunks: Any, length: int) -> int:
    """The number of tiles that `chunks` makes on an axis, without listing them; 1 if unknown."""
    if isinstance(chunks, tuple | list):
        return len(chunks)
    if isinstance(chunks, numbers.Real) and float(chunks) >= 1:
        return max(1, math.ceil(length / float(chunks)))
    return 1


def resolve_chunks(
    chunks: Any, shape: Sequence[int], for_tol: bool = False, previous: Any = None
) -> Chunks:
    """Dask's forms of `chunks`; None and "auto" mean a size that runs fast."""
    if len(shape) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"shape must be two integers of at least 0, not {shape!r}")
    shape = tuple(map(int, shape))
    if max(shape[0], 1) * max(shape[1], 1) >= _ENTRY_LIMIT:
        raise ValueError(f"no chunks can tile the shape {shape}: a matrix has under 2**60 entries")
    side = _SIDE_FOR_TOL << sum(min(shape) >= n for n in _LARGE) if for_tol else _SIDE
    default = [_default_axis(n, side) for n in shape]
    if isinstance(chunks, dict):
        given = {axis % 2: size for axis, size in chunks.items()}
        chunks = tuple(given.get(axis, (previous or default)[axis]) for axis in (0, 1))
    elif chunks is None or (isinstance(chunks, str) and chunks == "auto"):
        chunks = "auto", "auto"
    if isinstance(chunks, tuple | list) and len(chunks) == 2:
        chunks = tuple(
            d if isinstance(c, str) and c == "auto" else c
            for c, d in zip(chunks, default, strict=True)
        )
    if isinstance(chunks, np.ndarray):
        chunks = chunks.tolist()
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    check_count(*map(_count, sides, shape))
    for size in sides:
        if isinstance(size, str) and size[:1].isdigit():  # Bytes in a tile, such as "8 MiB".
            check_count(1, shape[0] * shape[1] // max(parse_bytes(size) // 8, 1))
    try:
        rows, cols = normalize_chunks(chunks, shape, dtype=np.float64)
        valid = all(size >= 0 for size in (*rows, *cols)) and (sum(rows), sum(cols)) == shape
    except (ValueError, TypeError, ZeroDivisionError):
        valid = False
    if not valid:
        raise ValueError(
            f"chunks={reprlib.repr(chunks)} does not tile the shape {shape}; give a positive tile "
            "size, one for each axis, or the size of every tile"
        )
    check_count(len(rows), len(cols))
    return tuple(map(int, rows)), tuple(map(int, cols))


def chunks_to_factor(length: int) -> Chunks:
    """The default tiles under ``tol`` of a square matrix that is made for its Cholesky factor."""
    axis = resolve_chunks(None, (length, length), True)[0]
    if _PAIRED <= length < _LARGE[-1]:
        axis = tuple(sum(axis[n : n + 2]) for n in range(0, len(axis), 2))
    return axis, axis


def _default_axis(length: int, side: int) -> tuple[int, ...]:
    """Tiles of nearly equal size, in an even number so that they deal out evenly."""
    count = min(math.ceil(length / side), _MOST_TILES)
    if count <= 1:
        return (length,)
    size = 16 * math.ceil(length / (count + count % 2) / 16)
    return normalize_chunks(size, (length,))[0]  # type: ignore[no-any-return]


def common_cuts(*axes: Sequence[int]) -> tuple[int, ...]:
    """Tiles that lie within those of each of `axes`. Cutting a tile changes no value or format."""
    if all(axis == axes[0] for axis in axes):
        return tuple(axes[0])
    ends = sorted({0, *(end for axis in axes for end in itertools.accumulate(axis))})
    return tuple(b - a for a, b in itertools.pairwise(ends)) or (0,)


def rechunked(matrix: LazyMatrix, chunks: Chunks) -> LazyMatrix:
    if chunks == matrix.chunks:
        return matrix
    parts = [_overlaps(old, new) for old, new in zip(matrix.chunks, chunks, strict=True)]
    return _retiled(matrix, "rechunk", chunks, parts[0], parts[1]).meaning(matrix.meant)


def sliced(matrix: LazyMatrix, index: tuple[slice, slice]) -> LazyMatrix:
    ranges = [range(*s.indices(n)) for s, n in zip(index, matrix.shape, strict=True)]
    if ranges == [range(n) for n in matrix.shape]:
        return matrix
    rows, cols = (_selection(old, r) for old, r in zip(matrix.chunks, ranges, strict=True))
    sizes = [tuple(part[0][2].stop for part in parts) for parts in (rows, cols)]
    part = _retiled(matrix, "getitem", (sizes[0], sizes[1]), rows, cols)
    return part.meaning(matrix.meant and matrix.meant.bound)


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
        joins = thin & ~single & (codes != ZERO.code) & (np.minimum.outer(*chunks) >= LEAST_SIDE)
        table = replace(table, exact=not joins.any())
    table = replace(table, exact=table.exact and old.exact)
    table = replace(table, named=old.named, largest_integer=old.largest_integer)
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
