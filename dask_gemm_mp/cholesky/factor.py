"""`CholeskyFactor`: what a factorization gives, and solving with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.creation import asarray
from dask_gemm_mp.array.inputs import array_like
from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.cholesky import graph, solve
from dask_gemm_mp.cholesky.likelihood import Errors
from dask_gemm_mp.cholesky.refine import refine
from dask_gemm_mp.cholesky.square_tiles import to_square_tiles
from dask_gemm_mp.display import text
from dask_gemm_mp.matrix import matvec
from dask_gemm_mp.matrix.lazy import LazyMatrix, dtype_for
from dask_gemm_mp.matrix.loading import real_values
from dask_gemm_mp.matrix.retile import rechunk_matrix
from dask_gemm_mp.product.operands import workers_for
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import exact_format


class CholeskyFactor:
    """K = LLᵀ, held by the workers. Make one with `cholesky` or `from_lower`.

    Right-hand sides may be 1-D or 2-D. A NumPy array gives a NumPy array at once, and a dask array
    or a `MixedArray` gives a lazy one of its own kind. L stays where it is.
    """

    def __init__(
        self, factor: LazyMatrix, diagonal: Floats, labels: Any, errors: Errors | None = None
    ) -> None:
        """`diagonal` is that of L. Without `errors`, K is not known."""
        self._factor = factor
        self._diagonal = diagonal
        self._labels = labels
        self._errors = errors

    @classmethod
    def from_lower(cls, L: Any, *, device: str = "auto") -> CholeskyFactor:
        """The factor whose lower triangular matrix is `L`, such as a saved ``F.L``.

        `L` is anything that `asarray` takes. It is read at the call, and its tiles keep their
        formats and ranks. K is not known, so `error` and `likelihood_error` are NaN, `logdet`
        never warns, and `solve` refuses `rtol`.

        Raises
        ------
        ValueError
            If `L` is not square or not lower triangular, or holds NaN or inf.
        numpy.linalg.LinAlgError
            If its diagonal holds a zero.

        Examples
        --------
        >>> mp.linalg.CholeskyFactor.from_lower([[2.0, 0.0], [1.0, 1.0]]).solve([6.0, 4.0])
        array([1., 1.])
        """
        matrix, tiles = to_square_tiles(L)
        retiled = rechunk_matrix(matrix, (tiles, tiles))
        workers = workers_for([matrix], device, None)
        lower, diagonal = graph.adopt_factor(retiled, workers)
        row_labels, _ = labels_of(L)
        return cls(lower, diagonal, row_labels)

    @property
    def L(self) -> MixedArray:
        """The lower triangular factor."""
        return MixedArray(self._factor)

    @property
    def error(self) -> float:
        """‖LLᵀ − K‖ / ‖K‖ in the Frobenius norm, as probes measure it; NaN without K."""
        return self._errors.plain.error if self._errors else math.nan

    @property
    def likelihood_error(self) -> float:
        """The error that ``tol`` causes in a Gaussian log-likelihood whose data fit the model.

        Probes estimate it, as about three standard deviations, against K as it was before any
        ``tol`` stored it. It is 0 if there was no ``tol``, and NaN without K.

        Examples
        --------
        >>> K = mp.testing.covariance(400, chunks=100, tol=1e-8) + 0.1 * mp.eye(400, chunks=100)
        >>> 0 < mp.linalg.cholesky(K).likelihood_error < 1e-4
        True
        """
        return self._errors.likelihood if self._errors else math.nan

    def spoils_likelihood(self, misfit: float = 1.0) -> bool:
        """Whether ``tol`` may move a log-likelihood by more than 0.01.

        `misfit` is yᵀK⁻¹y / n, which is near 1 for data y that fit the model. Outliers, or a mean
        that the model lacks, raise it, and the error is then `misfit` times `likelihood_error`.

        Examples
        --------
        >>> K = mp.testing.covariance(400, chunks=100, tol=1e-8) + 0.1 * mp.eye(400, chunks=100)
        >>> F = mp.linalg.cholesky(K)
        >>> F.spoils_likelihood(), F.spoils_likelihood(misfit=1e8)
        (False, True)
        """
        if not misfit >= 0:
            raise ValueError(f"misfit is yᵀK⁻¹y / n, so it must be at least 0, not {misfit}")
        if self._errors is None:
            return False
        return self._errors.spoils_likelihood(max(misfit, 1.0))

    def logdet(self, misfit: float = 1.0) -> float:
        """The natural logarithm of the determinant of LLᵀ.

        Warns
        -----
        AccuracyWarning
            If `spoils_likelihood` is true for `misfit`. It names a ``tol`` that would do.
        """
        if self.spoils_likelihood(misfit) and self._errors:
            misfit = max(misfit, 1.0)
            message = f"tol may move a log-likelihood by {misfit * self.likelihood_error:.2g}"
            advice = self._errors.advise(misfit)
            warn(f"{message}. {advice}", AccuracyWarning)
        # log det LLᵀ = 2·Σ log |L(i,i)|.
        return 2 * math.fsum(np.log(np.abs(self._diagonal)))

    @progress.stage("Solving")
    def solve(self, b: Any, *, rtol: float | None = None) -> Any:
        """x with LLᵀx = b.

        Parameters
        ----------
        b
            One right-hand side, or one in each column.
        rtol
            Refine x against K itself until ‖b − Kx‖ ≤ rtol·‖b‖ in every column, by conjugate
            gradients with the factor as the preconditioner. So a cheap factor can give an exact
            solution. This computes `b` at the call, and works in float64.

        Warns
        -----
        AccuracyWarning
            If `rtol` is not reached.

        Examples
        --------
        >>> K = mp.testing.covariance(400, chunks=100) + 0.1 * mp.eye(400, chunks=100)
        >>> x = mp.linalg.cholesky(K, tol=1e-4).solve(np.ones(400), rtol=1e-12)
        >>> bool(np.linalg.norm(K.matvec(x) - 1) < 1e-12 * 20)
        True
        """
        if rtol is not None and self._errors is None:
            raise ValueError("rtol refines against K, which from_lower does not know; leave it out")
        return self._solve(b, transposes=(False, True), rtol=check_tol(rtol, "rtol"))

    @progress.stage("Solving")
    def solve_triangular(self, b: Any, trans: bool = False) -> Any:
        """x with Lx = b, or with `trans`, Lᵀx = b.

        Examples
        --------
        >>> mp.linalg.cholesky([[4.0, 2.0], [2.0, 2.0]]).solve_triangular([2.0, 3.0])
        array([1., 2.])
        """
        if trans not in (False, True):
            raise ValueError(f"trans must be True or False, not {trans!r}")
        return self._solve(b, transposes=(bool(trans),), rtol=None)

    def _solve(self, b: Any, transposes: Sequence[bool], rtol: float | None) -> Any:
        """Apply L⁻¹, or L⁻ᵀ, for each of `transposes` in turn. The result is of b's own kind."""
        values = self._read_right_hand_sides(b)
        is_vector = len(values.shape) == 1
        columns = values[:, None] if is_vector else values
        x = self._solve_columns(columns, transposes, rtol)
        if isinstance(b, MixedArray):
            return asarray(x)
        return x[:, 0] if is_vector else x

    def _read_right_hand_sides(self, b: Any) -> Any:
        """Check the shape and labels of `b`, and return its values as a NumPy or dask array."""
        values = array_like(b)
        n = self._factor.shape[0]
        if len(values.shape) not in (1, 2) or values.shape[0] != n:
            raise ValueError(
                f"the factor has shape {(n, n)}, so b cannot have shape {values.shape}"
            )
        match_labels(self._labels, labels_of(b)[0], "K's rows and b's")
        if isinstance(values, LazyMatrix):
            return MixedArray(values).to_dask().astype(values.working_dtype)
        return values

    def _solve_columns(self, b: Any, transposes: Sequence[bool], rtol: float | None) -> Any:
        """`_solve` for a 2-D NumPy or dask array."""
        dtype = dtype_for(self._factor.table.codes, exact_format(b.dtype).dtype)
        is_lazy = isinstance(b, da.Array)
        if is_lazy and rtol is None and b.size:
            return solve.solve_lazily(self._factor, b, transposes, dtype)

        x = self._solve_now(real_values(b.compute() if is_lazy else b), transposes, rtol)
        if rtol is None:
            x = x.astype(dtype, copy=False)  # A refined solution stays in float64.
        if is_lazy:
            return da.from_array(x, (self._factor.chunks[0], "auto" if x.size else -1))
        return x

    def _solve_now(self, b: Floats, transposes: Sequence[bool], rtol: float | None) -> Floats:
        """Solve for values on the client, and refine the solution if there is an `rtol`."""
        if not b.size:
            return b.copy()
        solve_with_factor = partial(solve.solve, self._factor, transposes=transposes)
        if rtol is None or self._errors is None:
            return solve_with_factor(b)
        # K·x = H·x + Hᵀ·x.
        half = self._errors.half
        multiply_by_k = partial(matvec.apply_sum, [half, half.T])
        x, reached = refine(multiply_by_k, solve_with_factor, b, rtol)
        if not reached <= rtol:
            message = f"the solution misses rtol={rtol:g}: its relative residual is {reached:.1e}"
            remedy = "Raise rtol, or factor with a smaller tol"
            warn(f"{message}. {remedy}", AccuracyWarning)
        return x

    def __repr__(self) -> str:
        table = self._factor.table
        size = text.size(int(table.bytes.sum()))
        return f"CholeskyFactor<shape={table.shape}, tol={table.tol}, nbytes={size}>"
