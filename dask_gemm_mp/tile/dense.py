"""A tile that holds all of its entries in one array."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.tile import bits, compiling, gpu
from dask_gemm_mp.tile.devices import Array, device_of, is_column_major, library_of, move
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT32, FLOAT64, INT8, Format, of_dtype
from dask_gemm_mp.tile.memory import temporary, transposed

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


class Extent(NamedTuple):
    """The range of the magnitudes in a tile's data, before its exponent applies."""

    peak: float  #: The largest finite one.
    floor: float  #: The smallest one above zero; inf if there is none.
    finite: bool


def scale_into(out: Array, values: Array, exponent: int) -> None:
    """Write ``values * 2**exponent`` to `out`, for any exponent. ldexp is several times slower."""
    xp = library_of(out)
    if not exponent:
        if out is not values:
            xp.copyto(out, values, casting="same_kind")
        return
    wide = np.promote_types(out.dtype, values.dtype)
    limit = 1000 if wide == np.float64 else 120
    while abs(exponent) > limit:
        # The largest step comes last, so that only it can round to a subnormal number.
        step = int(math.copysign(abs(exponent) % limit or limit, exponent))
        values = xp.multiply(values, wide.type(2.0**step), dtype=wide)
        exponent -= step
    xp.multiply(values, wide.type(2.0**exponent), out=out, dtype=wide, casting="same_kind")


