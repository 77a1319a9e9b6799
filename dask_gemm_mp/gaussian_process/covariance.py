"""`Covariance`: the matrix of a kernel and its noise on the training points, and its factor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.linalg
from distributed import futures_of
from sklearn.gaussian_process.kernels import Kernel

from dask_gemm_mp.array.kernel_matrices import from_kernel, spatial_order
from dask_gemm_mp.devices import Floats
from dask_gemm_mp.linalg import cholesky
from dask_gemm_mp.linalg.gemm import gemm
from dask_gemm_mp.runtime.workers import live_client

#: Up to this many points, LAPACK in this process is faster than any graph of tasks.
MOST_UNTILED = 1024
#: Likewise for this many covariances between the training points and new ones.
_MOST_UNTILED_ENTRIES = 2**20
#: With fewer points, dense tiles are faster than compressing them.
_LEAST_COMPRESSED = 4096
#: Variances at new points take this many of those covariances at a time, or else two panels.
_BATCH_ENTRIES, _PANEL = 2**24, 512
#: The side of the block that shows whether there is any low rank.
_SAMPLE = 256
#: The kernel is called on blocks of this side to get its diagonal.
_DIAGONAL_BLOCK = 64


def is_tiled(count: int) -> bool:
    return count > MOST_UNTILED


def order_for(kernel: Kernel, points: Any) -> Any:
    """The spatial order of `points`, in the units of the kernel's first lengths for each axis."""
    if not is_tiled(len(points)) or points.dtype.kind not in "biuf":
        return np.arange(len(points))
    lengths = [
        value
        for name, value in kernel.get_params().items()
        if name.endswith("length_scale") and np.shape(value) == points.shape[1:]
    ]
    return spatial_order(points / np.asarray(lengths[0]) if lengths else points)


def dense_factor(kernel: Kernel, points: Any, alpha: Floats) -> Floats:
    """The lower Cholesky factor as a NumPy array."""
    matrix = np.array(kernel(points), np.float64)
    matrix[np.diag_indices_from(matrix)] += alpha
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError("the matrix holds NaN or inf")
    return scipy.linalg.cholesky(matrix, lower=True, check_finite=False)  # type: ignore[no-any-return]


class _Untiled:
    """The methods of a `CholeskyFactor`, for a NumPy array."""

    def __init__(self, lower: Floats) -> None:
        self.lower = lower

    def logdet(self) -> float:
        return 2 * float(np.log(self.lower.diagonal()).sum())

    def solve_triangular(self, b: Floats, trans: bool = False) -> Any:
        return scipy.linalg.solve_triangular(self.lower, b, int(trans), True, check_finite=False)


class Covariance:
    """K = kernel(points) + diag(alpha), with its rows in `order`. So are those of all vectors."""

    def __init__(
        self, kernel: Kernel, points: Any, alpha: Floats, order: Any, tol: float | None
    ) -> None:
        self.kernel, self.order, self.tol = kernel, order, tol
        self.points, self.alpha = points[order], alpha[order]
        self.is_tiled = is_tiled(len(order))
        self._factor: Any = None
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_factor": None, "_client": None}

    @property
    def factor(self) -> Any:
        """K's factor. It is made again after pickling, and when its cluster has gone."""
        client = live_client() if self.is_tiled else None
        lost = client and self._factor and any(x.cancelled() for x in futures_of(self._factor.L))
        if self._factor is None or client is not self._client or lost:
            self._factor = None  # The new one needs its memory.
            self._factor, self._client = self._factored(), client
        return self._factor

    def _factored(self) -> Any:
        kernel, x = self.kernel, self.points
        if not self.is_tiled:
            return _Untiled(dense_factor(kernel, x, self.alpha))
        blocks = np.array_split(x, math.ceil(len(x) / _DIAGONAL_BLOCK))
        signal = np.concatenate([kernel(block, block).diagonal() for block in blocks])
        if not np.isfinite(signal).all():
            raise np.linalg.LinAlgError("the matrix holds NaN or inf")
        # A WhiteKernel shows in kernel.diag(x), but not in kernel(x, x), wherever it stands.
        nugget = self.alpha + np.maximum(kernel.diag(x) - signal, 0)
        tol = self.tol if self._may_compress(signal + nugget) else None
        chunks = None if tol else 256 if len(x) < _LEAST_COMPRESSED else 512
        # A function of two arguments is spared the check for noise that `nugget` lacks.
        return cholesky(
            from_kernel(lambda a, b: kernel(a, b), x, None, chunks, nugget=nugget, tol=tol)
        )

    def _may_compress(self, diagonal: Floats) -> bool:
        """The two ends of the order lie far apart. If their block has no low rank, none has."""
        if self.tol is None or len(diagonal) < _LEAST_COMPRESSED:
            return False
        block = self.kernel(self.points[:_SAMPLE], self.points[-_SAMPLE:])
        if not np.isfinite(block).all():
            raise np.linalg.LinAlgError("the matrix holds NaN or inf")
        return bool(scipy.linalg.svdvals(block)[_SAMPLE // 2] <= self.tol * np.median(diagonal))

    def whiten(self, y: Floats) -> tuple[Floats, float]:
        """L⁻¹y, and the log-likelihood of the targets `y`, which alone are in the user's order."""
        factor, y = self.factor, y.reshape(len(y), -1)[self.order].astype(np.float64)
        white = factor.solve_triangular(y)
        constant = y.shape[1] * factor.logdet() + y.size * math.log(2 * math.pi)
        return white, -float(np.vdot(white, white) + constant) / 2

    def means(self, kernel: Kernel, new: Any, weights: Floats) -> Floats:
        """kernel(new, points) @ weights."""
        if self._wants_tiles(new):
            return from_kernel(kernel, new, self.points, _PANEL).matmat(weights)
        return np.vstack([kernel(part, self.points) @ weights for part in self._batches(new)])

    def explained_variances(self, kernel: Kernel, new: Any) -> Floats:
        """By how much the training points reduce the variance at each new point."""
        return np.hstack(
            [np.asarray((self._white(kernel, x) ** 2).sum(0)) for x in self._batches(new)]
        )

    def explained_covariance(self, kernel: Kernel, new: Any) -> Floats:
        """Likewise for each pair of new points."""
        white = self._white(kernel, new)
        return np.asarray(gemm(white.T, white) if self._wants_tiles(new) else white.T @ white)

    def _white(self, kernel: Kernel, new: Any) -> Any:
        """L⁻¹·kernel(points, new), which is a dask array if it is large."""
        factor = self.factor
        if not self._wants_tiles(new):
            return factor.solve_triangular(np.asarray(kernel(self.points, new), np.float64))
        cross = from_kernel(kernel, self.points, new, (factor.L.chunks[0], _PANEL))
        return factor.solve_triangular(cross.to_dask())

    def _wants_tiles(self, new: Any) -> bool:
        return self.is_tiled and len(new) * len(self.points) > _MOST_UNTILED_ENTRIES

    def _batches(self, new: Any) -> list[Any]:
        entries = _BATCH_ENTRIES if self.is_tiled else _MOST_UNTILED_ENTRIES
        size = _PANEL * max(entries // len(self.points) // _PANEL, 2)
        return [new[start : start + size] for start in range(0, len(new), size)]
