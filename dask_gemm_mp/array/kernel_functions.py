"""Copying a user's kernel at the call, and trying on a few points whether it suits tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dask_gemm_mp.array.copying import CopiedFunction
from dask_gemm_mp.matrix.kernel_rounding import MOST_ROUNDING, agree, roundoff
from dask_gemm_mp.matrix.loading import OwnCall, call_on_own, real_values
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats, move

Kernel = Callable[..., Any]

#: A trial takes this many points more than half their dimension. Two such sets then have a
#: covariance of full rank, which some kernels invert.
_FEW_POINTS = 2
#: A trial takes at most this many points, whatever their dimension.
_MOST_POINTS = 128
#: The runs of that many points on which a kernel is tried for its eigenvalues.
_RUNS = 5
#: With fewer points than this, sampling the norm would cost more than it saves.
_LEAST_SAMPLED = 4096
#: Noise is read from the diagonals of blocks of this many points.
_NOISE_BLOCK = 64

_OTHER_POINTS = "the kernel's values depend on the other points that it is given"
_ONE_TILE = "or give chunks=-1, for one tile that has all points"


def snapshot(kernel: Kernel) -> tuple[Kernel, str]:
    """Return a copy of `kernel` and of the variables that it reads, and its token."""
    copy = CopiedFunction(kernel, "the kernel")
    return copy, copy.token


class _Trial(NamedTuple):
    """A kernel's values for some points."""

    values: Floats
    eps: float  #: The spacing at 1 of the floats that they came in.
    #: Gives the values anew, for the points times a factor.
    stretched: Callable[[float], Floats]

    def agrees_with(self, others: Floats) -> bool:
        return agree(self.values, others, self.eps, self.stretched)


def _run_trial(kernel: Kernel, device: str, *points: Any) -> _Trial:
    with np.errstate(all="ignore"):
        raw = kernel(*(move(x.copy(), device) for x in points))
        values = np.array(real_values(raw))  # The kernel may use its array again.
    if values.shape != (points[0].shape[0], points[-1].shape[0]) or not values.size:
        raise ValueError(f"the kernel gave an array of shape {values.shape}")

    def stretched(factor: float) -> Floats:
        return _run_trial(kernel, device, *(x * factor for x in points)).values

    return _Trial(values, roundoff(raw, *points), stretched)


def _try_kernel(kernel: Kernel, device: str, *points: Any) -> _Trial | None:
    """Return a trial, or None if the kernel fails here. It may still work on the workers."""
    try:
        return _run_trial(kernel, device, *points)
    except Exception:
        return None


def _draw_indices(count: int, size: int) -> Any:
    """Draw the indices of up to `size` of `count` points at random, and sort them."""
    return np.sort(np.random.default_rng(0).choice(count, min(size, count), replace=False))


def device_for(kernel: Kernel, x: Any, y: Any) -> str:
    """Choose the device for points from a GPU. They stay there, unless the kernel needs NumPy."""
    few = x[:_FEW_POINTS], y[:_FEW_POINTS]
    on_host = (
        _try_kernel(kernel, "gpu", *few) is None and _try_kernel(kernel, "cpu", *few) is not None
    )
    return "cpu" if on_host else "gpu"


def check_copy(kernel: Kernel, copy: Kernel, device: str, x: Any, y: Any) -> None:
    """Refuse a kernel whose copy gives other values, as one whose pickle forgets some state."""
    few = (
        x[_draw_indices(x.shape[0], 2 * _FEW_POINTS)],
        y[_draw_indices(y.shape[0], 2 * _FEW_POINTS + 1)],
    )
    original = _try_kernel(kernel, device, *few)
    copied = _try_kernel(copy, device, *few)
    if original and copied and not original.agrees_with(copied.values):
        raise ValueError(
            "the kernel cannot be copied: its copy gives other values. It must give the same "
            "values each time, and pickle must keep all of its parameters"
        )


