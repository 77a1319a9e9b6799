"""The choice for a product with ``tol``, from tile norms and probes of the exact result.

Four errors share the budget, and are added in full: skipped products and the narrowing of the
result, both bounded from tile norms; rounding below float64, predicted here and checked by the
tasks; and float64's own rounding. `budget` has the formula and its constants.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend import probes
from dask_gemm_mp.backend.method_choice import choose
from dask_gemm_mp.backend.methods import SKIP, in_format
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.product.choice import budget as constants
from dask_gemm_mp.product.choice.budget import ERROR_MARGIN, HEADROOM
from dask_gemm_mp.product.choice.coarse import coarsened
from dask_gemm_mp.product.choice.error_model import ErrorModel, Probed, from_logs, scale_for
from dask_gemm_mp.product.choice.gram import Weights, weigh_by_diagonal, weigh_by_rows
from dask_gemm_mp.product.choice.result import (
    choose_result,
    compressible_entries,
    float32_error,
    stays_float32,
)
from dask_gemm_mp.product.choice.rules import skip_zeros
from dask_gemm_mp.product.problem import Choice, Problem, Tolerance
from dask_gemm_mp.tile import Span
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, WIDER, ZERO
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import log2_total

#: log2 of the least error that float64 can still tell, and of the least number that it overflows.
_SMALLEST, _LARGEST = -1020, 1024
#: A product whose bound from `_skew` is below this is symmetric but for its operands' rounding.
_NEARLY_SYMMETRIC = 1e-4
#: With ``atol`` alone, a float32 result that was not measured remembers at most this ``tol``.
_UNMEASURED_TOL = 1e-6


def choose_for_tol(problem: Problem, probed: Probed) -> Choice:
    """The cheapest methods and formats that are expected to meet the problem's tolerance."""
    exact, _, scale = _combine(problem, probed)
    log_size = log2_norm(exact) + scale
    return replace(_choose(problem, probed), log_size=log_size if log_size < math.inf else None)


def _choose(problem: Problem, probed: Probed) -> Choice:
    problem = _with_norms(problem, probed)
    if any(norms is not None and np.isnan(norms).any() for norms in probed.norms):
        return _in_float64(problem, "an operand holds NaN or inf, so all products run in float64")
    coarse, groups = coarsened(problem)
    products, addend = _log_terms(coarse)
    largest = max(products.max() + math.log2(products.shape[1]), addend.max())

    exact, log_product, scale = _combine(problem, probed)
    log_exact = log2_norm(exact) + scale
    # Where every term is zero, any norm will do.
    tol, log_exact = _relative(problem, 0.0 if largest == -np.inf else log_exact)
    asked = (f"{name}={x:g}" for name, x in (("tol", problem.tol), ("atol", problem.atol)) if x)
    tolerance = Tolerance(" and ".join(asked), (*probed.scales[:2], scale), exact)
    if not log_exact + math.log2(tol) > _SMALLEST:
        return _beyond_float64(problem, tolerance, "the result cancels to nothing, or underflows")
    entries = max(problem.a.table.shape[0] * problem.b.table.shape[1], 1)
    if log2_norm(exact) + scale > _LARGEST + math.log2(ERROR_MARGIN**2 * entries) / 2:
        return _beyond_float64(problem, tolerance, "the result overflows")

    weights, skew = _weights(problem, probed), math.inf
    if problem.find_symmetry and problem.shape[0] > 1:
        skew = _skew(problem, exact, scale - log_exact + (weights.log_largest if weights else 0))
    found_symmetric = skew <= constants.SKEW_SHARE * tol
    model = _model(coarse, log_product, log_exact, found_symmetric)

    floor = model.float64_error()
    if probed.scrambled is not None:
        # Tile norms overstate the terms where large columns of A meet small rows of B.
        scrambled = _combine(problem, replace(probed, product=probed.scrambled))[1]
        floor = model.float64_error(max(scrambled, log_product) - log_exact)
    if floor > tol:
        cause = f"its own rounding error here is about {floor:.0e} of the result"
        return _beyond_float64(problem, tolerance, cause if floor < 1 else "the result cancels")

    # The sums of products are taken before α applies, and may leave the range on their own.
    log_alpha = math.log2(abs(problem.alpha)) if problem.alpha else 0.0
    may_overflow = largest + 1 + max(-log_alpha, 0) > _LARGEST
    may_underflow = log_exact + math.log2(tol) - log_alpha < _SMALLEST
    negligible = constants.NORM_MARGIN * model.float64_bound() < constants.NEGLIGIBLE_SHARE * tol
    needs_audit = may_overflow or may_underflow or not negligible
    spendable = alarm = constants.AUDITED_SHARE
    if not needs_audit:
        spendable, alarm = constants.SPENDABLE, constants.ALARM
    log_alarm = math.log2(alarm * tol) + log_exact - scale
    tolerance = replace(tolerance, log_alarm=log_alarm, needs_audit=needs_audit)
    if may_overflow:
        note = "the terms are near the top of float64's range, so all products run in float64"
        return replace(_in_float64(problem, note), tolerance=tolerance)
    fixed = ERROR_MARGIN * floor + (skew if found_symmetric else 0) + probed.spent * tol
    budget = spendable * max(min(tol, constants.LARGEST_TOL) - fixed, 0.0)
    dense = (problem.a.table.ranks < 0).sum(0) @ (problem.b.table.ranks < 0).sum(1)
    factored = math.prod(problem.shape) - int(dense)
    if weights is not None:
        # Float64's own rounding is the same in any units, so only the other errors are weighted.
        worst, _ = coarsened(_weighted(problem, weights.largest))
        problem = _weighted(problem, weights.typical)
        coarse, _ = coarsened(problem)
        log_growth = log2_total(_log_terms(coarse)[0]) - log2_total(products)
        model = _model(coarse, log_product + log_growth, log_exact, found_symmetric)
        model.take_bounds(_model(worst, log_product, log_exact, found_symmetric))
    single = stays_float32(problem, tol, log_exact) and float32_error(model, weights) < tol
    symmetric = found_symmetric or problem.symmetric
    choice = _spend(model, budget, symmetric, tolerance, factored, weights, single)
    return _for_each_tile(problem, replace(choice, tol=problem.tol or tol), groups, model)


