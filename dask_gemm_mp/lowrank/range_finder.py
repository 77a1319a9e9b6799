"""Finding the range of a matrix of low rank, and its directions in the order of their weights.

A randomized range finder samples the whole tile, so no entry can hide from it, as one can from
cross approximation. Tiles and directions stay on their device. Only norms and weights come to the
host, which decides by them.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Protocol, cast

import numpy as np
from scipy.linalg import lapack

from dask_gemm_mp.backend.probes import RANGE_SEED
from dask_gemm_mp.lowrank.tile import squared_norms
from dask_gemm_mp.tile.devices import Array, Floats, device_of, library_of, move
from dask_gemm_mp.tile.factored import largest_rank

#: Without a guess of the rank, this many samples are taken first.
_FIRST_SAMPLES = 24
#: The last this many samples tell whether more are needed.
_TEST_SAMPLES = 4
#: Householder's QR is slow on more samples than this at a time, as it is not a level-3 routine.
_PANEL = 32
#: Two unit vectors whose inner product is below this are orthogonal, as its square is lost in 1.
_ORTHOGONAL = 2.0**-25
#: The eigenvectors of BBᵀ sort out the directions down to this fraction of the largest.
_RESOLVED = 1e-5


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
        """Compute ``rows @ self`` as a new float64 array."""


def find_factors(
    values: Array | Implicit, threshold: float, guess: int = 0
) -> tuple[Array, Array] | None:
    """Find Q with orthonormal rows, and B = Q·values, so that ‖values − QᵀB‖ is about `threshold`.

    It gives None if that takes more than `largest_rank`. A good `guess` of the rank saves time.
    """
    height, width = values.shape
    max_rank = largest_rank(height, width)
    if not max_rank:
        return None
    max_samples = max_rank + _TEST_SAMPLES
    if hasattr(values, "times"):
        xp = cast("Implicit", values).library
        untested = None  # The test for full rank needs the entries.
    else:
        xp = library_of(values)
        untested = values
    count = guess + guess // 6 + 2 * _TEST_SAMPLES if guess else _FIRST_SAMPLES

    basis = xp.empty((0, height))
    # For each sample, this has the squared norm of the part that earlier samples do not explain.
    squares = np.empty(0)
    while len(squares) < max_samples:
        omega = _omega(max_samples, width, xp)[len(squares) : len(squares) + count]
        for panel in _cut_into_panels(_times(omega, values.T)):
            if len(basis):
                panel -= panel @ basis.T @ basis
            new, diagonal = _qr(panel)
            earlier = len(squares)
            squares = np.concatenate([squares, diagonal**2])
            residuals = _estimate_residuals(squares)
            sufficient_ranks = np.flatnonzero(residuals <= threshold)
            if len(sufficient_ranks):
                rank = int(sufficient_ranks[0]) + _TEST_SAMPLES
                basis = _extend_basis(basis, new[: rank - earlier])
                return basis, _times(basis, values)
            basis = _extend_basis(basis, new)
        needed = _predict_samples(residuals, threshold)
        # If the residual falls too slowly to get there, a cheap test may prove that it never will.
        if untested is not None and len(squares) + needed > max_samples:
            if has_full_rank(untested, max_rank, threshold):
                return None
            untested = None
        count = int(min(1.25 * needed, max(len(squares), _PANEL))) + _TEST_SAMPLES
    return None


def _times(rows: Array, values: Array | Implicit) -> Array:
    return values.times(rows) if hasattr(values, "times") else rows @ values


@functools.lru_cache(maxsize=8)
def _omega(count: int, width: int, xp: Any) -> Array:
    """Draw random rows to sample tiles of this width. They are the same in NumPy and in CuPy."""
    rows: Array = xp.asarray(np.random.default_rng(RANGE_SEED).standard_normal((count, width)))
    return rows


def _cut_into_panels(samples: Array) -> list[Array]:
    """Cut the rows of `samples` into nearly equal views of at most `_PANEL` rows."""
    count = len(samples)
    panels = math.ceil(count / _PANEL)
    return [samples[count * n // panels : count * (n + 1) // panels] for n in range(panels)]


def _estimate_residuals(squares: Floats) -> Floats:
    """For each rank r, estimate what r samples leave unexplained, from the few that follow them."""
    window = np.full(_TEST_SAMPLES, 1 / _TEST_SAMPLES)
    residuals: Floats = np.sqrt(np.convolve(squares, window, "valid"))
    return residuals


def _predict_samples(residuals: Floats, threshold: float) -> float:
    """Count the further samples to reach `threshold`, if `residuals` fall as in their last half."""
    steps = len(residuals) // 2
    fall = residuals[-1 - steps] / residuals[-1]
    if not (fall > 1 and threshold > 0):
        return math.inf
    return steps * (math.log(residuals[-1]) - math.log(threshold)) / math.log(fall)


def _qr(rows: Array) -> tuple[Array, Floats]:
    """Give orthonormal rows that span `rows`, and R's diagonal on the host. It overwrites them."""
    if type(rows) is not np.ndarray:
        q, r = library_of(rows).linalg.qr(rows.T)
        return q.T, move(r.diagonal(), "cpu")
    # NumPy's wrapper copies the rows several times, which takes longer than LAPACK does.
    reflectors, scales, _, _ = lapack.dgeqrf(rows.T, overwrite_a=True)
    diagonal = reflectors.diagonal().copy()
    q, _, _ = lapack.dorgqr(reflectors, scales, overwrite_a=True)
    return q.T, diagonal


