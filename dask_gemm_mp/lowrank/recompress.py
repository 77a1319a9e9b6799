"""The sum of thin terms for one tile, and the one way to recompress it.

Products, Cholesky and sums of matrices all end here. The range finder samples the joined terms, so
a tile of low rank is never formed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.probes import CHECK_SEED, vectors
from dask_gemm_mp.lowrank.range_finder import counts_for, find_factors, sorted_directions
from dask_gemm_mp.lowrank.thin_terms import Thin
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import AnyTile, Span, Tile
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, library, move
from dask_gemm_mp.tile.factored import most_rank
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import temporary
from dask_gemm_mp.tile.table import factor_bytes

#: Fewer directions than this do not repay a call of their own in float32.
_LEAST_NARROW = 8
#: The shares of a tile's error for the range finder, for dropped directions and for `counts_for`.
#: They add in squares. The first and the last typically use under half of what they are given.
_RANGE_SHARE, _DROPPED_SHARE, _FORMATS_SHARE = 1.0, 0.75, 0.7
#: This many evenly spaced rows and columns tell whether a tile is worth sampling.
_GLIMPSE = 64


class ThinSum:
    """Σ xᵀ·y over thin terms, plus a dense part if any dense tile was added."""

    def __init__(self, shape: tuple[int, int], terms: Sequence[Thin] = ()) -> None:
        self.shape, self.library = shape, library()
        self._terms = list(terms)
        self._dense: list[tuple[float, Tile]] = []

    def add_thin(self, x: Array, y: Array) -> None:
        self._terms.append((x, y))

    def add_tile(self, weight: float, tile: AnyTile) -> None:
        if isinstance(tile, Tile):
            self._dense.append((weight, tile))
            return
        fraction, power = math.frexp(weight)
        (u, v), weights = (
            tile.directions(),
            np.ldexp(tile.weights * fraction, tile.exponent + power),
        )
        self.add_thin(u, move(weights, tile.device)[:, None] * v)

    @property
    def width(self) -> int:
        """The number of directions in its thin terms."""
        return sum(len(x) for x, _ in self._terms)

    def add_to(self, out: Array) -> None:
        """Add the sum to a row-major array. Thin terms need it to be float64."""
        with meter.timed("convert", "result"):
            for weight, tile in self._dense:
                values = tile.values(out.dtype)
                if weight == -1:
                    out -= values
                else:
                    out += values if weight == 1 else weight * values
        for x, y in _joined(self._terms) if out.size else ():
            fmt = FLOAT64 if x.dtype == np.float64 else FLOAT32
            with meter.timed("kernel", fmt.name):
                if fmt is FLOAT64:
                    interface.current().gemm(x.T, y, out, FLOAT64, 1.0)
                else:
                    out += np.matmul(x.T, y, out=temporary("narrow", out, np.float32, out.shape))
            meter.count("flops", fmt.name, 2 * len(x) * out.size)

    def values(self) -> Array:
        """The sum as a new float64 array."""
        self.add_to(out := self.library.zeros(self.shape))
        return out

    def looks_low_rank(self, allowed: float) -> bool:
        """A guess from a few rows and columns. It is False if they hold NaN or inf."""
        if not (most := most_rank(*self.shape)):
            return False
        if not self._dense and self.width <= 2 * most:
            return True
        size = min(_GLIMPSE, min(self.shape) // 2)
        rows, cols = (slice(0, n // size * size, n // size) for n in self.shape)
        glimpse = self.library.zeros((size, size))
        with meter.timed("check", "ranks"):
            for weight, tile in self._dense:
                glimpse += weight * tile.part(rows, cols).values()
            for x, y in _joined([(x[:, rows], y[:, cols]) for x, y in self._terms]):
                glimpse += x.T @ y
            if not self.library.isfinite(glimpse).all():
                return False
            singular = np.linalg.svd(move(glimpse, "cpu"), compute_uv=False)
        return bool(singular[3 * size // 4] <= allowed * size / math.sqrt(math.prod(self.shape)))

    def directions(self, allowed: float) -> tuple[Array, Floats] | None:
        """As `sorted_directions`, with as few as leave an error of about `allowed`; maybe none.

        It gives None if the sum has no low rank, or is not finite.
        """
        nothing = self.library.empty((0, sum(self.shape))), np.empty(0)
        if not (self._dense or self.width):
            return nothing
        if self._dense and (self._terms or self._dense[1:] or self._dense[0][0] != 1):
            self._terms, self._dense = [], [(1.0, Tile(self.values(), FLOAT64))]
        with meter.timed("convert", "compression"):
            if self._dense:
                values = self._dense[0][1].values()
                bound = np.exp2(log2_norm(values))
            else:
                values = _Product(terms := _joined(self._terms))
                # A thin product's norm is at most that of its two sides multiplied.
                bound = sum(np.exp2(log2_norm(x) + log2_norm(y)) for x, y in terms)
            if bound <= allowed:
                return nothing
            # A sum seldom has a lower rank than its widest term.
            guess = max((len(x) for x, _ in self._terms), default=0)
            guess = guess if 2 * guess <= most_rank(*self.shape) else 0
            threshold = _RANGE_SHARE * allowed
            found = find_factors(values, threshold, guess) if np.isfinite(bound) else None
            if found is None:
                return None
            rows, weights = sorted_directions(*found)
        rank = int((_tails(weights) > _DROPPED_SHARE * allowed).sum())
        return rows[:rank], weights[:rank]

    def tile(self, allowed: float, most_bytes: int, narrow: bool = False) -> AnyTile | None:
        """The sum within about `allowed`: None for zero, factors under `most_bytes`, or dense.

        With `narrow`, no direction is in float64.
        """
        if (
            found := self.directions(allowed) if self.looks_low_rank(allowed) else None
        ) is not None:
            rows, weights = found
            if not len(weights):
                return None
            counts = counts_for(_tails(weights), _FORMATS_SHARE * allowed, len(weights), narrow)
            if factor_bytes(counts, sum(self.shape)) < most_bytes:
                with meter.timed("convert", "compression"):
                    return LowRankTile.of(rows, weights, self.shape[0], counts.tolist()).times(1.0)
        return self.dense()

    def checked_tile(self, allowed: float, most_bytes: int, narrow: bool = False) -> AnyTile | None:
        """Like `tile`, but dense unless probes of the stored tile find it within `allowed`."""
        omega = move(vectors(Span((0,), (self.shape[1],), (0,)), CHECK_SEED))
        for share in (0.8, 0.2):
            if isinstance(tile := self.tile(share * allowed, most_bytes, narrow), Tile):
                return tile
            with meter.timed("check", "updates"):
                error = self.library.zeros((self.shape[0], omega.shape[1]))
                for x, y in self._terms:
                    error += x.T @ (y @ omega)
                for weight, term in self._dense:
                    error += weight * term.apply(omega)
                if tile is not None:
                    error -= tile.apply(omega)
                if np.exp2(log2_norm(error)) <= allowed:
                    return tile
        return self.dense()

    def dense(self) -> Tile:
        """The sum as a dense tile, which is its only term if that is dense and has no weight."""
        if not self._terms and len(self._dense) == 1 and self._dense[0][0] == 1:
            return self._dense[0][1]
        return Tile(self.values(), FLOAT64)


class _Product:
    """Σ xᵀ·y, for the range finder."""

    def __init__(self, terms: Sequence[Thin]) -> None:
        self._terms, self.library = terms, library()
        self.shape = terms[0][0].shape[1], terms[0][1].shape[1]

    @property
    def T(self) -> _Product:
        return _Product([(y, x) for x, y in self._terms])

    def times(self, rows: Array) -> Array:
        total = None
        for x, y in self._terms:
            name = (FLOAT64 if x.itemsize == 8 else FLOAT32).name
            meter.count("flops", name, 2 * len(rows) * len(x) * sum(self.shape))
            with meter.timed("kernel", name):
                part = rows.astype(x.dtype, copy=False) @ x.T @ y
                if total is None:
                    total = part.astype(np.float64, copy=False)
                else:
                    total += part
        return total


def _tails(weights: Floats) -> Floats:
    """The norm of the weights from each one on."""
    return np.sqrt(np.cumsum(weights[::-1] ** 2)[::-1])


def _joined(terms: Sequence[Thin]) -> list[Thin]:
    """`terms` as at most one in float64 and one in float32, valid until this thread joins more."""
    narrow = [term for term in terms if term[0].dtype == np.float32]
    narrow = narrow if sum(len(x) for x, _ in narrow) >= _LEAST_NARROW else []
    wide = [term for term in terms if term[0].dtype == np.float64] if narrow else terms

    def join(name: str, sides: Sequence[Array], fmt: Format) -> Array:
        shape = sum(map(len, sides)), sides[0].shape[1]
        out = temporary(f"joined {name} {fmt.name}", sides[0], fmt.dtype, shape)
        return library().concatenate(sides, out=out)

    return [
        (join("x", [x for x, _ in own], fmt), join("y", [y for _, y in own], fmt))
        for fmt, own in ((FLOAT64, wide), (FLOAT32, narrow))
        if any(len(x) for x, _ in own)
    ]