def _model(problem: Problem, log_product: float, log_exact: float, mirrors: bool) -> ErrorModel:
    products, addend = _log_terms(problem)
    if mirrors:
        # Mirroring copies the error of one triangle, also within the tiles on the diagonal.
        products = np.maximum(products, products.T) + 0.5 * np.eye(len(addend))[:, None, :]
        addend = np.maximum(addend, addend.T)
    return ErrorModel(problem, products, addend, log_product, log_exact)


def _weights(problem: Problem, probed: Probed) -> Weights | None:
    """The weights of the tiles, if AB is a Gram matrix whose diagonal is uneven.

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


def _weighted(problem: Problem, logs: Floats) -> Problem:
    """`problem` with the norms that it would have if the result's tiles were weighted."""

    def times(x: Matrix | None, factors: Floats) -> Matrix | None:
        if x is None or x.table.norms is None:
            return x
        return replace(x, table=replace(x.table, norms=x.table.norms + factors))

    rows, cols = logs[:, None], logs[None, :]
    a, b, c = times(problem.a, rows), times(problem.b, cols), times(problem.c, rows + cols)
    return problem.with_operands(a, b, c)


def compression_tol(problem: Problem, probed: Probed) -> float:
    """The relative error to which A and B may each be compressed, or 0 if they may not.

    With that error e, the product's is at most (2e + e²)·|α|‖A‖‖B‖, which must stay within
    COMPRESSION_SHARE of the tolerance.
    """
    a, b, _ = probed.norms
    if a is None or b is None or any(x is not None and np.isnan(x).any() for x in probed.norms):
        return 0.0
    exact, _, scale = _combine(problem, probed)
    tol, log_exact = _relative(problem, log2_norm(exact) + scale)
    log_terms = log2_total(a) + log2_total(b) + math.log2(abs(problem.alpha) or 1)
    if not math.isfinite(log_exact - log_terms):
        return 0.0
    allowed = constants.COMPRESSION_SHARE * min(tol, constants.LARGEST_TOL) / constants.NORM_MARGIN
    if (weights := _weights(problem, probed)) is not None:
        log_terms += weights.log_largest
    return float(allowed * 2.0 ** min(log_exact - log_terms, 0) / 2.1)