def _extend_basis(basis: Array, new: Array) -> Array:
    """Join two sets of orthonormal rows. The `new` ones came from samples outside `basis`."""
    if not len(basis):
        return new
    xp = library_of(new)
    # What was left of the samples may have been so small that rounding tilted it towards `basis`.
    overlap = new @ basis.T
    new -= overlap @ basis
    if float((overlap * overlap).sum()) > _ORTHOGONAL**2:
        lost, rotation = xp.linalg.eigh(overlap @ overlap.T)
        # Where nothing was left, as in a tile with few nonzero rows, QR made vectors up. Those
        # that lay mostly inside `basis` are dropped, and the others are made orthonormal again.
        kept = int((lost < 0.75).sum())
        new = (rotation[:, :kept] / xp.sqrt(1 - lost[:kept])).T @ new
    extended: Array = xp.concatenate([basis, new])
    return extended


def sort_directions(basis: Array, b: Array) -> tuple[Array, Floats]:
    """Write basisᵀ·b as rows [uₚ, vₚ] of unit vectors and their falling weights, nearly as an SVD.

    Any orthogonal rotation keeps the product and the orthogonality of U. The eigenvectors of bbᵀ
    give the best one, several times faster than an SVD of b does. The weights are on the host.
    """
    xp = library_of(b)
    device = device_of(b)
    height = basis.shape[1]
    rows = xp.empty((len(b), height + b.shape[1]))
    u, v = rows[:, :height], rows[:, height:]
    start = 0
    while len(b):
        squares, eigenvectors = xp.linalg.eigh(b @ b.T)
        squares = move(squares, "cpu")
        rotation = eigenvectors[:, ::-1].T.copy()
        u[start:] = rotation @ basis
        v[start:] = rotation @ b
        # Forming bbᵀ loses the smallest directions to rounding, so they get a pass of their own.
        unresolved = int((squares < _RESOLVED**2 * squares[-1]).sum())
        if not 1 < unresolved < len(b):
            break
        start = len(rows) - unresolved
        basis = u[start:]
        b = v[start:]

    weights = np.sqrt(squared_norms(v))
    order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    if not np.array_equal(order, np.arange(len(rows))):
        rows = rows[move(order, device)]
        weights = weights[order]
    rows[:, height:] *= move(1 / weights, device)[:, None]
    return rows, weights


def has_full_rank(values: Array, max_rank: int, threshold: float) -> bool:
    """Say whether some rows and columns alone need more than `max_rank`, so the whole does too."""
    sample = _take_evenly_spaced(values, max_rank + 4 * _TEST_SAMPLES)
    triangle = library_of(values).linalg.qr(sample, mode="r")
    return bool(abs(triangle.diagonal()[: max_rank + 1]).min() > threshold * max_rank)


def looks_low_rank(values: Array, tol: float) -> bool:
    """Guess from a few evenly spaced rows and columns. Only speed depends on the answer."""
    xp = library_of(values)
    size = min(64, min(values.shape) // 2)
    sample = _take_evenly_spaced(values, size)
    if not xp.isfinite(sample).all():
        return False
    singular = xp.linalg.svd(sample, compute_uv=False)
    return bool(singular[3 * size // 4] <= tol * singular[0])


def _take_evenly_spaced(values: Array, count: int) -> Array:
    """Take the entries in up to `count` evenly spaced rows, and as many columns."""
    places = (np.linspace(0, n - 1, min(count, n)).astype(int) for n in values.shape)
    rows, cols = (move(x, device_of(values)) for x in places)
    return values[rows[:, None], cols]
