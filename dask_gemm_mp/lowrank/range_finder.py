"""Finding the range of a matrix of low rank, and its directions in the order of their weights.

A randomized range finder samples the whole tile, so no entry can hide from it, as one can from
cross approximation. Tiles and directions stay on their device. The host gets only norms, weights
and the small Gram matrix by which it sorts the directions.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import RANGE_SEED
from dask_gemm_mp.lowrank.decompositions import find_sorting_rotation, orthonormalize
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.tile import squared_norms
from dask_gemm_mp.tile.devices import Array, Floats, device_of, library, library_of, move
from dask_gemm_mp.tile.factored import largest_rank
from dask_gemm_mp.tile.placement import Ints

#: Without a guess of the rank, this many samples are taken first.
_FIRST_SAMPLES = 24
#: The last this many samples tell whether more are needed.
_TEST_SAMPLES = 4
_WINDOW = np.full(_TEST_SAMPLES, 1 / _TEST_SAMPLES)
#: Two unit vectors whose inner product is below this are orthogonal, as its square is lost in 1.
_ORTHOGONAL = 2.0**-25
#: Whether a tile is worth compressing is guessed from this rank, in a sample of a few more lines.
_GUESSED_RANK = 48


def seems_low_rank(x: Implicit, allowed: float, rank: int = _GUESSED_RANK) -> bool:
    """Guess from some rows and columns whether `x` has at most `rank`, within about `allowed`.

    Only speed and bytes depend on the answer. It is False if the sample holds NaN or inf.
    """
    rank = min(rank, largest_rank(*x.shape))
    if not rank:
        return False
    if x.width <= rank:
        return True
    side = min(rank + 4 * _TEST_SAMPLES, *x.shape)
    with meter.timed("check", "ranks"):
        sample = x.sample(side)
        # Neighbouring columns are alike, so in their own order a few would seem to span them all.
        shuffled = sample[:, move(_shuffle(side), device_of(sample))]
        triangle = library_of(sample).linalg.qr(shuffled, mode="r")
        distances = np.abs(move(triangle.diagonal(), "cpu"))
    allowed_in_sample = allowed * side / math.sqrt(math.prod(x.shape))
    return bool(distances[: rank + 1].min() <= allowed_in_sample and np.isfinite(distances).all())


@functools.lru_cache(maxsize=8)
def _shuffle(count: int) -> Ints:
    return np.random.default_rng(RANGE_SEED).permutation(count)


def find_directions(x: Implicit, threshold: float) -> tuple[Array, Floats] | None:
    """Write `x`, within about `threshold`, as rows [uₚ, vₚ] of unit vectors and their weights.

    The uₚ are orthonormal, and the weights fall nearly as the singular values do. They are on the
    host. The result is None if `x` is not finite, or needs more than `largest_rank` directions.
    """
    with meter.timed("convert", "compression"):
        basis = _find_basis(x, threshold)
        return None if basis is None else _sort_directions(basis, x.times(basis))


def _find_basis(x: Implicit, threshold: float) -> Array | None:
    """Find Q with orthonormal rows, so that ‖x − QᵀQ·x‖ is about `threshold`."""
    height, width = x.shape
    max_rank = largest_rank(height, width)
    if not max_rank:
        return None
    max_samples = max_rank + _TEST_SAMPLES
    xp = library()
    is_tested = False
    count = _FIRST_SAMPLES
    if 0 < 2 * x.guess <= max_rank:
        count = x.guess + x.guess // 3 + 2 * _TEST_SAMPLES

    basis = xp.empty((0, height))
    # For each sample, this has the squared norm of the part that earlier samples do not explain.
    squares = np.empty(0)
    while len(squares) < max_samples:
        omega = _omega(max_samples, width, xp)[len(squares) : len(squares) + count]
        samples = x.times(omega, transposed=True)
        if len(basis):
            samples -= samples @ basis.T @ basis
        new, diagonal = orthonormalize(samples, threshold)
        if not np.isfinite(diagonal).all():
            return None
        earlier = len(squares)
        squares = np.concatenate([squares, diagonal**2])
        residuals = _estimate_residuals(squares)
        is_enough = residuals <= threshold
        if is_enough.any():
            rank = int(is_enough.argmax()) + _TEST_SAMPLES
            return _extend_basis(basis, new[: rank - earlier])
        basis = _extend_basis(basis, new)
        needed = _predict_samples(residuals, threshold)
        # If the residual falls too slowly to get there, a cheap test may show that it never will.
        if not is_tested and len(squares) + needed > max_samples:
            if not seems_low_rank(x, threshold, max_rank):
                return None
            is_tested = True
        count = int(min(1.25 * needed, 2 * len(squares))) + _TEST_SAMPLES
    return None


@functools.lru_cache(maxsize=8)
def _omega(count: int, width: int, xp: Any) -> Array:
    """Draw random rows to sample tiles of this width. They are the same in NumPy and in CuPy."""
    rows: Array = xp.asarray(np.random.default_rng(RANGE_SEED).standard_normal((count, width)))
    return rows


def _estimate_residuals(squares: Floats) -> Floats:
    """For each rank r, estimate what r samples leave unexplained, from the few that follow them."""
    residuals: Floats = np.sqrt(np.correlate(squares, _WINDOW))
    return residuals


def _predict_samples(residuals: Floats, threshold: float) -> float:
    """Count the further samples to reach `threshold`, if `residuals` fall as in their last half."""
    steps = len(residuals) // 2
    fall = residuals[-1 - steps] / residuals[-1]
    if not (fall > 1 and threshold > 0):
        return math.inf
    return steps * (math.log(residuals[-1]) - math.log(threshold)) / math.log(fall)


def _extend_basis(basis: Array, new: Array) -> Array:
    """Join two sets of orthonormal rows. The `new` ones came from samples outside `basis`."""
    if not len(basis):
        return new
    xp = library_of(new)
    # What was left of the samples may have been so small that rounding tilted it towards `basis`.
    overlap = new @ basis.T
    new -= overlap @ basis
    if float((overlap * overlap).sum()) > _ORTHOGONAL**2:
        lost, rotation = np.linalg.eigh(move(overlap @ overlap.T, "cpu"))
        # Where nothing was left, as in a tile with few nonzero rows, QR made vectors up. Those
        # that lay mostly inside `basis` are dropped, and the others are made orthonormal again.
        kept = lost < 0.75
        new = move((rotation[:, kept] / np.sqrt(1 - lost[kept])).T, device_of(new)) @ new
    extended: Array = xp.concatenate([basis, new])
    return extended


def _sort_directions(basis: Array, b: Array) -> tuple[Array, Floats]:
    """Write basisᵀ·b as `find_directions` does.

    Any orthogonal rotation keeps the product and the orthogonality of U. It is found on the host.
    """
    xp = library_of(b)
    device = device_of(b)
    rotation = move(find_sorting_rotation(move(b @ b.T, "cpu")), device)
    v = rotation @ b
    weights = np.sqrt(squared_norms(v))
    order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    weights = weights[order]
    on_device = move(order, device)
    height = basis.shape[1]
    rows = xp.empty((len(order), height + b.shape[1]))
    xp.matmul(rotation[on_device], basis, out=rows[:, :height])
    xp.multiply(v[on_device], move(1 / weights, device)[:, None], out=rows[:, height:])
    return rows, weights
