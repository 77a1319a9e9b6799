"""The tasks of a Cholesky factorization: a tile row of L, and a worker's part of a tile column.

Both form S = K(i,k) − Σₗ L(i,l)·L(k,l)ᵀ, and then solve or factor, all on the task's device.
LLᵀ − K differs from zero in a tile only by what was rounded or dropped in making that tile of L,
so each tile can spend its own share of ``tol``.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.cholesky.accuracy import Accuracy
from dask_gemm_mp.cholesky.products import Products
from dask_gemm_mp.display.text import size
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.recompress import needed_directions
from dask_gemm_mp.lowrank.tile import LowRankTile, squared_norms
from dask_gemm_mp.lowrank.truncation import count_by_format
from dask_gemm_mp.tile import Block, DenseTile, Region, Span, Tile, parallel, scaling
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, library, move
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import transposed

#: A triangle is copied this many rows at a time.
_STRIP = 64


class Breakdown(NamedTuple):
    """A pivot that is not positive, or NaN. Later tasks hand it on, and do nothing."""

    row: int
    pivot: float


def factor_row(
    accuracy: Accuracy,
    region: Region,
    halves: Sequence[Block],
    columns: Sequence[Any],
    above: Block | Breakdown | None,
    receivers: int,
) -> Block | Breakdown:
    """A whole tile row k of L, given its tiles in `columns` and the tile row `above`.

    The next column waits for the tiles (k, k − 1) and (k, k). They are made here, ahead of the rest
    of their own columns, so that no other worker waits for the diagonal. `halves` are the blocks of
    H that hold those two. The row will be sent to `receivers` other workers.
    """
    span = region.rows
    k = span.tiles[0]

    # L(k,k−1) = (K(k,k−1) − Σₗ L(k,l)·L(k−1,l)ᵀ)·L(k−1,k−1)⁻ᵀ.
    if above is not None:
        columns = [*columns, factor_column(accuracy, span, halves[0], columns, above)]
    if breakdown := find_breakdown(columns):
        return breakdown
    tiles = {(k, j): block.tiles[k, j] for j, block in enumerate(columns) if (k, j) in block.tiles}

    # S = K(k,k), in its upper triangle only. That is H(k,k)ᵀ with its diagonal doubled.
    values = _copy_transposed(halves[-1].tiles[k, k].values())
    values.reshape(-1)[:: len(values) + 1] *= 2
    values = values.astype(accuracy.format.dtype, copy=False)

    # S ← S − Σₗ L(k,l)·L(k,l)ᵀ.
    square = Region(span, span)
    products = Products(accuracy, square, columns, Block(region, tiles))
    products.for_each_tile(Block(square, {}), lambda _, total: total.add_to(values, upper=True))

    # L(k,k) = chol(S).
    if breakdown := _factor_tile(values, span.starts[0], accuracy.format):
        return breakdown
    tiles[k, k] = DenseTile(copy_lower_triangle(values.T), accuracy.format)

    row = Block(region, tiles)
    count_traffic(row, receivers)
    return row


def _copy_transposed(values: Array) -> Array:
    """A row-major copy of the transpose."""
    on_host = type(values) is np.ndarray  # There `transposed` has made a copy already.
    return transposed(values).astype(np.float64, order="C", copy=not on_host)


def factor_column(
    accuracy: Accuracy,
    rows: Span,
    half: Block,
    columns: Sequence[Any],
    row: Block | Breakdown,
    waits_for: object = None,
) -> Block | Breakdown:
    """The tiles `rows` of L below the diagonal tile of `row`, given their earlier `columns`.

    `waits_for` is not read. It makes Dask run other tasks first.
    """
    if breakdown := find_breakdown([row, *columns]):
        return breakdown
    assert isinstance(row, Block)
    _check_room(accuracy.room, row, columns)
    k = row.region.rows.tiles[0]
    region = Region(rows, row.region.rows)
    source = Block.gather(region, [half])
    if not accuracy.per_entry:
        return _factor_dense_column(accuracy.format, source, columns, row)

    products = Products(accuracy, region, columns, row)
    diagonal = row.tiles[k, k].data
    # An error in a tile of L reaches LLᵀ times the diagonal tile, so by this much on average.
    gain = 2.0 ** log2_norm(diagonal) / math.sqrt(len(diagonal))

    def make_tile(position: int, total: Implicit) -> Tile | Breakdown | None:
        # L(i,k) = S·L(k,k)⁻ᵀ, for the total S = K(i,k) − Σₗ L(i,l)·L(k,l)ᵀ.
        per_entry = accuracy.per_entry_at(rows.tiles[position], k)
        return _solve_compressed(total, rows.starts[position], diagonal, gain, per_entry)

    made: list[Any] = products.for_each_tile(source, make_tile)
    if breakdown := find_breakdown(made):
        return breakdown
    tiles = {index: tile for (_, index), tile in zip(region, made, strict=True) if tile}
    return Block(region, tiles)


def _check_room(room: float, row: Block, columns: Sequence[Block]) -> None:
    """Raise `MemoryError` if a task reads more bytes of L than the memory plan has `room` for."""
    read = sum(block.nbytes for block in (row, *columns))
    if read > room:
        first = row.region.rows.starts[0]
        raise MemoryError(
            f"the Cholesky factor has outgrown its plan: at column {first:,} a task reads "
            f"{size(read)} of it, and has room for {size(int(room))}; raise tol, put the "
            "points in spatial order, or use more workers or more memory"
        )


def _factor_dense_column(fmt: Format, source: Block, columns: Sequence[Block], row: Block) -> Block:
    """`factor_column` with no error to spend. BLAS sums and solves in the result's own memory."""
    region = source.region
    k = region.cols.tiles[0]
    lefts: list[Any] = [
        Block.gather(Region(region.rows, column.region.cols), [column]).packed for column in columns
    ]
    rights = [row.tiles[k, j].values(fmt.dtype) for j in range(k)]
    diagonal = row.tiles[k, k].values(fmt.dtype)
    buffers = OutputBuffers(region, np.full(region.numblocks, fmt.code, np.uint8))
    values = buffers.packed
    assert values is not None  # Tiles of one format share one buffer.

    def make_tiles(positions: list[int]) -> None:
        own = region.rows.packed(positions[0], positions[-1] + 1)
        # P = Σₗ L(i,l)·L(k,l)ᵀ.
        with meter.timed("kernel", fmt.name):
            for left, right in zip(lefts, rights, strict=True):
                interface.current().gemm(left[own], right.T, values[own], fmt)
        # S = K(i,k) − P.
        with meter.timed("convert", "result"):
            for position in positions:
                place = values[region.rows.packed(position)]
                np.subtract(source.tile((position, 0)).values(fmt.dtype), place, out=place)
        # L(i,k) = S·L(k,k)⁻ᵀ.
        _solve_in_place(diagonal, values[own])

    batches = parallel.batches(list(range(region.numblocks[0])))
    parallel.each(make_tiles, batches, values.size)
    meter.count("flops", fmt.name, 2 * values.size * region.cols.starts[0])
    return buffers.block(map(DenseTile.of, buffers.places.values()))


