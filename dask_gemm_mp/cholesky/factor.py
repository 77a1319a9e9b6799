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
from dask_gemm_mp.cholesky import graph as left_looking
from dask_gemm_mp.cholesky import solve as substitution
from dask_gemm_mp.cholesky.likelihood import Errors
from dask_gemm_mp.cholesky.refine import refine
from dask_gemm_mp.cholesky.square_tiles import in_square_tiles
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
        self._factor, self._diagonal, self._rows, self._errors = factor, diagonal, labels, errors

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
        matrix, tiles = in_square_tiles(L)
        matrix, workers = (
            rechunk_matrix(matrix, (tiles, tiles)),
            workers_for([matrix], device, None),
        )
        return cls(*left_looking.given_factor(matrix, workers), labels_of(L)[0])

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
        return bool(self._errors and self._errors.spoils_likelihood(max(misfit, 1.0)))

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
        return self._solve(b, (False, True), check_tol(rtol, "rtol"))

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
        return self._solve(b, (bool(trans),), None)

    def _solve(self, b: Any, transposes: Sequence[bool], rtol: float | None) -> Any:
        values, n = array_like(b), self._factor.shape[0]
        if len(values.shape) not in (1, 2) or values.shape[0] != n:
            raise ValueError(
                f"the factor has shape {(n, n)}, so b cannot have shape {values.shape}"
            )
        match_labels(self._rows, labels_of(b)[0], "K's rows and b's")
        if isinstance(values, LazyMatrix):
            values = MixedArray(values).to_dask().astype(values.working_dtype)
        lazy, is_vector = isinstance(values, da.Array), len(values.shape) == 1
        dtype = dtype_for(self._factor.table.codes, exact_format(values.dtype).dtype)
        columns = values[:, None] if is_vector else values
        x: Any
        if lazy and rtol is None and columns.size:
            x = substitution.solve_lazily(self._factor, columns, transposes, dtype)
        else:
            x = self._at_once(real_values(columns.compute() if lazy else columns), transposes, rtol)
            x = x if rtol else x.astype(dtype, copy=False)
            x = da.from_array(x, (self._factor.chunks[0], "auto" if x.size else -1)) if lazy else x
        return asarray(x) if isinstance(b, MixedArray) else x[:, 0] if is_vector else x

    def _at_once(self, b: Floats, transposes: Sequence[bool], rtol: float | None) -> Floats:
        solved = partial(substitution.solve, self._factor, transposes=transposes)
        if not b.size:
            return b.copy()
        if rtol is None or self._errors is None:
            return solved(b)
        half = self._errors.half
        x, reached = refine(partial(matvec.apply_sum, [half, half.T]), solved, b, rtol)
        if not reached <= rtol:
            message = f"the solution misses rtol={rtol:g}: its relative residual is {reached:.1e}"
            remedy = "Raise rtol, or factor with a smaller tol"
            warn(f"{message}. {remedy}", AccuracyWarning)
        return x

    def __repr__(self) -> str:
        table = self._factor.table
        size = text.size(int(table.bytes.sum()))
        return f"CholeskyFactor<shape={table.shape}, tol={table.tol}, nbytes={size}>"
