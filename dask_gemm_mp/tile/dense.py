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

from dask_gemm_mp.tile import bits, compiling, gpu
from dask_gemm_mp.tile.devices import Array, device_of, is_column_major, library_of, move
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT32, FLOAT64, Format, of_dtype
from dask_gemm_mp.tile.memory import temporary, transposed

#: Up to this many multiplications, OpenBLAS reads its operands in place instead of copying them.
_UNCOPIED = 10**6
#: In strips of fewer rows, reading the vectors again costs more than that saves.
_LEAST_ROWS = 8
#: A strip of this many float64 entries stays in cache. Smaller ones cost more in calls.
_STRIP_ENTRIES = 2**18
#: With more vectors than this, BLAS's faster arithmetic outweighs widening the tile for it.
_FEW_VECTORS = 16


def is_bulk(entries: int, vectors: int) -> bool:
    """Whether multiplying so many entries by so many vectors is worth the import of Numba."""
    return entries >= (2**20 if vectors == 1 else 2**22)


class Extent(NamedTuple):
    """The range of the magnitudes in a tile's data, before its exponent applies."""

    peak: float  #: The largest finite one.
    floor: float  #: The smallest one above zero; inf if there is none.
    finite: bool


def scale_into(out: Array, values: Array, exponent: int) -> None:
    """``out[...] = values * 2**exponent``, for any exponent. ldexp is several times slower."""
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
        values, exponent = xp.multiply(values, wide.type(2.0**step), dtype=wide), exponent - step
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
        """A tile that views `values`, which have the dtype of some format."""
        fmt = of_dtype(values.dtype)
        assert fmt is not None
        return cls(values if fmt.itemsize >= 4 else values.view(fmt.carrier), fmt)

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape  # type: ignore[no-any-return]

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
        """This tile with the same entries in another array."""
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
        """This square tile with its upper triangle copied over its lower one."""
        if self.device == "gpu":
            data = library_of(self.data).empty_like(self.data)
            gpu.write([gpu.Target(data, self.format, [self.term(self.exponent, mirrored=True)])])
        else:
            below = np.tri(len(self.data), k=-1, dtype=bool)
            data = np.where(below, transposed(self.data), self.data)
        return Tile(data, self.format, self.exponent)

    def term(self, exponent: int = 0, weight: float = 1.0, mirrored: bool = False) -> gpu.Term:
        """``weight * self / 2**exponent``, as the GPU's kernels take it."""
        return gpu.Term(self.data, self.format, self.exponent - exponent, weight, mirrored)

    def temporary(self, use: str, dtype: Any) -> Array:
        """A `memory.temporary` that suits `write`: of this shape, device and memory order."""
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
        return top + self.exponent + (fraction >= 1 - 2.0**-25 and top < 1024)

    def reaches_below(self, exponent: int) -> bool:
        """Whether some value other than zero is smaller than 2**exponent."""
        return math.log2(self.extent.floor) + self.exponent < exponent

    def values(self, dtype: Any = np.float64, exponent: int = 0) -> Array:
        """The values divided by 2**exponent; the data itself where that needs no work."""
        if self.data.dtype == dtype and self.exponent == exponent:
            return self.data
        out = library_of(self.data).empty_like(self.data, dtype=dtype)
        self.write(out, exponent)
        return out

    def write(self, out: Array, exponent: int = 0) -> None:
        """Write the values, divided by 2**exponent, to a float32 or float64 array."""
        shift = self.exponent - exponent
        if device_of(out) == "gpu":
            fmt = FLOAT64 if out.dtype == np.float64 else FLOAT32
            gpu.write([gpu.Target(out, fmt, [self.term(exponent)])])
        elif self.format.itemsize >= 4:
            scale_into(out, self.data, shift)
        elif out.dtype == np.float32 and abs(shift) <= 120:
            bits.decode(self.data, self.format, out, shift, self.extent.finite)
        else:
            single = self.temporary("decode", np.float32)
            self.write(single, self.exponent)
            scale_into(out, single, shift)

    def _wide(self, exponent: int = 0) -> Array:
        """The values divided by 2**exponent in float64, valid until this thread's next call."""
        if self.format is FLOAT64 and self.exponent == exponent:
            return self.data
        out = self.temporary("wide", np.float64)
        self.write(out, exponent)
        return out

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array:
        """``self @ vectors / 2**exponent`` in float64, for a few vectors on the tile's device.

        `bulk` says that the caller reads enough tiles to be worth loading the compiled loops.
        """
        data, shift = self.data, self.exponent - exponent
        on_cpu = type(data) is np.ndarray
        if self.device == "gpu" and vectors.shape[1] <= gpu.FEW_VECTORS:
            total = library_of(data).zeros((len(data), vectors.shape[1]))
            gpu.add_products([(total, [(self.term(exponent), vectors.astype(float, copy=False))])])
            return total
        if bulk and on_cpu and (out := self._apply_compiled(vectors, shift)) is not None:
            return out
        if not on_cpu or data.size <= _STRIP_ENTRIES or (self.format is FLOAT64 and not shift):
            return thin_product(self._wide(exponent), vectors)
        out = np.zeros((len(data), vectors.shape[1]))
        if is_column_major(data):
            for cols, strip in self.T._wide_strips(exponent):
                out += strip.T @ vectors[cols]
        else:
            for rows, strip in self._wide_strips(exponent):
                out[rows] = thin_product(strip, vectors)
        return out

    def _apply_compiled(self, vectors: Array, shift: int) -> Array | None:
        """`apply` in one read of the data; None where that is not possible, or no faster."""
        fmt = self.format
        if vectors.shape[1] > _FEW_VECTORS or fmt is FLOAT64:
            return None
        # In the other formats, the bits of NaN and inf do not widen to NaN and inf.
        if (loops := compiled_loops()) and (fmt in (FLOAT32, BFLOAT16) or self.extent.finite):
            return loops.multiply(self.data, fmt, shift, vectors)
        return None

    def _wide_strips(self, exponent: int) -> Iterator[tuple[slice, Array]]:
        """`_wide` for a few rows at a time, so that they are still in cache when they are used."""
        height, width = self.shape
        step = max(_LEAST_ROWS, _STRIP_ENTRIES // max(width, 1) // _LEAST_ROWS * _LEAST_ROWS)
        wide = temporary("wide", self.data, np.float64, (min(step, height), width))
        # Decoding asks only whether all is finite, which the whole tile's extent tells.
        known = [self.extent] if self.format.itemsize < 4 else []
        for start in range(0, height, step):
            strip = Tile(self.data[start : start + step], self.format, self.exponent, known)
            strip.write(out := wide[: len(strip.data)], exponent)
            yield slice(start, start + step), out

    def log2_norm(self) -> float:
        """log2 of the Frobenius norm, which may lie beyond float64; NaN unless all is finite."""
        if self.device == "gpu":
            return gpu.log2_norms([[self.term(self.exponent)]])[0] + self.exponent
        return log2_norm(self._wide(self.exponent)) + self.exponent


@functools.cache
def compiled_loops() -> Any:
    """The module of compiled loops; None without Numba, or if that has nowhere to cache them."""
    try:
        with compiling.timed():
            disabled = importlib.import_module("numba").config.DISABLE_JIT
            return None if disabled else importlib.import_module("dask_gemm_mp.tile.compiled")
    except (ImportError, RuntimeError):
        return None


def log2_norm(values: Array) -> float:
    """log2 of the Frobenius norm of a 2-D float64 array; NaN if any entry is not finite."""
    if device_of(values) == "gpu":
        return Tile(values, FLOAT64).log2_norm()

    def squares(x: Array) -> float:
        x = x.T if is_column_major(x) else x
        return float(np.vecdot(x, x).sum())

    with np.errstate(all="ignore"):
        total = squares(values)
        if 1e-250 < total < math.inf:
            return math.log2(total) / 2
        tile = Tile(values, FLOAT64)
        if not tile.extent.finite:
            return math.nan
        if not tile.extent.peak:
            return -math.inf
        return math.log2(squares(tile.values(exponent=tile.top))) / 2 + tile.top


def find_gpu_extents(tiles: Iterable[Any]) -> None:
    """Find the extents of those `tiles` that are on a GPU, with one launch and one wait."""
    tiles = [tile for tile in tiles if not tile.known_extent and tile.device == "gpu"]
    found = gpu.extents([tile.term(tile.exponent) for tile in tiles])
    for tile, extent in zip(tiles, found, strict=True):
        tile.known_extent[:] = [Extent(*extent)]


@functools.cache
def _patterns_of(fmt: Format) -> tuple[np.dtype[Any], int, Any]:
    """The dtype of the bit patterns of `fmt`, its largest finite one, and all bits but the sign."""
    unsigned = np.dtype(f"u{fmt.itemsize}")
    largest = int(np.array(ml_dtypes.finfo(fmt.dtype).max, fmt.dtype).view(unsigned))
    return unsigned, largest, unsigned.type(np.iinfo(unsigned).max >> 1)


def _find_extent(data: Array, fmt: Format) -> Extent:
    """Magnitudes order like their bit patterns, so no format needs decoding for this."""
    data = data.T if is_column_major(data) else data
    unsigned, largest, magnitude_mask = _patterns_of(fmt)
    peak, floor, finite = 0, largest + 1, True
    for rows in bits.strips(data) if data.size else ():
        patterns = temporary("strip", data[rows], unsigned)
        np.bitwise_and(data[rows].view(unsigned), magnitude_mask, out=patterns)
        high = int(patterns.max())
        if high > largest:
            patterns *= patterns <= largest
            high, finite = int(patterns.max()), False
        low = int(patterns.min())
        if not low:
            patterns -= unsigned.type(1)  # Zeros wrap round to the top.
            low = int(patterns.min()) + 1
        peak, floor = max(peak, high), min(floor, low)
    values = np.array([peak, min(floor, largest)], unsigned).view(fmt.dtype).astype(np.float64)
    return Extent(float(values[0]), float(values[1]) if floor <= largest else math.inf, finite)


def thin_product(matrix: Array, vectors: Array) -> Array:
    """``matrix @ vectors``; on the CPU in strips of rows, where that is faster."""
    height = _UNCOPIED // max(vectors.size, 1) // _LEAST_ROWS * _LEAST_ROWS
    by_rows = matrix.strides[0] > matrix.strides[1]
    if type(matrix) is not np.ndarray or not by_rows or not 0 < height < len(matrix):
        return matrix @ vectors
    (rows, inner), count = matrix.shape, vectors.shape[1]
    out, whole = np.empty((rows, count), np.result_type(matrix, vectors)), rows - rows % height
    strips = whole // height, height
    np.matmul(
        matrix[:whole].reshape(*strips, inner), vectors, out=out[:whole].reshape(*strips, count)
    )
    np.matmul(matrix[whole:], vectors, out=out[whole:])
    return out
