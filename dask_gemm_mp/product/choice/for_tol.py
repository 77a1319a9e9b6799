"""The choice for a product with ``tol``, from tile norms and probes of the exact result.

Four errors share the budget, and are added in full: skipped products and the narrowing of the
result, both bounded from tile norms; rounding below float64, predicted here and checked by the
tasks; and float64's own rounding. `budget` has the formula and its constants.

This file finds out whether tol can be met, and how large the budget is. `spend` then spends it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import probes
from dask_gemm_mp.backend.methods import FACTORS, in_format
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.product.choice import budget as constants
from dask_gemm_mp.product.choice.budget import ERROR_MARGIN
from dask_gemm_mp.product.choice.coarse import coarsen
from dask_gemm_mp.product.choice.error_model import ErrorModel, Probed, from_logs, scale_for
from dask_gemm_mp.product.choice.gram import Weights, weigh_by_diagonal, weigh_by_rows
from dask_gemm_mp.product.choice.result import (
    float32_error,
    stays_float32,
)
from dask_gemm_mp.product.choice.rules import skip_zeros
from dask_gemm_mp.product.choice.spend import spend
from dask_gemm_mp.product.problem import A, B, C, Choice, Problem, Tolerance
from dask_gemm_mp.tile import Span
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import log2_total

#: log2 of the smallest error that float64 can still resolve.
_LOG_SMALLEST = -1020
#: log2 of the smallest number that overflows float64.
_LOG_OVERFLOW = 1024
#: A product whose bound from `_skew` is below this is symmetric but for its operands' rounding.
_NEARLY_SYMMETRIC = 1e-4
#: With ``atol`` alone, a float32 result that was not measured remembers at most this ``tol``.
_UNMEASURED_TOL = 1e-6


class _Sketch(NamedTuple):
    """The exact result M = αAB + βC, as far as the probes show it."""

    values: Floats  #: MΩ, divided by 2**scale.
    scale: int
    log_norm: float  #: log2 of the estimate of ‖M‖.
    log_product: float  #: log2 of the estimate of ‖αAB‖.


def choose_for_tol(problem: Problem, probed: Probed) -> Choice:
    """Choose the cheapest methods and formats that are expected to meet the problem's tolerance."""
    sketch = _sketch_result(problem, probed)
    choice = _choose(_with_norms(problem, probed), probed, sketch)
    return replace(choice, log_size=sketch.log_norm if sketch.log_norm < math.inf else None)