def check_other_points(kernel: Kernel, device: str, x: Any, y: Any) -> None:
    """Refuse a kernel whose values for the first few points change when later ones join them."""
    count = min(_FEW_POINTS + np.prod(x.shape[1:], dtype=int) // 2, _MOST_POINTS)
    first_rows = np.arange(min(count, (x.shape[0] + 1) // 2))
    first_cols = np.arange(min(count, (y.shape[0] + 1) // 2))
    # The sets grow by different numbers, as some kernels add noise to whatever is square.
    rows = np.union1d(first_rows, np.linspace(x.shape[0] - 1, 0, count + 2).astype(int))
    cols = np.union1d(first_cols, np.linspace(y.shape[0] - 1, 0, count + 1).astype(int))
    alone = _try_kernel(kernel, device, x[first_rows], y[first_cols])
    joined = _try_kernel(kernel, device, x[rows], y[cols])
    if alone is None or joined is None:
        return
    changed = joined.values.copy()
    changed[: len(first_rows), : len(first_cols)] = alone.values
    if not joined.agrees_with(changed) or _small_values_differ(joined.values, changed):
        raise ValueError(
            f"{_OTHER_POINTS}, so the matrix would depend on its chunks. Fix its scales "
            f"beforehand, as with V= for seuclidean or VI= for mahalanobis, {_ONE_TILE}"
        )


def _small_values_differ(values: Floats, others: Floats) -> bool:
    """The largest values alone would hide a change in the rest, which are often far smaller."""
    sizes = abs(values[np.isfinite(values)])
    if not sizes.size:
        return False
    slack = MOST_ROUNDING * (np.median(sizes) + MOST_ROUNDING * sizes.max())
    return not np.allclose(values, others, rtol=MOST_ROUNDING, atol=slack, equal_nan=True)


def may_be_indices(points: Any) -> bool:
    """Whether a kernel may look these points up in a table, where any one entry can be odd."""
    if scipy.sparse.issparse(points):
        return False
    if points.dtype.kind != "f":
        return points.dtype.kind not in "mMc"
    return bool((points == np.floor(points)).all(axis=0).any())


def roughness(kernel: Kernel, device: str, x: Any, nugget: Floats) -> float:
    """The typical small eigenvalue of a few runs of points, over their nugget; 1 if unknown."""
    count, found = min(x.shape[0], _MOST_POINTS), []
    for start in np.linspace(0, x.shape[0] - count, _RUNS).astype(int):
        own = slice(start, start + count)
        trial = _try_kernel(lambda p: kernel(p, p), device, x[own])
        noise = np.broadcast_to(nugget, x.shape[0])[own]
        if trial is None or not (np.isfinite(trial.values).all() and noise.all()):
            return 1.0
        scales = np.outer(np.sqrt(noise), np.sqrt(noise))
        relative = np.linalg.eigvalsh(trial.values / scales).clip(0)
        found.append(np.mean((1 + relative) ** -2.0))
    return float(max(found) ** -0.5)


def estimate_log_norm(kernel: Kernel, device: str, x: Any) -> float:
    """Estimate log2 of the norm of ``kernel(x, x)`` off its diagonal; -inf if that is unknown.

    It is the median of a few random samples, so that rare large entries make it low, and not high.
    """
    count = x.shape[0]
    if count < _LEAST_SAMPLED:
        return -math.inf
    side = _MOST_POINTS
    drawn = np.random.default_rng(0).permutation(count)[: 2 * _RUNS * side]
    found = []
    for rows, cols in drawn.reshape(_RUNS, 2, side):
        trial = _try_kernel(kernel, device, x[np.sort(rows)], x[np.sort(cols)])
        if trial is None or not np.isfinite(trial.values).all():
            return -math.inf
        found.append(log2_norm(trial.values) + math.log2(count / side))
    return float(np.median(found))


class OwnNoise(NamedTuple):
    """The noise that a kernel gives points with themselves, as scikit-learn's WhiteKernel does."""

    call: OwnCall  #: The call that makes a tile on the diagonal.
    included: Any = 0.0  #: The variances that this call gives: one for each point, or 0.
    missing: Any = 0.0  #: Those that must be added to it.


def own_noise(original: Kernel, kernel: Kernel, device: str, x: Any, one_tile: bool) -> OwnNoise:
    """Find how to call `kernel` on the diagonal, so that its tiles add up to kernel(x).

    `kernel` is the copy of `original`. If it needs two arguments, the aim is kernel(x, x).
    """
    # Some pairs in a sample of this size share a group, even if all groups are pairs.
    chosen = _draw_indices(x.shape[0], 4 * math.isqrt(x.shape[0]))
    sample = x[chosen]
    plain = _try_kernel(kernel, device, sample, sample)
    call: OwnCall = "alone"
    try:
        noisy: _Trial | None = _run_trial(kernel, device, sample)
    except ValueError as error:
        if plain is None:
            return OwnNoise("copies")
        if one_tile and _try_kernel(kernel, device, x):
            return OwnNoise("alone")
        return OwnNoise("copies", missing=_noise_from_diag(original, kernel, device, x, error))
    except Exception:
        call = "twice"
        noisy = _try_kernel(partial(_on_one_array, kernel), device, sample)
    if plain is None or noisy is None:
        return OwnNoise("alone" if hasattr(original, "diag") else "copies")
    noise = _measure_noise(noisy, plain.values.diagonal())
    without_noise = noisy.values.copy()
    np.fill_diagonal(without_noise, plain.values.diagonal())
    if not plain.agrees_with(without_noise):
        if one_tile:
            return OwnNoise(call)
        raise ValueError(
            "kernel(x) differs from kernel(x, x) off the diagonal, as with noise that points "
            f"share, and tiles cannot show that. Give y=x for kernel(x, x), {_ONE_TILE}"
        )
    # Distances that are rounded leave some points without noise, and do not count as a nugget.
    if not noise.all():
        return OwnNoise(call)
    own = partial(call_on_own, kernel, how=call)
    each = _compute_diagonal(own, device, x) - _compute_diagonal(
        lambda p: kernel(p, p.copy()), device, x
    )
    if not one_tile and not np.allclose(each[chosen], noise, MOST_ROUNDING, _least_noise(noisy)):
        raise ValueError(f"{_OTHER_POINTS}: its noise does. Give that as nugget=, {_ONE_TILE}")
    return OwnNoise(call, included=np.where(np.isfinite(each), each, 0).clip(0))


def _on_one_array(kernel: Kernel, points: Any) -> Any:
    """Call kernel(points, points). Raise an error if it writes to them, and so needs two."""
    before = points.copy()
    values = kernel(points, points)
    if (before != points).sum():
        raise ValueError("the kernel changes its points")
    return values


def _least_noise(trial: _Trial) -> Any:
    """Return, for each point, the least change of its variance that rounding would not make."""
    return 4 * trial.eps * abs(trial.values.diagonal())


def _measure_noise(noisy: _Trial, signal: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        noise = noisy.values.diagonal() - signal
        return np.where(noise > _least_noise(noisy), noise, 0)


def _compute_diagonal(own: Kernel, device: str, x: Any) -> Floats:
    blocks = (x[start : start + _NOISE_BLOCK] for start in range(0, x.shape[0], _NOISE_BLOCK))
    return np.concatenate(
        [_run_trial(own, device, block).values.diagonal().copy() for block in blocks]
    )


def _noise_from_diag(original: Any, kernel: Kernel, device: str, x: Any, error: Exception) -> Any:
    """Find the noise of a kernel that needs all points at once, such as one level for each."""
    if not hasattr(original, "diag"):
        raise ValueError(
            f"kernel(x) fails on a part of x ({error}), so tiles cannot show its noise. Give a "
            f"function of two arguments and the noise as nugget=, {_ONE_TILE}"
        ) from error
    variances = real_values(original.diag(move(x.copy(), device))[:, None])[:, 0]
    return variances - _compute_diagonal(lambda p: kernel(p, p.copy()), device, x)