def _relative(problem: Problem, log_exact: float) -> tuple[float, float]:
    """A relative tolerance, and log2 of the norm that it applies to, that stand for tol and atol.

    ‖exact‖ is at most ERROR_MARGIN times its estimate E, so atol/(ERROR_MARGIN·E) is safe as a
    relative tolerance. If it is above LARGEST_TOL, errors are weighed against a larger norm.
    """
    tol = problem.tol or 0.0
    if problem.atol is None:
        return tol, log_exact
    allowed = math.log2(problem.atol) - math.log2(ERROR_MARGIN)
    log_norm = max(log_exact, allowed - math.log2(constants.LARGEST_TOL))
    from_atol = 2.0 ** max(allowed - log_norm, _SMALLEST)
    if tol and math.log2(tol) + log_exact >= allowed:
        return tol, log_exact
    return from_atol, log_norm


def _spend(
    model: ErrorModel,
    budget: float,
    symmetric: bool,
    tolerance: Tolerance,
    factored: int,
    weights: Weights | None,
    single: bool,
) -> Choice:
    """Spend `budget` on methods, then on the result's formats, and leave the rest to the checks.

    `factored` is the number of products that multiply factors. If the result is to be `single`,
    its rounding to float32 is paid for first.
    """
    problem = model.problem
    c = problem.added
    adds_factors = c is not None and (factored or c.table.factors is not None)
    reserved = min(float32_error(model, weights) * (1 + budget), budget) if single else 0.0
    free = budget - reserved
    for_result = constants.RESULT_SHARE * free if adds_factors else 0.0
    for_factors = constants.FACTORS_SHARE * free - for_result if factored else 0.0
    rest = budget - for_factors - for_result
    for_methods = max(min(rest * (1 - constants.STORAGE_SHARE), rest - reserved), 0.0)
    margins = constants.NORM_MARGIN, ERROR_MARGIN * HEADROOM
    methods = choose(model.facts, dict(problem.machine.device.rates), for_methods, margins)
    if symmetric:
        methods = np.maximum(methods, methods.T)  # Methods are in order of accuracy.
    left = (
        budget
        - for_factors
        - for_result
        - model.skip_error(methods)
        - ERROR_MARGIN * HEADROOM * model.rounding(methods)
    )
    for_formats = left * constants.STORAGE_LIMIT / (1 + budget)
    result, narrowing = choose_result(model, methods, for_formats, weights, single)
    left = max(left - narrowing * (1 + budget), 0.0)
    if symmetric:
        result = WIDER[result, result.T]
    # The products of a tile that the result drops are skipped. `narrowing` has paid for that.
    methods = np.where((result == ZERO.code)[:, None, :], np.uint8(SKIP.code), methods)
    # Compression allows all tiles the same error, which must suit those that count most.
    log_norm = model.log_exact - (weights.log_largest if weights else 0.0)
    if entries := compressible_entries(model, result):
        for_result, left = for_result + left / 2, left / 2
        per_entry = for_result / ERROR_MARGIN * 2.0**log_norm / math.sqrt(entries)
        tolerance = replace(tolerance, per_entry=per_entry)
    else:
        left += for_result
    for_rounding, for_factors = HEADROOM * model.rounding(methods), for_factors / ERROR_MARGIN
    for_checks = left / ERROR_MARGIN + for_rounding + for_factors
    if for_factors and problem.alpha:
        each = constants.CUTOFF * for_factors / math.sqrt(factored)
        cutoff = math.log2(each) + log_norm - math.log2(abs(problem.alpha))
        share = 1 / (1 + (for_rounding / for_factors) ** 2)
        tolerance = replace(tolerance, factors_share=share, log_cutoff=cutoff)
    if problem.alpha:
        # The checks see AB before α applies, and in the scales of A and B.
        power = model.log_exact - math.log2(abs(problem.alpha)) - sum(tolerance.scales[:2])
        for_checks *= 2.0 ** min(power, 1000)
    log_weights = weights.variables if weights else None
    tolerance = replace(tolerance, budget=for_checks, log_weights=log_weights)
    return Choice(methods, result, symmetric, tolerance=tolerance)


