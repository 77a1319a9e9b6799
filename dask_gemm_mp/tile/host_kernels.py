"""The CPU's `Kernels`. This NumPy code defines the bits that the GPU's conversions must give."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dask_gemm_mp.tile import bits, parallel, scaling
from dask_gemm_mp.tile.dense import DenseTile, Extent, compiled_loops
from dask_gemm_mp.tile.devices import Array, is_column_major
from dask_gemm_mp.tile.factored import is_factored
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT64, INT8, Format
from dask_gemm_mp.tile.kernels import Conversion, Row
from dask_gemm_mp.tile.memory import temporary, transposed
from dask_gemm_mp.tile.protocol import Tile

FACTOR_ORDER = "F"

#: A thread multiplies this many rows by vectors at a time.
_PIECE_ROWS = 512
#: A column-major block gets taller pieces, as few rows would be short runs of memory there.
_COLUMN_MAJOR_PIECE_ROWS = 2048
#: Up to this many multiplications, OpenBLAS reads its operands in place instead of copying them.
_MOST_UNCOPIED_WORK = 10**6
#: In strips of fewer rows, reading the vectors again costs more than that saves.
_LEAST_STRIP_ROWS = 8
#: A strip of this many float64 entries stays in cache. Smaller ones cost more in calls.
_STRIP_ENTRIES = 2**18
#: With more vectors than this, BLAS's faster arithmetic outweighs widening the tile for it.
_MOST_COMPILED_VECTORS = 16


def is_bulk(entries: int, vectors: int) -> bool:
    """Whether multiplying so many entries by so many vectors is worth the import of Numba."""
    return entries >= (2**20 if vectors == 1 else 2**22)


def convert(jobs: Iterable[Conversion]) -> list[DenseTile]:
    """See `BatchKernels.convert`."""
    tiles = []
    for tile, fmt, out in jobs:
        rounding = scaling.choose_rounding(tile, fmt)
        write(tile, out, fmt, *rounding)
        tiles.append(scaling.wrap_data(tile, fmt, out, rounding.exponent))
    return tiles


def write(
    tile: DenseTile,
    out: Array,
    fmt: Format,
    exponent: int,
    flush: float = 0.0,
    limit: float = math.inf,
) -> None:
    """See `Kernels.write`."""
    if fmt is tile.format and exponent == tile.exponent:
        if out is not tile.data:
            out[...] = tile.data
        return
    if fmt.itemsize >= 4:
        floats = out
    elif fmt is INT8 and tile.format is FLOAT64:
        floats = tile.temporary("convert", np.float64)  # Float32 could round a value to a tie.
    else:
        floats = tile.temporary("convert", np.float32)
    _decode(tile, tile.data, floats, exponent)
    if flush:
        sizes = np.abs(floats, out=temporary("flush", floats, np.float32))
        small = np.less(sizes, np.float32(flush), out=temporary("small", floats, bool))
        np.copyto(floats, np.float32(0), where=small)
    if limit < math.inf:
        np.copyto(floats, np.clip(floats, -limit, limit), where=np.isfinite(floats))
    if floats is not out:
        fmt.encode(floats, out, tile.extent.finite)


def _decode(tile: DenseTile, data: Array, out: Array, exponent: int) -> None:
    """Write the values of `data`, which is all or part of that of `tile`, over 2**exponent."""
    # Native formats gain nothing from being finite, so they are not measured.
    finite = not tile.format.is_native and tile.extent.finite
    tile.format.decode(data, out, tile.exponent - exponent, finite)


def _widen(tile: DenseTile, exponent: int) -> Array:
    """Return the values over 2**exponent in float64, valid until this thread's next call."""
    if tile.format is FLOAT64 and tile.exponent == exponent:
        return tile.data
    out = tile.temporary("wide", np.float64)
    _decode(tile, tile.data, out, exponent)
    return out


def mirror(tile: DenseTile) -> Array:
    """See `Kernels.mirror`."""
    below = np.tri(len(tile.data), k=-1, dtype=bool)
    return np.where(below, transposed(tile.data), tile.data)


def extents(tiles: Sequence[DenseTile]) -> None:
    """See `BatchKernels.extents`."""
    for tile in tiles:
        tile.known_extent[:] = [_find_extent(tile.data, tile.format)]


def _find_extent(data: Array, fmt: Format) -> Extent:
    """Find an extent. Magnitudes order like their bits, so nothing is decoded."""
    data = data.T if is_column_major(data) else data
    unsigned = np.dtype(f"u{fmt.itemsize}")
    largest = fmt.largest_magnitude
    peak = 0
    floor = largest + 1
    finite = True
    for rows in bits.strips(data) if data.size else ():
        patterns = temporary("strip", data[rows], unsigned)
        fmt.write_magnitudes(data[rows], patterns)
        high = int(patterns.max())
        if high > largest:
            finite = False
            patterns *= patterns <= largest  # This zeroes NaN and inf, without a branch per entry.
            high = int(patterns.max())
        low = int(patterns.min())
        if not low:
            patterns -= unsigned.type(1)  # Zeros wrap round to the top.
            low = int(patterns.min()) + 1
        peak = max(peak, high)
        floor = min(floor, low)
    # In int8, the bits of 128 read as -128.
    values = abs(np.array([peak, min(floor, largest)], unsigned).view(fmt.dtype).astype(float))
    return Extent(float(values[0]), float(values[1]) if floor <= largest else math.inf, finite)


