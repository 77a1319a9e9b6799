"""`cov` and `corrcoef`. They take four steps.

1. A first pass finds each variable's mean, and whether the data is whole numbers (`variables`).
2. Products of the centred data Z, and of the mask M of its entries, give the sums of each pair:
   ZZᵀ, and for missing values MMᵀ, ZMᵀ and (Z∘Z)Mᵀ. Their transposes serve the other variable.
3. A formula turns the sums into the statistic (`result_tasks`).
4. Pairwise statistics whose sums cancel are computed again from the data (`redo_tasks`).
"""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from dask_gemm_mp.array.labels import labels_of
from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.matrix.blockwise import new_layer, run
from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8
from dask_gemm_mp.matrix.lazy import LazyMatrix, Rebuild
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.statistics import graph, operand_tasks
from dask_gemm_mp.statistics.observations import Observations, read_observations
from dask_gemm_mp.statistics.result_tasks import (
    SHARE_OF_SUMS,
    Statistic,
    about_overall_means,
    about_shared_means,
)
from dask_gemm_mp.statistics.variables import FLOAT_BITS, Missing, centre_floats, choose_centres
from dask_gemm_mp.tile.formats import FLOAT64, INT8, Format
from dask_gemm_mp.tile.table import TileTable

#: The least ``tol`` that the formulas are sure to meet, on exact sums and on pairwise ones.
_LEAST_TOL = 1e-14
_LEAST_PAIRWISE_TOL = 1e-12


def cov(
    X: Any,
    *,
    rowvar: bool = True,
    ddof: int = 1,
    missing: Missing = "propagate",
    tol: float | None = None,
) -> MixedArray:
    """The lazy covariance matrix of some variables, in float64.

    Parameters
    ----------
    X
        Anything that `asarray` takes, a masked array, or the 1-D observations of one variable.
        NaN and masked entries are missing. Whole numbers run on the integer units.
    rowvar
        Whether the variables are the rows of X, as in NumPy, or its columns, as in pandas.
    ddof
        Sums are divided by the number of observations less `ddof`.
    missing
        "propagate" gives NaN for a variable with a missing value, as NumPy does. "pairwise" takes
        each pair over the observations that it shares, as pandas does. "mean" fills in each
        variable's mean.
    tol
        The relative error to allow, in the Frobenius norm, of the result scaled to a unit
        diagonal. The call may then block while it measures X.

    Examples
    --------
    >>> mp.cov([[1, 2, 3, 4], [2, 4, 6, np.nan]], missing="pairwise").compute().round(2)
    array([[1.67, 2.  ],
           [2.  , 4.  ]])
    """
    if not isinstance(ddof, numbers.Real) or not float(ddof).is_integer():
        raise ValueError(f"ddof must be an integer, not {ddof!r}")
    return _describe(X, rowvar, float(ddof), missing, tol)


def corrcoef(
    X: Any, *, rowvar: bool = True, missing: Missing = "propagate", tol: float | None = None
) -> MixedArray:
    """The lazy matrix of Pearson's correlations of some variables, in float64.

    The arguments are those of `cov`. A variable without variance has NaN for its correlations.

    Examples
    --------
    >>> mp.corrcoef([[1, 2, 3, 4], [6, 4, 2, np.nan]], missing="pairwise").compute().round(2)
    array([[ 1., -1.],
           [-1.,  1.]])
    """
    return _describe(X, rowvar, None, missing, tol)


def _describe(
    x: Any, rowvar: bool, ddof: float | None, missing: Missing, tol: float | None
) -> MixedArray:
    if missing not in get_args(Missing):
        raise ValueError(f"missing must be 'propagate', 'pairwise' or 'mean', not {missing!r}")
    tol = check_tol(tol)
    observations = read_observations(x, rowvar)
    statistic = Statistic(ddof, observations.matrix.shape[1])
    # With too few observations, NumPy's values and pandas' differ even if none is missing.
    if not observations.may_have_gaps and statistic.length > (ddof or 0):
        missing = "propagate"
    if tol is None:
        result = _build_lazily(observations, statistic, missing)
    elif missing == "pairwise":
        # A pair's variances may be any share of the overall ones, by which a product meets `tol`.
        _warn_if_below(tol, _LEAST_PAIRWISE_TOL)
        result = _build_lazily(observations, statistic, missing)
    else:
        result = _build_for_tol(observations, statistic, missing, tol)
    names = None if getattr(x, "ndim", 2) == 1 else labels_of(x)[0 if rowvar else 1]
    return MixedArray(result, (names, names))


