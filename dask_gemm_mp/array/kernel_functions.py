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
from dask_gemm_mp.tile.devices import Floats, move

Kernel = Callable[..., Any]

#: A trial takes this many points more than half their dimension, so two sets have a covariance.
_FEW = 2
#: In however many dimensions, it takes at most this many.
_MOST = 128
#: The runs of that many points on which a kernel is tried for its eigenvalues.
_RUNS = 5
#: Noise is read from the diagonals of blocks of this many points.
_NOISE_BLOCK = 64

_OTHER_POINTS = "the kernel's values depend on the other points that it is given"
_ONE_TILE = "or give chunks=-1, for one tile that has all points"


def snapshot(kernel: Kernel) -> tuple[Kernel, str]:
    """A copy of `kernel` and of the variables that it reads, and its token."""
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


def _trial(kernel: Kernel, device: str, *points: Any) -> _Trial:
    with np.errstate(all="ignore"):
        raw = kernel(*(move(x.copy(), device) for x in points))
        values = np.array(real_values(raw))  # The kernel may use its array again.
    if values.shape != (points[0].shape[0], points[-1].shape[0]) or not values.size:
        raise ValueError(f"the kernel gave an array of shape {values.shape}")

    def stretched(factor: float) -> Floats:
        return _trial(kernel, device, *(x * factor for x in points)).values

    return _Trial(values, roundoff(raw, *points), stretched)


def _tried(kernel: Kernel, device: str, *points: Any) -> _Trial | None:
    """A trial, or None if the kernel fails. It may work on the workers, or fail in a tile."""
    try:
        return _trial(kernel, device, *points)
    except Exception:
        return None


def _spread(count: int, size: int) -> Any:
    """The indices of up to `size` of `count` points, drawn at random, in their order."""
    return np.sort(np.random.default_rng(0).choice(count, min(size, count), replace=False))


def device_for(kernel: Kernel, x: Any, y: Any) -> str:
    """Where to give the kernel points that came from a GPU: there, unless it only takes NumPy's."""
    few = x[:_FEW], y[:_FEW]
    on_host = _tried(kernel, "gpu", *few) is None and _tried(kernel, "cpu", *few) is not None
    return "cpu" if on_host else "gpu"


def check_copy(kernel: Kernel, copy: Kernel, device: str, x: Any, y: Any) -> None:
    """Refuse a kernel whose copy gives other values, as one whose pickle forgets some state."""
    few = x[_spread(x.shape[0], 2 * _FEW)], y[_spread(y.shape[0], 2 * _FEW + 1)]
    original, copied = _tried(kernel, device, *few), _tried(copy, device, *few)
    if original and copied and not original.agrees_with(copied.values):
        raise ValueError(
            "the kernel cannot be copied: its copy gives other values. It must give the same "
            "values each time, and pickle must keep all of its parameters"
        )


