"""Preconditioned conjugate gradients, on all right-hand sides at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dask_gemm_mp.tile.devices import Floats

Operator = Callable[[Floats], Floats]

#: One run of conjugate gradients takes at most this many iterations.
_MOST_ITERATIONS = 200
#: There are at most this many runs. Each starts from a residual that is computed anew.
_MOST_RUNS = 4
#: A run aims at this share of rtol, as its own residuals drift away from the true ones.
_AIM = 0.5


def refine(apply: Operator, precondition: Operator, b: Floats, rtol: float) -> tuple[Floats, float]:
    """x with ``apply(x) ≈ b``, and the largest true relative residual of its columns."""
    # Columns are scaled by powers of two to ordinary sizes, which keeps sums of squares in range.
    peaks = np.abs(b).max(0)
    _, exponents = np.frexp(np.where(np.isfinite(peaks), peaks, 1))
    scales = np.ldexp(1.0, exponents - 1)
    b = b / scales
    is_zero = peaks == 0
    norms = np.where(is_zero, 1, np.linalg.norm(b, axis=0))

    x = np.zeros(b.shape)
    residual = b.copy()
    reached = np.where(is_zero, 0.0, np.inf)  # This is the best relative residual of each column.
    active = np.flatnonzero(reached > rtol)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_RUNS):
            if not active.size:
                break
            # x' = x + K⁻¹·r, and r' = b − K·x'.
            aims = max(_AIM * rtol, np.finfo(float).eps) * norms[active]
            trial = x[:, active] + _iterate(apply, precondition, residual[:, active], aims)
            trial_residual = b[:, active] - apply(trial)
            relative = np.linalg.norm(trial_residual, axis=0) / norms[active]

            # NaN counts as better, so that it reaches the caller.
            is_better = ~(relative >= reached[active])
            # A column gets another run if it misses rtol, but this run has halved its residual.
            goes_on = (relative > rtol) & (relative < reached[active] / 2)
            improved = active[is_better]
            x[:, improved] = trial[:, is_better]
            residual[:, improved] = trial_residual[:, is_better]
            reached[improved] = relative[is_better]
            active = active[goes_on]
        return x * scales, float(reached.max())


def _iterate(apply: Operator, precondition: Operator, residual: Floats, aims: Floats) -> Floats:
    """Run conjugate gradients on each column, until its residual r is within its aim."""
    x = np.zeros(residual.shape)
    active = np.arange(residual.shape[1])
    direction = np.zeros(residual.shape)
    previous_rz = np.ones(len(active))
    for _ in range(_MOST_ITERATIONS):
        # z = (LLᵀ)⁻¹·r, and p ← z + (rᵀz / previous rᵀz)·p.
        z = precondition(residual)
        rz = np.vecdot(residual.T, z.T)
        direction = z + rz / previous_rz * direction

        # α = rᵀz / pᵀKp. Along a direction that a singular matrix takes to zero, no step helps.
        image = apply(direction)
        curvature = np.vecdot(direction.T, image.T)
        is_stuck = curvature == 0
        step = np.where(is_stuck, 0, rz / curvature)

        # x ← x + α·p, and r ← r − α·Kp.
        x[:, active] += step * direction
        residual = residual - step * image

        goes_on = (np.linalg.norm(residual, axis=0) > aims[active]) & ~is_stuck
        if not goes_on.any():
            break
        active = active[goes_on]
        previous_rz = rz[goes_on]
        residual = residual[:, goes_on]
        direction = direction[:, goes_on]
    return x
