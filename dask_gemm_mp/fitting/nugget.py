"""The ``tol`` at which a kernel's matrix gives a good log-likelihood.

If data fit K, an error Δ in it moves their log-likelihood by ‖K^(-1/2)·Δ·K^(-1/2)‖ / √2, as a
standard deviation. K is at least its nugget, so that norm is at most ‖Δ‖ / nugget.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling
from dask_gemm_mp.tile.devices import Floats

#: The most error that a log-likelihood may have, and the multiple of that norm that stands for it.
LIKELIHOOD_LIMIT, MARGIN = 0.01, 2.0
#: A tol that is tightened aims at this norm, which leaves room for the factor's own error.
AIM = 0.002
#: One that gives at most this norm is left alone.
_ENOUGH = 0.004
#: The bound is pessimistic for a rough kernel, which is given credit for up to this factor.
_MOST_CREDIT = 2.5
#: A nugget may make a matrix exact, but later work on it is not held to a finer tol than this.
FINEST_TOL = 1e-14


class Nugget(NamedTuple):
    """The noise on the diagonal of a positive semidefinite kernel, some of which is positive."""

    variances: Floats  #: One number, or one for each point.
    #: Tries the kernel on a few points, for the ratio of its small eigenvalues to their nugget.
    roughness: Callable[[], float]

    @property
    def least(self) -> float:
        """The smallest variance that is not zero."""
        return float(self.variances[self.variances > 0].min())

    def tightened(self, tol: float, log_norm: float, units: DiagonalScaling | None) -> float:
        """`tol` or a smaller one, for a matrix whose norm has the log2 `log_norm`."""
        log_least = math.log2(self.least)
        if units is not None:
            each = np.broadcast_to(self.variances, units.diagonal.shape)
            logs = np.log2(each[each > 0]) - np.log2(units.diagonal[each > 0])
            log_least, log_norm = logs.min(), units.log_norm
        allowed: float = 2.0 ** float(np.clip(log_least - log_norm, -1000, 1000))
        excess = tol / (_ENOUGH * allowed)
        if excess <= 1 or (excess <= _MOST_CREDIT and excess <= self.roughness()):
            return tol
        return AIM * allowed
