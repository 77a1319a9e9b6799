"""Compressing a tile to low-rank factors, and measuring what each way of holding them costs.

A randomized range finder samples the whole tile, so no entry can hide from it, as one can from
cross approximation. Tiles and directions stay on their device. Only norms and weights come to the
host, which decides by them.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from dask_gemm_mp.backend import interface
from dask_gemm_mp.backend.probes import RANGE_SEED
from dask_gemm_mp.lowrank.tile import LowRankTile, squared_norms
from dask_gemm_mp.tile import bits
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, device_of, is_column_major, library_of, move
from dask_gemm_mp.tile.factored import FACTOR_FORMATS, LIFTS, most_rank
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from dask_gemm_mp.tile.memory import temporary
from dask_gemm_mp.tile.placement import Ints

#: Rounding in float64 leaves about this much of a tile's norm, so no finer threshold is tried.
_FINEST = 2.0**-47
#: Without a guess, this many samples are taken first. The last few tell whether more are needed.
_BATCH, _TESTS = 24, 4
#: Householder's QR is slow on more samples than this at a time, as it is not a level-3 routine.
_PANEL = 32
#: Two unit vectors whose inner product is below this are orthogonal, as its square is lost in 1.
_ORTHOGONAL = 2.0**-25
#: The eigenvectors of BBᵀ sort out the directions down to this fraction of the largest.
_RESOLVED = 1e-5
#: A direction of weight w goes in a format of roundoff u if w·u is within this share of the weight
#: below which directions are dropped. Rounding then adds less error than dropping does.
_ROUNDING_SHARE = 0.5
#: Each option of a tile drops the directions below one of these multiples of its threshold.
_LEVELS = 2.0 ** np.array([*np.arange(-3, 4.5, 0.5), 5, 6, 7, 8, 10, 12, 15, 19, 24])
OPTIONS = len(_LEVELS)
_ROUNDOFFS = np.array([fmt.roundoff for fmt in FACTOR_FORMATS])


class TruncationOptions(NamedTuple):
    """The ways to hold one tile as factors."""

    counts: Ints  #: For each option, its directions in each of `FACTOR_FORMATS`.
    errors: Floats  #: log2 of a bound on each option's error, from measured parts.
    norms: Floats  #: log2 of a bound on the norm of what each option holds.


class Implicit(Protocol):
    """A matrix that `find_factors` samples without forming it."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def T(self) -> Implicit: ...

    @property
    def library(self) -> Any:
        """NumPy or CuPy."""

    def times(self, rows: Array) -> Array:
        """``rows @ self`` as a new float64 array."""


def _times(rows: Array, values: Array | Implicit) -> Array:
    return values.times(rows) if hasattr(values, "times") else rows @ values