def _choose(problem: Problem, probed: Probed, sketch: _Sketch) -> Choice:
    if _has_nan(probed):
        return _in_float64(problem, "an operand holds NaN or inf, so all products run in float64")
    coarse, groups = coarsen(problem)
    products, addend = _log_terms(coarse)
    log_largest_sum = max(products.max() + math.log2(products.shape[1]), addend.max())

    # From here on, errors are relative to 2**log_exact. If every term is zero, any norm will do.
    tol, log_exact = _relative_tol(problem, 0.0 if log_largest_sum == -np.inf else sketch.log_norm)
    log_allowed = log_exact + math.log2(tol)
    scales = (probed.scales[A], probed.scales[B], sketch.scale)
    tolerance = Tolerance(_describe_tolerance(problem), scales, sketch.values)
    if cause := _why_out_of_range(problem, sketch, log_allowed):
        return _beyond_float64(problem, tolerance, cause)

    # A result that is symmetric within a small share of tol is mirrored.
    weights = _weights(problem, probed)
    skew = math.inf
    if problem.find_symmetry and problem.shape[0] > 1:
        log_weight = weights.log_largest if weights else 0
        skew = _skew(problem, sketch.values, sketch.scale - log_exact + log_weight)
    mirrors = skew <= constants.SKEW_SHARE * tol
    model = _make_model(coarse, sketch.log_product, log_exact, mirrors)

    floor = _float64_error(problem, probed, sketch, model)
    if floor > tol:
        cause = f"its own rounding error here is about {floor:.0e} of the result"
        return _beyond_float64(problem, tolerance, cause if floor < 1 else "the result cancels")

    # Tasks check only rounding below float64. Where more can go wrong, the audit must vouch.
    # The sums of products are taken before α applies, and may leave the range on their own.
    log_alpha = math.log2(abs(problem.alpha) or 1)
    may_overflow = log_largest_sum + 1 + max(-log_alpha, 0) > _LOG_OVERFLOW
    may_underflow = log_allowed - log_alpha < _LOG_SMALLEST
    negligible = constants.NORM_MARGIN * model.float64_bound() < constants.NEGLIGIBLE_SHARE * tol
    needs_audit = may_overflow or may_underflow or not negligible
    alarm = constants.AUDITED_SHARE if needs_audit else constants.ALARM
    log_alarm = math.log2(alarm * tol) + log_exact - sketch.scale
    tolerance = replace(tolerance, log_alarm=log_alarm, needs_audit=needs_audit)
    if may_overflow:
        note = "the terms are near the top of float64's range, so all products run in float64"
        return replace(_in_float64(problem, note), tolerance=tolerance)

    spent = ERROR_MARGIN * floor + (skew if mirrors else 0) + probed.spent * tol
    spendable = constants.AUDITED_SHARE if needs_audit else constants.SPENDABLE
    budget = spendable * max(min(tol, constants.LARGEST_TOL) - spent, 0.0)

    if weights is not None:
        # Float64's own rounding is the same in any units, so only the other errors are weighted.
        worst, _ = coarsen(_apply_weights(problem, weights.largest))
        problem = _apply_weights(problem, weights.typical)
        typical, _ = coarsen(problem)
        log_growth = log2_total(_log_terms(typical)[0]) - log2_total(products)
        model = _make_model(typical, sketch.log_product + log_growth, log_exact, mirrors)
        model.take_bounds(_make_model(worst, sketch.log_product, log_exact, mirrors))
    choice = spend(
        model,
        budget,
        tolerance,
        symmetric=mirrors or problem.symmetric,
        factored=FACTORS.count_products(problem.facts),
        weights=weights,
        in_float32=stays_float32(problem, tol, log_exact) and float32_error(model, weights) < tol,
    )
    return _expand_to_tiles(problem, replace(choice, tol=problem.tol or tol), groups, model)


def _has_nan(probed: Probed) -> bool:
    """Whether an operand holds NaN or inf, either of which makes its tile's norm NaN."""
    return any(norms is not None and np.isnan(norms).any() for norms in probed.norms)


def _describe_tolerance(problem: Problem) -> str:
    given = {"tol": problem.tol, "atol": problem.atol}
    return " and ".join(f"{name}={value:g}" for name, value in given.items() if value)


def _why_out_of_range(problem: Problem, sketch: _Sketch, log_allowed: float) -> str | None:
    """Say why the result, or its allowed error, is outside float64's range, if it is."""
    if not log_allowed > _LOG_SMALLEST:
        return "the result cancels to nothing, or underflows"
    # Above this norm some entry overflows, even if all are equal and the estimate is high.
    entries = max(problem.a.table.shape[0] * problem.b.table.shape[1], 1)
    if sketch.log_norm > _LOG_OVERFLOW + math.log2(ERROR_MARGIN**2 * entries) / 2:
        return "the result overflows"
    return None


def _float64_error(problem: Problem, probed: Probed, sketch: _Sketch, model: ErrorModel) -> float:
    """Estimate float64's own rounding error, from the scrambled probe if there is one."""
    if probed.scrambled is None:
        return model.float64_error()
    scrambled = _sketch_result(problem, replace(probed, product=probed.scrambled))
    return model.float64_error(max(scrambled.log_product, sketch.log_product) - model.log_exact)


def _make_model(
    problem: Problem, log_product: float, log_exact: float, mirrors: bool
) -> ErrorModel:
    products, addend = _log_terms(problem)
    if mirrors:
        # Mirroring copies the error of one triangle. Within a tile on the diagonal that can raise
        # it by √2, which is 0.5 in log2.
        products = np.maximum(products, products.T) + 0.5 * np.eye(len(addend))[:, None, :]
        addend = np.maximum(addend, addend.T)
    return ErrorModel(problem, products, addend, log_product, log_exact)