def _build_lazily(observations: Observations, statistic: Statistic, missing: Missing) -> LazyMatrix:
    centres = graph.lazy_variables(observations.matrix, missing)
    result = _build(observations, statistic, missing, centres)
    again = Rebuild(lambda: _build_lazily(observations.on_all_workers(), statistic, missing))
    return replace(result, rebuild=again)


def _build_for_tol(
    observations: Observations, statistic: Statistic, missing: Missing, tol: float
) -> LazyMatrix:
    """Take the first pass now. Nothing is faster than int8, and other data gets `tol`'s product."""
    data = observations.matrix
    layer = new_layer(data)
    with progress.stage("Measuring the variables"):
        summary = run(layer, {0: graph.add_summary(data, layer)})[0]
    with np.errstate(all="ignore"):
        variables = choose_centres(summary, statistic.length, missing)
        fits_int8 = variables.is_nan | (summary.high - summary.low < 2 * LARGEST_INT8)
        is_int8 = variables.exact and fits_int8.all()
        if not is_int8:
            # Covariances keep their units, so that they meet `tol` as they are too.
            bits = 0 if statistic.ddof is None else None
            variables = centre_floats(summary, statistic.length, missing, bits)
    centres = graph.known_variables(data, variables)
    if is_int8:
        _warn_if_below(tol, _LEAST_TOL)
        return _build(observations, statistic, missing, centres)
    z = MixedArray(graph.derive_operand(data, centres, operand_tasks.centre, _table(data, FLOAT64)))
    products = gemm(z, z.T, alpha=SHARE_OF_SUMS, tol=tol)._matrix
    return graph.finish(about_overall_means, statistic, centres, [products])


def _warn_if_below(tol: float, least: float) -> None:
    if tol < least:
        message = f"tol={tol:g} may be missed: these sums run in float64, which can keep {least:g}"
        warn(message, AccuracyWarning)


def _build(
    observations: Observations, statistic: Statistic, missing: Missing, centres: graph.Lazy
) -> LazyMatrix:
    """Take steps 2 to 4, in products of integers."""
    data = observations.matrix
    known = observations.largest_integer
    # Up to here, the first pass is sure to leave int8.
    is_int8 = known is not None and known <= LARGEST_INT8 and statistic.length < 2**35
    largest = LARGEST_INT8 if is_int8 else 2**FLOAT_BITS

    def derive(make: operand_tasks.MakeTile, bound: int, only_if_exact: bool = False) -> LazyMatrix:
        table = _table(data, INT8 if bound <= LARGEST_INT8 else FLOAT64, bound)
        table = replace(table, exact=not only_if_exact)
        return graph.derive_operand(data, centres, make, table, only_if_exact)

    z = derive(operand_tasks.centre_to_integers, largest)
    sums = [_multiply(z, z)]
    if missing == "propagate":
        return graph.finish(about_overall_means, statistic, centres, sums)

    # Floats that are centred on their means have those filled in already, and need no more sums.
    mask = derive(operand_tasks.mark_present, 1, only_if_exact=missing == "mean")
    totals = _multiply(z, mask)
    sums += [_multiply(mask, mask), totals, totals.T]
    if missing == "mean":
        return graph.finish(about_overall_means, statistic, centres, sums)

    may_round = (statistic.length * largest) ** 2 >= LARGEST_EXACT // 2
    if may_round or statistic.ddof is None:
        squares = _multiply(derive(operand_tasks.square_to_integers, largest**2), mask)
        sums += [squares, squares.T]
    result = graph.finish(about_shared_means, statistic, centres, sums)
    return graph.redo(result, statistic, centres, data) if may_round else result


def _table(data: LazyMatrix, fmt: Format, largest: int | None = None) -> TileTable:
    codes = np.full_like(data.table.codes, fmt.code)
    narrows = largest is not None and fmt is not INT8
    return TileTable(data.chunks, codes, may_be_narrower=narrows, largest_integer=largest)


def _multiply(a: LazyMatrix, b: LazyMatrix) -> LazyMatrix:
    """Return ABᵀ/2. That is as exact as ABᵀ, but a sum past 2⁵³ is rounded and not refused."""
    product: LazyMatrix = gemm(a, b.T, alpha=SHARE_OF_SUMS)._matrix
    return product