def _solve_compressed(
    total: Implicit, first_row: int, diagonal: Array, gain: float, per_entry: float
) -> Tile | Breakdown | None:
    """S·L(k,k)⁻ᵀ in few bytes, where S is `total` and may be off by `per_entry`.

    The result is None if S is so small that the tile counts as zero.
    """
    allowed = per_entry * math.sqrt(math.prod(total.shape))
    compressed = needed_directions(total, allowed)
    if compressed is None:
        return _solve_full_rank(total.values(), first_row, diagonal, gain, allowed)
    directions, weights = compressed
    if not len(weights):
        return None
    return _solve_low_rank(directions, weights, total.shape[0], diagonal, gain, allowed)


def _solve_full_rank(
    values: Array, first_row: int, diagonal: Array, gain: float, allowed: float
) -> Tile | Breakdown:
    """``values``·L(k,k)⁻ᵀ, in the narrowest format whose rounding moves LLᵀ within `allowed`."""
    _solve_in_place(diagonal, values)
    tile = DenseTile(values, FLOAT64)
    norm = gain * 2.0 ** tile.log2_norm()
    if not norm < math.inf:
        # Products are dropped by their norms, so NaN would not reach the pivot of its own row.
        is_finite = library().isfinite(values).all(1)
        return Breakdown(first_row + int(is_finite.argmin()), math.nan)
    for fmt in FLOAT16, FLOAT32:
        if norm * fmt.roundoff <= allowed:
            return scaling.convert(tile, fmt)
    return scaling.convert(tile, FLOAT64)


