"""A tile that holds all of its entries in one array."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.tile import compiling, gpu, kernels
from dask_gemm_mp.tile.devices import Array, Floats, device_of, library_of, move
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format, of_dtype
from dask_gemm_mp.tile.memory import temporary


class Extent(NamedTuple):
    """The range of the magnitudes in a tile's data, before its exponent applies."""

    peak: float  #: The largest finite one.
    floor: float  #: The smallest one above zero; inf if there is none.
    finite: bool


@dataclass(frozen=True, eq=False, slots=True)
class DenseTile:
    """A `Tile` that is a 2-D array in one format, whose values are ``data * 2**exponent``.

    Only this package and the packing of BLAS operands read `data`. All other code goes through
    the methods, so that it does not depend on how a tile holds its values. The methods leave the
    work to the `kernels` of the tile's device.
    """

    data: Array
    format: Format
    exponent: int = 0
    #: Empty until `extent` is first read. Copies and transposes share the list, and so the work.
    known_extent: list[Extent] = field(default_factory=list)

    @classmethod
    def of(cls, values: Array) -> DenseTile:
        """Make a tile that views `values`, which have the dtype of some format."""
        fmt = of_dtype(values.dtype)
        assert fmt is not None
        return cls(values if fmt.is_native else values.view(fmt.carrier), fmt)

    @property
    def shape(self) -> tuple[int, int]:
        shape: tuple[int, int] = self.data.shape
        return shape

    @property
    def rank(self) -> int:
        return -1

    @property
    def counts(self) -> tuple[int, ...]:
        return (0,) * len(FACTOR_FORMATS)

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

    def holding(self, data: Array) -> DenseTile:
        return DenseTile(data, self.format, self.exponent, self.known_extent)

    def on(self, device: str) -> DenseTile:
        return self if self.device == device else self.holding(move(self.data, device))

    def dense(self) -> DenseTile:
        return self

    def part(self, rows: slice, cols: slice) -> DenseTile:
        return DenseTile(self.data[rows, cols], self.format, self.exponent)

    @property
    def T(self) -> DenseTile:
        return self.holding(self.data.T)

    def mirrored(self) -> DenseTile:
        """Return this square tile with its upper triangle copied over its lower one."""
        return DenseTile(kernels.of(self.data).mirror(self), self.format, self.exponent)

    def term(self, exponent: int = 0, weight: float = 1.0, mirrored: bool = False) -> gpu.Term:
        """Describe ``weight * self / 2**exponent`` as the GPU's kernels take it."""
        return gpu.Term(self.data, self.format, self.exponent - exponent, weight, mirrored)

    def temporary(self, use: str, dtype: DTypeLike) -> Array:
        """Return a `memory.temporary` for `write`, of this shape, device and memory order."""
        return temporary(use, self.data, dtype)

    @property
    def extent(self) -> Extent:
        if not self.known_extent:
            kernels.of(self.data).extents([self])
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
        if self.data.dtype == dtype and self.exponent == exponent:
            return self.data
        out: Array = library_of(self.data).empty_like(self.data, dtype=dtype)
        self.write(out, exponent)
        return out

    def write(self, out: Array, exponent: int = 0) -> None:
        fmt = FLOAT64 if out.dtype == np.float64 else FLOAT32
        kernels.of(out).write(self, out, fmt, exponent)

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array:
        return kernels.of(self.data).multiply_vectors(self, vectors, exponent, bulk)

    def scaled(self, rows: Floats, cols: Floats) -> DenseTile:
        return DenseTile.of(self.values() * move(rows)[:, None] * move(cols))

    def row_squares(self, exponent: int) -> Floats:
        values = self.values(np.float64, exponent)
        squares: Floats = move(library_of(values).einsum("ij,ij->i", values, values), "cpu")
        return squares

    def log2_norm(self) -> float:
        return kernels.of(self.data).log2_norms([self])[0]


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
    return DenseTile(values, FLOAT64).log2_norm()


def find_gpu_extents(tiles: Iterable[Any]) -> None:
    """Find the extents of those `tiles` that are on a GPU, with one launch and one wait."""
    on_gpu = [tile for tile in tiles if not tile.known_extent and tile.device == "gpu"]
    kernels.on("gpu").extents(on_gpu)