def log2_norms(tiles: Sequence[Tile]) -> list[float]:
    """See `BatchKernels.log2_norms`."""
    return [
        _log2_norm(_widen(t, t.exponent)) + t.exponent
        if isinstance(t, DenseTile)
        else t.log2_norm()
        for t in tiles
    ]


def _log2_norm(values: Array) -> float:
    def sum_squares(x: Array) -> float:
        x = x.T if is_column_major(x) else x
        return float(np.vecdot(x, x).sum())

    with np.errstate(all="ignore"):
        total = sum_squares(values)
        if 1e-250 < total < math.inf:
            return math.log2(total) / 2
        # The squares may have overflowed or underflowed, so scale by the largest entry.
        tile = DenseTile(values, FLOAT64)
        if not tile.extent.finite:
            return math.nan
        if not tile.extent.peak:
            return -math.inf
        return math.log2(sum_squares(tile.values(exponent=tile.top))) / 2 + tile.top


def piece_height(packed: Array, count: int) -> int:
    """See `Kernels.piece_height`. Long rows are faster to read than those of single tiles."""
    return _COLUMN_MAJOR_PIECE_ROWS if is_column_major(packed) else _PIECE_ROWS


def apply(rows: Sequence[Row], exponent: int, entries: int = 0) -> None:
    """See `BatchKernels.apply`. Each of `rows` is a job for the task's threads."""

    def add_row(row: Row) -> None:
        out, products = row
        add_products(out, products, exponent, is_bulk(entries, out.shape[1]))

    parallel.each(add_row, rows, entries)


def add_products(
    out: Array, products: Iterable[tuple[Tile, Array]], exponent: int, bulk: bool
) -> None:
    """Add Σ tile @ vectors / 2**exponent to `out`. Vectors are float64; see `DenseTile.apply`."""
    count = out.shape[1]
    suits_loops = bulk and (count == 1 or count % 4 == 0)
    # Compiled loops add to a row-major outᵀ. That is a separate array unless `out` is column-major.
    transposed = None
    for tile, x in products:
        if suits_loops and is_factored(tile) and compiled_loops():
            if transposed is None:
                transposed = out.T if out.flags.f_contiguous else np.zeros(out.shape[::-1])
            if tile.add_product(transposed, np.ascontiguousarray(x.T), exponent):
                continue
        out += tile.apply(x, exponent, bulk=bulk)
    if transposed is not None and not out.flags.f_contiguous:
        out += transposed.T


def multiply_vectors(tile: DenseTile, vectors: Array, exponent: int, bulk: bool) -> Array:
    """See `Kernels.multiply_vectors`."""
    shift = tile.exponent - exponent
    if bulk and (product := _multiply_compiled(tile, vectors, shift)) is not None:
        return product
    needs_widening = tile.format is not FLOAT64 or shift != 0
    if not needs_widening or tile.data.size <= _STRIP_ENTRIES:
        return thin_product(_widen(tile, exponent), vectors)
    out = np.zeros((len(tile.data), vectors.shape[1]))
    if is_column_major(tile.data):
        for cols, strip in _widen_strips(tile.T, exponent):
            out += strip.T @ vectors[cols]
    else:
        for rows, strip in _widen_strips(tile, exponent):
            out[rows] = thin_product(strip, vectors)
    return out


def _multiply_compiled(tile: DenseTile, vectors: Array, shift: int) -> Array | None:
    """Multiply in one read of the data. Return None where that is impossible or no faster."""
    fmt = tile.format
    if vectors.shape[1] > _MOST_COMPILED_VECTORS or fmt is FLOAT64:
        return None
    loops = compiled_loops()
    if loops is None:
        return None
    # In the other formats, the bits of NaN and inf do not widen to NaN and inf.
    if not (fmt.is_native or fmt is BFLOAT16 or tile.extent.finite):
        return None
    product: Array | None = loops.multiply(tile.data, fmt, shift, vectors)
    return product


def _widen_strips(tile: DenseTile, exponent: int) -> Iterator[tuple[slice, Array]]:
    """Widen a few rows at a time, so that they are still in cache when they are used."""
    height, width = tile.shape
    step = max(_LEAST_STRIP_ROWS, _round_strip_height(_STRIP_ENTRIES // max(width, 1)))
    wide = temporary("wide", tile.data, np.float64, shape=(min(step, height), width))
    for start in range(0, height, step):
        rows = slice(start, start + step)
        strip = tile.data[rows]
        out = wide[: len(strip)]
        _decode(tile, strip, out, exponent)
        yield rows, out


def thin_product(matrix: Array, vectors: Array) -> Array:
    """Return ``matrix @ vectors``. It goes in strips of rows, where that is faster."""
    strip_height = _round_strip_height(_MOST_UNCOPIED_WORK // max(vectors.size, 1))
    row_major = matrix.strides[0] > matrix.strides[1]
    if not row_major or not 0 < strip_height < len(matrix):
        return matrix @ vectors
    height, inner = matrix.shape
    count = vectors.shape[1]
    out = np.empty((height, count), np.result_type(matrix, vectors))
    # One stacked product takes all full strips, and another takes the rows that are left.
    strips = height // strip_height
    stop = strips * strip_height
    stacked_matrix = matrix[:stop].reshape(strips, strip_height, inner)
    stacked_out = out[:stop].reshape(strips, strip_height, count)
    np.matmul(stacked_matrix, vectors, out=stacked_out)
    np.matmul(matrix[stop:], vectors, out=out[stop:])
    return out


def _round_strip_height(rows: int) -> int:
    return rows - rows % _LEAST_STRIP_ROWS