def check_other_points(kernel: Kernel, device: str, x: Any, y: Any) -> None:
    """Refuse a kernel whose values for the first few points change when later ones join them."""
    count = min(_FEW + np.prod(x.shape[1:], dtype=int) // 2, _MOST)
    firsts = [np.arange(min(count, (p.shape[0] + 1) // 2)) for p in (x, y)]
    # The sets grow by different numbers, as some kernels add noise to whatever is square.
    rows, cols = (
        np.union1d(first, np.linspace(p.shape[0] - 1, 0, count + extra).astype(int))
        for first, p, extra in zip(firsts, (x, y), (2, 1), strict=True)
    )
    alone = _tried(kernel, device, x[firsts[0]], y[firsts[1]])
    joined = _tried(kernel, device, x[rows], y[cols])
    if alone is None or joined is None:
        return
    changed = joined.values.copy()
    changed[: len(firsts[0]), : len(firsts[1])] = alone.values
    if not joined.agrees_with(changed) or _small_values_differ(joined.values, changed):
        raise ValueError(
            f"{_OTHER_POINTS}, so the matrix would depend on its chunks. Fix its scales "
            f"beforehand, as with V= for seuclidean or VI= for mahalanobis, {_ONE_TILE}"
        )


def _small_values_differ(values: Floats, others: Floats) -> bool:
    """The largest values alone would hide a change in the rest, which are often far smaller."""
    if not (sizes := abs(values[np.isfinite(values)])).size:
        return False
    slack = MOST_ROUNDING * (np.median(sizes) + MOST_ROUNDING * sizes.max())
    return not np.allclose(values, others, MOST_ROUNDING, slack, equal_nan=True)


def may_be_indices(points: Any) -> bool:
    """Whether a kernel may look these points up in a table, where any one entry can be odd."""
    if scipy.sparse.issparse(points):
        return False
    if points.dtype.kind != "f":
        return points.dtype.kind not in "mMc"
    return bool((points == np.floor(points)).all(axis=0).any())


def roughness(kernel: Kernel, device: str, x: Any, nugget: Floats) -> float:
    """The typical small eigenvalue of a few runs of points, over their nugget; 1 if unknown."""
    count, found = min(x.shape[0], _MOST), []
    for start in np.linspace(0, x.shape[0] - count, _RUNS).astype(int):
        own = slice(start, start + count)
        trial = _tried(lambda p: kernel(p, p), device, x[own])
        noise = np.broadcast_to(nugget, x.shape[0])[own]
        if trial is None or not (np.isfinite(trial.values).all() and noise.all()):
            return 1.0
        scales = np.outer(np.sqrt(noise), np.sqrt(noise))
        relative = np.linalg.eigvalsh(trial.values / scales).clip(0)
        found.append(np.mean((1 + relative) ** -2.0))
    return float(max(found) ** -0.5)


class OwnNoise(NamedTuple):
    """The noise that a kernel gives points with themselves, as scikit-learn's WhiteKernel does."""

    call: OwnCall  #: The call that makes a tile on the diagonal.
    included: Any = 0.0  #: The variances that this call gives: one for each point, or 0.
    missing: Any = 0.0  #: Those that must be added to it.


def own_noise(original: Kernel, kernel: Kernel, device: str, x: Any, one_tile: bool) -> OwnNoise:
    """How tiles of `kernel`, the copy of `original`, add up to kernel(x), or else kernel(x, x)."""
    # Some pairs in a sample of this size share a group, even if all groups are pairs.
    chosen = _spread(x.shape[0], 4 * math.isqrt(x.shape[0]))
    sample = x[chosen]
    plain = _tried(kernel, device, sample, sample)
    call: OwnCall = "alone"
    try:
        noisy: _Trial | None = _trial(kernel, device, sample)
    except ValueError as error:
        if plain is None:
            return OwnNoise("copies")
        if one_tile and _tried(kernel, device, x):
            return OwnNoise("alone")
        return OwnNoise("copies", missing=_noise_from_diag(original, kernel, device, x, error))
    except Exception:
        call = "twice"
        noisy = _tried(partial(_on_one_array, kernel), device, sample)
    if plain is None or noisy is None:
        return OwnNoise("alone" if hasattr(original, "diag") else "copies")
    noise = _noise(noisy, plain.values.diagonal())
    np.fill_diagonal(between := noisy.values.copy(), plain.values.diagonal())
    if not plain.agrees_with(between):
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
    each = _diagonal(own, device, x) - _diagonal(lambda p: kernel(p, p.copy()), device, x)
    if not one_tile and not np.allclose(each[chosen], noise, MOST_ROUNDING, _least_noise(noisy)):
        raise ValueError(f"{_OTHER_POINTS}: its noise does. Give that as nugget=, {_ONE_TILE}")
    return OwnNoise(call, included=np.where(np.isfinite(each), each, 0).clip(0))


def _on_one_array(kernel: Kernel, points: Any) -> Any:
    """kernel(points, points), unless the kernel writes to its points and so needs two arrays."""
    before = points.copy()
    values = kernel(points, points)
    if (before != points).sum():
        raise ValueError("the kernel changes its points")
    return values


def _least_noise(trial: _Trial) -> Any:
    """For each point, the least change of its variance that rounding would not make."""
    return 4 * trial.eps * abs(trial.values.diagonal())


def _noise(noisy: _Trial, signal: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        noise = noisy.values.diagonal() - signal
        return np.where(noise > _least_noise(noisy), noise, 0)


def _diagonal(own: Kernel, device: str, x: Any) -> Floats:
    blocks = (x[start : start + _NOISE_BLOCK] for start in range(0, x.shape[0], _NOISE_BLOCK))
    return np.concatenate([_trial(own, device, block).values.diagonal().copy() for block in blocks])


def _noise_from_diag(original: Any, kernel: Kernel, device: str, x: Any, error: Exception) -> Any:
    """The noise of a kernel that needs all points at once, as one with a level for each does."""
    if not hasattr(original, "diag"):
        raise ValueError(
            f"kernel(x) fails on a part of x ({error}), so tiles cannot show its noise. Give a "
            f"function of two arguments and the noise as nugget=, {_ONE_TILE}"
        ) from error
    variances = real_values(original.diag(move(x.copy(), device))[:, None])[:, 0]
    return variances - _diagonal(lambda p: kernel(p, p.copy()), device, x)
