"""`cholesky`: take K's lower triangle, factor it, audit, and retry if need be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.cholesky import graph as left_looking
from dask_gemm_mp.cholesky.factor import CholeskyFactor
from dask_gemm_mp.cholesky.likelihood import Errors, Origin
from dask_gemm_mp.cholesky.memory_plan import plan_bands
from dask_gemm_mp.cholesky.square_tiles import in_square_tiles
from dask_gemm_mp.cholesky.tasks import Accuracy, Breakdown
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling
from dask_gemm_mp.fitting.nugget import LIKELIHOOD_LIMIT
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.product.choice.budget import ERROR_MARGIN, LARGEST_TOL
from dask_gemm_mp.product.operands import workers_for
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from dask_gemm_mp.tile.placement import check_grid

#: The first attempt lets each tile be off by this share of what the audit accepts. A tile has three
#: such errors, of its updates, its compression and its rounding, and few tiles use up all three.
_FIRST_SHARE = 0.8
#: Each further attempt is this much more accurate, down to float64's own rounding.
_TIGHTER, _FINEST = 2.0**-7, 2.0**-46
#: Tiles are compressed only if log2 of ‖K‖ is within this, so that squares of errors stay in range.
_LOG_NORM_LIMIT = 300


@progress.stage("Factoring")
def cholesky(
    K: Any, *, tol: float | None = None, device: str = "auto", grid: tuple[int, int] | None = None
) -> CholeskyFactor:
    """The Cholesky factorization K = LLᵀ of a symmetric positive definite matrix.

    It runs at the call, and leaves L on the workers.

    Parameters
    ----------
    K
        A `MixedArray`, or anything that `asarray` takes. Only its lower triangle is read.
    tol
        Hold and multiply tiles as narrowly, and at as low a rank, as ‖LLᵀ − K‖ ≤ tol·‖K‖ allows in
        the Frobenius norm, also when K is scaled to a unit diagonal. Probes check that. By default
        it is ``K.tol``; with none, the factor is as accurate as LAPACK's in K's dtype. A `nugget`
        of `from_kernel` tightens it, unless it is looser than the ``tol`` that was given there.
    device
        "cpu", "gpu", or "auto" for the GPU workers if there are any.
    grid
        The tile rows of L are dealt out to P·Q owners; by default, to all workers.

    Raises
    ------
    numpy.linalg.LinAlgError
        If K is not positive definite, or holds NaN or inf.
    ValueError
        If K is not square.
    MemoryError
        If the workers cannot hold what one task needs, or if ranks outgrow the plan.

    Warns
    -----
    AccuracyWarning
        If not even float64 can meet `tol`.

    Examples
    --------
    >>> F = mp.linalg.cholesky([[4.0, 2.0], [2.0, 2.0]])
    >>> F.L.compute()
    array([[2., 0.],
           [1., 1.]])
    >>> F.solve([6.0, 4.0]), round(F.logdet(), 6)
    (array([1., 1.]), 1.386294)
    """
    tol, grid = check_tol(tol), None if grid is None else check_grid(grid)
    (matrix, tiles), (rows, columns) = in_square_tiles(K), labels_of(K)
    labels = match_labels(rows, columns, "K's rows and columns")
    stored_with = matrix.table.tol
    origin = Origin(stored_with, error_of(matrix), matrix.sketch, matrix.nugget)
    tightens = matrix.nugget is not None and (tol or 0) <= matrix.nugget.asked_tol
    tol = min(tol, stored_with) if tightens and tol and stored_with else tol
    tol, workers = tol or matrix.table.tol, workers_for([matrix], device, grid)
    owners = math.prod(grid) if grid else workers.machine.workers
    table = left_looking.half_table(matrix.table, tiles)
    itemsize = None if tol else matrix.dtype.itemsize
    bands = plan_bands(table, itemsize, owners, workers.machine, spills=bool(workers.names))
    half = left_looking.lower_half(matrix, table, bands.rows, workers)
    sizes = left_looking.sizes_of(half) if tol else None
    attempts = _attempts(half, *(sizes or (math.nan, None)), tol, bands.holds_dense)
    if itemsize == FLOAT32.itemsize:
        attempts.insert(0, Accuracy(FLOAT32))
    for accuracy in attempts:
        found = left_looking.factor(half, accuracy._replace(room=bands.room), tol)
        is_last = accuracy is attempts[-1]
        if isinstance(found, Breakdown):
            # Only the last attempt shows that a pivot is the matrix's own, and not our rounding's.
            if is_last or not math.isfinite(found.pivot):
                raise _not_positive_definite(found, matrix)
            continue
        # Probes may read low, so only the last attempt is taken at its word.
        accepted = -1 if tol is None else math.inf if is_last else tol / ERROR_MARGIN
        errors = Errors(half, *found, origin, sizes, accepted)
        if tol is None or _is_kept(errors, tol, tightens and not is_last):
            return CholeskyFactor(*found, labels, errors)
        del found, errors  # The next attempt needs their memory.
    raise AssertionError("the last attempt returns or raises")


def _is_kept(errors: Errors, tol: float, tightens: bool) -> bool:
    """Whether an attempt is accurate enough, or the last.

    With `tightens`, which a nugget sets, the likelihood's error must pass too.
    """
    if not (error := errors.in_units.error) > errors.accepted:
        error = max(error, errors.plain.error)
    if errors.accepted < math.inf:
        # A better factor cannot make up for what storing K has lost.
        helps = error <= errors.accepted and tightens and errors.spoils_likelihood()
        return error <= errors.accepted and not (helps and errors.parts.storage < LIKELIHOOD_LIMIT)
    if not error <= tol / 2:
        message = f"the factor may miss tol={tol:g}: its error measures {error:.1e}"
        warn(f"{message}, and float64 can do no better", AccuracyWarning)
    return True


def _attempts(
    half: LazyMatrix, log_norm: float, units: DiagonalScaling | None, tol: float | None, dense: bool
) -> list[Accuracy]:
    """Ever more accurate ways to factor in float64. `dense` says whether a dense factor fits."""
    least = units.least_share if units else 0
    if tol is None or not -_LOG_NORM_LIMIT - least < log_norm < _LOG_NORM_LIMIT:
        return [Accuracy(FLOAT64)]
    rms, rates = 2.0**log_norm / half.shape[0], half.workers.machine.device.rates
    shares = tuple(np.exp2(units.shares[0]).tolist()) if units and least else ()
    share, found = _FIRST_SHARE * min(tol, LARGEST_TOL) / ERROR_MARGIN, []
    while share > _FINEST:
        found.append(share * rms)
        share *= _TIGHTER
    found.append(0 if dense else _FINEST * rms)
    return [Accuracy(FLOAT64, per_entry, rates, shares=shares) for per_entry in found]


def _not_positive_definite(found: Breakdown, matrix: LazyMatrix) -> np.linalg.LinAlgError:
    if not math.isfinite(found.pivot):
        cause = f"the matrix holds NaN or inf in row {found.row}, or overflows there"
        return np.linalg.LinAlgError(f"{cause}; remove or fill such entries")
    remedy = "give its diagonal a nugget, or a larger one, or remove repeated points"
    if (tol := matrix.table.tol) is not None:
        remedy += (
            f". Storing it with tol={tol:.2g} may be the cause; if so, lower that, or pass the "
            "noise to from_kernel as nugget=, which lowers it as needed"
        )
    cause = f"the pivot of row {found.row} is {found.pivot:.2g}"
    return np.linalg.LinAlgError(f"the matrix is not positive definite: {cause}; {remedy}")