def _weights(problem: Problem, probed: Probed) -> Weights | None:
    """Return the weights of the tiles, if AB is a Gram matrix whose diagonal is uneven.

    A symmetric product of two different matrices, such as XᵀW times X, is taken for one too.
    With ``atol`` alone there are none, as that is in the result's own units.
    """
    if not (problem.tol and problem.alpha):
        return None
    log_scale = sum(probed.scales[:2]) + math.log2(abs(problem.alpha))
    if probed.diagonal is not None:
        return weigh_by_diagonal(probed.diagonal, probed.product, problem.sizes[0], log_scale)
    if problem.a.name == problem.b.name:
        return None
    if not _skew(problem, probed.product, -log2_norm(probed.product)) <= _NEARLY_SYMMETRIC:
        return None
    return weigh_by_rows(probed.product, problem.sizes[0], log_scale)


def _apply_weights(problem: Problem, log_weights: Floats) -> Problem:
    """Return the problem with the norms that it would have if the result's tiles were weighted."""

    def scale_norms(x: Matrix | None, log_factors: Floats) -> Matrix | None:
        if x is None or x.table.norms is None:
            return x
        return _replace_norms(x, x.table.norms + log_factors)

    rows, cols = log_weights[:, None], log_weights[None, :]
    return problem.with_operands(
        scale_norms(problem.a, rows),
        scale_norms(problem.b, cols),
        scale_norms(problem.c, rows + cols),
    )


def compression_tol(problem: Problem, probed: Probed) -> float:
    """Return the relative error to which A and B may each be compressed, or 0 if they may not.

    With that error e, the product's is at most (2e + e²)·|α|‖A‖‖B‖ ≤ 2.1e·|α|‖A‖‖B‖, which must
    stay within COMPRESSION_SHARE of the tolerance.
    """
    a, b, _ = probed.norms
    if a is None or b is None or _has_nan(probed):
        return 0.0
    tol, log_exact = _relative_tol(problem, _sketch_result(problem, probed).log_norm)
    log_terms = log2_total(a) + log2_total(b) + math.log2(abs(problem.alpha) or 1)
    if not math.isfinite(log_exact - log_terms):
        return 0.0
    allowed = constants.COMPRESSION_SHARE * min(tol, constants.LARGEST_TOL) / constants.NORM_MARGIN
    if (weights := _weights(problem, probed)) is not None:
        log_terms += weights.log_largest
    return float(allowed * 2.0 ** min(log_exact - log_terms, 0) / 2.1)


def _relative_tol(problem: Problem, log_exact: float) -> tuple[float, float]:
    """Turn tol and atol into one relative tolerance, and log2 of the norm that it applies to.

    ‖exact‖ is at most ERROR_MARGIN times its estimate E, so atol/(ERROR_MARGIN·E) is safe as a
    relative tolerance. If it is above LARGEST_TOL, errors are weighed against a larger norm.
    """
    tol = problem.tol or 0.0
    if problem.atol is None:
        return tol, log_exact
    log_allowed = math.log2(problem.atol) - math.log2(ERROR_MARGIN)
    if tol and math.log2(tol) + log_exact >= log_allowed:
        return tol, log_exact
    log_norm = max(log_exact, log_allowed - math.log2(constants.LARGEST_TOL))
    return 2.0 ** max(log_allowed - log_norm, _LOG_SMALLEST), log_norm


def _expand_to_tiles(
    problem: Problem, choice: Choice, groups: tuple[Ints, ...], model: ErrorModel
) -> Choice:
    """Turn a choice that was made for `groups` of tiles into one for the tiles themselves."""
    assert choice.tolerance is not None
    rows, inner, cols = groups
    result = choice.result[np.ix_(rows, cols)]
    methods = choice.methods
    if methods.shape != problem.shape:
        methods = methods.take(rows, 0).take(inner, 1).take(cols, 2)
        methods = skip_zeros(problem, methods, result)
    tolerance = replace(choice.tolerance, expected=model.expected_factors(problem))
    return replace(choice, methods=methods, result=result, tolerance=tolerance)


def _with_norms(problem: Problem, probed: Probed) -> Problem:
    """Return the problem with the measured norms in its operands' tables."""
    a = _replace_norms(problem.a, probed.norms[A])
    b = _replace_norms(problem.b, probed.norms[B])
    c = None if problem.c is None else _replace_norms(problem.c, probed.norms[C])
    return replace(problem, a=a, b=b, c=c)