def _for_each_tile(
    problem: Problem, choice: Choice, groups: tuple[Ints, ...], model: ErrorModel
) -> Choice:
    """A choice that was made for `groups` of tiles, as one for the tiles themselves."""
    assert choice.tolerance is not None
    methods, result = choice.methods, choice.result[np.ix_(groups[0], groups[2])]
    if methods.shape != problem.shape:
        methods = methods.take(groups[0], 0).take(groups[1], 1).take(groups[2], 2)
        methods = skip_zeros(problem, methods, result)
    tolerance = replace(choice.tolerance, expected=model.expected_factors(problem))
    return replace(choice, methods=methods, result=result, tolerance=tolerance)


def _with_norms(problem: Problem, probed: Probed) -> Problem:
    def measured(x: Matrix, norms: Floats | None) -> Matrix:
        return replace(x, table=replace(x.table, norms=norms))

    a, b = measured(problem.a, probed.norms[0]), measured(problem.b, probed.norms[1])
    return replace(problem, a=a, b=b, c=problem.c and measured(problem.c, probed.norms[2]))


def _log_terms(problem: Problem) -> tuple[Floats, Floats]:
    """log2 of |α|‖A(i,l)‖‖B(l,j)‖ and of |β|‖C(i,j)‖."""
    a, b, c = (None if x is None else x.table.norms for x in problem.operands)
    products, addend = np.full(problem.shape, -np.inf), np.full(problem.shape[::2], -np.inf)
    if problem.alpha and a is not None and b is not None:
        products = a[:, :, None] + b + math.log2(abs(problem.alpha))
    if c is not None:
        addend = c + math.log2(abs(problem.beta))
    return products, addend


def _combine(problem: Problem, probed: Probed) -> tuple[Floats, float, int]:
    """(αAB + βC)Ω, log2 of the estimate of ‖αAB‖, and the scale that the former is given in."""
    terms = [
        (values, *math.frexp(weight), scale)
        for values, weight, scale in (
            (probed.product, problem.alpha, sum(probed.scales[:2])),
            (probed.addend, problem.beta, probed.scales[2]),
        )
    ]
    logs = [log2_norm(v * fraction) + power + scale for v, fraction, power, scale in terms]
    common = scale_for(np.array(logs))
    exact = sum(np.ldexp(v * fraction, power + s - common) for v, fraction, power, s in terms)
    return np.asarray(exact), logs[0], common


def _skew(problem: Problem, exact: Floats, shift: float) -> float:
    """A bound on the relative error of mirroring one triangle of the result M onto the other.

    Ωᵀ(M − Mᵀ)Ω comes free with `exact`, which is MΩ, and has about the norm of M − Mᵀ. Norms become
    relative when they are multiplied by 2**shift.
    """
    rows, _, cols = problem.sizes
    if not np.array_equal(rows, cols) or not rows.sum():
        return math.inf
    omega = probes.vectors(Span.of(rows.tolist(), [range(len(rows))])[0], probes.RESULT_SEED)
    sketch = omega.T @ exact
    return constants.SKEW_MARGIN * float(from_logs(np.array(log2_norm(sketch - sketch.T) + shift)))


def _in_float64(problem: Problem, note: str) -> Choice:
    """All products in float64. The result has the operands' dtype, if that can hold it."""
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
    single = stays_float32(problem, tol, log_terms)
    result = np.full(problem.shape[::2], (FLOAT32 if single else FLOAT64).code, np.uint8)
    methods = skip_zeros(problem, np.full((1, 1, 1), in_format(FLOAT64).code, np.uint8), result)
    tol = problem.tol or (tol if single else FLOAT64.roundoff)
    return Choice(methods, result, problem.symmetric, (note,), tol=tol)


def _beyond_float64(problem: Problem, tolerance: Tolerance, cause: str) -> Choice:
    warning = f"float64 cannot meet {tolerance.asked}: {cause}. All products run in float64."
    return replace(_in_float64(problem, warning), tolerance=tolerance, warning=warning)
