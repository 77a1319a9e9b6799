"""A tile that is held as low-rank factors, whose trailing directions are in narrower formats."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_gemm_mp.tile import bits, compiling, kernels
from dask_gemm_mp.tile.bits import scale_into
from dask_gemm_mp.tile.dense import DenseTile, Extent, compiled_loops, log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, device_of, library_of, move
from dask_gemm_mp.tile.factored import FACTOR_FORMATS, LIFTS, Place, largest_rank
from dask_gemm_mp.tile.formats import FLOAT64, Format
from dask_gemm_mp.tile.memory import temporary

#: Up to this exponent, scaling the weights by it is exact and keeps their products in range.
_LARGEST_EARLY_EXPONENT = 400
#: Up to this power of two, a scale is one float64 number.
_LARGEST_SHIFT = 1000
#: Factors whose weights span more than this share no exponent, as their squares could underflow.
_LARGEST_WEIGHT_RATIO = 2.0**300
#: A squared norm from the directions' inner products is trusted down to this share of the weights'.
_CANCELLED = 0.01
#: NumPy converts this many entries in about the time that it takes to import Numba.
_SLOW_ENTRIES = 2**27
_converted_entries = 0


@dataclass(frozen=True, eq=False, slots=True)
class LowRankTile:
    """A `FactoredTile`, with the values ``2**exponent · Σₚ weights[p]·uₚ·vₚᵀ``.

    A *direction* is a pair (uₚ, vₚ) of vectors whose norms are about 1, or less after slicing.
    Weights fall in size, so a product can drop the trailing directions.
    """

    #: Bytes: for each of `FACTOR_FORMATS`, a row [uₚ, vₚ] for each direction in that format.
    data: Array
    weights: Floats  #: They stay on the host, where products are planned.
    counts: tuple[int, ...]  #: The number of directions in each of `FACTOR_FORMATS`.
    sides: tuple[int, int]  #: The lengths of u and of v.
    exponent: int = 0
    transposed: bool = False  #: Whether u and v have changed places since `data` was written.

    @classmethod
    def of(
        cls, rows: Array, weights: Floats, height: int, counts: Sequence[int], exponent: int = 0
    ) -> LowRankTile:
        """Make a tile of the leading `rows` [uₚ, vₚ], rounded as `counts` says, on their device."""
        counts = tuple(map(int, counts))
        rank = sum(counts)
        data = _encode_directions(rows[:rank], counts)
        return cls(data, weights[:rank].copy(), counts, (height, rows.shape[1] - height), exponent)

    @classmethod
    def joined(
        cls, parts: Sequence[tuple[LowRankTile, Place]], shape: tuple[int, int]
    ) -> LowRankTile:
        """Add up tiles at their places in one of `shape`. No direction is rounded."""
        tiles = [tile.times(1.0) for tile, _ in parts]
        exponent = max(tile.exponent for tile in tiles)
        weights = np.concatenate([np.ldexp(t.weights, t.exponent - exponent) for t in tiles])
        height = shape[0]
        rows = library_of(tiles[0].data).zeros((len(weights), sum(shape)))
        start = 0
        for tile, (to_rows, to_cols) in parts:
            u, v = tile.directions()
            stop = start + tile.rank
            rows[start:stop, :height][:, to_rows] = u
            rows[start:stop, height:][:, to_cols] = v
            start = stop

        order = np.argsort(-np.abs(weights), kind="stable")
        formats = np.concatenate([np.repeat(range(len(t.counts)), t.counts) for t in tiles])[order]
        # Formats narrow as weights fall, so a direction is widened if a wider one comes after it.
        widened = np.minimum.accumulate(formats[::-1])
        counts = np.bincount(widened, minlength=len(FACTOR_FORMATS))
        rows = rows[move(order, tiles[0].device)]
        return cls.of(rows, weights[order], height, counts.tolist(), exponent)

    @classmethod
    def merge(
        cls, parts: Sequence[tuple[LowRankTile, Place]], shape: tuple[int, int], below: bool
    ) -> LowRankTile | None:
        """Join `parts`, or give None if they have too many directions or too unequal weights.

        A tile `below` the diagonal is made as its mirror image is, to keep symmetry bit for bit.
        """
        first, _ = parts[0]
        if len(parts) == 1 and first.shape == shape:
            return first
        if sum(tile.rank for tile, _ in parts) > largest_rank(*shape):
            return None
        if below:
            mirrored = [(tile.T, (cols, rows)) for tile, (rows, cols) in parts]
            mirrored.sort(key=lambda part: part[1][0].start)
            whole = cls.joined(mirrored, shape[::-1]).T
        else:
            whole = cls.joined(parts, shape)
        if abs(whole.weights[-1]) * _LARGEST_WEIGHT_RATIO < abs(whole.weights[0]):
            return None
        return whole

    @property
    def shape(self) -> tuple[int, int]:
        return self.sides[::-1] if self.transposed else self.sides

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def format(self) -> Format:
        return next(fmt for fmt, count in zip(FACTOR_FORMATS, self.counts, strict=True) if count)

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes) + self.weights.nbytes

    @property
    def device(self) -> str:
        return device_of(self.data)

    @property
    def extent(self) -> Extent:
        """Bounds on its magnitudes. Only finite tiles are ever factored."""
        return Extent(float(np.abs(self.weights).sum()), 0.0, True)

    @property
    def known_extent(self) -> list[Extent]:
        return [self.extent]

    def holding(self, data: Array) -> LowRankTile:
        return replace(self, data=data)

    def on(self, device: str) -> LowRankTile:
        return self if self.device == device else replace(self, data=move(self.data, device))

    @property
    def T(self) -> LowRankTile:
        return replace(self, transposed=not self.transposed)

    def times(self, fraction: float, power: int = 0) -> LowRankTile:
        """Multiply by ``fraction · 2**power``, which rounds only the weights.

        The leading weight of the result lies in [½, 1) in size, so ``times(1.0)`` normalises.
        """
        weights = self.weights * fraction
        shift = math.frexp(weights[0])[1]
        return replace(
            self, weights=np.ldexp(weights, -shift), exponent=self.exponent + power + shift
        )

    def scaled(self, rows: Floats, cols: Floats) -> LowRankTile:
        exponent = self.exponent
        parts = []
        for vectors, scales in zip(self.directions(), (rows, cols), strict=True):
            # Scales of at most 1 shorten directions, as slicing does. The exponent takes the rest.
            _, power = math.frexp(np.abs(scales).max(initial=0))
            parts.append(vectors * move(np.ldexp(scales, -power), self.device))
            exponent += power
        directions = library_of(self.data).concatenate(parts, axis=1)
        return LowRankTile.of(directions, self.weights, len(rows), (self.rank, 0, 0, 0), exponent)

    def stored_rows(self) -> Iterator[tuple[Format, Array]]:
        """Yield each format in use, with its directions as rows [uₚ, vₚ] that view `data`."""
        width = sum(self.sides)
        start = 0
        for fmt, count in zip(FACTOR_FORMATS, self.counts, strict=True):
            if count:
                stop = start + count * width * fmt.itemsize
                yield fmt, self.data[start:stop].view(fmt.carrier).reshape(count, width)
                start = stop

    def directions(self, dtype: Any = np.float64, count: int | None = None) -> tuple[Array, Array]:
        """Decode Uᵀ and Vᵀ without weights: a row for each direction, or the `count` leading."""
        rows = self._leading_rows(np.dtype(dtype), self.rank if count is None else count)
        u, v = rows[:, : self.sides[0]], rows[:, self.sides[0] :]
        return (v, u) if self.transposed else (u, v)

    def _leading_rows(self, dtype: np.dtype[Any], count: int) -> Array:
        widest, stored = next(self.stored_rows())
        if widest.dtype == dtype and len(stored) >= count:
            return stored[:count]
        rows: Array = library_of(self.data).empty((count, sum(self.sides)), dtype)
        if loops := _loops_for(rows):
            doubles, singles, halves, _ = self.counts
            loops.decode_directions(self.data, doubles, singles, halves, rows)
            return rows
        start = 0
        for fmt, stored in self.stored_rows():
            if start < count:
                decode(stored[: count - start], fmt, rows[start : start + len(stored)])
            start += len(stored)
        return rows

    def part(self, rows: slice, cols: slice) -> LowRankTile:
        """Cut out some rows and columns. Directions are shortened, and not rounded."""
        if self.transposed:
            return self.T.part(cols, rows).T
        xp = library_of(self.data)
        height, width = self.sides
        parts = []
        for _, stored in self.stored_rows():
            u = stored[:, :height][:, rows]
            v = stored[:, height:][:, cols]
            shortened = xp.ascontiguousarray(xp.concatenate([u, v], axis=1))
            parts.append(shortened.reshape(-1).view(np.uint8))
        sides = len(range(height)[rows]), len(range(width)[cols])
        return replace(self, data=xp.concatenate(parts), sides=sides)

    def dense(self) -> DenseTile:
        """Form the values as a float64 tile. The transpose gives the same bits."""
        if self.transposed:
            return self.T.dense().T
        u, v = self.directions()
        # Far from the ends of float64's range, scaling the weights is exact and spares a pass.
        early = self.exponent if abs(self.exponent) < _LARGEST_EARLY_EXPONENT else 0
        values = u.T @ (move(np.ldexp(self.weights, early), self.device)[:, None] * v)
        if early != self.exponent:
            scale_into(values, values, self.exponent)
        return DenseTile(values, FLOAT64)

    def values(self, dtype: Any = np.float64, exponent: int = 0) -> Array:
        return replace(self, exponent=self.exponent - exponent).dense().values(dtype)

    def write(self, out: Array, exponent: int = 0) -> None:
        replace(self, exponent=self.exponent - exponent).dense().write(out)

    def apply(self, vectors: Array, exponent: int = 0, *, bulk: bool = False) -> Array:
        if bulk and type(self.data) is np.ndarray and vectors.shape == (self.shape[1], 1):
            out = np.zeros((self.shape[0], 1))
            if self.add_product(out.T, np.ascontiguousarray(vectors.T, np.float64), exponent):
                return out
        u, v = self.directions()
        inner: Array = (v @ vectors) * move(self.weights, self.device)[:, None]
        scale_into(inner, inner, self.exponent - exponent)
        return u.T @ inner

    def add_product(self, out: Floats, x: Floats, exponent: int) -> bool:
        """See `FactoredTile.add_product`."""
        loops = _load_loops()
        if loops is None:
            return False
        doubles, singles, halves, _ = self.counts
        shift = self.exponent - exponent
        data, weights, flip = self.data, self.weights, self.transposed
        if len(x) == 1:
            done: bool = loops.multiply_vector(
                data, weights, doubles, singles, halves, shift, flip, x[0], out[0]
            )
            return done
        if abs(shift) > _LARGEST_SHIFT:
            return False
        padded_rank = 4 * math.ceil(self.rank / 4)
        scratch = temporary("wide", out, float, (padded_rank, sum(self.sides)))
        scale = 2.0**shift
        loops.multiply_vectors(
            data, weights, doubles, singles, halves, scale, flip, x, out, scratch
        )
        return True

    def row_squares(self, exponent: int) -> Floats:
        u, v = (move(x, "cpu") for x in self.directions())
        v = v * np.ldexp(self.weights, self.exponent - exponent)[:, None]
        squares: Floats = ((v @ v.T @ u) * u).sum(0).clip(0)
        return squares

    def log2_norm(self) -> float:
        u, v = self.directions()
        weights = move(self.weights, self.device)
        squared = float(weights @ ((u @ u.T) * (v @ v.T)) @ weights)
        if squared > _CANCELLED * (self.weights @ self.weights):
            return math.log2(squared) / 2 + self.exponent
        # The directions of a slice can cancel or underflow in that sum, so U is made orthogonal.
        triangle = library_of(u).linalg.qr(u.T, mode="r")
        return log2_norm((triangle * weights) @ v) + self.exponent


@functools.cache
def _load_loops() -> Any:
    """Import the compiled loops for factors, or give None if Numba cannot run here."""
    if compiled_loops() is None:
        return None
    with compiling.timed():
        from dask_gemm_mp.lowrank import compiled

    return compiled


def _loops_for(rows: Array) -> Any:
    """Give the compiled loops to convert `rows`, once this process has the work to repay them."""
    global _converted_entries
    if type(rows) is not np.ndarray:
        return None
    _converted_entries += rows.size
    is_loaded = _load_loops.cache_info().currsize
    return _load_loops() if is_loaded or _converted_entries > _SLOW_ENTRIES else None


def _encode_directions(rows: Array, counts: tuple[int, ...]) -> Array:
    """Make `LowRankTile.data` of `rows`."""
    sizes = [
        count * rows.shape[1] * fmt.itemsize
        for count, fmt in zip(counts, FACTOR_FORMATS, strict=True)
    ]
    if rows.dtype == np.float64 and (loops := _loops_for(rows)):
        data = np.empty(sum(sizes), np.uint8)
        doubles, singles, halves, _ = counts
        loops.encode_directions(np.ascontiguousarray(rows), doubles, singles, halves, data)
        return data
    ends = np.cumsum([0, *counts]).tolist()
    parts = [
        encode(rows[ends[n] : ends[n + 1]], fmt).reshape(-1).view(np.uint8)
        for n, fmt in enumerate(FACTOR_FORMATS)
        if counts[n] or not len(rows)  # Even a tile of rank 0 needs something to concatenate.
    ]
    joined: Array = library_of(rows).concatenate(parts)
    return joined


def squared_norms(rows: Array) -> Floats:
    """Compute the squared norm of each row, and bring it to the host."""
    # CuPy has no `vecdot`.
    sums = np.vecdot(rows, rows) if type(rows) is np.ndarray else (rows * rows).sum(1)
    return move(sums, "cpu")


def encode(rows: Array, fmt: Format) -> Array:
    """Round directions to `fmt`."""
    xp = library_of(rows)
    if fmt.itemsize >= 4:
        wide: Array = xp.ascontiguousarray(rows, fmt.dtype)
        return wide
    out: Array = xp.empty(rows.shape, fmt.carrier)
    lifted = (rows * LIFTS[fmt]).astype(np.float32)
    if xp is np:
        fmt.encode(lifted, out, finite=True)
    else:
        kernels.of(out).write(DenseTile.of(lifted), out, fmt, 0)
    return out


def decode(rows: Array, fmt: Format, out: Array) -> None:
    """Write the values of `encode` directions to a float32 or float64 array."""
    if fmt.itemsize >= 4:
        out[...] = rows
    elif type(rows) is np.ndarray:
        _table(fmt, out.dtype).take(rows, out=out, mode="wrap")
    else:
        DenseTile(rows, fmt, -round(math.log2(LIFTS[fmt]))).write(out)


@functools.cache
def _table(fmt: Format, dtype: np.dtype[Any]) -> Array:
    """List the entry of a direction that each bit pattern of `fmt` stands for."""
    with np.errstate(invalid="ignore"):
        entries: Array = bits.value_table(fmt).astype(dtype) / LIFTS[fmt]
        return entries
