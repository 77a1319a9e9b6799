"""A tile that is known only as a sum: of thin terms, and of dense tiles.

Everything that is compressed comes as such a sum: a stored tile, the products for one tile of a
result or of a Cholesky factor, and the sum of two tiles. Without a dense part it is never formed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.lowrank.cutoff import count_above, find_log_limits, log_weight
from dask_gemm_mp.tile import DenseTile, FactoredTile, Tile, is_factored
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, is_column_major, library, library_of, move
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import temporary

#: The two thin matrices x and y of a product xᵀ·y. Both are in float64, or both in float32.
Thin = tuple[Array, Array]

#: A residual is formed in strips of this many entries, which stay in a CPU's cache.
_STRIP_ENTRIES = 2**18
#: A triangle is summed in strips of this many rows.
_TRIANGLE_ROWS = 256


class Implicit:
    """Σ xᵀ·y over thin terms, plus a dense part if any dense tile was added."""

    def __init__(self, shape: tuple[int, int], terms: Sequence[Thin] = (), guess: int = 0) -> None:
        self.shape = shape
        #: Its rank is expected to be at least this. 0 stands for no guess.
        self.guess = guess
        self._terms = list(terms)
        self._dense: list[tuple[float, DenseTile]] = []

    @classmethod
    def of(cls, tile: Tile) -> Self:
        """Make the sum of one tile."""
        total = cls(tile.shape)
        total.add_tile(1.0, tile)
        return total

    def add_tile(self, weight: float, tile: Tile, log_cutoff: float = -math.inf) -> None:
        """Add ``weight * tile``. A factored one becomes thin terms, and may lose 2**log_cutoff."""
        if not is_factored(tile):
            self._dense.append((weight, tile.dense()))
            return
        tile = tile.times(*math.frexp(weight))
        log_limits = find_log_limits(log_cutoff, log_weight(tile))
        wide = count_above(tile, log_limits[FLOAT64]) if FLOAT32 in log_limits else tile.rank
        if wide:
            self._terms.append(_as_thin_term(tile, 0, wide, FLOAT64))
        if wide < tile.rank:
            self._terms.append(_as_thin_term(tile, wide, tile.rank, FLOAT32))
        # A tile may have been stored more accurately than this sum will be.
        self.guess = max(self.guess, tile.rank * 3 // 4)

    @property
    def width(self) -> float:
        """The number of directions in its thin terms, or inf if it has a dense part."""
        return math.inf if self._dense else sum(len(x) for x, _ in self._terms)

    def add_to(self, out: Array, upper: bool = False) -> None:
        """Add the sum to a row-major array, which must be float64 if there are thin terms.

        With `upper`, only the upper triangle of `out` counts, and much of the rest is skipped.
        """
        with meter.timed("convert", "result"):
            for weight, tile in self._dense:
                values = tile.values(out.dtype)
                if weight == 1:
                    out += values
                elif weight == -1:
                    out -= values
                else:
                    out += weight * values
        if not out.size:
            return
        step = _TRIANGLE_ROWS if upper and type(out) is np.ndarray else len(out)
        for start in range(0, len(out), step):
            rows = slice(start, start + step)
            for x, y in self._terms:
                _add_product(x[:, rows], y[:, start:], out[rows, start:])

    def values(self) -> Array:
        """Form the sum as a new float64 array."""
        out: Array = library().zeros(self.shape)
        self.add_to(out)
        return out

    def dense(self) -> DenseTile:
        """Form the sum, which then replaces its terms. A lone tile of weight 1 is not copied."""
        is_formed = not self._terms and [weight for weight, _ in self._dense] == [1]
        if not is_formed:
            self._dense = [(1.0, DenseTile(self.values(), FLOAT64))]
            self._terms = []
        return self._dense[0][1]

    def _entries(self) -> Array:
        """Like `dense`, as a float64 array. A narrower tile is widened only once."""
        values = self.dense().values()
        self._dense = [(1.0, DenseTile(values, FLOAT64))]
        return values

    def times(self, rows: Array, transposed: bool = False) -> Array:
        """Compute ``rows @ self``, or ``rows @ self.T``, as a new float64 array."""
        if self._dense:
            values = self._entries()
            return rows @ (values.T if transposed else values)
        parts = []
        for x, y in self._terms:
            name = (FLOAT64 if x.itemsize == 8 else FLOAT32).name
            meter.count("flops", name, 2 * len(rows) * len(x) * sum(self.shape))
            first, second = (y, x) if transposed else (x, y)
            with meter.timed("kernel", name):
                parts.append(rows.astype(x.dtype, copy=False) @ first.T @ second)
        return _add_in_float64(parts)

    def sample(self, side: int) -> Array:
        """Form `side` evenly spaced rows and as many columns, in float64."""
        rows, cols = (slice(0, n // side * side, n // side) for n in self.shape)
        parts = [weight * tile.part(rows, cols).values() for weight, tile in self._dense]
        parts += [x[:, rows].copy().T @ y[:, cols].copy() for x, y in self._terms]
        return _add_in_float64(parts)

    def distance_to(self, tile: FactoredTile | None) -> float:
        """Compute ‖self − tile‖ from all entries, and not by probes. None stands for zero."""
        negated = []
        if tile is not None:
            negated.append(_as_thin_term(tile.times(-1.0), 0, tile.rank, FLOAT64))
        if self._dense:
            return _measure_residual(self._entries(), negated)
        terms = self._terms + negated
        if not terms:
            return 0.0
        xp = library_of(terms[0][0])
        x, y = (xp.concatenate(side, dtype=np.float64) for side in zip(*terms, strict=True))
        # With xᵀ = Q·R, the norm is that of R·y. The terms cancel in that product, and not in a
        # sum of squares, which would lose half of the digits.
        return float(np.exp2(log2_norm(xp.linalg.qr(x.T, mode="r") @ y)))


def _add_in_float64(parts: Sequence[Array]) -> Array:
    """Add up `parts`. The first may be overwritten."""
    total: Array = parts[0].astype(np.float64, copy=False)
    for part in parts[1:]:
        total += part
    return total


def _add_product(x: Array, y: Array, out: Array) -> None:
    """``out += x.T @ y``."""
    fmt = FLOAT64 if x.itemsize == 8 else FLOAT32
    with meter.timed("kernel", fmt.name):
        if fmt is FLOAT64:
            interface.current().gemm(x.T, y, out, FLOAT64, 1.0)
        else:
            out += np.matmul(x.T, y, out=temporary("narrow", out, np.float32, out.shape))
    meter.count("flops", fmt.name, 2 * len(x) * out.size)


def _as_thin_term(tile: FactoredTile, start: int, stop: int, fmt: Format) -> Thin:
    """Decode the directions from `start` to `stop`."""
    weights = np.ldexp(tile.weights[start:stop, None], tile.exponent).astype(fmt.dtype)
    u, v = tile.directions(fmt.dtype, stop)
    return u[start:], move(weights, tile.device) * v[start:]


def _measure_residual(values: Array, terms: Sequence[Thin]) -> float:
    """Compute ‖values + Σ xᵀ·y‖."""
    if is_column_major(values):  # A copy in the same order is several times faster.
        return _measure_residual(values.T, [(y, x) for x, y in terms])
    height, width = values.shape
    step = max(_STRIP_ENTRIES // width, 1) if type(values) is np.ndarray else height
    norms = []
    for start in range(0, height, step):
        strip = values[start : start + step]
        residual = temporary("residual", values, np.float64, strip.shape)
        residual[...] = strip
        for x, y in terms:
            interface.current().gemm(x[:, start : start + step].T, y, residual, FLOAT64)
        norms.append(np.exp2(log2_norm(residual)))
    return math.hypot(*norms)