def _replace_norms(matrix: Matrix, norms: Floats | None) -> Matrix:
    return replace(matrix, table=replace(matrix.table, norms=norms))


def _log_terms(problem: Problem) -> tuple[Floats, Floats]:
    """Return log2 of |α|‖A(i,l)‖‖B(l,j)‖ and of |β|‖C(i,j)‖."""
    a, b, c = (None if x is None else x.table.norms for x in problem.operands)
    products = np.full(problem.shape, -np.inf)
    if problem.alpha and a is not None and b is not None:
        products = a[:, :, None] + b + math.log2(abs(problem.alpha))
    addend = np.full(problem.result_shape, -np.inf)
    if c is not None:
        addend = c + math.log2(abs(problem.beta))
    return products, addend


def _sketch_result(problem: Problem, probed: Probed) -> _Sketch:
    """Add α·A(BΩ) and β·CΩ. Powers of 2 are kept apart until the end, so that nothing overflows."""
    alpha_fraction, alpha_power = math.frexp(problem.alpha)
    product = probed.product * alpha_fraction
    product_scale = probed.scales[A] + probed.scales[B]
    log_product = log2_norm(product) + alpha_power + product_scale

    beta_fraction, beta_power = math.frexp(problem.beta)
    addend = probed.addend * beta_fraction
    log_addend = log2_norm(addend) + beta_power + probed.scales[C]

    scale = scale_for(np.array([log_product, log_addend]))
    values = np.ldexp(product, alpha_power + product_scale - scale)
    values = values + np.ldexp(addend, beta_power + probed.scales[C] - scale)
    return _Sketch(values, scale, log2_norm(values) + scale, log_product)


def _skew(problem: Problem, exact: Floats, shift: float) -> float:
    """Bound the relative error of mirroring one triangle of the result M onto the other.

    Ωᵀ(M − Mᵀ)Ω comes free with `exact`, which is MΩ, and has about the norm of M − Mᵀ. Norms become
    relative when they are multiplied by 2**shift.
    """
    rows, _, cols = problem.sizes
    if not np.array_equal(rows, cols) or not rows.sum():
        return math.inf
    (all_rows,) = Span.of(rows.tolist(), [range(len(rows))])
    omega = probes.vectors(all_rows, probes.RESULT_SEED)
    log_skew = probes.estimate_log_skew(omega, exact) + shift
    return constants.SKEW_MARGIN * float(from_logs(np.array(log_skew)))


def _in_float64(problem: Problem, note: str) -> Choice:
    """Choose float64 for all products. The result has the operands' dtype, if that can hold it."""
    a, b, c = (None if x is None else x.table.norms for x in problem.operands)
    log_terms = -math.inf
    if problem.alpha and a is not None and b is not None:
        log_terms = log2_total(a) + log2_total(b) + math.log2(abs(problem.alpha))
    if c is not None:
        log_terms = max(log_terms, log2_total(c) + math.log2(abs(problem.beta))) + 1
    tol = problem.tol or 0.0
    if problem.atol:
        log_tol = min(math.log2(problem.atol) - log_terms, math.log2(_UNMEASURED_TOL))
        tol = max(tol, 2.0**log_tol)
    in_float32 = stays_float32(problem, tol, log_terms)
    result = np.full(problem.result_shape, (FLOAT32 if in_float32 else FLOAT64).code, np.uint8)
    methods = skip_zeros(problem, np.full((1, 1, 1), in_format(FLOAT64).code, np.uint8), result)
    remembered = problem.tol
    if not remembered:
        remembered = tol if in_float32 else FLOAT64.roundoff
    return Choice(methods, result, problem.symmetric, notes=(note,), tol=remembered)


def _beyond_float64(problem: Problem, tolerance: Tolerance, cause: str) -> Choice:
    """Do the best that float64 can, with a warning that it will not be enough."""
    warning = f"float64 cannot meet {tolerance.asked}: {cause}. All products run in float64."
    return replace(_in_float64(problem, warning), tolerance=tolerance, warning=warning)
