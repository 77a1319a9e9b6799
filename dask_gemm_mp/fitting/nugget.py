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

#: The most error that a log-likelihood may have.
LIKELIHOOD_LIMIT = 0.01
#: The error of a log-likelihood is taken to be this multiple of ‖K^(-1/2)·Δ·K^(-1/2)‖.
MARGIN = 2.0
#: A tightened tol aims at this ‖Δ‖ / nugget, which leaves room for the factor's own error.
AIM = 0.002
#: A tol that gives at most this ‖Δ‖ / nugget is left alone.
_ENOUGH = 0.004
#: A rough kernel may exceed `_ENOUGH` by its `Nugget.roughness`, but by no more than this factor.
_MOST_CREDIT = 2.5
#: A nugget may make a matrix exact, but later work on it is not held to a finer tol than this.
FINEST_TOL = 1e-14


class Nugget(NamedTuple):
    """The noise on the diagonal of a positive semidefinite kernel, some of which is positive.

    `roughness` tries the kernel on a few points, and gives the ratio of its small eigenvalues to
    their nugget. Those of a rough kernel lie well above it, so ‖Δ‖ / nugget overstates the error.
    This lets the exponential kernel at n = 65,536 with a nugget of 0.01 keep tol=1e-8, which would
    otherwise become 2.6e-9. It buys a tol that is at most 5 times looser, and it is only called
    when the bound alone misses by a factor of at most `_MOST_CREDIT`.
    """

    variances: Floats  #: One number, or one for each point.
    roughness: Callable[[], float]

    @property
    def least(self) -> float:
        """The smallest variance that is not zero."""
        return float(self.variances[self.variances > 0].min())

    def tighten(self, tol: float, log_norm: float, scaling: DiagonalScaling | None) -> float:
        """Give `tol`, or a smaller one if the likelihood needs it. `log_norm` is log2 ‖K‖."""
        if scaling is None:
            log_ratio = math.log2(self.least) - log_norm
        else:  # The bound is applied to K scaled to a unit diagonal.
            variances = np.broadcast_to(self.variances, scaling.diagonal.shape)
            noisy = variances > 0
            log_scaled = np.log2(variances[noisy]) - np.log2(scaling.diagonal[noisy])
            log_ratio = log_scaled.min() - scaling.log_norm
        nugget_over_norm: float = 2.0 ** float(np.clip(log_ratio, -1000, 1000))
        excess = tol / (_ENOUGH * nugget_over_norm)
        if excess <= 1:
            return tol
        if excess <= _MOST_CREDIT and excess <= self.roughness():
            return tol
        return AIM * nugget_over_norm
