"""`Covariance`: the matrix of a kernel and its noise on the training points, and its factor."""

from __future__ import annotations

import math
import warnings
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
from distributed import futures_of
from sklearn.gaussian_process.kernels import Kernel

from dask_gemm_mp.array.kernel_matrices import from_kernel, spatial_order
from dask_gemm_mp.fitting.nugget import AIM, FINEST_TOL
from dask_gemm_mp.gaussian_process import tiling
from dask_gemm_mp.linalg import CholeskyFactor, cholesky
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.tile.devices import Floats

#: Up to this many points, LAPACK in this process is faster than any graph of tasks.
MOST_UNTILED = 1024
#: A tol up to this is tightened as the data need. A looser one was asked for, so it only warns.
DEFAULT_TOL = 1e-8
#: With fewer points, dense tiles are faster than compressing them.
_LEAST_COMPRESSED = 4096
#: From this many points, dense tiles of 512 are faster than those of 256.
_LEAST_IN_LARGE_TILES = 2048
#: One block of this side is tested, to see whether the matrix has any low rank.
_TEST_SIDE = 256


def is_tiled(count: int) -> bool:
    return count > MOST_UNTILED


def order_points(kernel: Kernel, points: Any) -> Any:
    """The spatial order of `points`.

    If the kernel has a length scale for each axis, distances are measured in those lengths.
    """
    if points.dtype.kind not in "biuf" or not np.isfinite(points).all():
        return np.arange(len(points))
    lengths = [
        value
        for name, value in kernel.get_params().items()
        if name.endswith("length_scale") and np.shape(value) == points.shape[1:]
    ]
    return spatial_order(points / np.asarray(lengths[0]) if lengths else points)


class Covariance:
    """K = kernel(points) + diag(alpha), whose rows, like those of all vectors, are in `order`.

    It keeps copies of its arguments. It raises `Untileable` if tiles cannot express the kernel.
    """

    def __init__(
        self, kernel: Kernel, points: Any, alpha: Any, order: Any, tol: float | None
    ) -> None:
        kernel, levels = tiling.split_levels(kernel, len(points))
        points = tiling.widen(kernel, points)
        self.signal, variances, noise = tiling.split_noise(kernel, points)
        self.order = order
        self.points = points[order]
        #: The noise of each point, which is added to the diagonal of the signal.
        self.nugget = (noise + levels + alpha)[order]
        #: Whether `_tol` is lowered when the log-likelihood needs that.
        self._tightens = tol is not None and tol <= DEFAULT_TOL
        self._tol = tol if self._may_compress(tol, variances[order] + self.nugget) else None
        #: The mean square of L⁻¹y, summed over targets. The likelihood's error grows with it.
        self._misfit = 1.0
        self._factor: Any = None
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_factor": None, "_client": None}
        state.pop("local_factor", None)
        state.pop("dense_factor", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "signal" in state:
            vars(self).update(state)
            return
        # Earlier releases pickled the whole kernel, and the points and their alpha in `order`.
        user_order = np.argsort(state["order"])
        points, alpha = state["points"][user_order], state["alpha"][user_order]
        Covariance.__init__(self, state["kernel"], points, alpha, state["order"], state["tol"])

    def _may_compress(self, tol: float | None, diagonal: Floats) -> bool:
        """Whether compression can pay.

        The two ends of the order lie far apart. If their block has no low rank, no block has.
        """
        if tol is None or len(diagonal) < _LEAST_COMPRESSED:
            return False
        block = self.signal(self.points[:_TEST_SIDE], self.points[-_TEST_SIDE:])
        if not np.isfinite(block).all():
            raise np.linalg.LinAlgError("the matrix holds NaN or inf")
        return bool(scipy.linalg.svdvals(block)[_TEST_SIDE // 2] <= tol * np.median(diagonal))

    @property
    def factor(self) -> Any:
        """K's factor. It is made again after pickling, and when its cluster has gone."""
        client = live_client()
        is_lost = client is not None and self._is_cancelled()
        if self._factor is None or client is not self._client or is_lost:
            self._factor = None  # The new one needs its memory.
            self._factor = self._factorize()
            self._client = client
        return self._factor

    def _is_cancelled(self) -> bool:
        if self._factor is None:
            return False
        return any(future.cancelled() for future in futures_of(self._factor.L))

    def _factorize(self) -> CholeskyFactor:
        try:
            return cholesky(self._make_matrix(self.points, self.nugget, self._tol))
        except np.linalg.LinAlgError:
            # Only noise on every point keeps a compressed matrix positive definite.
            # Without such noise, dense tiles may still succeed.
            if not self._may_tighten() or self.nugget.all():
                raise
        self._tol = None
        return self._factorize()

    def _may_tighten(self) -> bool:
        return self._tightens and bool(self._tol)

    def _make_matrix(self, points: Any, nugget: Floats, tol: float | None) -> Any:
        if tol:
            chunks = None
        elif len(points) < _LEAST_IN_LARGE_TILES:
            chunks = 256
        else:
            chunks = 512
        return from_kernel(self.signal, points, None, chunks, nugget=nugget, tol=tol)

    @cached_property
    def local_factor(self) -> Floats | None:
        """A small factor as a NumPy array, which solves for a few points faster than tasks do."""
        return np.asarray(self.factor.L) if len(self.order) < _LEAST_COMPRESSED else None

    @cached_property
    def dense_factor(self) -> Floats:
        """The exact factor for the points in the user's order.

        It is read-only, because predictions do not use it and would ignore a change.
        """
        user_order = np.argsort(self.order)
        matrix = np.asarray(
            self._make_matrix(self.points[user_order], self.nugget[user_order], None)
        )
        lower: Floats = scipy.linalg.cholesky(matrix, lower=True, check_finite=False)
        lower.flags.writeable = False
        return lower

    def whiten(self, y: Floats, best: float = -math.inf) -> tuple[Floats, float]:
        """L⁻¹y, and the log-likelihood of the targets `y`, which come in the user's order.

        The log-likelihood is good to 0.01. If it is far below `best`, it need only be good to a
        hundredth of the difference.
        """
        y = y.reshape(len(y), -1)[self.order].astype(np.float64)
        count, targets = y.shape
        while True:
            white = self.factor.solve_triangular(y)
            squares = float(np.vdot(white, white))
            if not math.isfinite(squares):
                return white, -math.inf
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
                logdet = self.factor.logdet()
            value = -(squares + targets * logdet + y.size * math.log(2 * math.pi)) / 2
            # The errors of all targets add up, also in the determinant.
            self._misfit = max(squares / count, targets)
            slack = max(best - value, 1)
            if not self._tighten(self._misfit / slack):
                return white, value

    def warn_if_inaccurate(self) -> None:
        """Give an `AccuracyWarning` if `tol` is too loose for the targets of the last `whiten`."""
        self.factor.logdet(self._misfit)

    def _tighten(self, misfit: float) -> bool:
        """Lower tol and drop the factor if this `misfit` needs that. Return whether it does."""
        if not self._may_tighten() or not self.factor.spoils_likelihood(misfit):
            return False
        assert self._tol is not None
        used = self._tol
        if self.factor.L.tol:  # Little noise may have tightened it already.
            used = min(used, self.factor.L.tol)
        enough = used * AIM / (max(misfit, 1) * self.factor.likelihood_error)
        self._tol = enough if enough >= FINEST_TOL else None
        self._factor = None
        return True