@dataclass(frozen=True, eq=False, slots=True)
class Tile:
    """A 2-D array in one format, whose values are ``data * 2**exponent``. It never changes.

    Only this package and the packing of BLAS operands read `data`. All other code goes through
    the methods, so that it does not depend on how a tile holds its values.
    """

    data: Array
    format: Format
    exponent: int = 0
    #: Empty until `extent` is first read. Copies and transposes share the list, and so the work.
    known_extent: list[Extent] = field(default_factory=list)

    @classmethod
    def of(cls, values: Array) -> Tile:
        """Make a tile that views `values`, which have the dtype of some format."""
        fmt = of_dtype(values.dtype)
        assert fmt is not None
        return cls(values if fmt.itemsize >= 4 else values.view(fmt.carrier), fmt)

    @property
    def shape(self) -> tuple[int, int]:
        shape: tuple[int, int] = self.data.shape
        return shape

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    @property
    def device(self) -> str:
        return device_of(self.data)

    @property
    def buffers(self) -> tuple[Array, ...]:
        """The arrays to send or save, from which the tile can be made again bit for bit."""
        return (self.data,)

    def holding(self, data: Array) -> Tile:
        """Return this tile with the same entries in another array."""
        return Tile(data, self.format, self.exponent, self.known_extent)

    def on(self, device: str) -> Tile:
        return self if self.device == device else self.holding(move(self.data, device))

    def dense(self) -> Tile:
        return self

    def part(self, rows: slice, cols: slice) -> Tile:
        return Tile(self.data[rows, cols], self.format, self.exponent)

    @property
    def T(self) -> Tile:
        return self.holding(self.data.T)

    def mirrored(self) -> Tile:
        """Return this square tile with its upper triangle copied over its lower one."""
        if self.device == "gpu":
            data = library_of(self.data).empty_like(self.data)
            gpu.write([gpu.Target(data, self.format, [self.term(self.exponent, mirrored=True)])])
        else:
            below = np.tri(len(self.data), k=-1, dtype=bool)
            data = np.where(below, transposed(self.data), self.data)
        return Tile(data, self.format, self.exponent)

    def term(self, exponent: int = 0, weight: float = 1.0, mirrored: bool = False) -> gpu.Term:
        """Describe ``weight * self / 2**exponent`` as the GPU's kernels take it."""
        return gpu.Term(self.data, self.format, self.exponent - exponent, weight, mirrored)

    def temporary(self, use: str, dtype: DTypeLike) -> Array:
        """Return a `memory.temporary` for `write`, of this shape, device and memory order."""
        return temporary(use, self.data, dtype)

    @property
    def extent(self) -> Extent:
        if not self.known_extent and self.device == "gpu":
            find_gpu_extents([self])
        if not self.known_extent:
            self.known_extent.append(_find_extent(self.data, self.format))
        return self.known_extent[0]

    @property
    def top(self) -> int:
        """The least e with all finite magnitudes below 2**e, once rounded to float32's digits."""
        fraction, top = math.frexp(self.extent.peak)
        if not fraction:
            return 0
        if fraction >= 1 - 2.0**-25 and top < 1024:
            top += 1  # Rounding carries the peak up to the next power of two.
        return top + self.exponent

    def reaches_below(self, exponent: int) -> bool:
        """Whether some value other than zero is smaller than 2**exponent."""
        return math.log2(self.extent.floor) + self.exponent < exponent

    def values(self, dtype: DTypeLike = np.float64, exponent: int = 0) -> Array:
        """Return the values divided by 2**exponent. If that needs no work, they are not a copy."""
        if self.data.dtype == dtype and self.exponent == exponent:
            return self.data
        out: Array = library_of(self.data).empty_like(self.data, dtype=dtype)
        self.write(out, exponent)
        return out

    def write(self, out: Array, exponent: int = 0) -> None:
        """Write the values, divided by 2**exponent, to a float32 or float64 array."""
        shift = self.exponent - exponent
        if device_of(out) == "gpu":
            fmt = FLOAT64 if out.dtype == np.float64 else FLOAT32
            gpu.write([gpu.Target(out, fmt, [self.term(exponent)])])
        elif self.data.dtype == self.format.dtype:
            scale_into(out, self.data, shift)
        elif out.dtype == np.float32 and abs(shift) <= 120:
            bits.decode(self.data, self.format, out, shift, self.extent.finite)
        else:
            single = self.temporary("decode", np.float32)
            self.write(single, self.exponent)
            scale_into(out, single, shift)

    def _widen(self, exponent: int = 0) -> Array:
        """Return the values over 2**exponent in float64, valid until this thread's next call."""
        if self.format is FLOAT64 and self.exponent == exponent:
            return self.data
        out = self.temporary("wide", np.float64)
        self.write(out, exponent)
        return out

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array:
        """Return ``self @ vectors / 2**exponent`` in float64, for a few vectors on this device.

        `bulk` says that the caller reads enough tiles to be worth loading the compiled loops.
        """
        if self.device == "gpu" and vectors.shape[1] <= gpu.FEW_VECTORS:
            return self._apply_on_gpu(vectors, exponent)
        if type(self.data) is np.ndarray:
            shift = self.exponent - exponent
            if bulk and (product := self._apply_compiled(vectors, shift)) is not None:
                return product
            needs_widening = self.format is not FLOAT64 or shift != 0
            if needs_widening and self.data.size > _STRIP_ENTRIES:
                return self._apply_in_strips(vectors, exponent)
        return thin_product(self._widen(exponent), vectors)

    def _apply_on_gpu(self, vectors: Array, exponent: int) -> Array:
        out: Array = library_of(self.data).zeros((len(self.data), vectors.shape[1]))
        product = self.term(exponent), vectors.astype(float, copy=False)
        gpu.add_products([(out, [product])])
        return out

    def _apply_in_strips(self, vectors: Array, exponent: int) -> Array:
        out = np.zeros((len(self.data), vectors.shape[1]))
        if is_column_major(self.data):
            for cols, strip in self.T._widen_strips(exponent):
                out += strip.T @ vectors[cols]
        else:
            for rows, strip in self._widen_strips(exponent):
                out[rows] = thin_product(strip, vectors)
        return out

    def _apply_compiled(self, vectors: Array, shift: int) -> Array | None:
        """Do `apply` in one read of the data. Return None where that is impossible or no faster."""
        fmt = self.format
        if vectors.shape[1] > _MOST_COMPILED_VECTORS or fmt is FLOAT64:
            return None
        loops = compiled_loops()
        if loops is None:
            return None
        # In the other formats, the bits of NaN and inf do not widen to NaN and inf.
        if fmt not in (FLOAT32, BFLOAT16, INT8) and not self.extent.finite:
            return None
        product: Array | None = loops.multiply(self.data, fmt, shift, vectors)
        return product

    def _widen_strips(self, exponent: int) -> Iterator[tuple[slice, Array]]:
        """Widen a few rows at a time, so that they are still in cache when they are used."""
        height, width = self.shape
        step = max(_LEAST_STRIP_ROWS, _round_strip_height(_STRIP_ENTRIES // max(width, 1)))
        wide = temporary("wide", self.data, np.float64, shape=(min(step, height), width))
        # Decoding asks only whether all is finite, which the whole tile's extent tells.
        known_extent = [self.extent] if self.format.itemsize < 4 else []
        for start in range(0, height, step):
            rows = slice(start, start + step)
            strip = Tile(self.data[rows], self.format, self.exponent, known_extent)
            out = wide[: len(strip.data)]
            strip.write(out, exponent)
            yield rows, out

    def log2_norm(self) -> float:
        """Return log2 of the Frobenius norm, which may pass float64's range; NaN if not finite."""
        if self.device == "gpu":
            return gpu.log2_norms([[self.term(self.exponent)]])[0] + self.exponent
        return log2_norm(self._widen(self.exponent)) + self.exponent


@functools.cache
def compiled_loops() -> Any:
    """Import the compiled loops. Return None without Numba, or if it has nowhere to cache them."""
    try:
        with compiling.timed():
            if importlib.import_module("numba").config.DISABLE_JIT:
                return None
            return importlib.import_module("dask_gemm_mp.tile.compiled")
    except (ImportError, RuntimeError):
        return None


def log2_norm(values: Array) -> float:
    """Return log2 of the Frobenius norm of a 2-D float64 array; NaN if any entry is not finite."""
    if device_of(values) == "gpu":
        return Tile(values, FLOAT64).log2_norm()

    def sum_squares(x: Array) -> float:
        x = x.T if is_column_major(x) else x
        return float(np.vecdot(x, x).sum())

    with np.errstate(all="ignore"):
        total = sum_squares(values)
        if 1e-250 < total < math.inf:
            return math.log2(total) / 2
        # The squares may have overflowed or underflowed, so scale by the largest entry.
        tile = Tile(values, FLOAT64)
        if not tile.extent.finite:
            return math.nan
        if not tile.extent.peak:
            return -math.inf
        return math.log2(sum_squares(tile.values(exponent=tile.top))) / 2 + tile.top


def find_gpu_extents(tiles: Iterable[Any]) -> None:
    """Find the extents of those `tiles` that are on a GPU, with one launch and one wait."""
    tiles = [tile for tile in tiles if not tile.known_extent and tile.device == "gpu"]
    found = gpu.extents([tile.term(tile.exponent) for tile in tiles])
    for tile, extent in zip(tiles, found, strict=True):
        tile.known_extent[:] = [Extent(*extent)]


@functools.cache
def _patterns_of(fmt: Format) -> tuple[np.dtype[Any], int, Any]:
    """Return the dtype of `fmt`'s bits, its largest finite pattern, and a mask without the sign."""
    unsigned = np.dtype(f"u{fmt.itemsize}")
    if fmt is INT8:
        return unsigned, 128, None
    largest = int(np.array(ml_dtypes.finfo(fmt.dtype).max, fmt.dtype).view(unsigned))
    return unsigned, largest, unsigned.type(np.iinfo(unsigned).max >> 1)


def _find_extent(data: Array, fmt: Format) -> Extent:
    """Find an extent on the host. Magnitudes order like their bits, so nothing is decoded."""
    data = data.T if is_column_major(data) else data
    unsigned, largest, magnitude_mask = _patterns_of(fmt)
    peak = 0
    floor = largest + 1
    finite = True
    for rows in bits.strips(data) if data.size else ():
        patterns = temporary("strip", data[rows], unsigned)
        if fmt is INT8:
            np.abs(data[rows], out=patterns.view(np.int8))  # -128 keeps its bits, which are 128's.
        else:
            np.bitwise_and(data[rows].view(unsigned), magnitude_mask, out=patterns)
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
    values = abs(np.array([peak, min(floor, largest)], unsigned).view(fmt.dtype).astype(float))
    return Extent(float(values[0]), float(values[1]) if floor <= largest else math.inf, finite)


def thin_product(matrix: Array, vectors: Array) -> Array:
    """Return ``matrix @ vectors``. On the CPU it goes in strips of rows, where that is faster."""
    strip_height = _round_strip_height(_MOST_UNCOPIED_WORK // max(vectors.size, 1))
    row_major = matrix.strides[0] > matrix.strides[1]
    if type(matrix) is not np.ndarray or not row_major or not 0 < strip_height < len(matrix):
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
