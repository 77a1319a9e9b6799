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
from dask_gemm_mp.lowrank.range_finder import find_factors, sort_directions
from dask_gemm_mp.lowrank.thin_terms import Thin
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.lowrank.truncation import count_by_format
from dask_gemm_mp.tile import AnyTile, Span, Tile
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, library, move
from dask_gemm_mp.tile.factored import largest_rank
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import temporary
from dask_gemm_mp.tile.table import factor_bytes

#: Fewer directions than this do not repay a call of their own in float32.
_LEAST_FLOAT32_DIRECTIONS = 8
# A tile's error has three sources, which add in squares. The first and the last typically use under
# half of the share that they are given.
_RANGE_SHARE = 1.0  #: The range finder misses some of the tile.
_DROPPED_SHARE = 0.75  #: Trailing directions are dropped.
_FORMATS_SHARE = 0.7  #: The others are rounded to narrow formats.
#: A checked tile aims at the first share of its error, and at the second if it fails the check.
_CHECKED_SHARES = (0.8, 0.2)
#: This many evenly spaced rows and columns tell whether a tile is worth compressing.
_SAMPLE_SIDE = 64


class ThinSum:
    """Σ xᵀ·y over thin terms, plus a dense part if any dense tile was added."""

    def __init__(self, shape: tuple[int, int], terms: Sequence[Thin] = ()) -> None:
        self.shape = shape
        self.library = library()
        self._terms = list(terms)
        self._dense: list[tuple[float, Tile]] = []

    def add_thin(self, x: Array, y: Array) -> None:
        """Add the term xᵀ·y."""
        self._terms.append((x, y))

    def add_tile(self, weight: float, tile: AnyTile) -> None:
        """Add ``weight * tile``. A factored tile becomes a thin term."""
        if isinstance(tile, Tile):
            self._dense.append((weight, tile))
            return
        fraction, power = math.frexp(weight)
        weights = np.ldexp(tile.weights * fraction, tile.exponent + power)
        u, v = tile.directions()
        self.add_thin(u, move(weights, tile.device)[:, None] * v)

    @property
    def width(self) -> int:
        """The number of directions in its thin terms."""
        return sum(len(x) for x, _ in self._terms)

    def add_to(self, out: Array) -> None:
        """Add the sum to a row-major array, which must be float64 if there are thin terms."""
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
        for x, y in _join_terms(self._terms):
            fmt = FLOAT64 if x.dtype == np.float64 else FLOAT32
            with meter.timed("kernel", fmt.name):
                if fmt is FLOAT64:
                    interface.current().gemm(x.T, y, out, FLOAT64, 1.0)
                else:
                    out += np.matmul(x.T, y, out=temporary("narrow", out, np.float32, out.shape))
            meter.count("flops", fmt.name, 2 * len(x) * out.size)

    def values(self) -> Array:
        """Form the sum as a new float64 array."""
        out: Array = self.library.zeros(self.shape)
        self.add_to(out)
        return out

    def looks_low_rank(self, allowed: float) -> bool:
        """Guess from a few rows and columns. The answer is False if they hold NaN or inf."""
        max_rank = largest_rank(*self.shape)
        if not max_rank:
            return False
        if not self._dense and self.width <= 2 * max_rank:
            return True
        size = min(_SAMPLE_SIDE, min(self.shape) // 2)
        rows, cols = (slice(0, n // size * size, n // size) for n in self.shape)
        sample = self.library.zeros((size, size))
        with meter.timed("check", "ranks"):
            for weight, tile in self._dense:
                sample += weight * tile.part(rows, cols).values()
            for x, y in _join_terms([(x[:, rows], y[:, cols]) for x, y in self._terms]):
                sample += x.T @ y
            if not self.library.isfinite(sample).all():
                return False
            singular = np.linalg.svd(move(sample, "cpu"), compute_uv=False)
        allowed_in_sample = allowed * size / math.sqrt(math.prod(self.shape))
        return bool(singular[3 * size // 4] <= allowed_in_sample)

    def directions(self, allowed: float) -> tuple[Array, Floats] | None:
        """Find the fewest `sort_directions`, maybe none, that leave an error of about `allowed`.

        It gives None if the sum has no low rank, or is not finite.
        """
        no_directions = self.library.empty((0, sum(self.shape))), np.empty(0)
        if not (self._dense or self.width):
            return no_directions
        if self._dense:
            # With a dense part the sum must be formed, and that then replaces all its terms.
            self._dense = [(1.0, self.dense())]
            self._terms = []
        with meter.timed("convert", "compression"):
            values, norm_bound = self._prepare_sampling()
            if norm_bound <= allowed:
                return no_directions
            if not np.isfinite(norm_bound):
                return None
            found = find_factors(values, _RANGE_SHARE * allowed, self._guess_rank())
            if found is None:
                return None
            rows, weights = sort_directions(*found)
        rank = int((_tail_norms(weights) > _DROPPED_SHARE * allowed).sum())
        return rows[:rank], weights[:rank]

    def _prepare_sampling(self) -> tuple[Array | _Product, float]:
        """Give the one dense term, or else the thin terms, as a matrix with a bound on its norm."""
        if self._dense:
            [(_, tile)] = self._dense
            values = tile.values()
            return values, np.exp2(log2_norm(values))
        terms = _join_terms(self._terms)
        # ‖xᵀ·y‖ ≤ ‖x‖·‖y‖
        return _Product(terms), sum(np.exp2(log2_norm(x) + log2_norm(y)) for x, y in terms)

    def _guess_rank(self) -> int:
        """A sum seldom has a lower rank than its widest term. 0 stands for no guess."""
        widest = max((len(x) for x, _ in self._terms), default=0)
        return widest if 2 * widest <= largest_rank(*self.shape) else 0

    def tile(
        self, allowed: float, most_bytes: int, narrow: bool = False
    ) -> Tile | LowRankTile | None:
        """Give the sum within about `allowed`: None for zero, factors under `most_bytes`, or dense.

        With `narrow`, no direction is in float64.
        """
        found = self.directions(allowed) if self.looks_low_rank(allowed) else None
        if found is None:
            return self.dense()
        rows, weights = found
        if not len(weights):
            return None
        counts = count_by_format(
            _tail_norms(weights), _FORMATS_SHARE * allowed, len(weights), narrow
        )
        if factor_bytes(counts, sum(self.shape)) >= most_bytes:
            return self.dense()
        with meter.timed("convert", "compression"):
            return LowRankTile.of(rows, weights, self.shape[0], counts.tolist()).times(1.0)

    def checked_tile(self, allowed: float, most_bytes: int, narrow: bool = False) -> AnyTile | None:
        """Like `tile`, but it gives a dense one unless probes find the error within `allowed`."""
        columns = Span(tiles=(0,), sizes=(self.shape[1],), starts=(0,))
        omega = move(vectors(columns, CHECK_SEED))
        for share in _CHECKED_SHARES:
            tile = self.tile(share * allowed, most_bytes, narrow)
            if isinstance(tile, Tile) or self._probe_error(tile, omega) <= allowed:
                return tile
        return self.dense()

    def _probe_error(self, tile: AnyTile | None, omega: Array) -> float:
        """Compute ‖(sum − tile)·Ω‖, where None stands for zero."""
        with meter.timed("check", "updates"):
            error = self.library.zeros((self.shape[0], omega.shape[1]))
            for x, y in self._terms:
                error += x.T @ (y @ omega)
            for weight, term in self._dense:
                error += weight * term.apply(omega)
            if tile is not None:
                error -= tile.apply(omega)
            return float(np.exp2(log2_norm(error)))

    def dense(self) -> Tile:
        """Give the sum as a dense tile. A single dense term of weight 1 is not copied."""
        if not self._terms and len(self._dense) == 1:
            [(weight, tile)] = self._dense
            if weight == 1:
                return tile
        return Tile(self.values(), FLOAT64)


class _Product:
    """Σ xᵀ·y as an `Implicit` matrix, for the range finder."""

    def __init__(self, terms: Sequence[Thin]) -> None:
        self._terms = terms
        self.library = library()
        x, y = terms[0]
        self.shape = x.shape[1], y.shape[1]

    @property
    def T(self) -> _Product:
        return _Product([(y, x) for x, y in self._terms])

    def times(self, rows: Array) -> Array:
        total: Array | None = None
        for x, y in self._terms:
            name = (FLOAT64 if x.itemsize == 8 else FLOAT32).name
            meter.count("flops", name, 2 * len(rows) * len(x) * sum(self.shape))
            with meter.timed("kernel", name):
                part = rows.astype(x.dtype, copy=False) @ x.T @ y
                if total is None:
                    total = part.astype(np.float64, copy=False)
                else:
                    total += part
        assert total is not None  # There is at least one term.
        return total


def _tail_norms(weights: Floats) -> Floats:
    """For each p, compute ‖weights[p:]‖."""
    return np.sqrt(np.cumsum(weights[::-1] ** 2)[::-1])


def _join_terms(terms: Sequence[Thin]) -> list[Thin]:
    """Join `terms` into at most one in float64 and one in float32.

    The arrays are reused, and so are valid only until this thread joins more terms.
    """
    in_float32 = [(x, y) for x, y in terms if x.dtype == np.float32]
    if sum(len(x) for x, _ in in_float32) >= _LEAST_FLOAT32_DIRECTIONS:
        in_float64 = [(x, y) for x, y in terms if x.dtype == np.float64]
        groups = {FLOAT64: in_float64, FLOAT32: in_float32}
    else:
        groups = {FLOAT64: list(terms)}
    joined = []
    for fmt, group in groups.items():
        if any(len(x) for x, _ in group):
            xs, ys = zip(*group, strict=True)
            joined.append((_stack_rows("x", xs, fmt), _stack_rows("y", ys, fmt)))
    return joined


def _stack_rows(name: str, parts: Sequence[Array], fmt: Format) -> Array:
    """Concatenate `parts` in this thread's buffer for `name` and `fmt`."""
    shape = sum(map(len, parts)), parts[0].shape[1]
    out = temporary(f"joined {name} {fmt.name}", parts[0], fmt.dtype, shape)
    joined: Array = library().concatenate(parts, out=out)
    return joined