def find_factors(
    values: Array | Implicit, threshold: float, guess: int = 0
) -> tuple[Array, Array] | None:
    """Q with orthonormal rows, and B = Q·values, such that ‖values − QᵀB‖ is about `threshold`.

    It gives None if that takes more than `most_rank`. A good `guess` of the rank saves time.
    """
    (height, width), most = values.shape, most_rank(*values.shape)
    implicit = hasattr(values, "times")
    xp = values.library if implicit else library_of(values)
    limit, untested = most + _TESTS if most else 0, not implicit
    basis = xp.empty((0, height))
    # For each sample, the square of its part that those before it do not explain.
    squares, count = np.empty(0), guess + guess // 6 + 2 * _TESTS if guess else _BATCH
    while (taken := len(squares)) < limit:
        samples = _times(_omega(limit, width, xp)[taken : taken + count], values.T)
        panels = -(-len(samples) // _PANEL)
        for n in range(panels):
            panel = samples[len(samples) * n // panels : len(samples) * (n + 1) // panels]
            if len(basis):
                panel -= panel @ basis.T @ basis
            new, diagonal = _qr(panel)
            before, squares = len(squares), np.concatenate([squares, diagonal**2])
            left = np.sqrt(np.convolve(squares, np.full(_TESTS, 1 / _TESTS), "valid"))
            if len(enough := np.flatnonzero(left <= threshold)):
                basis = _extended(basis, new[: int(enough[0]) + _TESTS - before])
                return basis, _times(basis, values)
            basis = _extended(basis, new)
        needed = _still_needed(left, threshold)
        # If the rest, falling as fast as it last did, would stay too large, a cheap test may tell.
        if untested and len(squares) + needed > limit:
            untested = False
            if _has_full_rank(values, most, threshold):
                return None
        count = int(min(1.25 * needed, max(len(squares), _PANEL))) + _TESTS
    return None


def _qr(rows: Array) -> tuple[Array, Floats]:
    """Orthonormal rows that span `rows`, which are overwritten, and R's diagonal on the host."""
    if type(rows) is not np.ndarray:
        q, r = library_of(rows).linalg.qr(rows.T)
        return q.T, move(r.diagonal(), "cpu")
    # NumPy's wrapper copies the rows several times, which takes longer than LAPACK does.
    reflectors, scales, _, _ = lapack.dgeqrf(rows.T, overwrite_a=True)
    diagonal = reflectors.diagonal().copy()
    return lapack.dorgqr(reflectors, scales, overwrite_a=True)[0].T, diagonal


def _extended(basis: Array, new: Array) -> Array:
    """Both sets of orthonormal rows as one. The `new` ones came from samples outside `basis`."""
    if not len(basis):
        return new
    # What was left of the samples may have been so small that rounding tilted it.
    xp, tilt = library_of(new), new @ basis.T
    new -= tilt @ basis
    if float((tilt * tilt).sum()) > _ORTHOGONAL**2:
        lost, rotation = xp.linalg.eigh(tilt @ tilt.T)
        # Where nothing was left, as in a tile with few nonzero rows, QR made vectors up.
        real = int((lost < 0.75).sum())
        new = (rotation[:, :real] / xp.sqrt(1 - lost[:real])).T @ new
    return xp.concatenate([basis, new])


def _still_needed(left: Floats, threshold: float) -> float:
    """The samples until what is `left` reaches `threshold`, at the rate of its second half."""
    steps = len(left) // 2
    fall = left[-1 - steps] / left[-1]
    if not (fall > 1 and threshold > 0):
        return math.inf
    return steps * (math.log(left[-1]) - math.log(threshold)) / math.log(fall)


def _has_full_rank(values: Array, most: int, threshold: float) -> bool:
    """Whether some rows and columns alone need more than rank `most`, so the whole does too."""
    triangle = library_of(values).linalg.qr(_evenly_spaced(values, most + 4 * _TESTS), mode="r")
    return bool(abs(triangle.diagonal()[: most + 1]).min() > threshold * most)


def _evenly_spaced(values: Array, count: int) -> Array:
    """The entries in up to `count` evenly spaced rows, and as many columns."""
    places = (np.linspace(0, n - 1, min(count, n)).astype(int) for n in values.shape)
    rows, cols = (move(x, device_of(values)) for x in places)
    return values[rows[:, None], cols]


@functools.lru_cache(maxsize=8)
def _omega(count: int, width: int, xp: Any) -> Array:
    """Random rows to sample tiles of this width. They are the same in NumPy and in CuPy."""
    return xp.asarray(np.random.default_rng(RANGE_SEED).standard_normal((count, width)))


def sorted_directions(basis: Array, b: Array) -> tuple[Array, Floats]:
    """basisᵀ·b as rows [uₚ, vₚ] of unit vectors and their falling weights, nearly as an SVD.

    Any orthogonal rotation keeps the product and the orthogonality of U. The eigenvectors of bbᵀ
    give the best one, several times faster than an SVD of b does. The weights are on the host.
    """
    xp, device, height, start = library_of(b), device_of(b), basis.shape[1], 0
    rows = xp.empty((len(b), height + b.shape[1]))
    while len(b):
        squares, rotation = xp.linalg.eigh(b @ b.T)
        squares, rotation = move(squares, "cpu"), rotation[:, ::-1].T.copy()
        rows[start:, :height], rows[start:, height:] = rotation @ basis, rotation @ b
        if not 1 < (mixed := int((squares < _RESOLVED**2 * squares[-1]).sum())) < len(b):
            break
        start = len(rows) - mixed
        basis, b = rows[start:, :height], rows[start:, height:]
    weights = np.sqrt(squared_norms(rows[:, height:]))
    order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    if not np.array_equal(order, np.arange(len(rows))):
        rows, weights = rows[move(order, device)], weights[order]
    rows[:, height:] *= move(1 / weights, device)[:, None]
    return rows, weights


def counts_for(
    weights: Floats, dropped: Floats | float, ranks: Ints | int, narrow: bool = False
) -> Ints:
    """For each rank and weight of a `dropped` direction, the directions in each format.

    With `narrow`, none is in float64.
    """
    limits = _ROUNDING_SHARE * np.multiply.outer(dropped, 1 / _ROUNDOFFS[1:])
    ends = np.minimum(np.searchsorted(-weights, -limits), np.asarray(ranks)[..., None])
    if narrow:
        ends[..., 0] = 0
    return np.diff(ends, prepend=0, append=np.asarray(ranks)[..., None])  # type: ignore[no-any-return]


def compress(
    values: Array, log_norm: float, log_threshold: float, dtype: np.dtype[Any], doubt: bool = False
) -> tuple[LowRankTile, TruncationOptions] | None:
    """`values` as float64 factors, and the ways to cut and narrow them.

    With `doubt`, it first tests whether they have full rank, which saves time if they do.
    """
    norm, threshold, most = 2.0**log_norm, 2.0 ** min(log_threshold, 1000), most_rank(*values.shape)
    if not (most and threshold >= _FINEST * norm > 0):
        return None
    if doubt and _has_full_rank(values, most, threshold):
        return None
    if not (found := find_factors(values, threshold)):
        return None
    rows, weights = sorted_directions(*found)
    # Directions that no option keeps count as part of the residual.
    useful = int((weights > threshold * _LEVELS[0]).sum())
    height, rank = len(values), min(max(useful, 1), most)
    rows, weights = rows[:rank], weights[:rank]
    x, y = rows[:, :height], move(-weights)[:, None] * rows[:, height:]
    if is_column_major(values):  # A copy in the same order is several times faster.
        values, x, y = values.T, y, x
    residual = temporary("residual", values, np.float64, values.shape)
    residual[...] = values
    interface.current().gemm(x.T, y, residual, FLOAT64)
    left = 2.0 ** log2_norm(residual)

    # Dropping directions adds in squares, as U is orthonormal and the residual lies outside it.
    tails = np.sqrt(np.append(np.cumsum(weights[::-1] ** 2)[::-1], 0) + left**2)
    dropped = threshold * _LEVELS
    ranks = np.searchsorted(-weights, -dropped).clip(1, rank)
    counts = counts_for(weights, dropped, ranks, dtype == np.float32)
    errors = tails[ranks] + _rounding_errors(rows, weights, height, counts)
    # Forming the values rounds too, in float64 and then to the matrix's dtype.
    errors += (norm + errors) * (
        4 * math.sqrt(rank) * FLOAT64.roundoff + FLOAT32.roundoff * (dtype == np.float32)
    )
    held = np.minimum(
        norm + errors, np.sqrt(np.cumsum(weights**2))[ranks - 1] + errors - tails[ranks]
    )
    master = LowRankTile.of(rows, weights, height, (rank, 0, 0, 0)).times(1.0)
    return master, TruncationOptions(counts, np.log2(errors), np.log2(held))


def _rounding_errors(rows: Array, weights: Floats, height: int, counts: Ints) -> Floats:
    """For each option, the bound ‖ΔU·w‖·‖V‖₂ + ‖U + ΔU‖₂·‖ΔV·w‖, with ΔU and ΔV measured."""
    ends, v, single = np.cumsum(counts, axis=1), rows[:, height:], rows.astype(np.float32)
    squares = np.zeros((3, len(counts)))  # Of ‖ΔU·w‖, ‖ΔV·w‖ and ‖ΔU‖.
    for n, fmt in enumerate(FACTOR_FORMATS[1:], 1):
        first, stop = ends[:, n - 1].min(), ends[:, n].max()
        if first == stop:
            continue
        change = bits.rounded(single[first:stop], fmt, LIFTS[fmt]) - rows[first:stop]
        of_u, of_v = squared_norms(change[:, :height]), squared_norms(change[:, height:])
        numbers, scaled = np.arange(first, stop), weights[first:stop] ** 2
        own = (ends[:, n - 1, None] <= numbers) & (numbers < ends[:, n, None])
        squares += np.stack([of_u * scaled, of_v * scaled, of_u]) @ own.T
    weighted_u, weighted_v, plain_u = np.sqrt(squares)
    spread = math.sqrt(float(abs(v @ v.T).sum(1).max()))  # Gershgorin's bound on ‖V‖₂.
    return weighted_u * spread + (1 + plain_u) * weighted_v  # type: ignore[no-any-return]


def narrowed(master: LowRankTile, counts: Ints) -> LowRankTile:
    """The option `counts` of a tile that `compress` made."""
    [(_, rows)] = master.stored_rows()
    return LowRankTile.of(rows, master.weights, master.sides[0], counts.tolist(), master.exponent)


def looks_low_rank(values: Array, tol: float) -> bool:
    """A guess from a few evenly spaced rows and columns. Only speed depends on it."""
    xp, size = library_of(values), min(64, min(values.shape) // 2)
    sample = _evenly_spaced(values, size)
    if not xp.isfinite(sample).all():
        return False
    singular = xp.linalg.svd(sample, compute_uv=False)
    return bool(singular[3 * size // 4] <= tol * singular[0])
