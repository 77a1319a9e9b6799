"""Preconditioned conjugate gradients, on all right-hand sides at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dask_gemm_mp.tile.devices import Floats

Operator = Callable[[Floats], Floats]

#: The most iterations of one run, and the runs from a residual that is computed anew.
_MOST_ITERATIONS, _MOST_RUNS = 200, 4
#: A run aims at this share of rtol, as its own residuals drift away from the true ones.
_AIM = 0.5


def refine(apply: Operator, precondition: Operator, b: Floats, rtol: float) -> tuple[Floats, float]:
    """x with ``apply(x) ≈ b``, and the largest true relative residual of its columns."""
    # Columns of ordinary size keep the sums of squares in range.
    peaks = np.abs(b).max(0)
    scales = np.ldexp(1.0, np.frexp(np.where(np.isfinite(peaks), peaks, 1))[1] - 1)
    b = b / scales
    sizes = np.where(peaks == 0, 1, np.linalg.norm(b, axis=0))
    x, residual, reached = np.zeros(b.shape), b.copy(), np.where(peaks == 0, 0.0, np.inf)
    active = np.flatnonzero(reached > rtol)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_RUNS):
            if not active.size:
                break
            aims = max(_AIM * rtol, np.finfo(float).eps) * sizes[active]
            trial = x[:, active] + _run(apply, precondition, residual[:, active], aims)
            left = b[:, active] - apply(trial)
            now = np.linalg.norm(left, axis=0) / sizes[active]
            better, hopeful = ~(now >= reached[active]), (now > rtol) & (now < reached[active] / 2)
            chosen = active[better]
            x[:, chosen], residual[:, chosen] = trial[:, better], left[:, better]
            reached[chosen] = now[better]
            active = active[hopeful]
        return x * scales, float(reached.max())


def _run(apply: Operator, precondition: Operator, residual: Floats, aims: Floats) -> Floats:
    """Iterate on each column until its residual is within its aim."""
    x, active = np.zeros(residual.shape), np.arange(residual.shape[1])
    direction, before = np.zeros(residual.shape), np.ones(len(active))
    for _ in range(_MOST_ITERATIONS):
        z = precondition(residual)
        now = np.vecdot(residual.T, z.T)
        direction = z + now / before * direction
        image = apply(direction)
        # Along a direction that a singular matrix takes to zero, no step helps.
        stuck = (curvature := np.vecdot(direction.T, image.T)) == 0
        step = np.where(stuck, 0, now / curvature)
        x[:, active] += step * direction
        residual = residual - step * image
        going = (np.linalg.norm(residual, axis=0) > aims[active]) & ~stuck
        if not going.any():
            break
        active, before = active[going], now[going]
        residual, direction = residual[:, going], direction[:, going]
    return x
