"""`cholesky`: take K's lower triangle, factor it, audit, and retry if need be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.backend.methods import FACTORS
from dask_gemm_mp.cholesky import audit, graph
from dask_gemm_mp.cholesky.accuracy import Accuracy
from dask_gemm_mp.cholesky.factor import CholeskyFactor
from dask_gemm_mp.cholesky.half import make_half_table, take_half
from dask_gemm_mp.cholesky.likelihood import Errors, Origin
from dask_gemm_mp.cholesky.memory_plan import plan_bands
from dask_gemm_mp.cholesky.square_tiles import to_square_tiles
from dask_gemm_mp.cholesky.tasks import Breakdown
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
#: Each further attempt allows this share of the error of the one before.
_TIGHTER = 2.0**-7
#: No attempt aims below this relative error, which is near float64's own rounding.
_FINEST = 2.0**-46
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
    tol = check_tol(tol)
    if grid is not None:
        grid = check_grid(grid)
    matrix, tiles = to_square_tiles(K)
    row_labels, column_labels = labels_of(K)
    labels = match_labels(row_labels, column_labels, "K's rows and columns")
    origin = Origin(matrix.table.tol, error_of(matrix), matrix.sketch, matrix.nugget)
    protects_likelihood = _protects_likelihood(matrix, tol)
    tol = _choose_tol(tol, matrix.table.tol, protects_likelihood)

    # Deal out the tile rows of L to the workers, in bands that fit in their memory.
    workers = workers_for([matrix], device, grid)
    table = make_half_table(matrix.table, tiles)
    bands = plan_bands(
        table,
        itemsize=None if tol else matrix.dtype.itemsize,
        owners=math.prod(grid) if grid else workers.machine.workers,
        machine=workers.machine,
        spills=bool(workers.names),
    )

    # H = tril(K) − diag(K) / 2, so that K = H + Hᵀ.
    half = take_half(matrix, table, bands.rows, workers)

    # Each attempt allows an error of ε·‖K‖ / n in an entry of LLᵀ, with ever smaller ε < tol.
    if tol is None:
        sizes = None
        attempts = _list_dense_attempts(matrix.dtype)
    else:
        sizes = audit.measure_sizes(half)
        attempts = _list_attempts(half, sizes, tol, bands.holds_dense)

    for accuracy in attempts:
        is_last = accuracy is attempts[-1]

        # LLᵀ ≈ H + Hᵀ.
        result = graph.factor(half, accuracy._replace(room=bands.room), tol)
        if isinstance(result, Breakdown):
            # Only the last attempt shows that a pivot is the matrix's own, and not our rounding's.
            if is_last or not math.isfinite(result.pivot):
                raise _explain_breakdown(result, matrix)
            continue
        lower, diagonal = result

        # ‖LLᵀ − K‖ ≤ tol·‖K‖?
        accepted = _choose_accepted_error(tol, is_last)
        errors = Errors(half, lower, diagonal, origin, known_sizes=sizes, accepted=accepted)
        if tol is not None:
            if is_last:
                _warn_if_missed(errors, tol)
            elif not _is_accurate_enough(errors, protects_likelihood):
                del result, lower, errors  # The next attempt needs their memory.
                continue
        return CholeskyFactor(lower, diagonal, labels, errors)
    raise AssertionError("the last attempt returns or raises")


def _protects_likelihood(matrix: LazyMatrix, tol: float | None) -> bool:
    """Whether K has a nugget, and `tol` is no looser than the one that `from_kernel` was given."""
    if matrix.nugget is None:
        return False
    return tol is None or tol <= matrix.nugget.asked_tol


def _choose_tol(
    asked: float | None, stored: float | None, protects_likelihood: bool
) -> float | None:
    """The factor's tol, from the one that was `asked` for and the one that K is `stored` with."""
    if asked is None:
        return stored
    if protects_likelihood and stored is not None:
        return min(asked, stored)
    return asked


def _list_dense_attempts(dtype: np.dtype[Any]) -> list[Accuracy]:
    """The ways to factor without tol. A float32 matrix gets a second attempt in float64."""
    if dtype.itemsize == FLOAT32.itemsize:
        return [Accuracy(FLOAT32), Accuracy(FLOAT64)]
    return [Accuracy(FLOAT64)]


