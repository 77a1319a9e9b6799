"""`Trials`: the log-likelihoods of one set of data, and their slopes, as theta changes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.gaussian_process.kernels import Kernel

from dask_gemm_mp.gaussian_process.covariance import Covariance
from dask_gemm_mp.gaussian_process.gradient import estimate_slope
from dask_gemm_mp.gaussian_process.search import Point
from dask_gemm_mp.tile.devices import Floats


@dataclass
class Trials:
    """A function from theta to the log-likelihood of the training points that `order` lists.

    A value far below the best one so far is computed less accurately, since it cannot win.
    """

    kernel: Kernel
    points: Any
    targets: Floats
    alpha: Any
    order: Any
    tol: float | None
    verbose: bool
    #: Whether a `tol` that is too loose gives a warning. In a fit, only the fitted model does.
    warns: bool = False
    keeps_latest: bool = True
    #: The latest theta and its covariance. A search mostly ends there, and the fit needs it again.
    latest: tuple[Floats, Covariance] | None = field(default=None, init=False)
    _best: float = field(default=-math.inf, init=False)

    def __call__(self, theta: Floats, colours: int) -> Point:
        """The log-likelihood at `theta`, and unless `colours` is 0 its slope."""
        theta = np.array(theta, np.float64)
        kernel = self.kernel.clone_with_theta(theta)
        self.latest = None  # The next factor needs its memory.
        try:
            with np.errstate(all="ignore"):
                covariance = Covariance(kernel, self.points, self.alpha, self.order, self.tol)
                white, value = covariance.whiten(self.targets, best=self._best)
            if self.keeps_latest:
                self.latest = theta, covariance
        except np.linalg.LinAlgError:
            value = -math.inf
        self._best = max(self._best, value)
        if self.verbose:
            report(kernel, value, len(self.order))
        if self.warns and math.isfinite(value):
            covariance.warn_if_inaccurate()
        if colours == 0 or theta.size == 0 or not math.isfinite(value):
            return Point(theta, value, np.zeros_like(theta))
        return Point(theta, value, *estimate_slope(covariance, white, colours))

    def take_covariance(self, theta: Floats, order: Any) -> Covariance | None:
        """Give up the latest covariance, and return it if it is for this `theta` and `order`."""
        latest, self.latest = self.latest, None
        if latest is None or not (
            np.array_equal(latest[0], theta) and np.array_equal(self.order, order)
        ):
            return None
        return latest[1]


def report(kernel: Kernel, value: float, count: int) -> None:
    print(f"{count} points: log-likelihood {value:.3f} at {kernel}", flush=True)
