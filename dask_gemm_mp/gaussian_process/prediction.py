"""`CrossCovariance`: the kernel between new points and training points, and its predictions."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg
from sklearn.gaussian_process.kernels import Kernel

from dask_gemm_mp.array.kernel_matrices import from_kernel
from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.gaussian_process import tiling
from dask_gemm_mp.gaussian_process.covariance import Covariance
from dask_gemm_mp.tile.devices import Floats

#: Up to this many covariances, one call of the kernel in this process is faster than tasks.
_MOST_UNTILED_ENTRIES = 2**20
#: Variances are computed for about this many covariances at a time, and at least two panels.
_BATCH_ENTRIES = 2**24
#: A panel has this many new points.
_PANEL = 512


class CrossCovariance:
    """kernel(new, points). It is tiled if it is large and tiles can express it."""

    def __init__(self, kernel: Kernel, new: Any, points: Any) -> None:
        self.new = tiling.widen(kernel, new)
        self._points = tiling.widen(kernel, points)
        self._kernel = tiling.PortableKernel(kernel)
        self._dense = None if self._suits_tiles() else kernel(self.new, self._points)

    def _suits_tiles(self) -> bool:
        shape = len(self.new), len(self._points)
        if shape[0] * shape[1] <= _MOST_UNTILED_ENTRIES:
            return False
        try:
            tiling.check_cross(self._kernel.kernel, self.new, self._points)
        except tiling.Untileable as reason:
            tiling.check_dense_fits(reason, shape)
            return False
        return True

    def multiply(self, weights: Floats) -> Any:
        """kernel(new, points) @ weights."""
        if self._dense is not None:
            return self._dense @ weights
        return from_kernel(self._kernel, self.new, self._points, _PANEL).matmat(weights)

    def explain_variances(self, covariance: Covariance) -> Floats:
        """By how much the training points reduce the variance at each new point."""
        panels = max(_BATCH_ENTRIES // len(self._points) // _PANEL, 2)
        size = panels * _PANEL
        variances = np.empty(len(self.new))
        for start in range(0, len(self.new), size):
            batch = slice(start, start + size)
            squares = self._whiten(covariance, batch) ** 2
            variances[batch] = np.asarray(squares.sum(0))
            del squares  # The next batch needs its memory.
        return variances

    def explain_covariance(self, covariance: Covariance) -> Floats:
        """By how much the training points reduce the covariance of each pair of new points."""
        white = self._whiten(covariance, slice(None))
        return np.asarray(gemm(white.T, white) if self._dense is None else white.T @ white)

    def _whiten(self, covariance: Covariance, batch: slice) -> Any:
        """L⁻¹·kernel(points, new[batch]), which is a dask array if it comes from tiles."""
        order = covariance.order
        if len(order) != len(self._points):
            raise ValueError(
                f"X_train_ has {len(self._points)} points, but the model was fitted to "
                f"{len(order)}; set L_ too, or fit again"
            )
        if self._dense is None:
            factor = covariance.factor
            chunks = factor.L.chunks[0], _PANEL
            tiles = from_kernel(self._kernel, self._points[order], self.new[batch], chunks)
            return factor.solve_triangular(tiles.to_dask())
        columns = np.asarray(self._dense[batch][:, order].T, np.float64)
        lower = covariance.local_factor
        if lower is None:
            return covariance.factor.solve_triangular(columns)
        return scipy.linalg.solve_triangular(lower, columns, lower=True, check_finite=False)