def _list_attempts(
    half: LazyMatrix, sizes: audit.Sizes, tol: float, holds_dense: bool
) -> list[Accuracy]:
    """Ever more accurate ways to factor under `tol`. The last is dense if the workers hold that."""
    log_norm, scaling = sizes
    least_share = scaling.least_share if scaling else 0
    if not -_LOG_NORM_LIMIT - least_share < log_norm < _LOG_NORM_LIMIT:
        return [Accuracy(FLOAT64)]
    if holds_dense and _is_faster_dense(half):
        return [Accuracy(FLOAT64)]

    rms_entry = 2.0**log_norm / half.shape[0]
    entry_errors = []
    relative_error = _FIRST_SHARE * min(tol, LARGEST_TOL) / ERROR_MARGIN
    while relative_error > _FINEST:
        entry_errors.append(relative_error * rms_entry)
        relative_error *= _TIGHTER
    entry_errors.append(0 if holds_dense else _FINEST * rms_entry)

    shares: tuple[float, ...] = ()
    if scaling and least_share:
        shares = tuple(np.exp2(scaling.shares[0]).tolist())
    rates = half.workers.machine.device.rates
    return [Accuracy(FLOAT64, per_entry, rates, shares=shares) for per_entry in entry_errors]


def _is_faster_dense(half: LazyMatrix) -> bool:
    """Whether a GPU factors in float64 in less time than the calls for compressed tiles take."""
    device = half.workers.machine.device
    if device.kind != "gpu":
        return False
    count = len(half.chunks[0])
    calls = FACTORS.count_calls(count**3 / 6, count**2 / 2, compresses=True)
    return half.shape[0] ** 3 / 3 / device.peak < calls.seconds


def _choose_accepted_error(tol: float | None, is_last: bool) -> float:
    """The largest measured error at which a factor is kept, or -1 if it is kept unmeasured."""
    if tol is None:
        return -1
    if is_last:
        return math.inf
    # Probes may read low, so an attempt that could be bettered must pass with a margin.
    return tol / ERROR_MARGIN


def _measure_error(errors: Errors) -> float:
    """The larger of the errors with and without scaling K to a unit diagonal."""
    scaled = errors.in_units.error
    if scaled > errors.accepted:
        return scaled  # The attempt has failed already, so the second audit is saved.
    return max(scaled, errors.plain.error)


def _is_accurate_enough(errors: Errors, protects_likelihood: bool) -> bool:
    """Whether to keep an attempt. With a nugget, the likelihood's error must pass too."""
    if not _measure_error(errors) <= errors.accepted:
        return False
    if protects_likelihood and errors.spoils_likelihood():
        # A better factor cannot make up for what storing K has lost.
        retry_helps = errors.parts.storage < LIKELIHOOD_LIMIT
        return not retry_helps
    return True


def _warn_if_missed(errors: Errors, tol: float) -> None:
    """Warn if the last attempt, which is kept in any case, may miss `tol`."""
    error = _measure_error(errors)
    if not error <= tol / 2:
        message = f"the factor may miss tol={tol:g}: its error measures {error:.1e}"
        warn(f"{message}, and float64 can do no better", AccuracyWarning)


def _explain_breakdown(breakdown: Breakdown, matrix: LazyMatrix) -> np.linalg.LinAlgError:
    if not math.isfinite(breakdown.pivot):
        cause = f"the matrix holds NaN or inf in row {breakdown.row}, or overflows there"
        return np.linalg.LinAlgError(f"{cause}; remove or fill such entries")
    remedy = "give its diagonal a nugget, or a larger one, or remove repeated points"
    tol = matrix.table.tol
    if tol is not None:
        remedy += (
            f". Storing it with tol={tol:.2g} may be the cause; if so, lower that, or pass the "
            "noise to from_kernel as nugget=, which lowers it as needed"
        )
    cause = f"the pivot of row {breakdown.row} is {breakdown.pivot:.2g}"
    return np.linalg.LinAlgError(f"the matrix is not positive definite: {cause}; {remedy}")