def _solve_low_rank(
    directions: Array, weights: Floats, height: int, diagonal: Array, gain: float, allowed: float
) -> Tile:
    """S·L(k,k)⁻ᵀ for S = Σ weight·u·vᵀ. The solve touches only the vectors v.

    Each row of `directions` holds a u of length `height`, and then its v.
    """
    # vᵀ ← vᵀ·L(k,k)⁻ᵀ.
    right = directions[:, height:]
    _solve_in_place(diagonal, right)
    with meter.timed("convert", "compression"):
        # Each v gets unit length again, and its weight takes up the growth.
        growth = np.sqrt(squared_norms(right))
        right /= move(growth)[:, None]
        new_weights = weights * growth
        order = np.argsort(-new_weights, kind="stable")
        # Rounding u costs the weight before the solve, and v the one after it times the gain.
        costs = (weights * np.maximum(growth * gain, 1))[order]
        # Formats only narrow along the directions, so each counts as the costliest from it on.
        costs = np.maximum.accumulate(costs[::-1])[::-1]
        counts = count_by_format(costs, allowed / 4, len(weights))
        tile = LowRankTile.of(directions[move(order)], new_weights[order], height, counts.tolist())
        return tile.times(1.0)


def _solve_in_place(diagonal: Array, values: Array) -> None:
    """``values ← values · diagonal⁻ᵀ``."""
    fmt = FLOAT64 if values.dtype == np.float64 else FLOAT32
    with meter.timed("kernel", fmt.name):
        interface.current().trsm(diagonal, values, fmt)
    meter.count("flops", fmt.name, values.size * len(diagonal))


def _factor_tile(values: Array, first_row: int, fmt: Format) -> Breakdown | None:
    """Replace the upper triangle of a tile by the transpose of its Cholesky factor."""
    with meter.timed("kernel", fmt.name):
        # As in LAPACK, this is 0 or the number of the pivot that failed, counted from 1.
        failed = interface.current().potrf(values)
    meter.count("flops", fmt.name, len(values) ** 3 // 3)
    pivots = move(values.diagonal(), "cpu")
    if failed:
        pivots = pivots[:failed]
    # Not every LAPACK stops at NaN, and none does at inf.
    not_finite = np.flatnonzero(~np.isfinite(pivots))
    if not_finite.size:
        return Breakdown(first_row + int(not_finite[0]), math.nan)
    if failed:
        return Breakdown(first_row + failed - 1, float(pivots[-1]))
    return None


def read_diagonal(row: Block | Breakdown) -> Floats | Breakdown:
    """The diagonal entries in a tile row of L."""
    if isinstance(row, Breakdown):
        return row
    k = row.region.rows.tiles[0]
    return np.array(move(row.tiles[k, k].values().diagonal(), "cpu"))


def find_breakdown(results: Iterable[object]) -> Breakdown | None:
    """The breakdown in the earliest row among the `results` of tasks, if there is one."""
    return min((result for result in results if isinstance(result, Breakdown)), default=None)


def copy_lower_triangle(values: Array) -> Array:
    """A contiguous copy with zeros above the diagonal, whatever was there."""
    if type(values) is not np.ndarray:
        on_device: Array = library().ascontiguousarray(library().tril(values))
        return on_device
    # NumPy's tril would read every entry, and a mask as large.
    out = np.zeros(values.shape, values.dtype)
    for start in range(0, len(out), _STRIP):
        strip = slice(start, start + _STRIP)
        out[strip, :start] = values[strip, :start]
        out[strip, strip] = np.tril(values[strip, strip])
    return out


def count_traffic(block: Block, receivers: int) -> None:
    """Tell profiles that `block` will be sent to `receivers` other workers."""
    if receivers:
        for tile in block.tiles.values():
            meter.count("bytes", tile.format.name, receivers * tile.nbytes)
