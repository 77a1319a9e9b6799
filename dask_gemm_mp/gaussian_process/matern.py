"""The Matérn kernels that have closed forms, in few passes over a block that stays in the cache."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

from dask_gemm_mp.tile.devices import Floats


class Matern(NamedTuple):
    """The kernel k(r), with r = √(2ν)·distance/length. For ν = ∞, r is distance/length."""

    nu: float
    scales: Floats  #: The factor for all axes, or for each, that turns a distance into r.

    @classmethod
    def of(cls, kernel: kernels.Kernel, points: Any) -> Matern | None:
        """Recognize one of scikit-learn's kernels, if its lengths suit the `points`."""
        kind = type(kernel)  # A subclass may mean something else.
        if kind not in (kernels.RBF, kernels.Matern):
            return None
        nu = math.inf if kind is kernels.RBF else kernel.nu
        lengths = np.ravel(kernel.length_scale).astype(np.float64)
        if nu not in (0.5, 1.5, 2.5, math.inf) or len(lengths) not in (1, points.shape[-1]):
            return None
        return cls(nu, (1 if nu == math.inf else math.sqrt(2 * nu)) / lengths)

    def values(self, a: Any, b: Any) -> Floats:
        return self._evaluate(cdist(a * self.scales, b * self.scales, "sqeuclidean"))[0]

    def differentiate(self, a: Any, b: Any) -> tuple[Floats, list[Floats]]:
        """Give the values, and their derivatives by the logarithm of each length.

        Such a derivative is −k'(r)/r, times the part of r² that comes from the axes of that length.
        """
        a = a * self.scales
        b = b * self.scales
        squares = cdist(a, b, "sqeuclidean")
        values, slope = self._evaluate(squares)
        if self.nu == 0.5:
            slope = slope / np.sqrt(
                np.where(squares, squares, 1)
            )  # At r = 0 it is multiplied by 0.
        if len(self.scales) == 1:
            return values, [squares * slope]
        gaps = (np.subtract.outer(p, q) for p, q in zip(a.T, b.T, strict=True))
        return values, [gap**2 * slope for gap in gaps]

    def _evaluate(self, squares: Floats) -> tuple[Floats, Floats]:
        """From r², compute k(r) and −k'(r)/r. For ν = ½ the second is −k'(r) itself."""
        if self.nu == math.inf:
            values = np.exp(-0.5 * squares)
            return values, values
        r = np.sqrt(squares)
        decay = np.exp(-r)
        if self.nu == 0.5:
            return decay, decay
        r += 1
        r *= decay
        if self.nu == 1.5:
            return r, decay
        return r + squares * decay / 3, r / 3
